"""What an optimizer keeps for one parameter, and the moments of the IR that hold it."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampc._capture.ir import text
from ampc._model.inventory import ESCAPES
from ampc._update.groups import kind_of
from ampc._update.integers import STATE_BITS
from ampc._update.surroundings import is_constant

# The compiler has its own uses for these, after a parameter's name.
_RESERVED = ("half", "accumulated", "gradient", "started")


@dataclass(frozen=True)
class Moment:
    """A tensor, or a Python number: an `int` as an i64, and a `float` as the i64 of its bits."""

    kind: type
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def type(self) -> str:
        return text.tensor_type(self.shape, self.dtype)

    def name(self, parameter: str, key: str) -> str:
        suffix = f".{self.kind.__name__}" if self.kind is not Tensor or key in _RESERVED else ""
        return f"{parameter}:{key.translate(ESCAPES)}{suffix}"


@dataclass(frozen=True)
class Constant:
    """A flag, a string or None, which the rule takes as it is."""

    value: Any


# None stands for what no program can hold.
Layout = dict[str, Moment | Constant | None]
_NUMBERS = {int: Moment(int, (), torch.int64), float: Moment(float, (), torch.int64)}


def is_large_integer(value: Any) -> bool:
    """Whether it is a real one, and beyond the size that a trace counts on."""
    return issubclass(type(value), numbers.Integral) and int(value).bit_length() > STATE_BITS


def _entry(value: Any) -> Moment | Constant | None:
    if isinstance(value, Tensor):
        fits = value.dtype in text.ELEMENTS and value.layout == torch.strided and value.numel() > 0
        return Moment(Tensor, tuple(value.shape), value.dtype) if fits else None
    if kind := kind_of(value):
        return None if is_large_integer(value) else _NUMBERS[kind]
    return Constant(value) if is_constant(value) else None


def layout_of(state: Mapping[Any, Any]) -> Layout:
    return {key: _entry(value) if type(key) is str else None for key, value in state.items()}


def moments_in(layout: Layout) -> list[tuple[str, Moment]]:
    return [(key, entry) for key, entry in layout.items() if isinstance(entry, Moment)]
