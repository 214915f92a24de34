"""Ops on complex64 tensors, in terms of their real and imaginary parts.

The other rules and decompositions are written for real numbers, so an op that is not named here is unsupported once
it meets a complex one. PyTorch's gradient of a complex tensor is just the pair of its parts' gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampc._capture.ir.graph import Graph
from ampc._capture.ir.pairs import join_parts, split_parts
from ampc._capture.ir.text import Shape
from ampc._capture.ir.value import Operand, Value, arithmetic, conform, select, splat, with_gradient
from ampc._capture.ops.angles import angle, hypotenuse
from ampc._capture.ops.table import RULES
from ampc._errors import UnsupportedError

# The ops whose real rule serves for each part alone, with the positions of the arguments that may be complex.
PARTWISE: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("_to_copy", "clone", "zero", "cat", "repeat", "flip", "tril", "triu"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "sum", "mean", "cumsum", "neg"), (0,)),
    **dict.fromkeys(("copy", "fill", "slice_scatter", "select_scatter"), (0, 1)),
    **dict.fromkeys(("masked_fill", "index_put", "constant_pad_nd"), (0, 2)),
    "where": (1, 2),
}
# The decompositions, ours or PyTorch's, that only move or fill elements.
DECOMPOSABLE = frozenset(
    {"split", "split_with_sizes", "unbind", "stack", "roll", "index", "index_put", "_index_put_impl_"}
    | {name for fill in ("empty", "zeros", "ones", "full") for name in (f"{fill}_like", f"new_{fill}")}
)


def has_complex(value: Any) -> bool:
    """Whether any of an op's arguments or results is a complex tensor, number or type."""
    if isinstance(value, tuple | list):
        return any(map(has_complex, value))
    dtype = value.dtype if isinstance(value, Tensor) else value
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)


@dataclass(frozen=True)
class Complex:
    """A part may be a number. The imaginary part of a real operand is the number 0, which costs no arithmetic."""

    real: Any
    imag: Any = 0


def operand_of(tensor: Tensor, value: Value) -> Complex | Value:
    return Complex(*split_parts(value)) if tensor.is_complex() else value


def _promoted(x: Complex | Operand | complex) -> Complex:
    if isinstance(x, Complex | complex):
        return Complex(x.real, x.imag)
    return Complex(x.to(torch.float32) if isinstance(x, Value) else x)


def _is_number(part: Operand, number: int) -> bool:
    return isinstance(part, int | float) and part == number


def _times(a: Operand, b: Operand) -> Operand:
    if _is_number(a, 0) or _is_number(b, 0):
        return 0
    return b if _is_number(a, 1) else a if _is_number(b, 1) else a * b


def _plus(a: Operand, b: Operand) -> Operand:
    return b if _is_number(a, 0) else a if _is_number(b, 0) else a + b


def _multiply(a: Complex, b: Complex) -> Complex:
    real = _plus(_times(a.real, b.real), -_times(a.imag, b.imag))
    return Complex(real, _plus(_times(a.real, b.imag), _times(a.imag, b.real)))


def _add(a: Complex, b: Complex, alpha: complex = 1) -> Complex:
    b = _multiply(b, _promoted(alpha))
    return Complex(_plus(a.real, b.real), _plus(a.imag, b.imag))


def _conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


def _divide(a: Complex, b: Complex, rounding_mode: str | None = None) -> Complex:
    if rounding_mode is not None or (_is_number(b.real, 0) and _is_number(b.imag, 0)):
        raise UnsupportedError("of complex numbers, with rounding or by the number 0")
    if _is_number(b.imag, 0):
        return Complex(a.real / b.real, a.imag / b.real)
    # In units of the divisor's longer part, whose square might not fit an f32.
    sizes = abs(b.real), abs(b.imag)
    unit = arithmetic("max", *sizes).detach() if isinstance(b.real, Value) else max(sizes)
    real, imag = b.real / unit, b.imag / unit
    product, divisor = _multiply(a, Complex(real, -imag)), (real * real + imag * imag) * unit
    return Complex(product.real / divisor, product.imag / divisor)


def _rotated(size: Value, phase: Value) -> Complex:
    return Complex(size * phase.apply("math.cos"), size * phase.apply("math.sin"))


def _polar(size: Complex, phase: Complex) -> Complex:
    """PyTorch takes the gradient of the size along the result, which is that of its absolute value."""
    radius = size.real
    return _rotated(with_gradient(radius, abs(radius)) if radius.differentiable else radius, phase.real)


def _magnitude(x: Complex) -> Value:
    """Its gradient at zero is zero."""
    is_zero = x.real.eq(0) & x.imag.eq(0)
    return select(is_zero, 0, hypotenuse(select(is_zero, 1, x.real), x.imag))


# Each takes the op's positional arguments as `Complex`.
COMPLEX_RULES: dict[str, Callable[..., Complex | Value]] = {
    "complex": lambda real, imag: Complex(real.real, imag.real),
    "polar": _polar,
    "add": _add,
    "sub": lambda a, b, alpha=1: _add(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _add(b, a, -alpha),
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda x: _divide(Complex(1), x),
    "exp": lambda x: _rotated(x.real.apply("math.exp"), x.imag),
    "_conj_physical": _conjugate,
    "abs": _magnitude,
    "angle": lambda x: angle(x.imag, x.real),
}
_FILLS = {"empty": 0, "zeros": 0, "ones": 1}


def _part(x: Any, which: str) -> Any:
    if isinstance(x, list | tuple):
        return [_part(item, which) for item in x]
    if isinstance(x, Value) and which == "imag":
        return splat(x.graph, 0, x.shape, torch.float32)
    return None if x is None else getattr(_promoted(x), which)


def _partwise(name: str, shape: Shape, args: Sequence[Any], options: dict[str, Any]) -> Complex:
    options = {key: torch.float32 if key == "dtype" else value for key, value in options.items()}
    parts: list[Any] = [
        RULES[name](*(_part(x, which) if at in PARTWISE[name] else x for at, x in enumerate(args)), **options)
        for which in ("real", "imag")
    ]
    return Complex(*(part.reshape(shape) for part in parts))


def lower_complex(graph: Graph, name: str, like: Tensor, args: Sequence[Any], options: dict[str, Any]) -> Value:
    """The value of an op's one result, which is `like` that tensor. Each tensor in `args` is its `operand_of`."""
    shape, result = tuple(like.shape), None
    if name in ("add", "sub", "rsub") and len(args) == 3:
        # The overloads that take a number have `alpha` by position.
        args, options = args[:2], {"alpha": args[2]}
    if name in COMPLEX_RULES:
        result = COMPLEX_RULES[name](*map(_promoted, args), **options)
    elif name in PARTWISE and like.is_complex():
        result = _partwise(name, shape, args, options)
    elif name == "full" or name in _FILLS:
        result = _promoted(args[1] if name == "full" else _FILLS[name])
    if result is None:
        raise UnsupportedError("for complex numbers")
    if isinstance(result, Value):
        return result
    return join_parts(*(conform(graph, part, shape, torch.float32) for part in (result.real, result.imag)))
