"""Keeps Python's signal handlers out of work that must not be left half done."""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]

# Ctrl-C, and what job schedulers send before they end a run.
_STOPPING = (signal.SIGINT.value, signal.SIGTERM.value, signal.SIGUSR1.value)
_sigaction = ctypes.PyDLL(None).sigaction
# Room for any platform's `struct sigaction`, which is only handed back.
_Action = ctypes.c_uint64 * 32


def _set_python_handler(number: int, handler: _Handler) -> None:
    """`signal.signal` also installs Python's C handler, over any such as faulthandler's. This puts that one back."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        # The public wrappers take ten times as long, which shows in a small step.
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


class _Arrivals(dict[int, FrameType | None]):
    """A handler that only notes the signal. It runs no Python, so no other handler can interrupt it."""

    __call__ = dict.__setitem__


class DeferredSignals:
    """Their handlers run when the block ends. One that raised within a C callback would lose its exception."""

    def __enter__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._arrived = _Arrivals()
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in _STOPPING:
                # An enclosing block may hold the signal back already.
                if callable(handler := _signal.getsignal(number)) and type(handler) is not _Arrivals:
                    self._handlers[number] = handler
                    _set_python_handler(number, self._arrived)
        except BaseException:
            # The handler of a signal that was not yet held back has raised.
            self.__exit__()
            raise

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            # A handler that the block itself has set stays.
            if _signal.getsignal(number) is self._arrived:
                _set_python_handler(number, handler)

    def __exit__(self, *_: object) -> None:
        try:
            self._restore_handlers()
        except BaseException:
            # A handler that was already back has raised.
            self._restore_handlers()
            raise
        finally:
            if self._arrived:
                self._deliver()

    def _deliver(self) -> None:
        """Runs the handlers in order of arrival, each even if an earlier one raises."""
        with contextlib.ExitStack() as calls:
            for number, frame in reversed(self._arrived.items()):
                calls.callback(self._handlers[number], number, frame)
