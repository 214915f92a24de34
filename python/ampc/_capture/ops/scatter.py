"""Ops that write at positions that a tensor gives."""

import math
from collections.abc import Sequence

import torch

from ampc._capture.ir import text
from ampc._capture.ir.value import (
    Operand,
    Value,
    arithmetic,
    concat,
    conform,
    emit,
    inverse_permutation,
    select,
    splat,
    with_gradient,
)
from ampc._capture.ops.indexing import Indexed, crop, gather, spread
from ampc._capture.ops.order import scan
from ampc._capture.ops.table import rule

_KINDS = {"sum": "sum", "mean": "sum", "prod": "product", "amax": "max", "amin": "min"}


def _zeros(like: Value) -> Value:
    return splat(like.graph, 0, like.shape, torch.float32)


def _combine(kind: str, x: Value, dim: int, indices: Value, updates: Operand, exclude_base: bool = False) -> Value:
    """The indices may stop short in the other dimensions, and of the updates."""
    x, indices = x.reshape(x.shape or [1]), indices.reshape(indices.shape or [1])
    x, dim = x.to(torch.int32) if x.dtype == torch.bool else x, x.axis(dim)
    short = next((axis for axis in range(x.rank) if axis != dim and indices.shape[axis] != x.shape[axis]), None)
    if short is not None:
        reach = indices.shape[short]
        reached = _combine(kind, x.slice(short, 0, reach), dim, indices, updates, exclude_base)
        return concat([reached, x.slice(short, reach, x.shape[short] - reach)], short)
    if isinstance(updates, Value) and updates.rank:
        updates = crop(updates, indices.shape)
    updates = conform(x.graph, updates, indices.shape, x.dtype)
    is_plain_sum = kind == "sum" and x.dtype.is_floating_point and not exclude_base
    op = "amp.scatter_add" if is_plain_sum else f"amp.scatter_reduce {kind}"
    settings = f"dim {dim}{text.attributes({'exclude_base': exclude_base})}"
    body = f"{op} {x}, {indices}, {updates} {settings} : {x.type}, {indices.type}, {updates.type}"
    return emit(body, [x, indices, updates], x.shape, x.dtype)


@rule("scatter_add")
def _scatter_add(x: Value, dim: int, indices: Value, updates: Operand) -> Value:
    return _combine("sum", x, dim, indices, updates)


def _is_last(indices: Value, dim: int, size: int) -> Value:
    """Whether no later index along `dim` names the same one of `size` positions."""
    known = indices.known
    if indices.shape[dim] == 1 or (known is not None and bool(known.sort(dim).values.diff(dim=dim).all())):
        return splat(indices.graph, True, indices.shape, torch.bool)
    first = splat(indices.graph, 0, indices.resized(dim, size), torch.int64)
    last = _combine("max", first, dim, indices, indices.positions(dim))
    return gather(last, dim, indices).eq(indices.positions(dim))


def _written(x: Value, dim: int, indices: Value) -> Value:
    return _scatter_add(_zeros(x), dim, indices, 1.0) > 0


def _overwrite(x: Value, dim: int, indices: Value, new: Value, is_last: Value) -> Value:
    """Of several elements for one position the last stays, but each gets the gradient, as in PyTorch on the CPU."""
    if x.dtype.is_floating_point:
        updates = select(is_last, new, with_gradient(_zeros(new), new))
        return select(_written(x, dim, indices), _scatter_add(_zeros(x), dim, indices, updates), x)
    return _combine("sum", x, dim, indices, select(is_last, new, 0), exclude_base=True)


@rule("scatter")
def _scatter(x: Value, dim: int, indices: Value, new: Operand, reduce: str | None = None) -> Value:
    if reduce is not None:
        return _combine("sum" if reduce == "add" else "product", x, dim, indices, new)
    x, indices = x.reshape(x.shape or [1]), indices.reshape(indices.shape or [1])
    dim = x.axis(dim)
    if not isinstance(new, Value) or new.count == 1:
        new = conform(x.graph, new.reshape([]) if isinstance(new, Value) else new, (), x.dtype)
        return select(_written(x, dim, indices), new, x)
    return _overwrite(x, dim, indices, crop(new, indices.shape), _is_last(indices, dim, x.shape[dim]))


@rule("scatter_reduce")
def _scatter_reduce(x: Value, dim: int, indices: Value, new: Value, reduce: str, include_self: bool = True) -> Value:
    # PyTorch also takes the names `max` and `min`.
    combined = _combine(_KINDS.get(reduce, reduce), x, dim, indices, new, not include_self)
    if reduce != "mean":
        return combined
    counts = _combine("sum", splat(x.graph, 1, x.shape, combined.dtype), dim, indices, 1, not include_self)
    return arithmetic("div" if x.dtype.is_floating_point else "floor_div", combined, counts)


@rule("index_reduce")
def _index_reduce(x: Value, dim: int, indices: Value, new: Value, reduce: str, include_self: bool = True) -> Value:
    x = x.reshape(x.shape or [1])
    rows = spread(indices, x, x.axis(dim))
    return _scatter_reduce(x, dim, rows, new.reshape(rows.shape), reduce, include_self)


@rule("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = select(mask, x, x).shape
    chosen = mask.broadcast(shape).reshape([math.prod(shape)])
    taken = gather(source.reshape([source.count]), 0, select(chosen, scan("sum", chosen, 0) - 1, 0))
    return select(mask, taken.reshape(shape), x)


@rule("index_put", "_unsafe_index_put")
def _index_put(x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False) -> Value:
    indexed = Indexed(x, indices)
    rows = spread(indexed.rows, indexed.table, 0)
    shape = tuple(indexed.picked_shape[dim] for dim in indexed.result_order)
    # PyTorch lets the values have more dimensions than the place they go to, if those are of size one.
    new = new.reshape(new.shape[max(new.rank - len(shape), 0) :])
    updates = conform(x.graph, new, shape, x.dtype).permute(inverse_permutation(indexed.result_order))
    if accumulate:
        table = _scatter_add(indexed.table, 0, rows, updates.reshape(rows.shape))
    elif new.count == 1 and not new.differentiable:
        table = _scatter(indexed.table, 0, rows, new)
    else:
        is_last = _is_last(indexed.rows.reshape([indexed.rows.count]), 0, indexed.table.shape[0])
        table = _overwrite(indexed.table, 0, rows, updates.reshape(rows.shape), is_last.reshape([is_last.count, 1]))
    return table.reshape(indexed.permuted.shape).permute(inverse_permutation(indexed.order))


@rule("index_fill")
def _index_fill(x: Value, dim: int, indices: Value, new: Operand) -> Value:
    """Unlike in `index_put`, a position that is named twice counts once in the gradient."""
    x = x.reshape(x.shape or [1])
    dim = x.axis(dim)
    line = splat(x.graph, 0, [x.shape[dim]], torch.float32)
    chosen = _written(line, 0, Indexed(line, [indices.reshape([indices.count])]).rows)
    along = chosen.reshape([x.shape[dim], *[1] * (x.rank - 1 - dim)])
    return select(along, conform(x.graph, new, (), x.dtype), x)
