"""Ops that join, cut and pad tensors."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from ampc._capture.ir.sizes import surely
from ampc._capture.ir.value import Operand, Value, concat, conform, inverse_permutation, select, splat
from ampc._capture.ops.table import RULES, rule


def pad(x: Value, dim: int, before: int, after: int, fill: float = 0) -> Value:
    """Negative amounts cut."""
    kept = x.shape[dim] + min(before, 0) + min(after, 0)
    if kept <= 0:
        return splat(x.graph, fill, x.resized(dim, x.shape[dim] + before + after), x.dtype)
    x = x.slice(dim, max(-before, 0), kept)
    head, tail = ([splat(x.graph, fill, x.resized(dim, size), x.dtype)] if size > 0 else [] for size in (before, after))
    return concat([*head, x, *tail], dim)


@rule("constant_pad_nd")
def _constant_pad(x: Value, amounts: Sequence[int], fill: float = 0) -> Value:
    for index in range(len(amounts) // 2):
        x = pad(x, x.rank - 1 - index, amounts[2 * index], amounts[2 * index + 1], fill)
    return x


@rule("cat")
def _join(tensors: Sequence[Value | None], dim: int = 0) -> Value:
    pieces = [piece for piece in tensors if piece is not None]
    return concat(pieces, pieces[0].axis(dim))


class _Chosen(NamedTuple):
    """As a `range`, whose numbers may vary."""

    start: int
    length: int
    step: int


def _choose(size: int, start: int | None, end: int | None, step: int) -> _Chosen:
    def clamped(bound: int) -> int:
        if surely(bound >= sys.maxsize):
            return size
        return max(bound + size, 0) if bound < 0 else min(bound, size)

    first, last = clamped(start or 0), size if end is None else clamped(end)
    return _Chosen(first, (last - first + step - 1) // step, step)


def _in_strides(x: Value, dim: int, chosen: _Chosen) -> Value:
    """Splits a dimension in two, so that the chosen positions are the first of the inner one."""
    covered = pad(x, dim, -chosen.start, chosen.start + chosen.length * chosen.step - x.shape[dim])
    return covered.reshape((*x.shape[:dim], chosen.length, chosen.step, *x.shape[dim + 1 :]))


def read_slice(x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    dim = x.axis(dim)
    chosen = _choose(x.shape[dim], start, end, step)
    if step == 1:
        return x.slice(dim, chosen.start, chosen.length)
    # Starting at a multiple of the step often saves the padding.
    phase = chosen.start % step
    strides = _in_strides(x, dim, chosen._replace(start=chosen.start - phase))
    return strides.slice(dim + 1, phase, 1).reshape(x.resized(dim, chosen.length))


@rule("slice_scatter")
def write_slice(
    x: Value, new: Value | None, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    if new is None:
        return x
    dim = x.axis(dim)
    size = x.shape[dim]
    chosen = _choose(size, start, end, step)
    new = new.to(x.dtype)
    if step > 1:
        strides = _in_strides(x, dim, chosen)
        merged = concat([new.reshape(strides.resized(dim + 1, 1)), strides.slice(dim + 1, 1, step - 1)], dim + 1)
        span = chosen.length * step
        new = merged.reshape(x.resized(dim, span)).slice(dim, 0, min(span, size - chosen.start))
    stop = chosen.start + new.shape[dim]
    head = [x.slice(dim, 0, chosen.start)] if chosen.start else []
    tail = [x.slice(dim, stop, size - stop)] if stop < size else []
    return concat([*head, new, *tail], dim)


@rule("select_scatter")
def write_position(x: Value, new: Value, dim: int, index: int) -> Value:
    return write_slice(x, new.reshape(x.resized(x.axis(dim), 1)), dim, index, index + 1 or None)


def _flat_matrices(x: Value, offset: int, first: int, second: int) -> tuple[Value, list[int], tuple[int, int, int]]:
    """The matrices flattened into a last dimension, the order that put them there, and the slice of the diagonal."""
    dims = x.axis(first), x.axis(second)
    order = [*(dim for dim in range(x.rank) if dim not in dims), *dims]
    x = x.permute(order)
    rows, columns = x.shape[-2:]
    start = offset if offset >= 0 else -offset * columns
    count = min(rows + min(offset, 0), columns - max(offset, 0))
    return x.reshape((*x.shape[:-2], rows * columns)), order, (start, start + count * (columns + 1), columns + 1)


def read_diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    flat, _, bounds = _flat_matrices(x, offset, first, second)
    return read_slice(flat, -1, *bounds)


@rule("diagonal_scatter")
def write_diagonal(x: Value, new: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    flat, order, bounds = _flat_matrices(x, offset, first, second)
    matrices = write_slice(flat, new, -1, *bounds).reshape([x.shape[dim] for dim in order])
    return matrices.permute(inverse_permutation(order))


@rule("repeat")
def _repeat(x: Value, times: Sequence[int]) -> Value:
    pairs = list(zip(times, (1,) * (len(times) - x.rank) + x.shape, strict=True))
    return x.reshape([n for _, size in pairs for n in (1, size)]).broadcast([n for pair in pairs for n in pair])


@rule("copy", "fill")
def _overwrite(x: Value, new: Operand, non_blocking: bool = False) -> Value:
    return conform(x.graph, new, x.shape, x.dtype)


RULES.update(
    zero=lambda x: _overwrite(x, 0),
    tril=lambda x, diagonal=0: select(x.positions(-1) <= x.positions(-2) + diagonal, x, 0),
    triu=lambda x, diagonal=0: select(x.positions(-1) >= x.positions(-2) + diagonal, x, 0),
)
