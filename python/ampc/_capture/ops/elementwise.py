"""Elementwise ops. Each is spelled so that its gradient is PyTorch's, at kinks and for large inputs too."""

import functools
import math

import torch

from ampc._capture.ir.value import Operand, Value, arithmetic, common_dtype, compare, conform, select, splat
from ampc._capture.ops.table import RULES, rule
from ampc._capture.ops.ties import ties
from ampc._errors import UnsupportedError

for _name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"):
    RULES[_name] = functools.partial(Value.apply, op=f"math.{_name}")
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    RULES[_name] = functools.partial(compare, _name)


def exp(x: Value) -> Value:
    return x.apply("math.exp")


def sigmoid(x: Value) -> Value:
    return x.apply("amp.sigmoid")


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _rounded(op: str, x: Value) -> Value:
    return x.detach().apply(op) if x.dtype.is_floating_point else x


def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    """An element that equals a bound keeps its gradient."""
    if low is not None:
        x = select((x < low) | low.ne(low) if isinstance(low, Value) else x < low, low, x)
    if high is not None:
        x = select((x > high) | high.ne(high) if isinstance(high, Value) else x > high, high, x)
    return x


@rule("clamp", "clamp_min")
def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    if not isinstance(low, Value) and not isinstance(high, Value):
        if ties().passes_at_number:
            return clamp(x, low, high)
        x = x if low is None else select(x <= low, low, x)
        return x if high is None else select(x >= high, high, x)
    if not ties().clamp_shares:
        if isinstance(low, Value) and high is not None:
            low = select(low < high, low, low.detach())
        return clamp(x, low, high)
    raised = x if low is None else arithmetic("max", x, low)
    shared = raised if high is None else arithmetic("min", raised, high)
    return shared if low is None or high is None else select(compare("eq", low, high), clamp(x, low, high), shared)


def _ignoring_nan(combiner: str, a: Value, b: Value) -> Value:
    if ties().fmax_shares:
        return select(b.ne(b), a, select(a.ne(a), b, arithmetic(combiner, a, b)))
    return select((a >= b if combiner == "max" else a <= b) | b.ne(b), a, b)


@rule("hardtanh")
def _hardtanh(x: Value, low: float = -1.0, high: float = 1.0) -> Value:
    """As clamp, but with no gradient at the limits themselves."""
    return select(x <= low, low, select(x >= high, high, x))


@rule("pow")
def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if exponent == 0:
            return splat(base.graph, 1, base.shape, base.dtype)
        if exponent in (0.5, -0.5):
            return base.apply("math.sqrt" if exponent > 0 else "math.rsqrt")
        if exponent in range(-2, 5):
            product = functools.reduce(Value.__mul__, [base] * abs(int(exponent)))
            return product if exponent > 0 else 1 / product
    if not common_dtype((base, exponent)).is_floating_point:
        raise UnsupportedError("for integers, unless the exponent is a small number")
    return arithmetic("pow", base, exponent)


@rule("gelu")
def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).apply("math.tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("math.erf"))


@rule("softplus")
def _softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    scaled = x if beta == 1 else x * beta
    linear = scaled > threshold
    # The branch not taken must stay finite, or its zero gradient would become NaN.
    curved = exp(select(linear, 0, scaled)).apply("math.log1p")
    return select(linear, x, curved if beta == 1 else curved / beta)


@rule("elu")
def _elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    curved = select(x > 0, 0, _scaled(x, input_scale)).apply("math.expm1")
    return select(x > 0, _scaled(x, scale), _scaled(curved, alpha * scale))


@rule("log_sigmoid")
def log_sigmoid(x: Value) -> Value:
    negative = x < 0
    return select(negative, x, 0) - exp(select(negative, x, -x)).apply("math.log1p")


@rule("logaddexp")
def _log_add_exp(a: Value, b: Value) -> Value:
    larger, smaller = select(a < b, b, a), select(a < b, a, b)
    return larger + exp(select(abs(larger).eq(math.inf), -math.inf, smaller - larger)).apply("math.log1p")


@rule("round")
def _round(x: Value, decimals: int = 0) -> Value:
    if not decimals:
        return _rounded("math.roundeven", x)
    if decimals < 0:
        return _rounded("math.roundeven", x / 10.0**-decimals) * 10.0**-decimals
    return _rounded("math.roundeven", x * 10.0**decimals) / 10.0**decimals


def _logarithm(x: Value, base: float, largest_power: int) -> Value:
    """Takes the nearest power of the base out first, so that its logarithm is exact."""
    near = _rounded("math.roundeven", x.detach().apply("math.log") / math.log(base))
    whole = clamp(near, -largest_power, largest_power)
    return whole + (x / arithmetic("pow", base, whole)).apply("math.log") / math.log(base)


@rule("sinc")
def _sinc(x: Value) -> Value:
    angle = x * math.pi
    # Near zero the quotient's gradient cancels to nothing, and at zero it is NaN.
    is_small = abs(angle) < 0.25
    small, large = select(is_small, angle, 0), select(is_small, 1, angle)
    square = small * small
    return select(is_small, 1 - square / 6 * (1 - square / 20 * (1 - square / 42)), large.apply("math.sin") / large)


def _times_logarithm(op: str, pole: float, x: Operand, y: Operand) -> Value:
    """Zero if `x` is, where it keeps its slope unless the logarithm is not finite."""
    graph = next(each.graph for each in (x, y) if isinstance(each, Value))
    x, y = (conform(graph, each, getattr(each, "shape", ()), torch.float32) for each in (x, y))
    return x * select(x.eq(0) & ((y <= pole) | y.eq(math.inf)), pole + 1, y).apply(op)


@rule("_to_copy", "clone")
def _copy(x: Value, dtype: torch.dtype | None = None, **_: object) -> Value:
    if dtype == torch.float64:
        raise UnsupportedError("to float64: a step computes in float32 at most")
    return x


def is_negative(x: Value) -> Value:
    """True for -0.0 too."""
    return (x.convert("bitcast", torch.int32) if x.dtype.is_floating_point else x) < 0


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, 0))


RULES.update(
    add=lambda a, b, alpha=1: a + _scaled(b, alpha),
    sub=lambda a, b, alpha=1: a - _scaled(b, alpha),
    rsub=lambda a, b, alpha=1: b - _scaled(a, alpha),
    mul=lambda a, b: a * b,
    maximum=lambda a, b: arithmetic("max", a, b),
    minimum=lambda a, b: arithmetic("min", a, b),
    fmax=functools.partial(_ignoring_nan, "max"),
    fmin=functools.partial(_ignoring_nan, "min"),
    signbit=is_negative,
    copysign=lambda x, y: select(is_negative(conform(x.graph, y, getattr(y, "shape", ()), x.dtype)), -abs(x), abs(x)),
    neg=lambda x: -x,
    abs=abs,
    sign=_sign,
    sgn=_sign,
    reciprocal=lambda x: 1 / x,
    floor=lambda x: _rounded("math.floor", x),
    ceil=lambda x: _rounded("math.ceil", x),
    trunc=lambda x: _rounded("math.trunc", x),
    exp2=lambda x: arithmetic("pow", 2.0, x),
    log2=lambda x: _logarithm(x, 2.0, 126),
    log10=lambda x: _logarithm(x, 10.0, 37),
    xlogy=functools.partial(_times_logarithm, "math.log", 0.0),
    special_xlog1py=functools.partial(_times_logarithm, "math.log1p", -1.0),
    tan=lambda x: x.apply("math.sin") / x.apply("math.cos"),
    sinh=lambda x: 0.5 * (x.apply("math.expm1") - (-x).apply("math.expm1")),
    cosh=lambda x: 0.5 * (exp(x) + exp(-x)),
    atanh=lambda x: 0.5 * (x.apply("math.log1p") - (-x).apply("math.log1p")),
    isnan=lambda x: x.ne(x),
    isinf=lambda x: abs(x).eq(math.inf),
    bitwise_and=lambda a, b: arithmetic("and", a, b),
    bitwise_or=lambda a, b: arithmetic("or", a, b),
    bitwise_xor=lambda a, b: arithmetic("xor", a, b),
    bitwise_not=lambda x: ~x,
    bitwise_left_shift=lambda a, b: arithmetic("shift_left", a, b),
    bitwise_right_shift=lambda a, b: arithmetic("shift_right", a, b),
    logical_and=lambda a, b: a.to(torch.bool) & b.to(torch.bool),
    logical_or=lambda a, b: a.to(torch.bool) | b.to(torch.bool),
    logical_xor=lambda a, b: a.to(torch.bool) ^ b.to(torch.bool),
    logical_not=lambda x: ~x.to(torch.bool),
    where=select,
    masked_fill=lambda x, mask, value: select(mask, conform(x.graph, value, x.shape, x.dtype), x),
    clamp_max=lambda x, high: _clamp(x, None, high),
    relu=lambda x: select(x <= 0, 0, x),
    threshold=lambda x, limit, value: select(x <= limit, value, x),
    leaky_relu=lambda x, slope=0.01: select(x > 0, x, x * slope),
    celu=lambda x, alpha=1.0: _elu(x, alpha, 1.0, 1 / alpha),
    sigmoid=sigmoid,
    silu=lambda x: x * sigmoid(x),
    mish=lambda x: x * _softplus(x).apply("math.tanh"),
    hardsigmoid=lambda x: _hardtanh(x + 3, 0, 6) / 6,
    hardswish=lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
)
RULES.update(__lshift__=RULES["bitwise_left_shift"], __rshift__=RULES["bitwise_right_shift"])
