"""Sizes that vary from call to call.

Such a size is a `torch.SymInt`, though annotated as `int`. Python that branches on one, or turns it into a plain
number, leaves a condition behind, and the trace then serves only the sizes that meet it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_scalar, statically_known_true

# How a formula of the IR spells each kind of SymPy node: as an infix operator, or as a function.
_OPERATORS = {
    "Add": " + ",
    "Mul": " * ",
    **dict.fromkeys(("FloorDiv", "CleanDiv"), " // "),
    **dict.fromkeys(("Mod", "PythonMod"), " % "),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), " / "),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), " ** "),
}
_FUNCTIONS = {
    "Max": "max",
    "Min": "min",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "ToFloat": "float",
    "OpaqueUnaryFn_sqrt": "sqrt",
}


class SizeEnvironment(ShapeEnv):
    def simplify(self, expr: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        """PyTorch rewrites `int(a / b)` as `a // b`, which is wrong below zero. A factor of 1.0 hides that form."""
        hidden = expr.replace(_is_truncated_quotient, lambda node: node.func(1.0 * node.args[0]))
        return super().simplify(hidden, *args, **options)


def _is_truncated_quotient(node: Any) -> bool:
    if type(node).__name__ != "TruncToInt" or type(node.args[0]).__name__ != "IntTrueDiv":
        return False
    return not all(part.is_nonnegative for part in node.args[0].args)


def is_symbolic(number: object) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)


def surely(condition: bool) -> bool:
    """Whether it holds at every size. This leaves no condition behind, so it suits a shortcut."""
    return statically_known_true(condition)


def surely_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(surely(a == b) for a, b in zip(first, second, strict=True))


def _formula(node: Any) -> str | None:
    if node.is_Symbol or node.is_Integer:
        return str(node) if node.is_Symbol or node >= 0 else f"({node})"
    if node.is_Float:
        return f"({float(node)!r})"
    kind, operands = type(node).__name__, [_formula(operand) for operand in node.args]
    parts = [operand for operand in operands if operand is not None]
    if len(parts) < len(operands):
        return None
    if kind == "TruncToInt" and node.args[0].is_nonnegative:
        kind = "FloorToInt"
    if kind in _OPERATORS:
        return f"({_OPERATORS[kind].join(parts)})"
    return f"{_FUNCTIONS[kind]}({', '.join(parts)})" if kind in _FUNCTIONS else None


def formula(number: Any, real: bool = False) -> str | None:
    """The IR's text for a symbolic number. If there is none, `plain(number)` stands for it."""
    if not isinstance(number, torch.SymInt | torch.SymFloat) or number.node.expr.is_number:
        return None
    found = _formula(number.node.expr)
    if found is None:
        return None
    return f"$(float({found}))" if real or isinstance(number, torch.SymFloat) else f"$({found})"


def example(size: int) -> int:
    """Its value in this call. This leaves no condition behind."""
    return int(size.node.hint) if isinstance(size, torch.SymInt) else size


def plain(number: Any) -> Any:
    """Its value in this call, to which the trace is then bound."""
    return guard_scalar(number) if is_symbolic(number) else number
