"""The build back end for `pip install` of the sources. It runs `tools/dev wheel`, which sets up what it needs."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# These would hide the packages of the environment that tools/dev makes, and make its own pip ignore --python.
_SET_BY_PIP = ("PYTHONPATH", "PYTHONNOUSERSITE", "_PIP_RUNNING_IN_SUBPROCESS")


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _SET_BY_PIP}
    subprocess.run([ROOT / "tools/dev", "wheel"], env=environment, check=True)
    (wheel,) = (ROOT / "dist").glob("ampc-*.whl")
    shutil.copy(wheel, wheel_directory)
    return wheel.name
