"""Ops whose result at one position depends on the order along a whole dimension."""

import torch

from ampc._capture.ir import text
from ampc._capture.ir.value import Value, common_dtype, conform, emit, select, with_gradient
from ampc._capture.ops.indexing import gather
from ampc._capture.ops.table import RULES, rule


def _first_in_order(x: Value, dim: int, count: int | None = None, descending: bool = False) -> tuple[Value, Value]:
    x = x.reshape(x.shape or [1])
    x, dim = x.to(torch.int32) if x.dtype == torch.bool else x, x.axis(dim)
    shape = x.shape if count is None else x.resized(dim, count)
    rest = f"{x} dim {dim}{text.attributes({'descending': descending})} : {x.type} -> {{type}}"
    positions = emit(f"amp.argsort {rest}", [x], shape, torch.int64)
    if not x.dtype.is_floating_point:
        return gather(x, dim, positions), positions
    return emit(f"amp.sort {rest}", [x], shape, x.dtype), positions


@rule("sort")
def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Value, Value]:
    return _first_in_order(x, dim, None, descending)


@rule("topk")
def _top(x: Value, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> tuple[Value, Value]:
    return _first_in_order(x, dim, count, largest)


@rule("kthvalue")
def _at_rank(x: Value, rank: int, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    values, positions = _first_in_order(x, dim, rank, descending=False)
    return values.slice(x.axis(dim), rank - 1, 1), positions.slice(x.axis(dim), rank - 1, 1)


@rule("median")
def _median(x: Value, dim: int | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    """The lower of two middle elements, or a NaN if there is one."""
    rows = x.reshape([x.count]) if dim is None or not x.rank else x
    axis = rows.axis(dim or 0)
    _, middle = _at_rank(rows, (rows.shape[axis] + 1) // 2, axis)
    first_nan = select(rows.ne(rows), rows.positions(axis), rows.count).reduce("min", [axis])
    position = select(first_nan < rows.count, first_nan, middle)
    value = gather(rows, axis, position)
    if dim is not None:
        return value, position
    # This form shares the gradient among equal elements.
    ties = select(rows.eq(value) | rows.ne(rows), 1.0, 0.0)
    mean = select(ties > 0, rows, 0).reduce("sum", [0]) / ties.reduce("sum", [0])
    return with_gradient(value, mean)


def scan(kind: str, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = x.reshape(x.shape or [1]).to(dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    return emit(f"amp.scan {kind} {x} dim {x.axis(dim)} : {{type}}", [x], x.shape, x.dtype)


def _running_extreme(kind: str, x: Value, dim: int) -> tuple[Value, Value]:
    extremes = scan(kind, x, dim)
    x = x.reshape(extremes.shape)
    return extremes, scan("max", select(x.eq(extremes) | x.ne(x), x.positions(dim), 0), dim)


@rule("prod")
def _product(x: Value, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    rows = x.reshape([x.count]) if dim is None or not x.rank else x
    axis = rows.axis(dim or 0)
    return scan("product", rows, axis, dtype).slice(axis, rows.shape[axis] - 1, 1)


@rule("searchsorted")
def _search(
    bounds: Value,
    x: Value | float,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    dtype = common_dtype([bounds, x], at_least=torch.int32)
    bounds = (bounds if sorter is None else gather(bounds, -1, sorter)).to(dtype)
    x = conform(bounds.graph, x, x.shape if isinstance(x, Value) else (), dtype)
    x = x.reshape([x.count]) if bounds.rank == 1 else x
    settings = text.attributes({"right": right or side == "right"})
    body = f"amp.search_sorted {bounds}, {x}{settings} : {bounds.type}, {x.type} -> {{type}}"
    return emit(body, [bounds, x], x.shape, torch.int64)


RULES.update(
    cumsum=lambda x, dim, dtype=None: scan("sum", x, dim, dtype),
    cumprod=lambda x, dim, dtype=None: scan("product", x, dim, dtype),
    logcumsumexp=lambda x, dim: scan("logsumexp", x, dim),
    cummax=lambda x, dim: _running_extreme("max", x, dim),
    cummin=lambda x, dim: _running_extreme("min", x, dim),
    bucketize=lambda x, bounds, **options: _search(bounds, x, **options),
)
