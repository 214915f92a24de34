"""Puts captured IR, an optimizer and the settings together as one module."""

from collections.abc import Iterable

from torch.optim import Optimizer

from ampc._model import optim
from ampc._settings import Settings

_VERSION = 2


def bare_module_text(lines: Iterable[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"module attributes {{amp.version = {_VERSION}}} {{\n{body}}}\n"


def module_text(lines: Iterable[str], optimizer: Optimizer, settings: Settings) -> str:
    groups = [optim.declaration(optimizer, index, group) for index, group in enumerate(optimizer.param_groups)]
    return bare_module_text((*groups, *settings.declarations(), *lines))
