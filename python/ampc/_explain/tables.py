"""The tables that the text and the page share."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ampc._explain.facts import Command, Facts
from ampc._overflow import Overflow

_FOLDER = re.compile(r"(?<![^\s(])/(?:[^/:\n]+/)+(?=[^/:\n]+:\d)")
_EVENTS_SHOWN = 20


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    # The columns that hold numbers, and the rows that deserve a look.
    numeric: tuple[int, ...] = ()
    stressed: set[int] = field(default_factory=set)


def size(count: float) -> str:
    unit = next((power for power in (3, 2, 1) if count >= 1024**power), 0)
    return f"{count / 1024**unit:.{min(unit, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def without_folders(text: str) -> str:
    return _FOLDER.sub("", text)


def _types(facts: Facts) -> Table:
    ops = facts.matrix_ops
    usual = Counter((op.operand_type, op.result_type) for op in ops).most_common(1)
    return Table(
        "Types",
        f"{facts.narrow_share:.1%} of the matrix FLOPs have 16-bit operands. All other arithmetic is f32.",
        ("module", "source", "op", "operands", "result", "why"),
        [
            (
                op.module,
                without_folders(op.source),
                op.op,
                op.operand_type,
                op.result_type,
                without_folders(op.reason),
            )
            for op in ops
        ],
        stressed={
            row
            for row, op in enumerate(ops)
            if op.result_type == "f32" and (op.operand_type, op.result_type) != usual[0][0]
        },
    )


def _count_calls(commands: Iterable[Command]) -> str:
    counts = Counter(command.kind for command in commands if command.kind != "kernel")
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())


def _kernels(facts: Facts) -> Table:
    places: dict[tuple[str, str], list[Command]] = defaultdict(list)
    for command in facts.commands:
        places[command.module, command.source].append(command)
    rows: list[tuple[str, ...]] = [
        (
            module,
            without_folders(source) or "(the update)",
            str(sum(command.kind == "kernel" for command in commands)),
            _count_calls(commands),
            size(sum(command.bytes for command in commands)),
        )
        for (module, source), commands in places.items()
    ]
    kernels = sum(command.kind == "kernel" for command in facts.commands)
    note = (
        f"{kernels} launches of generated kernels and {len(facts.commands) - kernels} other commands, in both passes. "
        "A fused kernel stands under its first op."
    )
    return Table("Kernels", note, ("module", "source", "kernels", "other commands", "moves"), rows, numeric=(2, 4))


def _memory(facts: Facts) -> Table:
    parts = [(part.part, part.bytes, part.fp32_bytes) for part in facts.memory if part.bytes or part.fp32_bytes]
    parts.append(("total", sum(part[1] for part in parts), sum(part[2] for part in parts)))
    rows: list[tuple[str, ...]] = [(name, size(mixed), size(wide)) for name, mixed, wide in parts]
    note = "Against the same code compiled at O0. Libraries' workspaces are left out."
    return Table("Memory", note, ("", "as compiled", "in fp32"), rows, numeric=(1, 2))


def _overflows(facts: Facts) -> Table:
    # A long run of skips must not push a repair out of sight.
    kinds: dict[tuple[str, ...], list[Overflow]] = defaultdict(list)
    for event in facts.overflows:
        kinds[event.cause, event.place, event.remedy].append(event)
    shown = list(kinds.values())[:_EVENTS_SHOWN]
    rows: list[tuple[str, ...]] = [
        (
            str(event.step),
            str(1 + len(repeats)),
            event.cause,
            without_folders(event.place) if event.op else "",
            f"{event.magnitude:.3g}",
            event.remedy,
        )
        for event, *repeats in shown
    ]
    note = f"The first {len(shown)} of {len(kinds)} kinds." if len(shown) < len(kinds) else ""
    return Table("Overflows", note, ("first step", "times", "cause", "where", "magnitude", "remedy"), rows, (0, 1, 4))


def tables_of(facts: Facts) -> list[Table]:
    return [table for make in (_types, _overflows, _kernels, _memory) if (table := make(facts)).rows]


def as_text(table: Table) -> str:
    lines = [table.headings, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def align(cells: tuple[str, ...]) -> str:
        padded = (
            cell.rjust(width) if column in table.numeric else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"  {'  '.join(padded)}".rstrip()

    return "\n".join([f"{table.title}. {table.note}".rstrip(), *map(align, lines)])
