"""The build back end that pip calls (PEP 517 and PEP 660). Only the wheels need the C++ to be built."""

import os
import subprocess
import sys
from pathlib import Path

import distributions

# These would hide the packages of the environment that tools/dev makes.
_SET_BY_PIP = ("PYTHONPATH", "PYTHONNOUSERSITE", "_PIP_RUNNING_IN_SUBPROCESS")


def _build() -> None:
    environment = {name: value for name, value in os.environ.items() if name not in _SET_BY_PIP}
    command = ["bash", str(distributions.ROOT / "tools/dev"), "pip-build", sys.executable]
    if status := subprocess.run(command, env=environment, check=False).returncode:
        sys.exit(status)  # tools/dev has said why, and a traceback would bury that.


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: object = None) -> str:
    return distributions.write_metadata(Path(metadata_directory).resolve()).name


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    return distributions.write_sdist(Path(sdist_directory).resolve()).name


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None) -> str:
    _build()
    destination, venv = Path(wheel_directory).resolve(), distributions.BUILD / "venv"
    return distributions.write_wheel(destination, venv, require_licences=False, require_portable=False).name


def build_editable(wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None) -> str:
    _build()
    return distributions.write_editable_wheel(Path(wheel_directory).resolve()).name
