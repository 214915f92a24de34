"""Ops whose result shares memory with their operand: how to read one, and how to write through one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ampc._capture.ir.pairs import join_parts, split_parts
from ampc._capture.ir.text import Shape
from ampc._capture.ir.value import Value, inverse_permutation
from ampc._capture.ops.structure import read_diagonal, read_slice, write_diagonal, write_position, write_slice
from ampc._capture.ops.windows import sliding_windows
from ampc._errors import UnsupportedError


@dataclass(frozen=True)
class View:
    # (source, the view's shape, *the op's other arguments) to the view's elements
    read: Callable[..., Value]
    # (source, the view's new elements, *the op's other arguments) to the source's new elements
    write: Callable[..., Value]


def _unpermute(x: Value, new: Value, order: Sequence[int]) -> Value:
    return new.permute(inverse_permutation([x.axis(dim) for dim in order]))


def _read_position(x: Value, shape: Shape, dim: int, index: int) -> Value:
    return x.slice(x.axis(dim), index + x.shape[dim] if index < 0 else index, 1).reshape(shape)


def _unexpand(x: Value, new: Value, *_: object, **__: object) -> Value:
    if new.count != x.count:
        raise UnsupportedError("on an expanded tensor")
    return new.reshape(x.shape)


def _read_only(x: Value, new: Value, *_: object) -> Value:
    raise UnsupportedError("on overlapping windows")


def _conjugate(pairs: Value) -> Value:
    real, imag = split_parts(pairs)
    return join_parts(real, -imag)


def of_each_part(view: View) -> View:
    """The same view of a complex tensor."""

    def read(x: Value, *args: Any, **options: Any) -> Value:
        return join_parts(*(view.read(part, *args, **options) for part in split_parts(x)))

    def write(x: Value, new: Value, *args: Any, **options: Any) -> Value:
        pairs = zip(split_parts(x), split_parts(new), strict=True)
        return join_parts(*(view.write(old, part, *args, **options) for old, part in pairs))

    return View(read, write)


# These see both parts of a complex tensor. A value holds the elements as ops read them, whatever the conjugate bit.
PAIR_VIEWS = {
    **dict.fromkeys(("view_as_real", "view_as_complex"), View(lambda x, _: x, lambda _, new: new)),
    "_conj": View(lambda x, _: _conjugate(x), lambda _, new: _conjugate(new)),
}
_RESHAPE = View(lambda x, shape, *_: x.reshape(shape), lambda x, new, *_: new.reshape(x.shape))

VIEWS = {
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"), _RESHAPE),
    "t": View(lambda x, _: x.swap(0, -1), lambda _, new: new.swap(0, -1)),
    "transpose": View(lambda x, _, a, b: x.swap(a, b), lambda _, new, a, b: new.swap(a, b)),
    "permute": View(lambda x, _, order: x.permute([x.axis(dim) for dim in order]), _unpermute),
    "expand": View(lambda x, shape, *_, **__: x.broadcast(shape), _unexpand),
    "slice": View(lambda x, _, *bounds: read_slice(x, *bounds), write_slice),
    "select": View(_read_position, write_position),
    "diagonal": View(lambda x, _, *which: read_diagonal(x, *which), write_diagonal),
    "unfold": View(sliding_windows, _read_only),
    "_neg_view": View(lambda x, _: -x, lambda _, new: -new),
    **PAIR_VIEWS,
}
