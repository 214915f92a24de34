"""Quotients and remainders. Those of floats are exact, as PyTorch's are."""

import math

import torch

from ampc._capture.ir.value import Operand, Value, arithmetic, common_dtype, conform, select, with_gradient
from ampc._capture.ops.elementwise import is_negative
from ampc._capture.ops.table import RULES, rule

# A 24-bit remainder that is shifted by this still fits an i64, and so many shifts span all exponents.
_SHIFT, _SHIFTS = 39, 7


def _floats(a: Operand, b: Operand) -> tuple[Value, Value]:
    graph = next(x.graph for x in (a, b) if isinstance(x, Value))
    first, second = (conform(graph, x, getattr(x, "shape", ()), torch.float32) for x in (a, b))
    return first, second


def _parts(x: Value) -> tuple[Value, Value]:
    """The integers for which `abs(x) == digits * 2 ** (exponent - 150)`."""
    bits = x.convert("bitcast", torch.int32).to(torch.int64)
    exponent, fraction = arithmetic("shift_right", bits, 23) & 0xFF, bits & 0x7FFFFF
    return select(exponent > 0, fraction | 0x800000, fraction), arithmetic("max", exponent, 1)


def _exact_fmod(a: Value, b: Value) -> Value:
    """Long division of the digits, since `a - trunc(a / b) * b` is off by a whole `b` if the quotient rounds up."""
    (rest, high), (divisor, low) = _parts(a), _parts(b)
    for done in range(0, _SHIFT * _SHIFTS, _SHIFT):
        shift = arithmetic("min", arithmetic("max", high - low - done, 0), _SHIFT)
        rest = arithmetic("trunc_rem", arithmetic("shift_left", rest, shift), divisor)
    size = rest * (abs(b) / divisor)
    found = select((a / b).apply("math.trunc").eq(0), a, select(is_negative(a), -size, size))
    return select(abs(a) < math.inf, found, math.nan)


def _crosses_zero(rest: Value, b: Value) -> Value:
    """Where rounding the quotient down differs from rounding it toward zero."""
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def _floor_quotient(a: Value, b: Value) -> Value:
    rest = _exact_fmod(a, b)
    near = (a - rest) / b - _crosses_zero(rest, b)
    whole = near.apply("math.floor")
    return select(b.eq(0), a / b, select(near.eq(0), a / b * 0, whole + (near - whole > 0.5)))


@rule("div")
def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return arithmetic("div", a, b)
    if not common_dtype((a, b)).is_floating_point:
        return arithmetic(f"{rounding_mode}_div", a, b)
    a, b = (x.detach() for x in _floats(a, b))
    return _floor_quotient(a, b) if rounding_mode == "floor" else (a / b).apply("math.trunc")


def _remainder(a: Operand, b: Operand, rounding_mode: str) -> Value:
    if not common_dtype((a, b)).is_floating_point:
        return a - _divide(a, b, rounding_mode) * b
    a, b = _floats(a, b)
    rest = _exact_fmod(a.detach(), b.detach())
    if rounding_mode == "floor":
        rest = select(_crosses_zero(rest, b), rest + b.detach(), rest)
    return with_gradient(rest, a - _divide(a, b, rounding_mode) * b if b.differentiable else a)


RULES.update(
    floor_divide=lambda a, b: _divide(a, b, "floor"),
    remainder=lambda a, b: _remainder(a, b, "floor"),
    fmod=lambda a, b: _remainder(a, b, "trunc"),
)
