"""Installs ampc with pip into a scratch environment, beside the newest PyTorch, and uses it there."""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> None:
    if status := subprocess.run(command, cwd=cwd, env=env, check=False).returncode:
        sys.exit(status)


def pip_arguments(form: str, scratch: Path) -> list[str | Path]:
    """The git URL and the editable install are of the latest commit."""
    if form == "git":
        return [f"git+{ROOT.as_uri()}"]
    if form == "editable":
        run("git", "clone", "--quiet", ROOT, scratch / "checkout")
        return ["--editable", scratch / "checkout"]
    (file,) = ROOT.glob("dist/ampc-*.whl" if form == "wheel" else "dist/ampc-*.tar.gz")
    return [file]


def check(form: str, scratch: Path, borrow: bool) -> None:
    prefix = scratch / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", str(python), "install", "--quiet"]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs", "--python", str(python)]
    environment = {"PATH": str(prefix / "bin"), "HOME": str(scratch)}
    if borrow:
        run(*pip, "--no-deps", *pip_arguments(form, scratch))
        # Python does not read the .pth files of a folder that a .pth file names, so the checkout stays out of reach.
        site = Path(sysconfig.get_path("purelib", vars={"base": str(prefix)}))
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    else:
        run(*uv, "--upgrade", "torch")  # uv links it from its cache, where pip would unpack gigabytes.
        run(*pip, *pip_arguments(form, scratch))
        # The README's example runs first, with only the declared dependencies.
        example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[0]
        run(python, "-c", example, cwd=scratch, env=environment)
        run(*uv, "numpy")
    program = shutil.copy(Path(__file__).with_name("use_install.py"), scratch)
    run(python, program, form, cwd=scratch, env=environment)


def main() -> None:
    parser = argparse.ArgumentParser("tools/dev test-install", description=__doc__)
    parser.add_argument("forms", nargs="+", choices=("wheel", "sdist", "git", "editable"))
    parser.add_argument("--borrow", action="store_true", help="use the PyTorch of this environment")
    options = parser.parse_args()
    for form in options.forms:
        with tempfile.TemporaryDirectory() as scratch:
            check(form, Path(scratch), options.borrow)


if __name__ == "__main__":
    main()
