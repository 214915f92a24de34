"""Undoes what a run of the user's Python does to a model's attributes and to the global generators."""

import contextlib
import random
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def _restoring_attributes(model: nn.Module) -> Iterator[None]:
    # A module that adds a hook or an item on its first call, and sets a flag to say so, must lose both.
    saved: list[tuple[Any, Any]] = [
        (value, value.copy())
        for module in model.modules()
        for value in (vars(module), *vars(module).values())
        if type(value) in (dict, OrderedDict, list, set)
    ]
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


@contextlib.contextmanager
def dry_run(model: nn.Module, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(_restoring_attributes(model))
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        undo.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            undo.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        yield
