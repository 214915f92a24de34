"""Open sizes of a module that runs without Python, whose text must therefore state their defaults and conditions."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ampc._capture.ir.text import Shape
from ampc._capture.symbols import Dim, Symbols
from ampc._errors import Error

# A string of the IR that has no formulas, or the name of one of PyTorch's symbols.
_STRING_OR_SYMBOL = re.compile(r'(\$"[^"]*")|"[^"]*"|(?<![%\w])s\d+\b')


def _comparisons(condition: ast.expr) -> Iterator[str]:
    """`$require` takes one comparison, so `2 <= n <= 9 and n != 4` gives three."""
    if isinstance(condition, ast.BoolOp) and isinstance(condition.op, ast.And):
        for part in condition.values:
            yield from _comparisons(part)
    elif isinstance(condition, ast.Compare):
        sides = [condition.left, *condition.comparators]
        for left, op, right in zip(sides, condition.ops, sides[1:], strict=False):
            yield ast.unparse(ast.Compare(left, [op], [right]))
    else:
        raise Error(f"the step needs {ast.unparse(condition)}, which the IR cannot state")


class NamedSymbols(Symbols):
    def __init__(self, shapes: Sequence[Shape], dims: Mapping[str, Sequence[Dim]]) -> None:
        """The dimensions under one name share a symbol."""
        self._name_of = {dim: name for name, group in dims.items() for dim in group}
        self._shared: dict[str, Any] = {}
        self._defaults: dict[str, int] = {}
        self._renamed: dict[str, str] = {}
        super().__init__(shapes, self._name_of)

    def _open(self, dim: Dim) -> Any:
        name = self._name_of[dim]
        if name not in self._shared:
            self._shared[name], self._defaults[name] = super()._open(dim), self._example[dim[0]][dim[1]]
            self._renamed[str(self._shared[name])] = name
        return self._shared[name]

    def declarations(self) -> list[str]:
        """`complete` writes them, since a condition can arise until the capture is over."""
        return []

    def _rename(self, found: re.Match[str]) -> str:
        if found[1]:
            return f'$"{_STRING_OR_SYMBOL.sub(self._rename, found[1][2:-1])}"'
        return self._renamed.get(found[0], found[0])

    def complete(self, lines: Sequence[str], least: Mapping[str, int]) -> list[str]:
        """The captured lines with the sizes' names, after their defaults and conditions."""
        assert self.environment is not None
        names = list(self._shared)
        guards = self.environment.produce_guards_expression(list(self._shared.values()), ignore_static=False)
        conditions = [f"{least[name]} <= {name}" for name in names]
        if guards:
            guards = re.sub(r"L\['t(\d+)'\]", lambda found: names[int(found[1])], guards)
            conditions += _comparisons(ast.parse(guards, mode="eval").body)
        return [
            *(f"$default({name} = {value})" for name, value in self._defaults.items()),
            *(f"$require({condition})" for condition in dict.fromkeys(conditions)),
            *(_STRING_OR_SYMBOL.sub(self._rename, line) for line in lines),
        ]
