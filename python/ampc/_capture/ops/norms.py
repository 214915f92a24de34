"""Norms. Those that write running statistics come by way of `_capture/norms.py`."""

import math
from collections.abc import Sequence

import torch

from ampc._capture.ir import text
from ampc._capture.ir.value import Value, compare, concat, emit, iota, select, splat
from ampc._capture.ops.reductions import mean
from ampc._capture.ops.table import rule


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule("layer_norm")
def _layer_norm(
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    rows = x.reshape((*x.shape[: -len(shape)], math.prod(shape)))
    return _affine(rows.apply("amp.layer_norm", f" eps {text.real(eps)}").reshape(x.shape), weight, bias)


@rule("rms_norm")
def _rms_norm(x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None) -> Value:
    square = mean(x * x, range(-len(shape), 0)) + (torch.finfo(torch.float32).eps if eps is None else eps)
    return _affine(x * square.apply("math.rsqrt"), weight, None)


@rule("_weight_norm")
def _weight_norm(direction: Value, length: Value, dim: int = 0) -> Value:
    others = [other for other in range(direction.rank) if dim == -1 or other != direction.axis(dim)]
    return direction * (length * (direction * direction).reduce("sum", others).apply("math.rsqrt"))


def _normalize(
    x: Value, dims: Sequence[int], channels: text.Shape, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """`channels` is the shape in which the weight and the bias broadcast."""
    scale = splat(x.graph, 1, channels, x.dtype) if weight is None else weight.reshape(channels)
    shift = splat(x.graph, 0, channels, x.dtype) if bias is None else bias.reshape(channels)
    body = f"amp.normalize {x}, {scale}, {shift} {text.integers(dims)} eps {text.real(eps)} : {x.type}, {scale.type}"
    return emit(body, [x, scale, shift], x.shape, x.dtype)


@rule("group_norm")
def _group_norm(
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    members = x.shape[1] // groups
    grouped = x.reshape((x.shape[0], groups, members, math.prod(x.shape[2:])))
    return _normalize(grouped, [2, 3], (1, groups, members, 1), weight, bias, eps)


def _standardize(
    x: Value, center: Value, variance: Value, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    inverse = (variance + eps).apply("math.rsqrt")
    factor = inverse if weight is None else inverse * weight.reshape(center.shape)
    return _affine(x - center, factor, None if bias is None else bias.reshape(center.shape))


def _per_channel(x: Value) -> tuple[int, ...]:
    return 1, x.shape[1], *[1] * (x.rank - 2)


def _moments(x: Value) -> tuple[list[int], Value, Value]:
    """All dimensions but that of the channels, and the mean and the variance over them."""
    dims, channels = [0, *range(2, x.rank)], _per_channel(x)
    center, variance = (
        emit(f"amp.{name} {x} {text.integers(dims)} : {x.type} -> {{type}}", [x], channels, x.dtype)
        for name in ("mean", "variance")
    )
    return dims, center, variance


@rule("ampc.sync_norm")
def _sync_norm(
    x: Value, weight: Value | None, bias: Value | None, eps: float, rank: int, ranks: int
) -> tuple[Value, ...]:
    """Each rank fills its row of a table with its count and its moments, so one sum gathers them all."""
    dims, own_center, own_variance = _moments(x)
    width = x.shape[1]
    count = splat(x.graph, 1, (1,), x.dtype) * math.prod(x.shape[dim] for dim in dims)
    row = concat([count, own_center.reshape((width,)), own_variance.reshape((width,))], 0)
    table = select(compare("eq", iota(x.graph, (ranks, row.count), 0), rank), row, 0.0).apply("amp.sum_ranks")

    counts, centers, variances = (
        table.slice(1, 0, 1).detach(),
        table.slice(1, 1, width),
        table.slice(1, 1 + width, width),
    )
    total = counts.reduce("sum", [0])
    compare("gt", total, 1.0).require("a SyncBatchNorm needs more than one value for each channel")
    center = (centers * (counts / total)).reduce("sum", [0])
    variance = ((variances + (centers - center) * (centers - center)) * (counts / total)).reduce("sum", [0])
    result = _standardize(x, center.reshape(own_center.shape), variance.reshape(own_center.shape), weight, bias, eps)
    return result, center.detach(), variance.detach() * total / (total - 1)


@rule("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_var: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    """The result, the mean and inverse deviation that it used, and the new running statistics."""
    old_mean, old_variance = running_mean.reshape(_per_channel(x)), running_var.reshape(_per_channel(x))
    if not training:
        result = _standardize(x, old_mean, old_variance, weight, bias, eps)
        return result, old_mean, (old_variance + eps).apply("math.rsqrt"), old_mean, old_variance

    dims, center, variance = _moments(x)
    center, variance = center.detach(), variance.detach()
    count = math.prod(x.shape[dim] for dim in dims)
    return (
        _normalize(x, dims, center.shape, weight, bias, eps),
        center,
        (variance + eps).apply("math.rsqrt"),
        old_mean * (1 - momentum) + center * momentum,
        old_variance * (1 - momentum) + variance * (momentum * count) / (count - 1),
    )
