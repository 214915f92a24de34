"""The body of a step's function, as it is being built."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from ampc._capture.ir import text


@dataclass(frozen=True)
class Site:
    """Where an op comes from, and what surrounds it there."""

    name: str = ""
    file: str = ""
    line: int = 0
    pinned: bool = False
    tracks_gradients: bool = True
    # Zero outside `torch.utils.checkpoint`. Within, it alternates between 1 and 2 from one checkpoint to the next.
    checkpoint: int = 0
    # Whether a product must be FP8 or must not, if `precision=` says.
    fp8: bool | None = None

    def location(self) -> str:
        return f"loc({text.string(self.name)}({text.string(self.file)}:{self.line}:0))"


@dataclass(frozen=True)
class Op:
    result: str | None
    body: str
    operands: Sequence[str]
    site: Site
    result_count: int = 1

    @property
    def results(self) -> list[str]:
        return [f"{self.result}#{i}" for i in range(self.result_count)] if self.result_count > 1 else [self.head]

    @property
    def head(self) -> str:
        return f"{self.result}:{self.result_count}" if self.result_count > 1 else self.result or ""

    def line(self) -> str:
        return f"{f'{self.head} = ' if self.result else ''}{self.body} {self.site.location()}"


@dataclass
class CustomGradient:
    """The names of the values that surround the `backward` of a custom autograd Function."""

    # None for an input that has no gradient.
    inputs: list[str | None]
    values: list[str]
    # The gradient of each value, and each input that gets a gradient with that gradient.
    incoming: list[str] = field(default_factory=list)
    outgoing: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    """A constant that is too large for the module's text, and so is an argument of the function."""

    name: str
    tensor: torch.Tensor
    declaration: str


def defining_name(name: str) -> str:
    return name.partition("#")[0]


def needed_ops(ops: Sequence[Op], results: Iterable[str]) -> tuple[list[Op], set[str]]:
    """Those that the results and the effects need, and the names that those use."""
    used, needed = set(map(defining_name, results)), []
    for op in reversed(ops):
        if op.result is None or op.result in used:
            used.update(map(defining_name, op.operands))
            needed.append(op)
    return needed[::-1], used


class Graph:
    def __init__(self, takes_tables: bool = False) -> None:
        self.site = Site()
        self.takes_tables = takes_tables
        self.tables: list[Table] = []
        # The random streams, in the order in which the forward pass draws from them.
        self.streams: list[int] = []
        # Whether PyTorch gets the gradients, and not only the compiled optimizer.
        self.hands_out_gradients = False
        self._sources = 0
        self.ops: list[Op] = []
        self.types: dict[str, tuple[text.Shape, torch.dtype]] = {}
        self.custom_gradients: dict[str | None, CustomGradient] = {}
        # The ops whose second derivative would be wrong, with the names of PyTorch's ops that they spell.
        self.first_order: dict[str | None, str] = {}
        self._leaves: dict[str, str] = {}

    def add(self, body: str, operands: Sequence[str], result_count: int = 1) -> str:
        """Appends an op and returns its result's name. An op with no operands is made only once."""
        if not operands and body in self._leaves:
            return self._leaves[body]
        result = f"%{len(self.ops)}"
        self.ops.append(Op(result, body, operands, self.site, result_count))
        if not operands:
            self._leaves[body] = result
        return result

    def add_effect(self, body: str, operands: Sequence[str]) -> None:
        self.ops.append(Op(None, body, operands, self.site))

    def new_source(self) -> int:
        """A bit of `Value.sources` that stands for one trained tensor."""
        self._sources += 1
        return 1 << self._sources

    def new_stream(self) -> int:
        """A random stream that follows from the op's name, so that a change elsewhere in the model leaves it alone."""
        stream = zlib.crc32(text.string(self.site.name).encode())
        while stream in self.streams:
            stream += 1
        self.streams.append(stream)
        return stream

    def print(self, results: Iterable[str]) -> tuple[list[str], set[str]]:
        """The lines that the results and effects need, and the names that those use."""
        ops, used = needed_ops(self.ops, results)
        return [op.line() for op in ops], used
