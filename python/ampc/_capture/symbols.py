"""The sizes that one capture leaves open, and the conditions on them that it finds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic

from ampc._capture.ir.sizes import SizeEnvironment
from ampc._capture.ir.text import Shape
from ampc._torch_private.autograd import NamedSource

# The position of a tensor, and one of its dimensions.
Dim = tuple[int, int]


@dataclass(frozen=True)
class Conditions:
    """The shapes that a capture serves."""

    example: Sequence[Shape]
    # The IR's name for each size that is open.
    names: dict[Dim, str]
    test: CodeType | None
    # The open sizes that the model turned into plain numbers.
    bound: frozenset[Dim]

    def differences(self, shapes: Sequence[Shape]) -> set[Dim]:
        return {
            (position, dim)
            for position, (shape, example) in enumerate(zip(shapes, self.example, strict=True))
            for dim, size in enumerate(shape)
            if size != example[dim]
        }

    def admit(self, shapes: Sequence[Shape]) -> bool:
        if not self.differences(shapes) <= self.names.keys():
            return False
        sizes = {f"t{number}": shapes[position][dim] for number, (position, dim) in enumerate(self.names)}
        return self.test is None or bool(eval(self.test, SYMPY_INTERP, {"L": sizes}))

    def option(self, shapes: Sequence[Shape]) -> str:
        """What the pipeline's options need, to specialise the IR for these shapes."""
        sizes = ",".join(f"{name}={shapes[position][dim]}" for (position, dim), name in self.names.items())
        return f" sizes={sizes}" if sizes else ""


class Symbols:
    def __init__(self, shapes: Sequence[Shape], varying: Collection[Dim] = ()) -> None:
        """PyTorch treats sizes of 0 and 1 apart, so those stay numbers."""
        self._example = shapes
        dims = sorted((position, dim) for position, dim in varying if shapes[position][dim] > 1)
        self.environment = SizeEnvironment(duck_shape=False) if dims else None
        self._sizes: dict[Dim, Any] = {dim: self._open(dim) for dim in dims}
        self._names = {dim: str(size) for dim, size in self._sizes.items()}

    def _open(self, dim: Dim) -> Any:
        assert self.environment is not None
        size, source = self._example[dim[0]][dim[1]], NamedSource(f"size_{dim[0]}_{dim[1]}")
        symbol = self.environment.create_symbol(size, source, DimDynamic.DYNAMIC)
        return self.environment.create_symintnode(symbol, hint=size, source=source)

    def shape(self, position: int) -> Shape:
        return tuple(self._sizes.get((position, dim), size) for dim, size in enumerate(self._example[position]))

    def declarations(self) -> list[str]:
        return [f"$require({name} >= 2)" for name in self._names.values()]

    def conditions(self) -> Conditions:
        """Once the capture is over."""
        sizes = list(self._sizes.values())
        test = self.environment.produce_guards_expression(sizes, ignore_static=False) if self.environment else None
        bound = frozenset(dim for dim, size in self._sizes.items() if size.node.expr.is_number)
        return Conditions(self._example, self._names, compile(test, "<sizes>", "eval") if test else None, bound)
