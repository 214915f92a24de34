"""What a traced step holds in place of a Python number that may change.

A number that follows from the groups' settings alone is *known*: the host computes it, and a branch on it is a guard.
The program computes any other, as from a rate, a count or `item()`, and takes both sides of a branch.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ampc._capture.ir import text
from ampc._capture.ir.value import Value, arithmetic, leaf
from ampc._update import pairs
from ampc._update.graph import RuleGraph
from ampc._update.groups import HostNumbers, kind_of
from ampc._update.pairs import Pair
from ampc._update.refusal import Untraceable


def _on_integers(function: Callable[[Value, Value], Value]) -> Callable[[Pair, Pair], Pair]:
    return lambda a, b: pairs.from_integer(function(pairs.to_integer(a), pairs.to_integer(b)))


def _in_f32(op: str) -> Callable[[Pair], Pair]:
    return lambda a: Pair(a.high.apply(op))


def _ceil(a: Pair) -> Pair:
    return pairs.negate(pairs.floor(pairs.negate(a)))


_PAIR_FUNCTIONS: dict[Any, Callable[..., Pair]] = {
    operator.add: pairs.add,
    operator.sub: pairs.subtract,
    operator.mul: pairs.multiply,
    operator.truediv: pairs.divide,
    operator.neg: pairs.negate,
    operator.pow: lambda a, b: Pair(arithmetic("pow", a.high, b.high)),
    operator.floordiv: _on_integers(functools.partial(arithmetic, "floor_div")),
    operator.mod: _on_integers(lambda a, b: a - arithmetic("floor_div", a, b) * b),
    abs: lambda a: pairs.choose(a.high < 0, pairs.negate(a), a),
    min: lambda a, b: pairs.choose(pairs.is_less(b, a), b, a),
    max: lambda a, b: pairs.choose(pairs.is_less(a, b), b, a),
    float: lambda a: a,
    int: lambda a: pairs.choose(a.high < 0, _ceil(a), pairs.floor(a)),
    math.floor: pairs.floor,
    math.ceil: _ceil,
    math.sqrt: pairs.sqrt,
    math.exp: pairs.exp,
    math.log: pairs.log,
    **{getattr(math, name): _in_f32(f"math.{name}") for name in ("sin", "cos", "tanh", "erf", "expm1", "log1p")},
}
# These lose no digits, so a result that only a tensor op reads needs no pairs.
_F32_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    **{function: function for function in (operator.mul, operator.truediv, operator.neg, abs)},
    math.sqrt: lambda x: x.apply("math.sqrt"),
    float: lambda x: x,
}
_KEEP_INTEGERS = (operator.add, operator.sub, operator.mul, operator.neg, abs, min, max)
_NEED_INTEGERS = (operator.floordiv, operator.mod)
_TO_INTEGER = (int, math.floor, math.ceil)
_EXACT = (operator.neg, abs, min, max, float)
_DIVISIONS = (operator.truediv, *_NEED_INTEGERS)
_NEVER_RAISE = (*_KEEP_INTEGERS, float, math.tanh, math.erf)
# What the others raise in Python, where the program gives NaN or an infinity.
ARITHMETIC_ERRORS = ("ArithmeticError", "ZeroDivisionError", "OverflowError", "ValueError")
_CONDITIONS: dict[Any, Callable[..., Value]] = {
    math.isnan: lambda a: a.high.ne(a.high),
    math.isinf: lambda a: abs(a.high).eq(math.inf),
    math.isfinite: lambda a: abs(a.high) < math.inf,
    operator.lt: pairs.is_less,
    operator.le: lambda a, b: pairs.is_less(a, b) | pairs.is_equal(a, b),
    operator.eq: pairs.is_equal,
}


def _binary(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Scalar, Any], Any]:
    def apply(self: Scalar, other: Any) -> Any:
        if isinstance(other, Tensor):
            own = self.scalars.as_tensor(self)
            return function(other, own) if reflected else function(own, other)
        if not isinstance(other, bool) and kind_of(other) is None:
            return NotImplemented
        return self.scalars.apply(function, *((other, self) if reflected else (self, other)))

    return apply


class Scalar:
    def __init__(self, scalars: Scalars, kind: type, lower: Callable[[], Pair], position: int | None = None) -> None:
        """A known number has a `position` among the host's."""
        self.scalars, self.kind, self.position, self.pair = scalars, kind, position, functools.cache(lower)
        self.in_f32: Callable[[], Value] = lambda: self.pair().high
        # Whether the program's arithmetic has given it fewer digits than Python's would.
        self.is_rounded = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A real subclass of float would let C code read a value, which the trace would freeze."""
        return self.kind

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """With this, PyTorch accepts it as any argument, and hands the call to the mode that traces."""
        raise Untraceable("passes a changing number to PyTorch in a way that ampc cannot follow")

    def fixed(self) -> Any:
        """The plain number. The trace then holds for this value only."""
        if self.position is None:
            raise Untraceable("needs a rate, a count or a tensor's value as a plain Python number")
        return self.scalars.host.guard(self.position)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, reflected=True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, reflected=True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, reflected=True)
    __lt__, __gt__ = _binary(operator.lt), _binary(operator.lt, reflected=True)
    __le__, __ge__ = _binary(operator.le), _binary(operator.le, reflected=True)
    __eq__ = _binary(operator.eq)

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return ~equal if isinstance(equal, Tensor) else not equal

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self.scalars.apply(operator.neg, self)

    def __pos__(self) -> Scalar:
        return self

    def __abs__(self) -> Any:
        return self.scalars.apply(abs, self)

    def __float__(self) -> float:
        return float(self.fixed())

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.fixed(), digits)

    def __repr__(self) -> str:
        return repr(self.fixed())


def _pairs_for(function: Callable[..., Any], operands: list[Scalar]) -> list[Pair]:
    """A tie stays one where the result jumps, as in `8 / 10 >= 0.8` and `int(5 * 0.2)`."""
    first, *others = (x.pair() for x in operands)
    if any(x.is_rounded for x in operands):
        if function in _TO_INTEGER:
            first = pairs.snapped(first, pairs.floor(pairs.add(first, pairs.constant(first.high.graph, 0.5))))
        elif function in _CONDITIONS and others:
            first = pairs.snapped(first, others[0])
    return [first, *others]


class Scalars:
    """The numbers of one trace."""

    # Those of the run that is under way: they take a side of a branch, make a tensor of no dimensions, and tell
    # whether the step is within a `try` for an arithmetic error.
    decide: Callable[[Value], bool]
    as_tensor: Callable[[Scalar], Tensor]
    handles_errors: Callable[[], bool]

    def __init__(self, graph: RuleGraph, host: HostNumbers, prefix: str) -> None:
        self.graph, self.host, self._prefix = graph, host, prefix
        # By the name of a hyperparameter, the known number that it holds, and which part of its pair.
        self.inputs: dict[str, tuple[int, int]] = {}
        # Equal calculations give one scalar, so that later runs need not lower them again.
        self._made: dict[Hashable, Scalar] = {}

    def known(self, position: int) -> Scalar:
        def load(part: int) -> Value:
            name = f"{self._prefix}:{('number', 'remainder')[part]}{position}"
            self.inputs[name] = position, part
            return leaf(self.graph, f"amp.load {text.symbol(name)}", (), torch.float32)

        kind = kind_of(self.host.values[position])
        if kind is None:
            raise Untraceable(f"computes {self.host.values[position]} from its settings")
        return self._made.setdefault(position, Scalar(self, kind, lambda: Pair(load(0), load(1)), position))

    def rate(self, name: str, position: int) -> Scalar:
        """Any host may set that hyperparameter. While it is the setting's nearest f32, it has the setting's digits."""

        def lower() -> Pair:
            setting = self.known(position).pair()
            return pairs.choose(value.eq(setting.high), Pair(value, setting.low), Pair(value))

        value = leaf(self.graph, f"amp.load {text.symbol(name)}", (), torch.float32)
        scalar = Scalar(self, float, lower)
        scalar.in_f32 = lambda: value
        return self._made.setdefault(name, scalar)

    def of_pair(self, pair: Pair) -> Scalar:
        return self._made.setdefault((pair.high.name, pair.low and pair.low.name), Scalar(self, float, lambda: pair))

    def of_value(self, value: Value) -> Scalar:
        if value.dtype.is_floating_point:
            return self.of_pair(Pair(value))
        return self._made.setdefault(value.name, Scalar(self, int, lambda: pairs.from_integer(value)))

    def lift(self, number: Any) -> Scalar:
        if type(number) is Scalar:
            return number
        kind = kind_of(number) or int
        position = self.host.constant(kind(number))
        return self._made.setdefault(position, Scalar(self, kind, lambda: pairs.constant(self.graph, number), position))

    def _power(self, base: Any, exponent: Any) -> Any:
        """Those that keep more than an f32's digits."""
        if type(exponent) is not Scalar and exponent in (0.5, 1, 2):
            return self.apply(math.sqrt, base) if exponent == 0.5 else base * (base if exponent == 2 else exponent)
        if self.lift(base).position is not None and base > 0:
            return self.apply(math.exp, exponent * self.apply(math.log, base))
        return None

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What the function gives for numbers, of which some may be scalars."""
        operands = [*map(self.lift, arguments)]
        if function not in _NEVER_RAISE and function not in _CONDITIONS and self.handles_errors():
            if function not in _DIVISIONS:
                return function(*(x.fixed() for x in operands))
            if operands[1] == 0:
                raise ZeroDivisionError("division by zero")
        positions = [x.position for x in operands if x.position is not None]
        if len(positions) == len(operands):
            position = self.host.apply(function, *positions)
            return self.host.guard(position) if type(self.host.values[position]) is bool else self.known(position)
        if function in _CONDITIONS:
            return self.decide(_CONDITIONS[function](*_pairs_for(function, operands)))
        if function in (operator.pow, math.pow):
            function, power = operator.pow, self._power(*arguments)
            if power is not None:
                return power
        are_integers = all(x.kind is int for x in operands)
        if function not in _PAIR_FUNCTIONS or (function in _NEED_INTEGERS and not are_integers):
            raise Untraceable(f"applies {function.__name__} to a number that changes")
        is_integer = function in (*_TO_INTEGER, *_NEED_INTEGERS) or (are_integers and function in _KEEP_INTEGERS)
        lower = _PAIR_FUNCTIONS[function]
        result = Scalar(self, int if is_integer else float, lambda: lower(*_pairs_for(function, operands)))
        result.is_rounded = not is_integer and (function not in _EXACT or any(x.is_rounded for x in operands))
        if function in _F32_FUNCTIONS:
            result.in_f32 = functools.cache(lambda: _F32_FUNCTIONS[function](*(x.in_f32() for x in operands)))
        return self._made.setdefault((function, *map(id, operands)), result)
