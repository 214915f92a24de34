"""Splits a call's arguments into tensors, numbers and the rest, which is flat and hashable so that it can be a key."""

import math
import numbers as number_types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ampc import _torch_private
from ampc._lazy.placeholder import Placeholder

# In prefix order. `Tensor`, `int` and `float` mark an operand or a number, and a container's type precedes its length.
Tokens = tuple[Any, ...]

_PLAIN_TENSORS = frozenset({Placeholder, Tensor, nn.Parameter})
ATOMS = frozenset({type(None), bool, str, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format})


class UnrecordableError(Exception):
    """An argument that only PyTorch itself can handle. It holds the argument's type, or else the whole reason."""

    def reason(self, function: str) -> str:
        (cause,) = self.args
        return (
            cause
            if isinstance(cause, str)
            else f"ampc does not support a {cause.__name__} as an argument of {function}"
        )


def _is_plain_subclass(kind: type[Tensor]) -> bool:
    """As the subclasses of `nn.Parameter` are that only add attributes."""
    has_own_ops = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_unshaped = issubclass(kind, nn.UninitializedParameter | nn.UninitializedBuffer)
    return kind.__torch_function__ is _torch_private.tensors.NO_TORCH_FUNCTION and not has_own_ops and not is_unshaped


def encode(values: Iterable[Any], tokens: list[Any], tensors: list[Any], numbers: list[Any]) -> None:
    """Appends to the three lists."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TENSORS:
            tokens.append(Tensor)
            tensors.append(value)
        elif kind is int:
            tokens.append(int)
            numbers.append(value)
        elif kind in ATOMS:
            tokens.append(value)
        elif kind is float:
            # As keys, NaN differs from itself and -0.0 equals 0.0.
            if value == value and (value or math.copysign(1, value) > 0):
                tokens.append(float)
                numbers.append(value)
            else:
                tokens.append((float, value.hex()))
        elif kind is list or isinstance(value, tuple):
            tokens += list if kind is list else tuple, len(value)
            encode(value, tokens, tensors, numbers)
        elif kind is slice:
            tokens += slice, 3
            encode((value.start, value.stop, value.step), tokens, tensors, numbers)
        elif kind is complex:
            tokens += complex, 2
            encode((value.real, value.imag), tokens, tensors, numbers)
        elif kind is dict:
            tokens += dict, len(value), *value
            encode(value.values(), tokens, tensors, numbers)
        elif kind is type:
            tokens.append((type, value))
        elif isinstance(value, Tensor) and _is_plain_subclass(kind):
            tokens.append(Tensor)
            tensors.append(value)
        elif isinstance(value, number_types.Real):
            plain = int(value) if isinstance(value, number_types.Integral) else float(value)
            encode((plain,), tokens, tensors, numbers)
        else:
            raise UnrecordableError(kind)


def _next_value(tokens: Iterator[Any], tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    token = next(tokens)
    if token is Tensor:
        return next(tensors)
    if token is int or token is float:
        return next(numbers)
    if token is dict:
        keys = [next(tokens) for _ in range(next(tokens))]
        return {key: _next_value(tokens, tensors, numbers) for key in keys}
    if token is tuple or token is list or token is slice or token is complex:
        items = [_next_value(tokens, tensors, numbers) for _ in range(next(tokens))]
        return token(items) if token is tuple or token is list else token(*items)
    if type(token) is tuple:
        return float.fromhex(token[1]) if token[0] is float else token[1]
    return token


def decode(tokens: Tokens, tensors: Iterable[Any], numbers: Iterable[Any]) -> tuple[Any, dict[str, Any]]:
    """The positional and keyword arguments, from what `encode` made of that pair."""
    sources = iter(tokens), iter(tensors), iter(numbers)
    return _next_value(*sources), _next_value(*sources)


def tensors_within(value: Any) -> list[Tensor]:
    """Also those in arguments that `encode` refuses, but not a lazy module's, which have no memory yet."""
    if isinstance(value, Tensor):
        return [] if is_lazy(value) else [value]
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, tuple | list):
        return []
    return [tensor for item in value if type(item) not in (int, float) for tensor in tensors_within(item)]
