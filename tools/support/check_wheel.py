"""Installs ampc into a scratch environment that borrows only PyTorch, and uses it there."""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a wheel or a git URL")
    source = parser.parse_args().source
    with tempfile.TemporaryDirectory() as scratch:
        prefix = Path(scratch, "venv")
        venv.create(prefix, symlinks=True)
        python = prefix / "bin/python"
        install = [sys.executable, "-m", "pip", "--python", str(python), "install", "-q", "--no-deps", "--no-index"]
        subprocess.run([*install, source], check=True)

        # Python does not read the .pth files of a folder that a .pth file names, so the checkout stays out of reach.
        site = Path(sysconfig.get_path("purelib", vars={"base": str(prefix)}))
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
        program = shutil.copy(Path(__file__).with_name("use_wheel.py"), scratch)
        environment = {"PATH": str(prefix / "bin"), "HOME": scratch}
        sys.exit(subprocess.run([python, program], cwd=scratch, env=environment, check=False).returncode)


if __name__ == "__main__":
    main()
