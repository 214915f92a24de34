"""`cmake --install`, and a C++ project outside the tree that uses what it installed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
FASHION = Path("/usr/share/datasets/fashion-mnist")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_only_our_symbols_are_exported(prefix):
    for library in prefix.glob("lib/libampc*.so"):
        names = [line.split()[-1] for line in run("nm", "--dynamic", "--defined-only", library).splitlines()]
        assert names
        assert [name for name in names if not name.startswith("ampc_")] == []
    declared = re.findall(r"\b(ampc_\w+)\((?!\*)", (prefix / "include/ampc-c/ampc.h").read_text())
    assert set(declared) <= set(run("nm", "--dynamic", prefix / "lib/libampc.so").split())


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_example_trains_to_87_percent(prefix, tmp_path):
    source = shutil.copytree(ROOT / "examples/fashion", tmp_path / "fashion")
    compiler = re.search(r"CMAKE_CXX_COMPILER:\w+=(.*)", (ROOT / "build/CMakeCache.txt").read_text())[1]
    settings = f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_BUILD_TYPE=Release"
    run("cmake", "-S", source, "-B", tmp_path / "build", "-G", "Ninja", *settings)
    run("cmake", "--build", tmp_path / "build")
    output = run(tmp_path / "build/train-fashion", source / "fashion.mlir", FASHION, env={"AMPC_CACHE_DIR": ""})
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) >= 87
