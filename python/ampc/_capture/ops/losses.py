"""Losses. The others are in `_capture/layers.py`, or among the decompositions that `_capture/trusted.py` lists."""

import torch

from ampc._capture.ir import text
from ampc._capture.ir.value import Value, emit, select
from ampc._capture.ops.elementwise import clamp, log_sigmoid
from ampc._capture.ops.indexing import take
from ampc._capture.ops.network import along
from ampc._capture.ops.reductions import mean, total
from ampc._capture.ops.table import rule

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == _NONE else mean(losses) if reduction == _MEAN else total(losses)


def _class_rows(x: Value) -> Value:
    """From `[batch, class, ...]` to one row for each target."""
    x = x if x.rank < 3 else x.permute([0, *range(2, x.rank), 1])
    return x.reshape((x.count // x.shape[-1], x.shape[-1]))


def _weighted_log_probabilities(logits: Value, weight: Value | None) -> Value:
    logarithms = along("amp.log_softmax", logits, -1)
    return logarithms if weight is None else logarithms * weight


@rule("cross_entropy_loss")
def _cross_entropy(
    scores: Value,
    targets: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignore: int = -100,
    smoothing: float = 0.0,
) -> Value:
    logits = _class_rows(scores)
    rows, classes = logits.shape
    if targets.dtype.is_floating_point:
        shares = _class_rows(targets) * (1 - smoothing) + smoothing / classes
        return _reduced(-total(_weighted_log_probabilities(logits, weight) * shares, -1), reduction)

    targets = targets.reshape([rows])
    counted = targets.ne(ignore)
    types = f"{logits.type}, {targets.type} -> {{type}}"
    body = f"amp.cross_entropy {logits}, {targets} ignore {text.integer(ignore)} : {types}"
    losses = emit(body, [logits, targets], (rows,), logits.dtype)
    row_weights = counted.to(torch.float32)
    if weight is not None:
        row_weights = select(counted, take(weight, 0, select(counted, targets, 0)), 0)
        losses = losses * row_weights
    if smoothing:
        uniform = -total(_weighted_log_probabilities(logits, weight), -1).reshape([rows])
        losses = losses * (1 - smoothing) + select(counted, uniform, 0) * (smoothing / classes)
    return total(losses) / total(row_weights) if reduction == _MEAN else _reduced(losses, reduction)


@rule("binary_cross_entropy")
def _binary_cross_entropy(p: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN) -> Value:
    ((p < 0) | (p > 1)).eq(False).require("binary_cross_entropy needs probabilities between 0 and 1")
    fixed = p.detach()
    log_yes, log_no = clamp(fixed.apply("math.log"), -100.0), clamp((-fixed).apply("math.log1p"), -100.0)
    # PyTorch limits the logarithms and the gradient's denominator separately, so the gradient is given, not derived.
    slope = (fixed - target.detach()) / clamp(fixed * (1 - fixed), 1e-12)
    losses = (target - 1) * log_no - target * log_yes + slope * (p - fixed)
    return _reduced(losses if weight is None else losses * weight, reduction)


@rule("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None = None, pos_weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    logarithm = log_sigmoid(x) if pos_weight is None else log_sigmoid(x) * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * x - logarithm
    return _reduced(losses if weight is None else losses * weight, reduction)
