"""Python's floats as f64 scalars of the IR, and as the bits in which states and hyperparameters hold them."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ampc._capture.ir.graph import Graph
from ampc._capture.ir.value import Value, arithmetic, emit, leaf

# A hyperparameter is an f32, which holds a whole number of 22 bits exactly. So three of them hold a float.
PIECES, _PIECE_BITS = 3, 22


def to_bits(number: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", number))[0]
    return bits


def from_bits(bits: int) -> float:
    number: float = struct.unpack("d", struct.pack("q", bits))[0]
    return number


def piece(number: float, index: int) -> float:
    return float(to_bits(number) % 2**64 >> index * _PIECE_BITS & (1 << _PIECE_BITS) - 1)


def _operator(op: str) -> Callable[[Double, Double], Double]:
    return lambda self, other: self.apply(op, other)


def _comparison(predicate: str) -> Callable[[Double, Double | float], Value]:
    def compare(self: Double, other: Double | float) -> Value:
        a, b = self.value, (other if isinstance(other, Double) else constant(self.value.graph, other)).value
        return emit(f"arith.cmpf {predicate}, {a}, {b} : {a.type}", [a, b], (), torch.bool)

    return compare


@dataclass(frozen=True, eq=False)
class Double:
    """The operators of a `Value` follow PyTorch's types, and would round it to f32."""

    value: Value

    def apply(self, op: str, *others: Double) -> Double:
        operands = [x.value for x in (self, *others)]
        return Double(emit(f"{op} {', '.join(map(str, operands))} : {{type}}", operands, (), torch.float64))

    def to_f32(self) -> Value:
        return self.value.convert("truncf", torch.float32)

    def to_i64(self) -> Value:
        return self.value.convert("fptosi", torch.int64)

    def bits(self) -> Value:
        return self.value.convert("bitcast", torch.int64)

    def is_nan(self) -> Value:
        return self.ne(self)

    def is_infinite(self) -> Value:
        return abs(self).eq(math.inf)

    def is_finite(self) -> Value:
        return abs(self) < math.inf

    def __neg__(self) -> Double:
        return self.apply("arith.negf")

    def __abs__(self) -> Double:
        return self.apply("math.absf")

    __add__, __sub__ = _operator("arith.addf"), _operator("arith.subf")
    __mul__, __truediv__ = _operator("arith.mulf"), _operator("arith.divf")
    __lt__, __le__, __gt__, __ge__ = _comparison("olt"), _comparison("ole"), _comparison("ogt"), _comparison("oge")
    eq, ne = _comparison("oeq"), _comparison("une")


def constant(graph: Graph, number: float) -> Double:
    return Double(leaf(graph, f"arith.constant dense<0x{to_bits(number) % 2**64:016X}>", (), torch.float64))


def widened(value: Value) -> Double:
    """Of an f32 or an integer."""
    return Double(value.convert("extf" if value.dtype.is_floating_point else "sitofp", torch.float64))


def with_bits(bits: Value) -> Double:
    return Double(bits.convert("bitcast", torch.float64))


def of_pieces(pieces: Sequence[Value]) -> Double:
    low, middle, high = (arithmetic("shift_left", x.to(torch.int64), at * _PIECE_BITS) for at, x in enumerate(pieces))
    return with_bits(low | middle | high)


def choose(condition: Value, if_true: Double, if_false: Double) -> Double:
    operands = [condition, if_true.value, if_false.value]
    body = f"arith.select {', '.join(map(str, operands))} : {condition.type}, {{type}}"
    return Double(emit(body, operands, (), torch.float64))
