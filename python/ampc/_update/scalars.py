"""What a traced step holds in place of a Python number that may change.

A number that follows from the groups' settings alone is *known*: the host computes it, and a branch on it is a guard.
The program computes any other, as from a rate, a count or `item()`, in f64. It takes both sides of a branch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ampc._capture.ir import text
from ampc._capture.ir.value import Value, leaf
from ampc._errors import user_line
from ampc._update import doubles, functions, integers
from ampc._update.doubles import Double
from ampc._update.faults import Cause
from ampc._update.graph import RuleGraph
from ampc._update.groups import HostNumbers, kind_of
from ampc._update.refusal import Untraceable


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
    def __init__(self, scalars: Scalars, kind: type, lower: Callable[[], Double], position: int | None = None) -> None:
        """A known number has a `position` among the host's."""
        self.scalars, self.kind, self.position, self.double = scalars, kind, position, functools.cache(lower)
        # For an integer: a bound on its size, and the i64 that it was read from, if any.
        self.bits: Callable[[], int] = lambda: integers.STATE_BITS
        self.source: Value | None = None
        self.place = user_line()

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


class Scalars:
    """The numbers of one trace."""

    # Those of the run that is under way: they take a side of a branch, fail the update under a condition, make a tensor
    # of no dimensions, and tell whether the step is within a `try` for an arithmetic error.
    decide: Callable[[Value], bool]
    fail_if: Callable[[Value, Cause], None]
    as_tensor: Callable[[Scalar], Tensor]
    handles_errors: Callable[[], bool]

    def __init__(self, graph: RuleGraph, host: HostNumbers, prefix: str) -> None:
        self.graph, self.host, self._prefix = graph, host, prefix
        # By the name of a hyperparameter, the known number that it holds, and which piece of that.
        self.inputs: dict[str, tuple[int, int]] = {}
        # Equal calculations give one scalar, so that later runs need not lower them again.
        self._made: dict[Hashable, Scalar] = {}

    def _once(self, key: Hashable, make: Callable[[], Scalar]) -> Scalar:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def known(self, position: int) -> Scalar:
        def load(piece: int) -> Value:
            name = f"{self._prefix}:number{position}.{piece}"
            self.inputs[name] = position, piece
            return leaf(self.graph, f"amp.load {text.symbol(name)}", (), torch.float32)

        kind = kind_of(self.host.values[position])
        if kind is None:
            raise Untraceable(f"computes {self.host.values[position]} from its settings")

        def make() -> Scalar:
            scalar = Scalar(self, kind, lambda: doubles.of_pieces([*map(load, range(doubles.PIECES))]), position)
            scalar.bits = lambda: self.host.guard(self.host.apply(integers.bits_of_setting, position))
            return scalar

        return self._once(position, make)

    def rate(self, name: str, position: int) -> Scalar:
        """Any host may set that hyperparameter. While it is the setting's nearest f32, it has the setting's digits."""

        def lower() -> Double:
            setting = self.known(position).double()
            value = leaf(self.graph, f"amp.load {text.symbol(name)}", (), torch.float32)
            return doubles.choose(value.eq(setting.to_f32()), setting, doubles.widened(value))

        return self._once(name, lambda: Scalar(self, float, lower))

    def of_double(self, double: Double) -> Scalar:
        return self._once(double.value.name, lambda: Scalar(self, float, lambda: double))

    def of_value(self, value: Value) -> Scalar:
        if value.dtype.is_floating_point:
            return self.of_double(doubles.widened(value))
        scalar = self._once(value.name, lambda: Scalar(self, int, lambda: doubles.widened(value)))
        scalar.source = value.to(torch.int64)
        return scalar

    def lift(self, number: Any) -> Scalar:
        if type(number) is Scalar:
            return number
        kind = kind_of(number) or int
        position = self.host.constant(plain := kind(number))
        scalar = self._once(position, lambda: Scalar(self, kind, lambda: doubles.constant(self.graph, plain), position))
        scalar.bits = lambda: int(plain).bit_length()
        return scalar

    def exact(self, integer: Scalar) -> Value:
        """As an i64. Its bound may rest on a guess, as for `int(x)`, and no guard protects an export. So it checks."""
        if integer.source is not None:
            return integer.source
        integers.require_exact(integer.bits())
        words = f"computes an integer of more than {integers.EXACT_BITS} bits, which a compiled update cannot hold"
        self.fail_if(abs(integer.double()) >= 2.0**integers.EXACT_BITS, Cause(words, integer.place))
        return integer.double().to_i64()

    def operand(self, scalar: Scalar) -> Value:
        """As PyTorch takes it for an op."""
        if scalar.kind is float:
            return scalar.double().to_f32()
        if scalar.source is not None:
            return scalar.source
        cause = Cause("raises OverflowError: an integer is too large for PyTorch", user_line())
        self.fail_if(abs(scalar.double()) > 2.0**63, cause)
        return scalar.double().to_i64()

    def require_f32(self, scalar: Scalar) -> None:
        """PyTorch checks a number that is an op's setting, such as `alpha`, where it only rounds an operand."""
        number = scalar.double()
        cause = Cause("raises RuntimeError: a number cannot be converted to float32 without overflow", user_line())
        self.fail_if(number.is_finite() & (abs(number) > torch.finfo(torch.float32).max), cause)

    def _bits_of_result(self, function: Callable[..., Any], operands: list[Scalar]) -> int | None:
        """None if the result is no integer."""
        if function in functions.TO_INTEGER:
            return operands[0].bits() if operands[0].kind is int else integers.STATE_BITS
        if any(x.kind is not int for x in operands):
            return None
        if function is not operator.pow:
            return integers.bits_of_result(function, *(x.bits() for x in operands))
        base, exponent = operands
        if exponent.position is None:
            raise Untraceable("raises an integer to a power that changes. With a float, as in 2.0 ** step, it compiles")
        return integers.in_range(base.bits() * exponent.fixed()) if exponent.fixed() >= 0 else None

    def _compute(self, function: Callable[..., Any], operands: list[Scalar]) -> Any:
        """The result of a function that the program computes."""
        bits = self._bits_of_result(function, operands)
        values = [x.double() for x in operands]
        if function in functions.CONDITIONS:
            return self.decide(functions.CONDITIONS[function](*values))
        needs_integers = function in (operator.floordiv, operator.mod)
        if function not in functions.RESULTS or (needs_integers and bits is None):
            raise Untraceable(f"applies {function.__name__} to a number that changes")
        for each in operands if needs_integers else ():
            self.exact(each)
        value = functions.RESULTS[function](*values)
        for condition, words in functions.errors(function, value, *values):
            self.fail_if(condition, Cause(words, user_line()))
        if bits is None:
            return self.of_double(value)
        result = self._once((function, *map(id, operands)), lambda: Scalar(self, int, lambda: value))
        result.bits = lambda: bits
        return result

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What the function gives for numbers, of which some may be scalars."""
        operands = [*map(self.lift, arguments)]
        if function not in functions.NEVER_RAISE and function not in functions.CONDITIONS and self.handles_errors():
            if function not in functions.DIVISIONS:
                return function(*(x.fixed() for x in operands))
            if operands[1] == 0:
                raise ZeroDivisionError("division by zero")
        positions = [x.position for x in operands if x.position is not None]
        if len(positions) < len(operands):
            return self._compute(function, operands)
        position = self.host.apply(function, *positions)
        return self.host.guard(position) if type(self.host.values[position]) is bool else self.known(position)
