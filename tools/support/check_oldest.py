"""Installs a wheel beside the oldest PyTorch that it supports, in a fresh environment, and tests it there."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The tests that lean most on PyTorch's private interfaces.
FOLDERS = "step lazy dynamo amp distributed explain/test_check.py ops/test_layers.py ops/test_recurrent.py"


def requirements() -> list[str]:
    """The oldest PyTorch, whichever torchvision goes with it, and the rest of what tests import, as pinned."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (torch,) = (each.replace(">=", "==") for each in project["dependencies"] if each.startswith("torch>="))
    pinned = Path(__file__).with_name("requirements.txt").read_text(encoding="utf-8").splitlines()
    return [
        torch,
        "torchvision",
        *(line for line in pinned if line.startswith(("pytest==", "transformers==", "onnxscript=="))),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for pytest, in place of the usual files")
    options = parser.parse_args()
    usual = [f"test/python/{folder}" for folder in FOLDERS.split()]
    with tempfile.TemporaryDirectory() as scratch:
        prefix = Path(scratch, "venv")
        venv.create(prefix, symlinks=True)
        python = prefix / "bin/python"
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs", "--python", str(python)]
        subprocess.run([*install, options.wheel, *requirements()], check=True)

        # With no python/ampc beside them, the tests can only import the wheel's.
        for folder in ("test/python", "python/benchmarks", "python/examples"):
            shutil.copytree(ROOT / folder, Path(scratch, folder), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", scratch)
        environment = {**os.environ, "PATH": f"{prefix / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": ""}
        subprocess.run([python, "-c", "import torch; print('PyTorch', torch.__version__)"], env=environment, check=True)
        pytest = [
            str(python),
            "-m",
            "pytest",
            "-c",
            "pyproject.toml",
            "-k",
            "not simulated",
            f"--simulator={ROOT}/build/test/simulator",
        ]
        done = subprocess.run([*pytest, *(options.arguments or usual)], cwd=scratch, env=environment, check=False)
        sys.exit(done.returncode)


if __name__ == "__main__":
    main()
