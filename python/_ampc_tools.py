"""The wheel's console scripts. They live outside the package so that they start without importing PyTorch."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _run(name: str) -> NoReturn:
    # Python ignores SIGPIPE, and a tool that inherited that would complain at the head of a closed pipe.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "ampc" / "bin" / name, [name, *sys.argv[1:]])


def amp_opt() -> NoReturn:
    _run("amp-opt")


def amp_translate() -> NoReturn:
    _run("amp-translate")


def amp_run() -> NoReturn:
    _run("amp-run")
