"""Packs the Python package and a finished build into one wheel that needs only PyTorch."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import build_meta

ROOT = Path(__file__).resolve().parents[2]
MAX_MIB = 40
ONEDNN = Path(sys.prefix)
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
CUDNN_FRONTEND = next(SITE_PACKAGES.glob("nvidia_cudnn_frontend-*.dist-info"))
# The licences of the code that is linked in or bundled.
LICENCES = {
    "LLVM.txt": Path("/usr/share/doc/llvm-22-dev/copyright"),
    "Apache-2.0.txt": Path("/usr/share/common-licenses/Apache-2.0"),
    "zlib.txt": Path("/usr/share/doc/zlib1g-dev/copyright"),
    "zstd.txt": Path("/usr/share/doc/libzstd-dev/copyright"),
    "oneDNN.txt": ONEDNN / "share/doc/onednn/LICENSE",
    "oneDNN-third-party.txt": ONEDNN / "share/doc/onednn/THIRD-PARTY-PROGRAMS",
    "cudnn-frontend.txt": CUDNN_FRONTEND / "licenses/LICENSE.txt",
    "nlohmann-json.txt": SITE_PACKAGES / "include/cudnn_frontend/thirdparty/nlohmann/LICENSE.MIT",
}


def stage(build: Path, folder: Path) -> None:
    """Lays out the source tree that pyproject.toml describes."""
    shutil.copy(ROOT / "pyproject.toml", folder)
    package = folder / "python/ampc"
    shutil.copytree(ROOT / "python/ampc", package, ignore=shutil.ignore_patterns("lib", "__pycache__"))
    shutil.copy(ROOT / "python/_ampc_tools.py", package.parent)
    # For the report of tools/check-gpu, on a host where the checkout may have no history.
    describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    if shutil.which("git") and (commit := subprocess.run(describe, capture_output=True, check=False).stdout):
        (package / "COMMIT").write_bytes(commit)

    install = ["cmake", "--install", str(build), "--component", "runtime", "--strip", "--prefix", str(package)]
    subprocess.run(install, check=True, stdout=subprocess.DEVNULL)

    (folder / "third-party").mkdir()
    for name, source in LICENCES.items():
        if not source.exists():
            sys.exit(f"{source} is missing: the wheel takes its licence texts from Debian's or Ubuntu's packages")
        shutil.copy(source, folder / "third-party" / name)


def pack(folder: Path) -> Path:

    os.chdir(folder)
    # The libraries are loaded with ctypes, so the wheel depends on the platform but not on the Python version.
    settings = {"--global-option": ["--quiet"], "--build-option": ["--plat-name=linux_x86_64"]}
    return folder / str(build_meta.build_wheel(str(folder), settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("dist", type=Path)
    options = parser.parse_args()
    dist = options.dist.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        stage(options.build, Path(scratch))
        wheel = pack(Path(scratch))
        mib = wheel.stat().st_size / 2**20
        if mib > MAX_MIB:
            sys.exit(f"the wheel takes {mib:.1f} MiB, and the limit is {MAX_MIB} MiB")
        dist.mkdir(exist_ok=True)
        for old in dist.glob("ampc-*.whl"):
            old.unlink()
        print(f"{shutil.move(wheel, dist)}: {mib:.1f} MiB")


if __name__ == "__main__":
    main()
