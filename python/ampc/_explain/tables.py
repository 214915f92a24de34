"""The tables: in full, and in brief with repeated layers folded."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ampc._explain.facts import Command, Facts, MatrixOp, grouped
from ampc._explain.words import family, folded, percent, size, without_folders
from ampc._overflows.overflow import Overflow

_ABOUT_TYPES = "Matrix ops are products, convolutions, attention and recurrent layers. All other arithmetic is f32."
_FP8_CHOICES = {"tensor": "FP8", "rows": "FP8, row scales", "off": "16 bits"}


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    # The columns that hold numbers, and the rows that deserve a look.
    numeric: tuple[int, ...] = ()
    stressed: set[int] = field(default_factory=set)
    # For a brief table: a remark beneath some rows, and the order in which rows are kept when space is short.
    remarks: dict[int, str] = field(default_factory=dict)
    ranking: list[int] = field(default_factory=list)


def _unusual(facts: Facts) -> set[MatrixOp]:
    """The matrix ops that have an f32 result, unless their types and reason are the most common ones."""
    usual = Counter((op.operand_type, op.result_type, op.reason) for op in facts.matrix_ops).most_common(1)
    wide = (op for op in facts.matrix_ops if op.result_type == "f32")
    return {op for op in wide if (op.operand_type, op.result_type, op.reason) != usual[0][0]}


def _types(facts: Facts) -> Table:
    ops, unusual = facts.matrix_ops, _unusual(facts)
    return Table(
        "Types",
        _ABOUT_TYPES,
        ("module", "source", "op", "operands", "result", "why"),
        [
            (op.module, without_folders(op.source), op.op, op.operand_type, op.result_type, without_folders(op.reason))
            for op in ops
        ],
        stressed={row for row, op in enumerate(ops) if op in unusual},
    )


def brief_types(facts: Facts) -> Table:
    total, unusual = sum(op.flops for op in facts.matrix_ops) or 1, _unusual(facts)
    groups = grouped(
        facts.matrix_ops, lambda op: (family(op.module), op.source, op.op, op.operand_type, op.result_type, op.reason)
    )
    shares, firsts = [sum(op.flops for op in ops) / total for ops in groups], [ops[0] for ops in groups]
    rows: list[tuple[str, ...]] = [
        (
            folded(op.module for op in ops),
            without_folders(first.source),
            first.op,
            str(len(ops)),
            percent(share),
            first.operand_type,
            first.result_type,
        )
        for ops, first, share in zip(groups, firsts, shares, strict=True)
    ]
    # The reason that most ops have is given once.
    usual = next((row for row, op in enumerate(firsts) if op.result_type == "f32" and op not in unusual), None)
    remarks = {
        row: f"why: {without_folders(op.reason)}" for row, op in enumerate(firsts) if op in unusual or row == usual
    }
    return Table(
        "Types",
        _ABOUT_TYPES,
        ("module", "source", "op", "count", "FLOPs", "operands", "result"),
        rows,
        numeric=(3, 4),
        remarks=remarks,
        ranking=sorted(range(len(rows)), key=lambda row: (row not in remarks, -shares[row])),
    )


def _fp8_table(groups: list[list[MatrixOp]]) -> Table:
    def worst(errors: Iterable[float | None]) -> str:
        return max(((error, f"{error:.1%}") for error in errors if error is not None), default=(0, ""))[1]

    rows: list[tuple[str, ...]] = [
        (
            folded(op.module for op in ops) or without_folders(ops[0].source),
            str(len(ops)),
            _FP8_CHOICES[ops[0].fp8],
            worst(op.fp8_error for op in ops),
            worst(op.fp8_gradient_error for op in ops),
        )
        for ops in groups
    ]
    repaired = {row for row, ops in enumerate(groups) if ops[0].fp8 != "tensor"}
    note = "The errors that FP8 gives each product on the latest batch, or would give."
    ranking = sorted(range(len(rows)), key=lambda row: row not in repaired)
    headings = "module", "count", "choice", "result's error", "gradients' error"
    return Table("FP8", note, headings, rows, (1, 3, 4), repaired, ranking=ranking)


def _fp8(facts: Facts) -> Table:
    return _fp8_table([[op] for op in facts.matrix_ops if op.fp8])


def brief_fp8(facts: Facts) -> Table:
    return _fp8_table(grouped((op for op in facts.matrix_ops if op.fp8), lambda x: (family(x.module), x.source, x.fp8)))


def _count_calls(commands: Iterable[Command]) -> str:
    counts = Counter(command.kind for command in commands if command.kind != "kernel")
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())


def _kernel_table(facts: Facts, places: list[list[Command]], remark: str) -> Table:
    unplaced = "(the update)" if facts.has_update else "(inputs and outputs)"
    rows: list[tuple[str, ...]] = [
        (
            folded(command.module for command in commands),
            without_folders(commands[0].source) or unplaced,
            str(sum(command.kind == "kernel" for command in commands)),
            _count_calls(commands),
            size(sum(command.bytes for command in commands)),
        )
        for commands in places
    ]
    kernels = sum(command.kind == "kernel" for command in facts.commands)
    note = (
        f"{kernels} generated kernels and {len(facts.commands) - kernels} other commands run, in both passes. {remark}"
    )
    return Table("Kernels", note, ("module", "source", "kernels", "other commands", "moves"), rows, numeric=(2, 4))


def _kernels(facts: Facts) -> Table:
    places = grouped(facts.commands, lambda command: (command.module, command.source))
    return _kernel_table(facts, places, "A fused kernel stands under its first op.")


def brief_kernels(facts: Facts) -> Table:
    places = grouped(facts.commands, lambda command: (family(command.module), command.source))
    places.sort(key=lambda commands: -sum(command.bytes for command in commands))
    return _kernel_table(facts, places, "These move the most bytes.")


def memory(facts: Facts) -> Table:
    parts = [(part.part, part.bytes, part.fp32_bytes) for part in facts.memory if part.bytes or part.fp32_bytes]
    parts += [("total", sum(part[1] for part in parts), sum(part[2] for part in parts))] if parts else []
    rows: list[tuple[str, ...]] = [(name, size(mixed), size(wide)) for name, mixed, wide in parts]
    note = "Against the same code at O0, with whole logits and no budget. Libraries' workspaces are left out."
    return Table("Memory", note, ("", "as compiled", "in fp32"), rows, numeric=(1, 2))


def _peak(facts: Facts) -> Table:
    groups = grouped(facts.peak, lambda x: (x.is_gradient, family(x.module), x.source))
    groups.sort(key=lambda tensors: -sum(x.bytes for x in tensors))
    rows: list[tuple[str, ...]] = [
        (
            folded(x.module for x in tensors),
            without_folders(tensors[0].source),
            "gradients" if tensors[0].is_gradient else "activations",
            str(len(tensors)),
            size(sum(x.bytes for x in tensors)),
        )
        for tensors in groups
    ]
    note = "The tensors that are alive when they take the most bytes. Gradients are those of the weights."
    return Table("At the peak", note, ("module", "source", "kind", "count", "size"), rows, numeric=(3, 4))


def _recomputed(facts: Facts) -> Table:
    groups = grouped(facts.recomputed, lambda x: (family(x.module), x.source, x.kind))
    groups.sort(key=lambda commands: (-sum(x.flops for x in commands), -sum(x.bytes for x in commands)))
    flops = sum(command.flops for command in facts.commands) or 1
    rows: list[tuple[str, ...]] = [
        (
            folded(x.module for x in commands),
            without_folders(commands[0].source),
            f"{len(commands)} {commands[0].kind}",
            percent(sum(x.flops for x in commands) / flops),
            size(sum(x.bytes for x in commands)),
        )
        for commands in groups
    ]
    note = "The backward pass runs these again, so that their results need not be kept."
    return Table("Recomputed", note, ("module", "source", "commands", "FLOPs", "moves"), rows, numeric=(3, 4))


def _kinds(facts: Facts) -> list[list[Overflow]]:
    """Groups the overflows that are alike, so that a long run of skips cannot push a repair out of sight."""
    return grouped(facts.overflows, lambda event: (event.cause, event.place, event.remedy))


def _overflow_row(events: list[Overflow]) -> tuple[str, ...]:
    first = events[0]
    place = without_folders(first.place) if first.op else ""
    return str(first.step), str(len(events)), first.cause, place, f"{first.magnitude:.3g}", first.remedy


def _overflows(facts: Facts) -> Table:
    headings = "first step", "times", "cause", "where", "magnitude", "remedy"
    return Table("Overflows", "", headings, list(map(_overflow_row, _kinds(facts))), (0, 1, 4))


def brief_overflows(facts: Facts) -> Table:
    kinds = grouped(facts.overflows, lambda x: (x.cause, x.op, x.in_gradient, family(x.module), x.source, x.remedy))
    rows = [_overflow_row([replace(each[0], module=folded(x.module for x in each)), *each[1:]]) for each in kinds]
    remarks = {index: f"remedy: {row[-1]}" for index, row in enumerate(rows)}
    headings = "first step", "times", "cause", "where", "magnitude"
    return Table("Overflows", "", headings, [row[:-1] for row in rows], (0, 1, 4), remarks=remarks)


def tables_of(facts: Facts) -> list[Table]:
    return [
        table
        for make in (_types, _fp8, _overflows, _kernels, memory, _peak, _recomputed)
        if (table := make(facts)).rows
    ]
