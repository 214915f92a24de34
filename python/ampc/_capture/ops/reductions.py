"""Ops that combine elements along dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ampc._capture.ir.value import Value, select
from ampc._capture.ops.elementwise import exp, power
from ampc._capture.ops.table import RULES, rule
from ampc._errors import UnsupportedError

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> Sequence[int]:
    return [dims] if isinstance(dims, int) else dims or range(x.rank)


@rule("sum")
def total(x: Value, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    return x.to(dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)).reduce("sum", _axes(x, dims))


@rule("mean")
def mean(x: Value, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    summed = total(x, dims, dtype=dtype)
    return summed / (x.count // summed.count)


@rule("var_mean")
def _variance_and_mean(
    x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    center = mean(x, dims)
    deviation = x - center
    freedom: Any = torch.sym_max(x.count // center.count - (1 if correction is None else correction), 0)
    return total(deviation * deviation, dims) / freedom, center


def _root(x: Value, degree: float) -> Value:
    """A root whose gradient at zero is zero, as in PyTorch's norms."""
    return select(x.eq(0), 0, power(select(x.eq(0), 1, x), 1 / degree))


@rule("std_mean")
def _deviation_and_mean(
    x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    variance, center = _variance_and_mean(x, dims, correction=correction)
    return _root(variance, 2), center


@rule("linalg_vector_norm")
def _norm(x: Value, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Value:
    if math.isinf(order):
        return abs(x).reduce("max" if order > 0 else "min", _axes(x, dims))
    if order == 0 and x.differentiable:
        # In PyTorch its result requires a gradient, and yet leaves `.grad` as None.
        raise UnsupportedError("of order 0, on a tensor that requires a gradient")
    if order in (0, 1):
        return total(abs(x) if order else x.ne(0), dims)
    if order < 1:
        # The slope at zero is infinite, and PyTorch takes it as zero.
        terms = power(select(x.eq(0), 1, abs(x)), order)
        if order > 0:
            return power(total(select(x.eq(0), 0, terms), dims), 1 / order)
        return select(total(x.eq(0), dims) > 0, 0, power(total(terms, dims), 1 / order))
    return _root(total(power(x if order == 2 else abs(x), order), dims), order)


@rule("logsumexp")
def _log_sum_exp(x: Value, dims: Dims, keepdim: bool = False) -> Value:
    # A difference of integers could wrap around.
    x = x.to(torch.float32)
    largest = x.detach().reduce("max", _axes(x, dims))
    shift = select(abs(largest).eq(math.inf), 0, largest)
    return total(exp(x - shift), dims).apply("math.log") + shift


def _position_of(combiner: str, x: Value, dim: int | None) -> Value:
    """The first position of the extreme, which is a NaN if there is one."""
    if dim is None or not x.rank:
        x, dim = x.reshape([x.count]), 0
    x = x.detach()
    return select(x.eq(x.reduce(combiner, [dim])) | x.ne(x), x.positions(dim), x.count).reduce("min", [dim])


def _extreme(combiner: str, x: Value, dim: int | None) -> Value | tuple[Value, Value]:
    if dim is None:
        return x.reduce(combiner, range(x.rank))
    x = x.reshape(x.shape or [1])
    position = _position_of(combiner, x, dim)
    # Unlike amax, this form gives all of the gradient to one position.
    return total(select(x.positions(dim).eq(position), x, 0), dim), position


RULES.update(
    var=lambda *args, **options: _variance_and_mean(*args, **options)[0],
    std=lambda *args, **options: _deviation_and_mean(*args, **options)[0],
    amax=lambda x, dims=None, keepdim=False: x.reduce("max", _axes(x, dims)),
    amin=lambda x, dims=None, keepdim=False: x.reduce("min", _axes(x, dims)),
    max=lambda x, dim=None, keepdim=False: _extreme("max", x, dim),
    min=lambda x, dim=None, keepdim=False: _extreme("min", x, dim),
    argmax=lambda x, dim=None, keepdim=False: _position_of("max", x, dim),
    argmin=lambda x, dim=None, keepdim=False: _position_of("min", x, dim),
    any=lambda x, dims=None, keepdim=False: x.to(torch.bool).reduce("max", _axes(x, dims)),
    all=lambda x, dims=None, keepdim=False: x.to(torch.bool).reduce("min", _axes(x, dims)),
)
