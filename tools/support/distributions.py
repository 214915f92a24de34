"""Makes the sdist, and packs a finished build into a wheel that needs only PyTorch."""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from licences import copy_licences

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
MAX_MIB = 40
# RHEL 9's libraries. The glibc that LLVM's archives were built against allows nothing older.
PORTABLE_TAG = "manylinux_2_34_x86_64"
_SOURCES = "CHANGELOG.md CMakeLists.txt README.md pyproject.toml cmake docs examples include lib python test tools"
_CALL_HOOK = """
import sys
from setuptools import build_meta
hook, destination, *options = sys.argv[1:]
print(getattr(build_meta, hook)(destination, {"--global-option": ["--quiet"], "--build-option": options}))
"""


def _setuptools(hook: str, project: Path, destination: Path, *options: str) -> Path:
    """Returns what the hook made. Each call has its own process, as setuptools remembers folders that it deleted."""
    command = [sys.executable, "-c", _CALL_HOOK, hook, str(destination), *options]
    done = subprocess.run(command, cwd=project, stdout=subprocess.PIPE, text=True, check=True)
    return destination / done.stdout.splitlines()[-1]


def _is_generated(path: Path) -> bool:
    return path.name == "__pycache__" or path.suffix == ".egg-info" or path.is_symlink()


def _stage_project(folder: Path) -> Path:
    """Lays out what pyproject.toml describes, except the package, and returns where that belongs."""
    (folder / "python").mkdir(parents=True)
    for name in ("pyproject.toml", "README.md", "python/_ampc_tools.py"):
        (folder / name).symlink_to(ROOT / name)
    return folder / "python/ampc"


@contextlib.contextmanager
def _staged() -> Iterator[Path]:
    """A scratch copy of the Python sources, so that setuptools leaves nothing in the checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        package = _stage_project(Path(scratch))
        shutil.copytree(
            ROOT / "python/ampc",
            package,
            ignore=lambda folder, names: [name for name in names if _is_generated(Path(folder, name))],
        )
        yield Path(scratch)


def write_metadata(destination: Path) -> Path:
    """Makes the .dist-info folder, for which nothing need be built."""
    with _staged() as project:
        return _setuptools("prepare_metadata_for_build_wheel", project, destination)


def write_sdist(destination: Path) -> Path:
    def keep(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return None if _is_generated(ROOT / Path(entry.name).relative_to(metadata.stem)) else entry

    with tempfile.TemporaryDirectory() as scratch:
        metadata = write_metadata(Path(scratch))
        sdist = destination / f"{metadata.stem}.tar.gz"
        with tarfile.open(sdist, "w:gz") as archive:
            archive.add(metadata / "METADATA", f"{metadata.stem}/PKG-INFO", filter=keep)
            for name in _SOURCES.split():
                archive.add(ROOT / name, f"{metadata.stem}/{name}", filter=keep)
    return sdist


def write_editable_wheel(destination: Path) -> Path:
    """The wheel puts a folder of links on the path: python/ itself would also bring `examples` and `benchmarks`."""
    folder = BUILD / "editable"
    shutil.rmtree(folder, ignore_errors=True)
    _stage_project(folder).symlink_to(ROOT / "python/ampc")
    return _setuptools("build_editable", folder, destination)


def _add_build(package: Path) -> None:
    # For the report of tools/check-gpu, on a host where the checkout may have no history.
    if shutil.which("git") and (ROOT / ".git").exists():
        describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        if commit := subprocess.run(describe, capture_output=True, check=False).stdout:
            (package / "COMMIT").write_bytes(commit)
    for component in ("runtime", "openmp"):
        install = ["cmake", "--install", str(BUILD), "--component", component, "--strip", "--prefix", str(package)]
        subprocess.run(install, check=True, stdout=subprocess.DEVNULL)


def _pack(project: Path, tag: str) -> Path:
    # The libraries are loaded with ctypes, so the wheel depends on the platform but not on the Python version.
    return _setuptools("build_wheel", project, project, f"--plat-name={tag}")


def _audit(wheel: Path, *options: str) -> str:
    command = [sys.executable, "-m", "auditwheel", "show", *options, str(wheel)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"auditwheel failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def write_wheel(destination: Path, venv: Path, *, require_licences: bool, require_portable: bool) -> Path:
    """Gives the wheel the tag that auditwheel finds for it."""
    with _staged() as project:
        package = project / "python/ampc"
        if missing := copy_licences(package / "licences", venv):
            problem = (
                f"found no licence text for {', '.join(missing)}. For a wheel to pass on, "
                "set AMPC_LICENCES to a folder that has the texts in subfolders of those names."
            )
            if require_licences:
                sys.exit(problem)
            print(f"warning: {problem}", file=sys.stderr)
        _add_build(package)
        wheel = _pack(project, PORTABLE_TAG)
        if (tag := json.loads(_audit(wheel, "--json"))["overall_tag"]) != PORTABLE_TAG:
            if require_portable:
                sys.exit(f"the wheel must be {PORTABLE_TAG}, but is {tag}:\n{_audit(wheel)}")
            wheel = _pack(project, tag)
        return Path(shutil.copy(wheel, destination))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dist", type=Path)
    parser.add_argument("--require-portable", action="store_true", help=f"fail unless the wheel is {PORTABLE_TAG}")
    options = parser.parse_args()
    dist = options.dist.resolve()
    dist.mkdir(exist_ok=True)
    for old in [*dist.glob("ampc-*.whl"), *dist.glob("ampc-*.tar.gz")]:
        old.unlink()
    print(write_sdist(dist))
    wheel = write_wheel(dist, Path(sys.prefix), require_licences=True, require_portable=options.require_portable)
    mib = wheel.stat().st_size / 2**20
    if mib > MAX_MIB:
        wheel.unlink()
        sys.exit(f"the wheel takes {mib:.1f} MiB, and the limit is {MAX_MIB} MiB")
    print(f"{wheel}: {mib:.1f} MiB")


if __name__ == "__main__":
    main()
