"""The table of rules.

A rule takes an ATen op's arguments, with a `Value` for each tensor, and returns the op's result. PyTorch has
checked the arguments by then. The tracer gives the result PyTorch's type and shape, so a rule may ignore `keepdim`.
"""

from collections.abc import Callable
from typing import TypeVar

from ampc._capture.ir.value import Value

Rule = Callable[..., Value | tuple[Value, ...]]
_R = TypeVar("_R", bound=Rule)

# By the op's name, for all of its overloads.
RULES: dict[str, Rule] = {}
# The rules that take the shape of the op's first result before its arguments.
SHAPED: set[str] = set()


def rule(*names: str, shaped: bool = False) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(names, function))
        SHAPED.update(names if shaped else ())
        return function

    return register
