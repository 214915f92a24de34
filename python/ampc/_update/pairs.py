"""Numbers as the sum of two f32 scalars, which carry about 34 bits where Python's floats carry 53.

In f32 alone, `1 - 0.999 ** step` starts with four digits, and RAdam's `rho_t` with none.
"""

import ctypes
import math
from typing import NamedTuple

import torch

from ampc._capture.ir.graph import Graph
from ampc._capture.ir.value import Value, select, splat

_UPPER_TWELVE_BITS = -(1 << 12)
# A bound on the relative error of a few operations.
_ERROR = 2.0**-31


class Pair(NamedTuple):
    # The nearest f32, and what is left over, if anything can be.
    high: Value
    low: Value | None = None


def split(number: float) -> tuple[float, float]:
    high = ctypes.c_float(number).value
    return high, ctypes.c_float(number - high).value if math.isfinite(high) else 0.0


def constant(graph: Graph, number: float) -> Pair:
    high, low = split(number)
    return Pair(splat(graph, high, (), torch.float32), splat(graph, low, (), torch.float32) if low else None)


def from_integer(x: Value) -> Pair:
    high = x.to(torch.float32)
    return Pair(high, (x.to(torch.int64) - high.to(torch.int64)).to(torch.float32))


def to_integer(a: Pair) -> Value:
    """The pair must hold a whole number."""
    return _plus(a.high.to(torch.int64), a.low and a.low.to(torch.int64))


def _plus(x: Value, y: Value | None) -> Value:
    return x if y is None else x + y


def _normalized(large: Value, small: Value) -> Pair:
    """Beside an infinity, the small part has become NaN."""
    small = select(abs(small) < math.inf, small, 0)
    high = large + small
    return Pair(high, select(abs(high) < math.inf, small - (high - large), 0))


def negate(a: Pair) -> Pair:
    return Pair(-a.high, a.low and -a.low)


def add(a: Pair, b: Pair) -> Pair:
    total = a.high + b.high
    from_b = total - a.high
    error = (a.high - (total - from_b)) + (b.high - from_b)
    return _normalized(total, _plus(_plus(error, a.low), b.low))


def subtract(a: Pair, b: Pair) -> Pair:
    return add(a, negate(b))


def _halves(a: Pair) -> tuple[Value, Value]:
    upper = (a.high.convert("bitcast", torch.int32) & _UPPER_TWELVE_BITS).convert("bitcast", torch.float32)
    return upper, _plus(a.high - upper, a.low)


def multiply(a: Pair, b: Pair) -> Pair:
    """The upper halves' product is exact, so it does not matter whether a back end fuses it with the next sum."""
    (a_upper, a_rest), (b_upper, b_rest) = _halves(a), _halves(b)
    return _normalized(a_upper * b_upper, a_upper * b_rest + a_rest * b.high)


def divide(a: Pair, b: Pair) -> Pair:
    guess = a.high / b.high
    return _normalized(guess, subtract(a, multiply(Pair(guess), b)).high / b.high)


def sqrt(a: Pair) -> Pair:
    guess = Pair(a.high.apply("math.sqrt"))
    return _normalized(guess.high, subtract(a, multiply(guess, guess)).high / (guess.high * 2))


def choose(condition: Value, a: Pair, b: Pair) -> Pair:
    low = select(condition, a.low or 0, b.low or 0) if a.low or b.low else None
    return Pair(select(condition, a.high, b.high), low)


def exp(a: Pair) -> Pair:
    """Its further bits matter only near 1, where the series gives them."""
    x, graph = a.high, a.high.graph
    tail = x * (1 / math.factorial(8))
    for order in range(7, 2, -1):
        tail = (tail + 1 / math.factorial(order)) * x
    one, far = constant(graph, 1), x.apply("math.exp")
    series = add(one, multiply(a, add(one, _normalized(x * 0.5, _plus(tail * x, a.low and a.low * 0.5)))))
    return choose(abs(x) < 0.25, series, _normalized(far, far * a.low) if a.low else Pair(far))


def log(a: Pair) -> Pair:
    return Pair(_plus(a.high.apply("math.log"), a.low and a.low / a.high))


def _lows(a: Pair, b: Pair) -> tuple[Value, Value]:
    zero = splat(a.high.graph, 0, (), torch.float32)
    return a.low or zero, b.low or zero


def is_less(a: Pair, b: Pair) -> Value:
    first, second = _lows(a, b)
    return (a.high < b.high) | (a.high.eq(b.high) & (first < second))


def is_equal(a: Pair, b: Pair) -> Value:
    return a.high.eq(b.high) & Value.eq(*_lows(a, b))


def snapped(a: Pair, target: Pair) -> Pair:
    """The target, if `a` differs from it only by rounding."""
    return choose(abs(subtract(a, target).high) < abs(target.high) * _ERROR, target, a)


def floor(a: Pair) -> Pair:
    whole = a.high.apply("math.floor")
    if a.low is None:
        return Pair(whole)
    return _normalized(whole, select(whole.eq(a.high), a.low.apply("math.floor"), 0))
