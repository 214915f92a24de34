"""Lists that change when a module does. They are made in every step, so they are terse."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import nn

from ampc._torch_private import global_module_hooks, module_hooks, module_members


def behaviour_marks(modules: Iterable[nn.Module]) -> list[Any]:
    """The modes and hooks. No two hooks ever have the same key."""
    marks: list[Any] = [*chain(*global_module_hooks())]
    for module in modules:
        marks.append(module.training)
        if any(hooks := module_hooks(module)):
            marks.append([*chain(*hooks)])
    return marks


def module_marks(modules: list[nn.Module]) -> list[Any]:
    """Those, and the identities of the submodules, parameters and buffers."""
    marks = behaviour_marks(modules)
    for module in modules:
        for members in module_members(module):
            marks += map(id, members.values())
    return marks


class ModuleWatch:
    """Notices a change to the modules that a trace called outside its model."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._marks = modules, module_marks(modules)

    def is_current(self) -> bool:
        return not self._modules or self._marks == module_marks(self._modules)
