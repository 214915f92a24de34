"""Finds the licence texts of the code that the wheel links in or bundles."""

import os
import re
import shutil
from pathlib import Path

# Patterns below the root, of which the first to match is used: Debian's and Ubuntu's, then Fedora's, RHEL's and Arch's.
_IN_SYSTEM = {
    "LLVM": ("usr/share/doc/llvm-22-dev/copyright", "usr/share/licenses/llvm*/LICENSE*"),
    "GCC": ("usr/share/doc/libgomp1/copyright", "usr/share/licenses/libgcc/*", "usr/share/licenses/gcc-libs/*"),
    "zlib": ("usr/share/doc/zlib1g-dev/copyright", "usr/share/licenses/zlib*/*"),
    "zstd": ("usr/share/doc/libzstd-dev/copyright", "usr/share/licenses/*zstd*/*"),
}
_IN_VENV = {
    "oneDNN": ("share/doc/onednn/[LT]*",),  # LICENSE and THIRD-PARTY-PROGRAMS.
    "cudnn-frontend": ("lib/*/site-packages/nvidia_cudnn_frontend-*.dist-info/licenses/LICENSE*",),
    "nlohmann-json": ("lib/*/site-packages/include/cudnn_frontend/thirdparty/nlohmann/LICENSE*",),
}


def _first_match(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    for pattern in patterns:
        if files := sorted(path for path in root.glob(pattern) if path.is_file()):
            return files
    return []


def _cited_by(file: Path, system: Path) -> list[Path]:
    """Debian's copyright files name the common licences in place of quoting them."""
    names = re.findall(r"usr/share/common-licenses/[\w.-]*\w", file.read_text(encoding="utf-8", errors="replace"))
    return [system / name for name in sorted(set(names)) if (system / name).is_file()]


def copy_licences(destination: Path, venv: Path, system: Path = Path("/")) -> list[str]:
    """Makes a folder for each component, and returns those whose texts it did not find."""
    own_texts = os.environ.get("AMPC_LICENCES")
    missing = []
    for root, components in ((system, _IN_SYSTEM), (venv, _IN_VENV)):
        for name, patterns in components.items():
            files = _first_match(Path(own_texts, name), ("*",)) if own_texts else []
            files = files or _first_match(root, patterns)
            if not files:
                missing.append(name)
            cited = [text for file in files for text in _cited_by(file, system)]
            for file in files + cited:
                (destination / name).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, destination / name / file.name)
    return missing
