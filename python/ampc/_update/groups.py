"""The numbers in an optimizer's groups, and what the host computes from them before each step."""

import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ampc._model.optim import Group

# The index of a group, a key, and the indices into any tuples there.
Path = tuple[Any, ...]


def kind_of(value: Any) -> type | None:
    """`int` or `float`, if it is a number."""
    if type(value) in (float, int):
        return type(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int if isinstance(value, numbers.Integral) else float


def is_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point() and not value.requires_grad


def _form(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value), *map(_form, value)
    if value is None or type(value) in (bool, str):
        return value
    return (Tensor, value.shape) if is_scalar_tensor(value) else kind_of(value) or (object, id(value))


def form_of(group: Group) -> dict[str, Any]:
    """All but the values of its numbers. A rate is a float, even while it is written as 0 or 1."""
    forms = {key: _form(value) for key, value in group.items() if key != "params"}
    return forms | {"params": [*map(id, group["params"])]} | ({"lr": float} if forms.get("lr") is int else {})


def read(groups: Sequence[Group], path: Path) -> Any:
    value: Any = groups
    for key in path:
        value = value[key]
    return (kind_of(value) or float)(value)


class HostNumbers:
    """A list of calculations in Python's own arithmetic. Each is known by its position."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._steps: list[tuple[Callable[..., Any], tuple[int, ...]]] = []
        self._positions: dict[Hashable, int] = {}
        self._paths: dict[int, Path] = {}
        self._guards: dict[int, Any] = {}
        self.values: list[Any] = []

    def _add(self, key: Hashable, function: Callable[..., Any], operands: tuple[int, ...] = ()) -> int:
        if key not in self._positions:
            self.values.append(function(*(self.values[operand] for operand in operands)))
            self._positions[key] = len(self._steps)
            self._steps.append((function, operands))
        return self._positions[key]

    def setting(self, path: Path) -> int:
        position = self._add(path, lambda: read(self._groups, path))
        self._paths[position] = path
        return position

    def constant(self, number: float) -> int:
        return self._add(repr(number), lambda: number)

    def apply(self, function: Callable[..., Any], *operands: int) -> int:
        return self._add((function, operands), function, operands)

    def guard(self, position: int) -> Any:
        """The value, on which the trace depends from here on."""
        return self._guards.setdefault(position, self.values[position])

    def update(self, groups: Sequence[Group]) -> bool:
        """Computes the values for groups of the same form. Returns False, and changes nothing, if a guard fails."""
        self._groups = groups
        if all(read(groups, path) == self.values[position] for position, path in self._paths.items()):
            return True
        values: list[Any] = []
        try:
            for function, operands in self._steps:
                values.append(function(*(values[operand] for operand in operands)))
        except (ArithmeticError, TypeError, ValueError):
            return False
        if complex in map(type, values) or any(values[at] != value for at, value in self._guards.items()):
            return False
        self.values = values
        return True
