"""A tensor of the IR, with operators that broadcast and promote as PyTorch's do."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from ampc._capture.ir import text
from ampc._capture.ir.graph import Graph
from ampc._capture.ir.sizes import surely, surely_equal
from ampc._capture.ir.text import Shape
from ampc._errors import UnsupportedError

_PROMOTION_ORDER = (torch.bool, torch.int32, torch.int64, torch.float32)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which the IR holds a PyTorch type. The compiler alone decides what is stored in 16 bits."""
    if dtype in _PROMOTION_ORDER:
        return dtype
    if dtype in (torch.float64, torch.float16, torch.bfloat16):
        return torch.float32
    if dtype in (torch.uint8, torch.int8, torch.int16):
        return torch.int32
    raise UnsupportedError(f"for {dtype}")


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        return arithmetic(name, other, self) if reflected else arithmetic(name, self, other)

    return apply


def _comparison(predicate: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: compare(predicate, self, other)


@dataclass(frozen=True, eq=False)
class Value:
    graph: Graph
    name: str
    shape: Shape
    dtype: torch.dtype
    # Whether a gradient flows from here to a trained parameter, be it zero. It is eager's `requires_grad`.
    differentiable: bool = False
    # The elements, if they were computed during capture.
    known: torch.Tensor | None = None
    # A tensor that broadcasts to those elements. It may be known where they are not, as the sizes vary.
    core: torch.Tensor | None = None
    # The trained tensors that the gradient is sure to reach, one bit for each. By default this is such a tensor.
    sources: int = -1
    # Whether it is made of constants alone, so that the compiler may fold it.
    foldable: bool = False

    def __post_init__(self) -> None:
        self.graph.types[self.name] = self.shape, self.dtype
        if self.sources < 0 or not self.differentiable:
            object.__setattr__(self, "sources", self.graph.new_source() if self.differentiable else 0)

    @property
    def type(self) -> str:
        return text.tensor_type(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return self.name

    def axis(self, dim: int) -> int:
        return int(dim) % max(self.rank, 1)

    def resized(self, dim: int, size: int) -> Shape:
        return (*self.shape[:dim], size, *self.shape[dim + 1 :])

    def convert(self, op: str, dtype: torch.dtype) -> Value:
        return emit(f"arith.{op} {self} : {self.type} to {{type}}", [self], self.shape, dtype)

    def to(self, dtype: torch.dtype) -> Value:
        dtype = working_dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.ne(0)
        if self.dtype == torch.bool:
            return self.convert("uitofp" if dtype.is_floating_point else "extui", dtype)
        if dtype.is_floating_point or self.dtype.is_floating_point:
            return self.convert("sitofp" if dtype.is_floating_point else "fptosi", dtype)
        return self.convert("extsi" if dtype == torch.int64 else "trunci", dtype)

    def apply(self, op: str, settings: str = "") -> Value:
        """A function from f32 tensors to tensors of the same type."""
        x = self.to(torch.float32)
        return emit(f"{op} {x}{settings} : {{type}}", [x], x.shape, x.dtype)

    def detach(self) -> Value:
        if not self.differentiable:
            return self
        return Value(self.graph, self.apply("amp.detach").name, self.shape, self.dtype)

    def _view(self, op: str, settings: str, shape: Iterable[int]) -> Value:
        return emit(f"amp.{op} {self}{settings} : {self.type} -> {{type}}", [self], tuple(shape), self.dtype)

    def reshape(self, shape: Sequence[int]) -> Value:
        return self if surely_equal(shape, self.shape) else self._view("reshape", "", shape)

    def broadcast(self, shape: Sequence[int]) -> Value:
        repeats = not surely(math.prod(shape) == self.count)
        result = self._view("broadcast", "", shape) if repeats else self.reshape(shape)
        return result if self.core is None else dataclasses.replace(result, core=self.core)

    def permute(self, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return self
        return self._view("transpose", " " + text.integers(order), [self.shape[dim] for dim in order])

    def swap(self, first: int, second: int) -> Value:
        exchange = {self.axis(first): self.axis(second), self.axis(second): self.axis(first)}
        return self.permute([exchange.get(dim, dim) for dim in range(self.rank)])

    def slice(self, dim: int, start: int, size: int) -> Value:
        if surely(size == self.shape[dim]):
            return self
        return self._view("slice", f" dim {dim} from {text.integer(start)}", self.resized(dim, size))

    def reduce(self, combiner: str, dims: Iterable[int]) -> Value:
        """Combines along some dimensions, which remain with a size of one."""
        axes = sorted({self.axis(dim) for dim in dims})
        x = self.to(torch.int64) if self.dtype == torch.bool else self
        if not axes or not x.rank:
            return x
        shape = tuple(size for dim, size in enumerate(x.shape) if dim not in axes)
        reduced = emit(f"amp.reduce {combiner} {x} {text.integers(axes)} : {x.type} -> {{type}}", [x], shape, x.dtype)
        return reduced.reshape([1 if dim in axes else size for dim, size in enumerate(x.shape)])

    def positions(self, dim: int) -> Value:
        return iota(self.graph, self.shape, self.axis(dim))

    def require(self, message: str) -> None:
        """Fails the step unless every element is true."""
        self.graph.add_effect(f"amp.assert {self}, {text.string(message)} : {self.type}", [self.name])

    def __neg__(self) -> Value:
        return self.apply("arith.negf") if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == torch.bool else -1)

    def __abs__(self) -> Value:
        return self.apply("math.absf") if self.dtype.is_floating_point else select(self < 0, -self, self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _comparison("lt"), _comparison("le"), _comparison("gt"), _comparison("ge")
    eq, ne = _comparison("eq"), _comparison("ne")


Operand = Value | float


def _sources(operands: Iterable[Value]) -> int:
    return functools.reduce(operator.or_, (x.sources for x in operands), 0)


def emit(body: str, operands: Sequence[Value], shape: Shape, dtype: torch.dtype) -> Value:
    """Adds an op. In `body`, "{type}" stands for the result's type."""
    graph = operands[0].graph
    name = graph.add(body.replace("{type}", text.tensor_type(shape, dtype)), [operand.name for operand in operands])
    differentiable = dtype.is_floating_point and any(x.differentiable for x in operands)
    foldable = all(x.foldable for x in operands)
    return Value(graph, name, shape, dtype, differentiable, sources=_sources(operands), foldable=foldable)


def emit_several(body: str, operands: Sequence[Value], shapes: Sequence[Shape]) -> tuple[Value, ...]:
    """Adds an op with several f32 results."""
    graph, differentiable = operands[0].graph, any(x.differentiable for x in operands)
    types = ", ".join(text.tensor_type(shape, torch.float32) for shape in shapes)
    name = graph.add(body.replace("{type}", types), [operand.name for operand in operands], len(shapes))
    return tuple(
        Value(graph, f"{name}#{i}", shape, torch.float32, differentiable, sources=_sources(operands))
        for i, shape in enumerate(shapes)
    )


def leaf(graph: Graph, body: str, shape: Sequence[int], dtype: torch.dtype) -> Value:
    """Adds an op that has no operands."""
    name = graph.add(f"{body} : {text.tensor_type(tuple(shape), dtype)}", [])
    return Value(graph, name, tuple(shape), dtype, foldable=body.startswith("arith.constant"))


def splat(graph: Graph, number: float, shape: Sequence[int], dtype: torch.dtype) -> Value:
    return leaf(graph, f"arith.constant dense<{text.literal(number, dtype)}>", shape, dtype)


def iota(graph: Graph, shape: Sequence[int], dim: int) -> Value:
    return leaf(graph, f"amp.iota dim {dim}", shape, torch.int64)


def concat(pieces: Sequence[Value], dim: int) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    dtype = common_dtype(pieces)
    pieces = [piece.to(dtype) for piece in pieces]
    names, types = ", ".join(piece.name for piece in pieces), ", ".join(piece.type for piece in pieces)
    shape = pieces[0].resized(dim, sum(piece.shape[dim] for piece in pieces))
    return emit(f"amp.concat {names} dim {dim} : {types} -> {{type}}", pieces, shape, dtype)


def _dtype_of(operand: Operand) -> torch.dtype:
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, bool | torch.SymBool):
        return torch.bool
    if isinstance(operand, torch.SymInt):
        return torch.int64
    if isinstance(operand, int):
        return torch.int32 if abs(operand) < 2**31 else torch.int64
    return working_dtype(torch.float32 if isinstance(operand, float | torch.SymFloat) else torch.complex64)


def common_dtype(operands: Iterable[Operand], at_least: torch.dtype = torch.bool) -> torch.dtype:
    return max((at_least, *map(_dtype_of, operands)), key=_PROMOTION_ORDER.index)


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    def combine(a: Shape, b: Shape) -> Shape:
        pairs = zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True)
        return tuple(second if first == 1 else first for first, second in pairs)

    return functools.reduce(combine, shapes, ())


def inverse_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def conform(graph: Graph, operand: Operand, shape: Shape, dtype: torch.dtype) -> Value:
    return operand.to(dtype).broadcast(shape) if isinstance(operand, Value) else splat(graph, operand, shape, dtype)


def _align(a: Operand, b: Operand, at_least: torch.dtype, *others: Value) -> tuple[Value, Value]:
    values = [x for x in (a, b, *others) if isinstance(x, Value)]
    shape, dtype = broadcast_shape(x.shape for x in values), common_dtype((a, b), at_least)
    return conform(values[0].graph, a, shape, dtype), conform(values[0].graph, b, shape, dtype)


# The narrowest type that each operation works in, its op for floats, and its op for integers.
_ARITHMETIC = {
    "add": (torch.int32, "arith.addf", "arith.addi"),
    "sub": (torch.int32, "arith.subf", "arith.subi"),
    "mul": (torch.int32, "arith.mulf", "arith.muli"),
    "max": (torch.int32, "arith.maximumf", "arith.maxsi"),
    "min": (torch.int32, "arith.minimumf", "arith.minsi"),
    "div": (torch.float32, "arith.divf", ""),
    "pow": (torch.float32, "math.powf", ""),
    "floor_div": (torch.int32, "", "arith.floordivsi"),
    "trunc_div": (torch.int32, "", "arith.divsi"),
    "trunc_rem": (torch.int32, "", "arith.remsi"),
    "shift_left": (torch.int32, "", "arith.shli"),
    "shift_right": (torch.int32, "", "arith.shrsi"),
    "and": (torch.bool, "", "arith.andi"),
    "or": (torch.bool, "", "arith.ori"),
    "xor": (torch.bool, "", "arith.xori"),
}


def arithmetic(name: str, a: Operand, b: Operand) -> Value:
    at_least, float_op, integer_op = _ARITHMETIC[name]
    x, y = _align(a, b, at_least)
    return emit(
        f"{float_op if x.dtype.is_floating_point else integer_op} {x}, {y} : {{type}}", [x, y], x.shape, x.dtype
    )


def compare(predicate: str, a: Operand, b: Operand) -> Value:
    x, y = _align(a, b, torch.int32)
    if x.dtype.is_floating_point:
        op = f"arith.cmpf {'u' if predicate == 'ne' else 'o'}{predicate}"
    else:
        op = f"arith.cmpi {'' if predicate in ('eq', 'ne') else 's'}{predicate}"
    return emit(f"{op}, {x}, {y} : {x.type}", [x, y], x.shape, torch.bool)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    x, y = _align(if_true, if_false, torch.bool, condition)
    chooser = condition.to(torch.bool).broadcast(x.shape)
    chosen = emit(f"arith.select {chooser}, {x}, {y} : {chooser.type}, {{type}}", [chooser, x, y], x.shape, x.dtype)
    core = condition.core
    if not condition.foldable or (core is not None and core.numel() > 1):
        return chosen
    # The compiler drops a branch that a constant condition never takes.
    return dataclasses.replace(chosen, sources=x.sources & y.sources if core is None else (x if core else y).sources)


def depending_on(value: Value, others: Iterable[Value]) -> Value:
    """The same value, which gives a gradient of zero to each trained tensor that only `others` lead to.

    Zero is not `None` to an optimizer: weight decay and momentum still apply.
    """
    for other in others:
        if value.dtype.is_floating_point and other.sources & ~value.sources:
            if not surely_equal(other.shape, value.shape):
                other = other.reshape([other.count]).slice(0, 0, 1).reshape(())
            # The condition never holds, but the compiler does not fold it.
            value = select(other < -math.inf, other, value)
    return value


def with_gradient(value: Value, model: Value) -> Value:
    """The elements of `value`, with the gradient of `model` wherever that is finite."""
    if not model.differentiable:
        return value.detach()
    zero = model.detach() - model
    return value.detach() - select(zero.eq(zero), zero, 0)
