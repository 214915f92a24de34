"""Lets threads share a compiled model."""

import contextlib
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ampc._capture.cache import MAX_TRACES
from ampc._region.region import Region
from ampc._torch_private.dynamo import tracing_lock


class SharedRegion:
    """Serves one thread at a time. Only a call that may have to trace waits for other regions, or for Dynamo."""

    def __init__(self, region: Region) -> None:
        self._region, self._lock = region, threading.RLock()
        self._traced: set[Hashable] = set()

    def __call__(self, *arguments: Any) -> Any:
        leaves = (leaf for each in arguments for leaf in (each if isinstance(each, list) else (each,)))
        key = torch.is_grad_enabled(), *((x.shape, x.requires_grad) if isinstance(x, Tensor) else x for x in leaves)
        with self._lock:
            with contextlib.nullcontext() if key in self._traced else tracing_lock():
                result = self._region(*arguments)
            # A region keeps only MAX_TRACES traces, so past that a known key may have to be traced again.
            if len(self._traced) >= MAX_TRACES and key not in self._traced:
                self._traced.clear()
            self._traced.add(key)
        return result
