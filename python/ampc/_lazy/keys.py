"""Describes a call so that one look in a table finds the same call of an earlier recording.

This runs for every call of PyTorch, so it is written for speed. Unlike tokens, a key is never decoded.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ampc._lazy.arguments import ATOMS, encode
from ampc._lazy.placeholder import Placeholder
from ampc._lazy.tape import Tape

# As keys, True equals 1 and 1.0.
_BOOLEANS = object(), object()
_SELF_DESCRIBING = ATOMS - {bool} | {int}


def describe(
    values: Iterable[Any], key: list[Any], tensors: list[Tensor], tape: Tape, meet: Callable[[Tensor], Any]
) -> None:
    """Appends to both lists. `meet` binds a tensor that is no placeholder of the tape, and describes it."""
    for value in values:
        kind = type(value)
        if kind is Placeholder and value.ampc_tape is tape:
            slot = value.ampc_slot
            key += tape.metas[slot], slot
            tensors.append(value)
        elif kind in _SELF_DESCRIBING:
            key.append(value)
        elif kind is nn.Parameter or kind is Tensor or kind is Placeholder:
            key += meet(value)
            tensors.append(value)
        elif kind is bool:
            key.append(_BOOLEANS[value])
        elif kind is float:
            # As keys, NaN differs from itself and -0.0 equals 0.0.
            key += float, value if value and value == value else value.hex()
        elif kind is tuple or kind is list or isinstance(value, tuple):
            key += list if kind is list else tuple, len(value)
            describe(value, key, tensors, tape, meet)
        elif kind is slice:
            key.append(slice)
            describe((value.start, value.stop, value.step), key, tensors, tape, meet)
        elif kind is dict:
            key += dict, len(value), *value
            describe(value.values(), key, tensors, tape, meet)
        else:
            first = len(tensors)
            encode((value,), key, tensors, key)
            key += meet(value) if len(tensors) > first else ()
