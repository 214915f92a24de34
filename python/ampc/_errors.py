"""The package's error, and the user's source line to blame for it."""

import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

_FRAMEWORKS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")
_STANDARD = f"{sysconfig.get_path('stdlib')}/"
ASSERTION_MESSAGE = "an assert on a tensor failed"
VALIDATION_MESSAGE = "an argument is outside its valid range"
_PLACE = re.compile(r"^.*?:\d+: | \(reached from .*\)$")


class Error(RuntimeError):
    """Anything that ampc refuses or fails to do. The message names the cause."""

    __module__ = "ampc"


class FailedAssertionError(Error, AssertionError):
    """An `assert` of the user's that the compiled code has checked."""


class FailedValidationError(FailedAssertionError, ValueError):
    """PyTorch's check of an argument, as of a distribution's, that the compiled code has made."""


class BudgetError(Error):
    """A memory budget that cannot be met. To leave the code to PyTorch would take more memory still."""


class FallbackWarning(UserWarning):
    """Part of a model or of a step runs in PyTorch, and not in ampc."""

    __module__ = "ampc"


class OverflowWarning(UserWarning):
    """An op was widened because it failed in 16 bits, or training has stalled."""

    __module__ = "ampc"


class UnsupportedError(Exception):
    """Raised by an op's rule for a form of the op that it does not cover. The tracer adds the op and the line."""


def frames() -> Iterator[FrameType]:
    """The call stack, innermost frame first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_standard(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen ")) and not is_installed(file)


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def is_users(file: str) -> bool:
    """Whether the file lies outside Python's library, PyTorch and ampc."""
    return not file.startswith(_FRAMEWORKS) and not _is_standard(file)


def _user_lines() -> Iterator[tuple[str, int]]:
    for frame in frames():
        code = frame.f_code
        is_dataclass = (code.co_filename, code.co_name) == ("<string>", "__init__")
        if is_users(code.co_filename) and not is_dataclass:
            yield code.co_filename, frame.f_lineno


def user_line() -> tuple[str, int]:
    """The file and line of the innermost frame outside Python's library, PyTorch and ampc."""
    return next(_user_lines(), ("<unknown>", 0))


def own_line() -> tuple[str, int]:
    """As `user_line`, but also outside installed packages, if any frame is."""
    return next((place for place in _user_lines() if not is_installed(place[0])), None) or user_line()


def error_at_user_line(message: str) -> Error:
    """If that line is in an installed package, the error also names the line of the user's own that led there."""
    innermost, own = user_line(), own_line()
    origin = "" if own == innermost else f" (reached from {own[0]}:{own[1]})"
    return Error(f"{innermost[0]}:{innermost[1]}: {message}{origin}")


def without_place(error: Error) -> str:
    """The message that `error_at_user_line` was given."""
    return _PLACE.sub("", str(error))


def as_assertion(fault: Error) -> Error:
    """The fault, with the type that an `except` of the user's would expect of it."""
    if VALIDATION_MESSAGE in str(fault):
        return FailedValidationError(str(fault))
    return FailedAssertionError(str(fault)) if ASSERTION_MESSAGE in str(fault) else fault
