"""Matrix products, attention, and the layers that the compiler keeps whole."""

import math
from typing import Any

import torch

from ampc._capture.ir import text
from ampc._capture.ir.value import Value, broadcast_shape, emit, select
from ampc._capture.ops.table import RULES, rule
from ampc._errors import UnsupportedError


@rule("matmul", "mm", "bmm", "mv", "dot")
def _matmul(a: Value, b: Value) -> Value:
    if not (a.dtype.is_floating_point and b.dtype.is_floating_point):
        raise UnsupportedError("for integers")
    b = b.reshape((b.count, 1)) if b.rank == 1 else b
    if b.rank == 2:
        a = a.reshape((a.count // b.shape[0], b.shape[0]))
    else:
        a = a.reshape((1, a.count)) if a.rank == 1 else a
        batch = broadcast_shape((a.shape[:-2], b.shape[:-2]))
        a, b = a.broadcast(batch + a.shape[-2:]), b.broadcast(batch + b.shape[-2:])
    site = a.graph.site
    settings = text.attributes({"pinned": site.pinned})
    if site.fp8 is not None and not site.pinned:
        settings = f" {{amp.use_fp8 = {text.literal(site.fp8, torch.bool)}}}"
    body = f"amp.matmul {a}, {b}{settings} : {a.type}, {b.type} -> {{type}}"
    return emit(body, [a, b], (*a.shape[:-1], b.shape[-1]), a.dtype)


@rule("linear")
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _matmul(x, weight.swap(0, -1))
    if bias is None:
        return product
    return (product if bias.rank < 2 else product.reshape((*x.shape[:-1], product.shape[-1]))) + bias


@rule("addmm", "baddbmm")
def _add_product(addend: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = _matmul(a, b) if alpha == 1 else _matmul(a, b) * alpha
    return product if beta == 0 else product + (addend if beta == 1 else addend * beta)


def along(op: str, x: Value, dim: int) -> Value:
    """Applies an op of the last dimension to another."""
    return x.reshape(x.shape or [1]).swap(dim, -1).apply(op).swap(dim, -1)


@rule("dropout")
def _dropout(x: Value, rate: float, train: bool) -> Value:
    return x * 0 if rate == 1 else x.apply("amp.dropout", f" rate {text.real(rate)} stream {x.graph.new_stream()}")


def _by_position(x: Value, leading: text.Shape) -> Value:
    """From `[..., head, position, feature]` to `[batch, position, head, feature]`, sharing grouped heads."""
    heads = leading[-1]
    if x.rank > 2 and x.shape[-3] not in (1, heads):
        grouped = x.reshape((*x.shape[:-2], 1, *x.shape[-2:]))
        x = grouped.broadcast(grouped.resized(x.rank - 2, heads // x.shape[-3])).reshape(x.resized(x.rank - 3, heads))
    return _by_head(x, leading, x.shape[-2:]).swap(1, 2)


def _by_head(x: Value, leading: text.Shape, matrix: text.Shape) -> Value:
    return x.broadcast(leading + matrix).reshape((math.prod(leading[:-1]), leading[-1], *matrix))


@rule("scaled_dot_product_attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    rate: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    # Where heads are grouped, the query has the most.
    leading = broadcast_shape(((1,), query.shape[:-2], key.shape[:-2], value.shape[:-2]))
    scores = (query.shape[-2], key.shape[-2])
    operands = [_by_position(x, leading) for x in (query, key, value)]
    names = ", ".join(x.name for x in operands)
    if mask is not None:
        operands.append(_by_head(select(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask, leading, scores))
        names += f" mask {operands[-1]}"
    drops = 0 < rate < 1
    settings: dict[str, Any] = {
        "scale": torch.sym_float(query.shape[-1] ** -0.5 if scale is None else scale),
        "causal": causal,
        "dropout": rate if drops else None,
        "stream": query.graph.new_stream() if drops else None,
        "pinned": query.graph.site.pinned,
    }
    body = f"amp.attention {names}{text.attributes(settings)} : ({', '.join(x.type for x in operands)}) -> {{type}}"
    result = emit(body, operands, operands[0].resized(3, value.shape[-1]), query.dtype).swap(1, 2)
    return result * 0 if rate == 1 else result


RULES.update(
    _softmax=lambda x, dim, half_to_float: along("amp.softmax", x, dim),
    _log_softmax=lambda x, dim, half_to_float: along("amp.log_softmax", x, dim),
)
