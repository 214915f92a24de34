"""The logarithm of the gamma function, and its derivatives.

The compiler differentiates these spellings, so each series has enough terms for its derivatives to fill an f32 too.
A branch that is not taken gets a harmless operand, or its zero gradient would become NaN.
"""

import functools
import math
from collections.abc import Sequence

import torch

from ampc._capture.ir.value import Value, iota, select
from ampc._capture.ops.table import RULES, rule
from ampc._errors import UnsupportedError

# B(2), B(4), and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)
# From here on, Stirling's series needs only those.
_STIRLING_FROM = 4.5
# How many terms of a polygamma function's sum come before its asymptotic series.
_SHIFT = 8
# The coefficients of a higher order overflow an f32.
_HIGHEST_ORDER = 20
_EULER = 0.5772156649015329


def _log(x: Value) -> Value:
    return x.apply("math.log")


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant comes first, and there are at least two."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient if coefficient else total * x
    return total


def _power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _power(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def _nearest_integer(x: Value) -> Value:
    return x.detach().apply("math.roundeven")


def _sin_pi(x: Value) -> Value:
    return (x * math.pi).apply("math.sin")


def _with_poles(x: Value, may_be_pole: Value, at_pole: float, elsewhere: Value) -> Value:
    """The poles are integers. Their gradient is not finite either, so a step that meets one is skipped."""
    is_pole = may_be_pole & x.eq(_nearest_integer(x))
    return select(is_pole, (1 - x) * select(is_pole, at_pole, 1), elsewhere)


@functools.cache
def _series_at_two() -> list[float]:
    """The Taylor coefficients of `lgamma(2 + t) / t`. For |t| <= 1/2, each term is a quarter of the one before."""
    return [1 - _EULER, *((-1) ** k * _zeta_without_first_term(k) / k for k in range(2, 16))]


def _zeta_without_first_term(order: int, terms: int = 1000) -> float:
    return math.fsum(math.pow(n, -order) for n in range(2, terms)) + math.pow(terms - 0.5, 1 - order) / (order - 1)


def _log_gamma_near_zero(x: Value) -> Value:
    """From -0.5 to 4.5. `gamma(x + 1) = x * gamma(x)` moves x to within 1/2 of 2, so the zeros at 1 and 2 are exact."""
    whole = _nearest_integer(x)
    offset = x - whole
    below = select(whole < 1, abs(x) * (x + 1), select(whole < 2, x, 1))
    above = select(whole > 3, (x - 1) * (x - 2), x - 1)
    steps = _log(select(whole > 2, above, below))
    return offset * _polynomial(offset, _series_at_two()) + select(whole > 2, steps, -steps)


def _stirling(x: Value) -> Value:
    inverse = 1 / x
    series = _polynomial(inverse * inverse, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    return (x - 0.5) * (_log(x) - 1) + (inverse * series + (math.log(2 * math.pi) - 1) / 2)


@rule("lgamma")
def _log_gamma(x: Value) -> Value:
    x = x.to(torch.float32)
    is_reflected = x < -0.5
    size = select(is_reflected, -x, x)
    is_small = size < _STIRLING_FROM
    near, far = _log_gamma_near_zero(select(is_small, size, 2)), _stirling(select(is_small, _STIRLING_FROM, size))
    direct = select(is_small, near, far)
    # gamma(x) * gamma(-x) = -pi / (x * sin(pi * x))
    negative = select(is_reflected, x, -0.5)
    product = _log(abs(negative * _sin_pi(negative - _nearest_integer(negative))) / math.pi)
    return _with_poles(x, x <= 0, math.inf, select(is_reflected, -product - direct, direct))


@rule("mvlgamma")
def _multivariate_log_gamma(x: Value, dimensions: int) -> Value:
    if dimensions < 1:
        raise UnsupportedError("with no dimensions")
    terms = _log_gamma(x.reshape((*x.shape, 1)) - iota(x.graph, (dimensions,), 0) * 0.5)
    return terms.reduce("sum", [-1]) + dimensions * (dimensions - 1) * math.log(math.pi) / 4


def _polygamma_of_positive(order: int, x: Value) -> Value:
    """The first terms of the sum of `1 / (x + k) ** (order + 1)`, and the Euler-Maclaurin formula for the rest."""
    factorial, inverse = float(math.factorial(order)), 1 / (x + _SHIFT)
    series = [b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    total = _power(inverse, order + 1) * (factorial / 2 + inverse * _polynomial(inverse * inverse, series))
    for k in reversed(range(_SHIFT)):
        total = total + _power(1 / (x + k if k else x), order + 1) * factorial
    if order == 0:
        return _log(x + _SHIFT) - total
    total = total + _power(inverse, order) * (factorial / order)
    return total if order % 2 else -total


def _cotangent_derivative(order: int) -> list[float]:
    """That derivative of `pi * cot(pi * x)`, as a polynomial in the cotangent c, whose own is `-pi * (1 + c * c)`."""
    coefficients = [0, math.pi]
    for _ in range(order):
        slopes = [k * coefficient for k, coefficient in enumerate(coefficients)][1:]
        coefficients = [-math.pi * (a + b) for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    return coefficients


@rule("polygamma")
def _polygamma(order: int, x: Value) -> Value:
    if not 0 <= order <= _HIGHEST_ORDER:
        raise UnsupportedError(f"of an order that is not from 0 to {_HIGHEST_ORDER}")
    x = x.to(torch.float32)
    is_reflected = x < 0
    direct = _polygamma_of_positive(order, select(is_reflected, 1 - x, x))
    # digamma(x) = digamma(1 - x) - pi * cot(pi * x). A cosine that is spelled as a sine is exact at its zero.
    offset = select(is_reflected, x - _nearest_integer(x), 0.5)
    cotangent = _sin_pi(0.5 - abs(offset)) / _sin_pi(offset)
    reflected = (-direct if order % 2 else direct) - _polynomial(cotangent, _cotangent_derivative(order))
    at_pole = math.nan if order == 0 else math.inf if order % 2 else -math.inf
    # At zero, digamma is the infinity that the zero's sign gives.
    return _with_poles(x, x <= 0 if order else is_reflected, at_pole, select(is_reflected, reflected, direct))


RULES["digamma"] = functools.partial(_polygamma, 0)
