"""The body of a step's function, as it is being built."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ampc._capture.ir import text


@dataclass(frozen=True)
class Site:
    """Where an op comes from, and what surrounds it there."""

    name: str = ""
    file: str = ""
    line: int = 0
    pinned: bool = False
    tracks_gradients: bool = True

    def location(self) -> str:
        return f"loc({text.string(self.name)}({text.string(self.file)}:{self.line}:0))"


@dataclass(frozen=True)
class _Op:
    result: str | None
    body: str
    operands: Sequence[str]
    site: Site
    result_count: int = 1


class Graph:
    def __init__(self) -> None:
        self.site = Site()
        # The random streams, in the order in which the forward pass draws from them.
        self.streams: list[int] = []
        # Whether PyTorch gets the gradients, and not only the compiled optimizer.
        self.hands_out_gradients = False
        self._sources = 0
        self._ops: list[_Op] = []
        self._leaves: dict[str, str] = {}

    def add(self, body: str, operands: Sequence[str], result_count: int = 1) -> str:
        """Appends an op and returns its result's name. An op with no operands is made only once."""
        if not operands and body in self._leaves:
            return self._leaves[body]
        result = f"%{len(self._ops)}"
        self._ops.append(_Op(result, body, operands, self.site, result_count))
        if not operands:
            self._leaves[body] = result
        return result

    def add_effect(self, body: str, operands: Sequence[str]) -> None:
        self._ops.append(_Op(None, body, operands, self.site))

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
        used, lines = {name.partition("#")[0] for name in results}, []
        for op in reversed(self._ops):
            if op.result is None or op.result in used:
                used.update(name.partition("#")[0] for name in op.operands)
                results_text = f"{op.result}:{op.result_count}" if op.result_count > 1 else op.result
                lines.append(f"{f'{results_text} = ' if op.result else ''}{op.body} {op.site.location()}")
        return lines[::-1], used
