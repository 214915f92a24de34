"""The sdist, the metadata, the wheel's tag and licences, and the README's example. `tools/dev wheel` does the rest."""

import email
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import ampc

ROOT = Path(__file__).parents[3]
README = (ROOT / "README.md").read_text(encoding="utf-8")
NAME = f"ampc-{ampc.__version__}"


def install_without_llvm(folder, *arguments):
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    environment = {**os.environ, "LLVM_PREFIX": str(folder / "no-llvm")}
    return subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True, check=False)


@pytest.fixture
def distributions(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/support")
    return importlib.import_module("distributions")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """An unpacked sdist."""
    folder = tmp_path_factory.mktemp("sdist")
    build = "import pip_backend, sys; pip_backend.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, folder], cwd=ROOT / "tools/support", check=True)
    with tarfile.open(folder / f"{NAME}.tar.gz") as archive:
        names = archive.getnames()
    assert [name for name in names if re.search(r"python/ampc/(lib|bin)\b|__pycache__", name)] == []
    subprocess.run(["tar", "-xf", f"{NAME}.tar.gz"], cwd=folder, check=True)
    return folder / NAME


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_sdist_has_every_tracked_source(sources):
    tracked = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    visible = [name for name in tracked.splitlines() if not name.startswith(".") and (ROOT / name).exists()]
    assert "CMakeLists.txt" in visible
    assert [name for name in visible if not (sources / name).exists()] == []


def test_the_metadata_has_the_version_and_the_readme(sources):
    metadata = email.message_from_string((sources / "PKG-INFO").read_text(encoding="utf-8"))
    assert metadata["Version"] == ampc.__version__
    assert metadata["Description-Content-Type"] == "text/markdown"
    assert metadata.get_payload() == README


@pytest.mark.parametrize("mode", [[], ["--editable"]], ids=["plain", "editable"])
def test_reading_the_metadata_builds_nothing(sources, tmp_path, mode):
    before = set(sources.iterdir())
    done = install_without_llvm(tmp_path, "--dry-run", "--report", tmp_path / "report.json", *mode, sources)
    assert done.returncode == 0, done.stderr
    (found,) = json.loads((tmp_path / "report.json").read_text())["install"]
    assert found["metadata"]["version"] == ampc.__version__
    assert set(sources.iterdir()) == before


@pytest.mark.parametrize("mode", [[], ["--editable"]], ids=["plain", "editable"])
def test_without_llvm_pip_gives_advice_and_no_traceback(sources, tmp_path, mode):
    done = install_without_llvm(tmp_path, "--prefix", tmp_path, "--ignore-installed", *mode, sources)
    output = done.stdout + done.stderr
    assert done.returncode != 0
    assert f"not found: {tmp_path}/no-llvm/bin/clang++" in output
    assert "Set LLVM_PREFIX" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "usr/share/doc/llvm-22-dev/copyright": "See `/usr/share/common-licenses/Apache-2.0'.",
                "usr/share/common-licenses/Apache-2.0": "",
            },
            ["Apache-2.0", "copyright"],
        ),
        ({"usr/share/licenses/llvm22-libs/LICENSE.TXT": ""}, ["LICENSE.TXT"]),
        ({"usr/share/licenses/llvm/LICENSE": "", "own/LLVM/mine.txt": ""}, ["mine.txt"]),
    ],
    ids=["debian", "fedora", "named"],
)
def test_licences_are_found(distributions, tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("AMPC_LICENCES", str(tmp_path / "own"))
    missing = distributions.copy_licences(tmp_path / "found", Path(sys.prefix), system=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("found/LLVM/*")) == expected
    assert missing == ["GCC", "zlib", "zstd"]


def test_a_wheel_that_needs_another_library_is_not_called_manylinux(distributions, tmp_path, monkeypatch):
    def add_the_back_end_without_onednn(package):
        (package / "lib").mkdir()
        shutil.copy(ROOT / "build/lib/libampc-cpu.so", package / "lib")

    monkeypatch.setattr(distributions, "_add_build", add_the_back_end_without_onednn)
    with pytest.raises(SystemExit, match="must be manylinux_2_34_x86_64, but is linux_x86_64"):
        distributions.write_wheel(tmp_path, Path(sys.prefix), require_licences=False, require_portable=True)
    wheel = distributions.write_wheel(tmp_path, Path(sys.prefix), require_licences=False, require_portable=False)
    assert list(tmp_path.iterdir()) == [wheel]
    assert wheel.name == f"{NAME}-py3-none-linux_x86_64.whl"


def test_the_example_in_the_readme_trains():
    names = {}
    exec(re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0], names)
    features = torch.randn(1000, 32)
    assert (names["model"](features).argmax(1) == features[:, :4].argmax(1)).float().mean() > 0.85
