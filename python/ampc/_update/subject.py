"""An optimizer, as one trace sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampc._model import optim
from ampc._update.groups import form_of


@dataclass(frozen=True)
class Subject:
    """State belongs to a *holder*: a parameter, or a group to which the step writes, as in `group["step"] += 1`."""

    optimizer: Optimizer
    # Among the groups of all the step's optimizers, the index of its first.
    first_group: int
    # By name, all its parameters, and the names of those that get a gradient.
    parameters: dict[str, Tensor]
    trained: frozenset[str]
    device: torch.device
    # By a group's name, the keys that the step writes.
    written_keys: dict[str, frozenset[str]] = field(default_factory=dict)

    @property
    def groups(self) -> dict[str, optim.Group]:
        return {optim.group_name(at): group for at, group in enumerate(self.optimizer.param_groups, self.first_group)}

    @property
    def holders(self) -> list[str]:
        return [*self.parameters, *self.written_keys]

    def is_idle(self, holder: str) -> bool:
        return holder in self.parameters and holder not in self.trained

    def table_of(self, holder: str) -> dict[str, Any]:
        """The dict into which that holder's state goes."""
        return self.optimizer.state[self.parameters[holder]] if holder in self.parameters else self.groups[holder]

    def state_of(self, holder: str) -> dict[str, Any]:
        if holder in self.written_keys:
            return {key: value for key, value in self.groups[holder].items() if key in self.written_keys[holder]}
        state: dict[str, Any] = self.optimizer.state.get(self.parameters[holder], {})
        return state

    def settings_in(self, name: str, group: optim.Group) -> optim.Group:
        """What the step only reads."""
        written = self.written_keys.get(name, ())
        return {key: value for key, value in group.items() if key not in written}

    def forms(self) -> list[dict[str, Any]]:
        return [form_of(self.settings_in(name, group)) for name, group in self.groups.items()]

    def writing(self, keys: Iterable[tuple[str, str]]) -> "Subject":
        """With more keys that the step writes, each after its group's name."""
        written = dict(self.written_keys)
        for name, key in keys:
            written[name] = written.get(name, frozenset()) | {key}
        return replace(self, written_keys=written)
