"""Puts captured IR, the optimizers and the settings together as one module."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from ampc._model import optim
from ampc._settings import Settings

if TYPE_CHECKING:
    from ampc._update.rule import Rule

_VERSION = 2


def bare_module_text(lines: Iterable[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"module attributes {{amp.version = {_VERSION}}} {{\n{body}}}\n"


def module_text(
    lines: Iterable[str], optimizers: Iterable[Optimizer], rules: "Iterable[Rule]", settings: Settings
) -> str:
    """`rules` are those of the optimizers that have no built-in one."""
    groups = enumerate(optim.groups_of(optimizers))
    built_in = [optim.declaration(owner, index, group) for index, (owner, group) in groups if optim.is_built_in(owner)]
    traced = [line for rule in rules for line in rule.lines()]
    return bare_module_text((*built_in, *settings.declarations(), *lines, *traced))
