"""Takes the tensors out of nested batches and extras, and puts them back."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

# Everything about a nested value but its tensors: (kind, type, ...). It keys a cache if its leaves are hashable.
Structure = tuple[Any, ...]

_TENSOR: Structure = ("tensor", Tensor)


def flatten(value: Any, tensors: list[Tensor]) -> Structure:
    """Appends the value's tensors to `tensors`, and returns the rest. Objects of other kinds stay whole."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return _TENSOR
    kind = type(value)
    # Its constructor reads its tensors.
    if kind is PackedSequence:
        return ("plain", kind, value)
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
    return ("plain", kind, value)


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
