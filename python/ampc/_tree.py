"""Takes the tensors out of nested batches and extras, and puts them back."""

import dataclasses
import enum
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ampc._errors import error_at_user_line

# Everything about a nested value but its tensors: (kind, type, ...). It is hashable, so it can key a cache.
Structure = tuple[Any, ...]

_PLAIN = (type(None), numbers.Real, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_TENSOR: Structure = ("tensor", Tensor)


def flatten(value: Any, tensors: list[Tensor]) -> Structure:
    """Appends the value's tensors to `tensors`, and returns the rest."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return _TENSOR
    kind = type(value)
    if kind is PackedSequence:
        raise error_at_user_line(
            "a PackedSequence cannot enter or leave compiled code, as its size depends on the data. "
            "Pass the padded tensor and the lengths, and pack and pad them within"
        )
    if isinstance(value, tuple | list):
        return ("sequence", kind, *[flatten(item, tensors) for item in value])
    if isinstance(value, float):
        # As text, NaN equals itself and -0.0 differs from 0.0.
        return ("float", kind, value.hex())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return ("dataclass", kind, *[(name, flatten(getattr(value, name), tensors)) for name in names])
    if isinstance(value, Mapping):
        return ("mapping", kind, *[(key, flatten(item, tensors)) for key, item in value.items()])
    if isinstance(value, _PLAIN) or callable(value):
        return ("plain", kind, value)
    raise error_at_user_line(
        f"a batch or its extras cannot hold a {kind.__module__}.{kind.__qualname__}; "
        "use tensors, numbers and strings, in tuples, lists, mappings or dataclasses"
    )


def tensor_paths(structure: Structure, root: str) -> list[str]:
    """How Python would spell each tensor, if the whole value were named `root`."""
    form, _, *parts = structure
    if form == "tensor":
        return [root]
    if form in ("plain", "float"):
        return []
    keyed = enumerate(parts) if form == "sequence" else parts
    steps = ((f".{key}" if form == "dataclass" else f"[{key!r}]", part) for key, part in keyed)
    return [path for step, part in steps for path in tensor_paths(part, root + step)]


def unflatten(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    form, kind, *parts = structure
    if form == "tensor":
        return next(tensors)
    if form == "plain":
        return parts[0]
    if form == "float":
        return float.fromhex(parts[0])
    if form == "sequence":
        items = [unflatten(part, tensors) for part in parts]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    fields = {key: unflatten(part, tensors) for key, part in parts}
    if form == "dataclass":
        return kind(**fields)
    return fields if kind is defaultdict else kind(fields)
