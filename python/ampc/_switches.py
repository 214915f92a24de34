"""Temporary changes to settings that all threads share."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch


class CountedSwitch:
    """Holds a change while any thread is within this context manager, which may also be nested.

    Saving and restoring in each block would not do: of two blocks that overlap, the second saves the changed value,
    and restores it last. So here the first to come enters `change()`, and the last to go leaves it. All who change
    one setting must share one instance.
    """

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._change = change
        self._held: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._held = self._change()
                self._held.__enter__()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._held.__exit__(None, None, None)


@contextlib.contextmanager
def _fast_attention_off() -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextlib.contextmanager
def _collector_off() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def without(backend: Any) -> CountedSwitch:
    """Turns one of `torch.backends` off."""

    @contextlib.contextmanager
    def change() -> Iterator[None]:
        before, backend.enabled = backend.enabled, False
        try:
            yield
        finally:
            backend.enabled = before

    return CountedSwitch(change)


# Its recurrent layers draw their own dropout masks, and have neither a second derivative nor a gradient in evaluation.
WITHOUT_CUDNN = without(torch.backends.cudnn)
# In evaluation, PyTorch's transformer layers would call fused f32 kernels that have no decomposition.
WITHOUT_FAST_ATTENTION = CountedSwitch(_fast_attention_off)
# For watching the user's Python. The finalizer of any garbage would look like a part of it, and could be cut short.
WITHOUT_COLLECTOR = CountedSwitch(_collector_off)
