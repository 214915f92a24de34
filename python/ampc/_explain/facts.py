"""The data behind an explanation: what the compiler reports of a program, and what a replay measures."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ampc._native.runtime import explain, users_line
from ampc._overflows.history import Mark
from ampc._overflows.overflow import Overflow

_Row = TypeVar("_Row")


def grouped(rows: Iterable[_Row], key: Callable[[_Row], Hashable]) -> list[list[_Row]]:
    """Groups the rows by key. The groups are in the order of their first rows."""
    groups: dict[Hashable, list[_Row]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


@dataclass(frozen=True)
class MatrixOp:
    """A matrix product, a convolution, an attention or a recurrent layer. `flops` are of the forward pass."""

    name: str
    op: str
    module: str
    source: str
    operand_type: str
    result_type: str
    reason: str
    flops: int
    # For a product that is large enough for FP8: "tensor" or "rows" by its scales, or "off" after a repair.
    fp8: str = ""
    # The relative errors that FP8 gives its result and its gradients on the latest batch, where they were measured.
    fp8_error: float | None = None
    fp8_gradient_error: float | None = None


@dataclass(frozen=True)
class Command:
    """A generated kernel, a library call or a copy. `bytes` are the least that it reads and writes."""

    kind: str
    name: str
    module: str
    source: str
    bytes: int
    flops: int
    is_recomputed: bool = False


@dataclass(frozen=True)
class LiveTensor:
    """One in a step's arena, when that is fullest."""

    module: str
    source: str
    bytes: int
    is_gradient: bool


@dataclass(frozen=True)
class Memory:
    part: str
    bytes: int
    fp32_bytes: int


@dataclass(frozen=True)
class Histogram:
    """A histogram of the exponents in one matrix op's result, or in its gradient."""

    name: str
    module: str
    op: str
    is_gradient: bool
    is_narrow: bool
    # The base-2 logarithm of the largest magnitude. None if that is zero or not finite.
    top: float | None
    # How many elements have each exponent, in a sample of those that are finite and not zero.
    counts: Mapping[int, int]
    # The relative error that the op's own rounding gives its result. None for a gradient, or an op in f32.
    error: float | None
    # Likewise for FP8, and for the gradients too.
    fp8_error: float | None = None


def read_histograms(values: Iterable[Mapping[str, Any]], scale: float = 1) -> list[Histogram]:
    """Reads a replay's measurements. Gradients are multiplied by the loss `scale`, as they are in the step."""
    histograms = []
    for value in values:
        if "exponents" not in value:
            continue
        shift = math.log2(scale) if value["is_gradient"] else 0
        largest = max(abs(float(value["least"])), abs(float(value["greatest"])))
        top = math.log2(largest) + shift if 0 < largest < math.inf else None
        counts = {exponent + round(shift): count for exponent, count in value["exponents"]}
        labels = value["name"], value["module"], value["op"], value["is_gradient"], value["is_narrow"]
        errors = (float(value[key]) if key in value else None for key in ("error", "fp8_error"))
        histograms.append(Histogram(*labels, top, counts, *errors))
    return histograms


@dataclass
class Facts:
    title: str
    matrix_ops: list[MatrixOp] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    peak: list[LiveTensor] = field(default_factory=list)
    overflows: list[Overflow] = field(default_factory=list)
    # The scale's history, and how many calls it covers. Empty if the scale is not the compiler's.
    marks: list[Mark] = field(default_factory=list)
    calls: int = 0
    # The fraction of the forward pass's matrix FLOPs that ran in ampc, and not in PyTorch.
    compiled_share: float = 1.0
    # Why a step is not one program, and the matrix FLOPs that PyTorch ran by source line, as far as those are known.
    cause: str = ""
    flops_in_pytorch: Counter[str] = field(default_factory=Counter)
    # Whether the programs are a whole step, and not pieces or regions.
    has_update: bool = False
    program_count: int = 0
    is_at_o0: bool = True

    def add_programs(self, modules: Iterable[tuple[str, str]]) -> None:
        """Adds the facts of programs, given the text and the options of each. A loop may list one many times."""
        explained = functools.cache(explain)
        for source, options in modules:
            self.program_count += 1
            found = explained(source, options)
            self.is_at_o0 &= found["opt_level"] == "O0"
            self._add(found)

    def _add(self, found: Mapping[str, Any]) -> None:
        self.matrix_ops += [MatrixOp(**fields) for fields in found["matrix_ops"]]
        for fields in found["commands"]:
            # The commands of the update and the status have no line of the user's.
            self.commands.append(Command(**fields | {"source": users_line(fields["source"])}))
        self.peak += [LiveTensor(**fields | {"source": users_line(fields["source"])}) for fields in found["peak"]]
        before = {memory.part: memory for memory in self.memory}
        self.memory = []
        for fields in found["memory"]:
            earlier = before.get(fields["part"], Memory("", 0, 0))
            # Regions run one after another, in one arena.
            combine = max if fields["part"] == "scratch" else sum
            sizes = combine((earlier.bytes, fields["bytes"])), combine((earlier.fp32_bytes, fields["fp32_bytes"]))
            self.memory.append(Memory(fields["part"], *sizes))

    def add_fp8_errors(self, histograms: Iterable[Histogram]) -> None:
        """Layers that share a program share their ops' names, and the worst error stands for all."""
        measured = sorted((x.fp8_error, x.name, x.is_gradient) for x in histograms if x.fp8_error is not None)
        worst = {(name, is_gradient): error for error, name, is_gradient in measured}
        self.matrix_ops = [
            replace(op, fp8_error=worst.get((op.name, False)), fp8_gradient_error=worst.get((op.name, True)))
            for op in self.matrix_ops
        ]

    def _share(self, *types: str) -> float:
        total = sum(op.flops for op in self.matrix_ops)
        return sum(op.flops for op in self.matrix_ops if op.operand_type in types) / total if total else 0.0

    @property
    def narrow_share(self) -> float:
        return self._share("f16", "bf16", "fp8")

    @property
    def fp8_share(self) -> float:
        return self._share("fp8")

    @property
    def recomputed(self) -> list[Command]:
        return [command for command in self.commands if command.is_recomputed]
