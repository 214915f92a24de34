"""Ops that read at positions that a tensor gives."""

import math
from collections.abc import Sequence

import torch

from ampc._capture.ir import text
from ampc._capture.ir.constants import constant, range_start
from ampc._capture.ir.sizes import is_symbolic
from ampc._capture.ir.value import Value, broadcast_shape, emit, select
from ampc._capture.ops.table import rule
from ampc._errors import UnsupportedError


def crop(x: Value, shape: Sequence[int], but: int | None = None) -> Value:
    for dim, size in enumerate(shape):
        x = x if dim == but else x.slice(dim, 0, size)
    return x


@rule("gather")
def gather(x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    x, indices = x.reshape(x.shape or [1]), indices.reshape(indices.shape or [1])
    dim = x.axis(dim)
    x = crop(x, indices.shape, but=dim)
    body = f"amp.gather {x}, {indices} dim {dim} : {x.type}, {indices.type} -> {{type}}"
    return emit(body, [x, indices], indices.shape, x.dtype)


def spread(indices: Value, x: Value, dim: int) -> Value:
    """A list of positions along `dim`, repeated along the other dimensions of `x`."""
    column = indices.reshape([indices.count if axis == dim else 1 for axis in range(x.rank)])
    return column.broadcast(x.resized(dim, indices.count))


@rule("index_select")
def take(x: Value, dim: int, indices: Value) -> Value:
    x = x.reshape(x.shape or [1])
    dim = x.axis(dim)
    start = None if indices.known is None else range_start(indices.known)
    if start is not None and 0 <= start <= x.shape[dim] - indices.count:
        return x.slice(dim, start, indices.count)
    return gather(x, dim, spread(indices, x, dim))


@rule("embedding")
def _embedding(
    table: Value, tokens: Value, padding: int = -1, scale_by_frequency: bool = False, sparse: bool = False
) -> Value:
    """`_capture/layers.py` has dealt with `scale_by_frequency`."""
    if sparse and table.graph.hands_out_gradients:
        raise UnsupportedError("with sparse gradients")
    rows = take(table, 0, tokens)
    return rows if padding < 0 else select(tokens.reshape([tokens.count, 1]).eq(padding), rows.detach(), rows)


@rule("flip")
def _flip(x: Value, dims: Sequence[int]) -> Value:
    if not x.rank or not dims:
        return x
    return emit(f"amp.reverse {x} {text.integers(sorted(map(x.axis, dims)))} : {{type}}", [x], x.shape, x.dtype)


class Indexed:
    """`x[indices]` as a choice of rows, once the indexed dimensions have been merged into the first."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        rest = [dim for dim in range(x.rank) if dim not in given]
        self.order = [*given, *rest]
        self.permuted = x.permute(self.order)
        self.table = self.permuted.reshape([math.prod(x.shape[d] for d in given), math.prod(x.shape[d] for d in rest)])
        wrapped = [self._wrap(index, x.shape[dim], check=len(given) > 1) for dim, index in given.items()]
        self.rows = wrapped[0]
        for dim, index in zip(list(given)[1:], wrapped[1:], strict=True):
            self.rows = self.rows.to(torch.int64) * x.shape[dim] + index
        picked = broadcast_shape(index.shape for index in wrapped)
        self.picked_shape = (*picked, *(x.shape[dim] for dim in rest))
        # Adjacent indices leave their dimensions in place; separated ones move them to the front.
        lead = min(given) if max(given) - min(given) < len(given) else 0
        dims = list(range(len(self.picked_shape)))
        self.result_order = dims[len(picked) :][:lead] + dims[: len(picked)] + dims[len(picked) :][lead:]

    @staticmethod
    def _wrap(index: Value, size: int, check: bool) -> Value:
        if (
            index.known is not None
            and not is_symbolic(size)
            and -size <= int(index.known.min())
            and int(index.known.max()) < size
        ):
            return constant(index.graph, index.known % size)
        if check:
            which = "its dimension" if is_symbolic(size) else f"a dimension of size {size}"
            ((index >= -size) & (index < size)).require(f"an index is out of range for {which}")
        return select(index < 0, index + size, index)


@rule("index", "_unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    indexed = Indexed(x, indices)
    return take(indexed.table, 0, indexed.rows).reshape(indexed.picked_shape).permute(indexed.result_order)
