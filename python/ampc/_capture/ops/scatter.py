"""Ops that write at positions that a tensor gives."""

import math
from collections.abc import Sequence

import torch

from ampc._capture.ir.value import (
    Operand,
    Value,
    arithmetic,
    concat,
    conform,
    emit,
    inverse_permutation,
    iota,
    select,
    splat,
    with_gradient,
)
from ampc._capture.ops.indexing import Indexed, crop, gather, spread
from ampc._capture.ops.order import first_in_order, scan
from ampc._capture.ops.table import rule
from ampc._errors import UnsupportedError

# Sums are f32, which holds every integer below this.
_EXACT = 2**24


def _zeros(like: Value) -> Value:
    return splat(like.graph, 0, like.shape, torch.float32)


def _add_within(x: Value, dim: int, indices: Value, updates: Value) -> Value:
    """The indices may stop short in the other dimensions."""
    short = next((axis for axis in range(x.rank) if axis != dim and indices.shape[axis] != x.shape[axis]), None)
    if short is None:
        body = f"amp.scatter_add {x}, {indices}, {updates} dim {dim} : {x.type}, {indices.type}, {updates.type}"
        return emit(body, [x, indices, updates], x.shape, x.dtype)
    reach = indices.shape[short]
    reached = _add_within(x.slice(short, 0, reach), dim, indices, updates)
    return concat([reached, x.slice(short, reach, x.shape[short] - reach)], short)


@rule("scatter_add")
def _scatter_add(x: Value, dim: int, indices: Value, updates: Operand) -> Value:
    x, indices = x.reshape(x.shape or [1]), indices.reshape(indices.shape or [1])
    if isinstance(updates, Value) and updates.rank:
        updates = crop(updates, indices.shape)
    updates, dim = conform(x.graph, updates, indices.shape, torch.float32), x.axis(dim)
    if x.dtype.is_floating_point:
        return _add_within(x, dim, indices, updates)
    magnitudes = _add_within(_zeros(x), dim, indices, abs(updates))
    (magnitudes < _EXACT).require("ampc scatters sums of integers only while they stay below 2^24")
    return x + _add_within(_zeros(x), dim, indices, updates).to(torch.int64)


def _is_last(indices: Value, dim: int) -> Value:
    """Whether no later index along `dim` names the same position."""
    size = indices.shape[dim]
    end = splat(indices.graph, True, indices.resized(dim, 1), torch.bool)
    if size == 1:
        return end
    if indices.known is not None and bool(indices.known.sort(dim).values.diff(dim=dim).all()):
        return end.broadcast(indices.shape)
    # The sort is stable, so the last of a run is the last in the index too.
    runs, order = first_in_order(indices, dim)
    ends_run = concat([runs.slice(dim, 0, size - 1).ne(runs.slice(dim, 1, size - 1)), end], dim)
    return _scatter_add(_zeros(indices), dim, order, ends_run) > 0


def _written(x: Value, dim: int, indices: Value) -> Value:
    return _scatter_add(_zeros(x), dim, indices, 1.0) > 0


def _overwrite(x: Value, dim: int, indices: Value, new: Value, is_last: Value) -> Value:
    """Of several elements for one position the last stays, but each gets the gradient, as in PyTorch on the CPU."""
    if x.dtype.is_floating_point:
        updates = select(is_last, new, with_gradient(_zeros(new), new))
        return select(_written(x, dim, indices), _scatter_add(_zeros(x), dim, indices, updates), x)
    # An integer may have more digits than a sum, so this scatters where to find it.
    if indices.shape[dim] >= _EXACT or x.resized(dim, 1) != indices.resized(dim, 1):
        raise UnsupportedError("for integers, with so long or so narrow an index")
    sources = _scatter_add(_zeros(x), dim, indices, select(is_last, indices.positions(dim), 0)).to(torch.int64)
    return select(_written(x, dim, indices), gather(new, dim, sources), x)


@rule("scatter")
def _scatter(x: Value, dim: int, indices: Value, new: Operand, reduce: str | None = None) -> Value:
    if reduce == "add":
        return _scatter_add(x, dim, indices, new)
    if reduce is not None:
        raise UnsupportedError(f"with reduce={reduce!r}")
    x, indices = x.reshape(x.shape or [1]), indices.reshape(indices.shape or [1])
    dim = x.axis(dim)
    if not isinstance(new, Value) or new.count == 1:
        new = conform(x.graph, new.reshape([]) if isinstance(new, Value) else new, (), x.dtype)
        return select(_written(x, dim, indices), new, x)
    return _overwrite(x, dim, indices, crop(new, indices.shape), _is_last(indices, dim))


def _scatter_extreme(combiner: str, x: Value, dim: int, indices: Value, new: Value, keep: Value) -> Value:
    """Compares every update with every position. That square is fused away, but the work remains."""
    if x.resized(dim, 1) != indices.resized(dim, 1):
        raise UnsupportedError("with an index that is smaller than the tensor in another dimension")
    shape = x.swap(dim, -1).shape
    x, indices, new, keep = (value.swap(dim, -1) for value in (x, indices, new, keep))
    indices, new = (value.reshape((*value.shape[:-1], 1, value.shape[-1])) for value in (indices, new))
    limit = math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).max
    never = -limit if combiner == "max" else limit
    offers = select(indices.eq(iota(x.graph, (x.shape[-1], 1), 0)), new, never)
    extremes = concat([select(keep, x, never).reshape((*x.shape, 1)), offers], x.rank).reduce(combiner, [-1])
    return extremes.reshape(shape).swap(dim, -1)


def _share_of_ties(extremes: Value, x: Value, dim: int, indices: Value, new: Value, keep: Value) -> Value:
    """Has PyTorch's gradient, which counts an equal element of `x` among the ties even where it is left out."""
    stays, wins = x.eq(extremes), new.eq(gather(extremes, dim, indices))
    sums = _scatter_add(select(keep & stays, x, 0), dim, indices, select(wins, new, 0))
    return sums / arithmetic("max", _scatter_add(stays.to(torch.float32), dim, indices, wins), 1)


@rule("scatter_reduce")
def _scatter_reduce(x: Value, dim: int, indices: Value, new: Value, reduce: str, include_self: bool = True) -> Value:
    x, indices, new = (value.reshape(value.shape or [1]) for value in (x, indices, new))
    dim, hits = x.axis(dim), _scatter_add(_zeros(x), dim, indices, 1.0)
    keep = hits.eq(0) | include_self
    if reduce in ("amax", "amin"):
        ((indices >= 0) & (indices < x.shape[dim])).require("an index of scatter_reduce is out of range")
        new = crop(new, indices.shape)
        extremes = _scatter_extreme(reduce[1:], x.detach(), dim, indices, new.detach(), keep)
        if not (x.differentiable or new.differentiable):
            return extremes
        return with_gradient(extremes, _share_of_ties(extremes, x, dim, indices, new, keep))
    if reduce == "prod" or (reduce == "mean" and not x.dtype.is_floating_point):
        raise UnsupportedError(f"with reduce={reduce!r}")
    sums = _scatter_add(select(keep, x, 0), dim, indices, new)
    return sums if reduce == "sum" else sums / (hits + keep)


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
        is_last = _is_last(indexed.rows.reshape([indexed.rows.count]), 0).reshape([indexed.rows.count, 1])
        table = _overwrite(indexed.table, 0, rows, updates.reshape(rows.shape), is_last)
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
