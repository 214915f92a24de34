"""Python's arithmetic and `math` on f64 scalars: what each function gives, and where it raises."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ampc._capture.ir.value import Value, arithmetic
from ampc._update.doubles import Double, choose, widened


def _op(name: str) -> Callable[[Double], Double]:
    return lambda x: x.apply(f"math.{name}")


def _ceil(x: Double) -> Double:
    return -(-x).apply("math.floor")


def _floor_quotient(a: Double, b: Double) -> Double:
    return widened(arithmetic("floor_div", a.to_i64(), b.to_i64()))


def _remainder(a: Double, b: Double) -> Double:
    return widened(a.to_i64() - arithmetic("floor_div", a.to_i64(), b.to_i64()) * b.to_i64())


# `//` and `%` take only integers.
RESULTS: dict[Any, Callable[..., Double]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, abs)},
    **dict.fromkeys((operator.pow, math.pow), lambda a, b: a.apply("math.powf", b)),
    operator.floordiv: _floor_quotient,
    operator.mod: _remainder,
    min: lambda a, b: choose(b < a, b, a),
    max: lambda a, b: choose(b > a, b, a),
    float: lambda x: x,
    int: lambda x: choose(x < 0, _ceil(x), x.apply("math.floor")),
    math.ceil: _ceil,
    **{
        getattr(math, name): _op(name)
        for name in ("floor", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")
    },
}
CONDITIONS: dict[Any, Callable[..., Value]] = {
    math.isnan: Double.is_nan,
    math.isinf: Double.is_infinite,
    math.isfinite: Double.is_finite,
    operator.lt: operator.lt,
    operator.le: operator.le,
    operator.eq: Double.eq,
}
DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
TO_INTEGER = (int, math.floor, math.ceil)
NEVER_RAISE = (operator.add, operator.sub, operator.mul, operator.neg, abs, min, max, float, math.tanh, math.erf)
ARITHMETIC_ERRORS = ("ArithmeticError", "ZeroDivisionError", "OverflowError", "ValueError")

_OUTSIDE_DOMAIN: dict[Any, Callable[[Double], Value]] = {
    math.sqrt: lambda x: x < 0,
    math.log: lambda x: x <= 0,
    math.log1p: lambda x: x <= -1,
    math.sin: Double.is_infinite,
    math.cos: Double.is_infinite,
}
_DOMAIN_ERROR, _RANGE_ERROR = "raises ValueError: math domain error", "raises OverflowError: math range error"


def _power_errors(is_math: bool, result: Double, base: Double, exponent: Double) -> Iterator[tuple[Value, str]]:
    are_finite = base.is_finite() & exponent.is_finite()
    pole, no_root = "raises ZeroDivisionError: zero to a negative power", "makes a complex number with **"
    yield are_finite & base.eq(0) & (exponent < 0), _DOMAIN_ERROR if is_math else pole
    yield are_finite & result.is_nan(), _DOMAIN_ERROR if is_math else no_root
    yield are_finite & result.is_infinite(), _RANGE_ERROR


def errors(function: Callable[..., Any], result: Double, *operands: Double) -> Iterator[tuple[Value, str]]:
    """Each condition under which Python gives no real number, with the words for what it does then."""
    if function in DIVISIONS:
        yield operands[1].eq(0), "raises ZeroDivisionError: division by zero"
    elif function in (operator.pow, math.pow):
        yield from _power_errors(function is math.pow, result, *operands)
    elif function in _OUTSIDE_DOMAIN:
        yield _OUTSIDE_DOMAIN[function](*operands), _DOMAIN_ERROR
    elif function in (math.exp, math.expm1):
        yield operands[0].is_finite() & result.is_infinite(), _RANGE_ERROR
    elif function in TO_INTEGER:
        yield result.is_nan(), "raises ValueError: cannot convert float NaN to integer"
        yield result.is_infinite(), "raises OverflowError: cannot convert float infinity to integer"
