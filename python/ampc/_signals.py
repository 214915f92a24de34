"""Keeps Python's signal handlers out of work that must not be left half done."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from types import FrameType

# Ctrl-C, and what job schedulers send before they end a run.
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class DeferredSignals:
    """Their handlers run when the block ends. One that raised within a C callback would lose its exception."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._arrived: dict[int, FrameType | None] = {}
        if threading.current_thread() is threading.main_thread():
            # The public wrappers take ten times as long, which shows in a small step.
            for number in _STOPPING:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._arrived.__setitem__)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._arrived.items():
            self._handlers[number](number, frame)
