"""The inverse trigonometric and hyperbolic functions, which the IR lacks."""

import math
from collections.abc import Callable

import torch

from ampc._capture.ir.value import Operand, Value, arithmetic, conform, select, with_gradient
from ampc._capture.ops.elementwise import is_negative
from ampc._capture.ops.table import RULES, rule

# Beyond this, `x * x + 1` is `x * x` in f32, and the square may overflow.
_LARGE = 2.0**14


def _root(x: Value) -> Value:
    return x.apply("math.sqrt")


def _angle_without_gradient(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    tangent = select(rise.eq(run), rise > 0, select(is_steep, run, rise) / select(is_steep, rise, run))
    # Halving the angle twice leaves a tangent below 0.2, for which five terms of the series fill an f32.
    for _ in range(2):
        tangent = tangent / (1 + _root(1 + tangent * tangent))
    square = tangent * tangent
    angle = 4 * tangent * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square / 9))))
    angle = select(is_steep, math.pi / 2 - angle, angle)
    angle = select(is_negative(x), math.pi - angle, angle)
    return select(is_negative(y), -angle, angle)


@rule("atan2")
def angle(y: Value, x: Operand) -> Value:
    y, x = y.to(torch.float32), conform(y.graph, x, getattr(x, "shape", ()), torch.float32)
    rise, run = y.detach(), x.detach()
    square = rise * rise + run * run
    inverse = select(square.eq(0), 0, 1 / square)
    return with_gradient(_angle_without_gradient(rise, run), y * (run * inverse) - x * (rise * inverse))


def _area(x: Value, near: Callable[[Value], Value]) -> Value:
    """Far out, both inverse hyperbolic functions are `log(2 * x)`. Each branch stays finite where it is not taken."""
    is_large = x > _LARGE
    far = select(is_large, x, 1.0).apply("math.log") + math.log(2)
    return select(is_large, far, near(select(is_large, 2.0, x)).apply("math.log1p"))


@rule("asinh")
def _inverse_sinh(x: Value) -> Value:
    # Unlike `abs`, this has a slope at zero.
    size = _area(select(x < 0, -x, x), lambda x: x + x * x / (1 + _root(1 + x * x)))
    return select(x < 0, -size, size)


@rule("hypot")
def hypotenuse(x: Value, y: Value) -> Value:
    """In units of the longer side, whose square might not fit an f32."""
    longer = arithmetic("max", abs(x), abs(y)).detach()
    unit = select((longer > 0) & (longer < math.inf), longer, 1)
    x, y = x / unit, y / unit
    return _root(x * x + y * y) * unit


RULES.update(
    atan=lambda x: angle(x, 1.0),
    asin=lambda x: angle(x, _root((1 - x) * (1 + x))),
    acos=lambda x: angle(_root((1 - x) * (1 + x)), x),
    acosh=lambda x: _area(x, lambda x: x - 1 + _root(x - 1) * _root(x + 1)),
)
