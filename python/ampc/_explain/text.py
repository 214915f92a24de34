"""The explanation as text: in brief, within two screens whatever the model, or in full."""

import textwrap
from collections.abc import Sequence

from ampc._explain import tables
from ampc._explain.facts import Facts
from ampc._explain.summary import actions_of, figures_of
from ampc._explain.tables import Table
from ampc._explain.words import counted

_WIDTH, _HEIGHT = 120, 80
_NARROWEST_COLUMN = 12
_LINES_OF_AN_ACTION, _LINES_OF_A_REMARK = 3, 2
_LINES_OF_OVERFLOWS, _LINES_OF_FP8, _LINES_OF_KERNELS = 10, 14, 9
_FOOTER = 'Pass full=True for every layer and kernel, or call .save("report.html") on the result for a page.'


def _wrapped(text: str, first: str, most_lines: int | None) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, first, " " * len(first), max_lines=most_lines, break_on_hyphens=False)
    return wrapper.wrap(text)


def _shortened(cell: str, width: int) -> str:
    """Cuts a cell to the width from the left, since the end of a module's path or a source line says the most."""
    cell = " ".join(cell.splitlines())
    return cell if len(cell) <= width else f"...{cell[3 - width :]}"


def _aligned(table: Table, rows: Sequence[tuple[str, ...]], most_width: int | None = None) -> list[str]:
    lines = [table.headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    while most_width and sum(widths) + 2 * len(widths) > most_width and max(widths) > _NARROWEST_COLUMN:
        widths[widths.index(max(widths))] -= 1

    def align(column: int, cell: str) -> str:
        cell = _shortened(cell, widths[column])
        return cell.rjust(widths[column]) if column in table.numeric else cell.ljust(widths[column])

    return [f"  {'  '.join(align(*each) for each in enumerate(cells))}".rstrip() for cells in lines]


def as_text(table: Table) -> str:
    return "\n".join([f"{table.title}. {table.note}".rstrip(), *_aligned(table, table.rows)])


def _fitted(table: Table, height: int) -> list[str]:
    """The table in at most `height` lines, the first of them blank. Rows are kept in the order of its ranking."""
    if not table.rows:
        return []
    title = _wrapped(f"{table.title}. {table.note}", "", 1)
    remarks = {row: _wrapped(text, "      ", _LINES_OF_A_REMARK) for row, text in table.remarks.items()}
    room, kept = height - len(title) - 2, []
    if len(table.rows) + sum(map(len, remarks.values())) > room:
        room -= 1
    for row in table.ranking or range(len(table.rows)):
        room -= 1 + len(remarks.get(row, ()))
        if room < 0:
            break
        kept.append(row)
    kept.sort()
    heading, *lines = _aligned(table, [table.rows[row] for row in kept], _WIDTH)
    body = [each for row, line in zip(kept, lines, strict=True) for each in (line, *remarks.get(row, ()))]
    left_out = len(table.rows) - len(kept)
    return ["", *title, heading, *body, *([f"  ... and {counted(left_out, 'more row')}"] if left_out else [])]


def _summary(facts: Facts, most_lines: int | None) -> list[str]:
    lines = [*_wrapped(facts.title, "", 1), ""]
    for label, value, rest in figures_of(facts):
        lines += _wrapped(f"{value} {rest}", f"  {label:10}", None)
    actions = [line for action in actions_of(facts) for line in _wrapped(action, "  - ", most_lines)]
    return [*lines, "", "To act on:" if actions else "Nothing to act on.", *actions]


def brief_text(facts: Facts) -> str:
    head = _summary(facts, _LINES_OF_AN_ACTION) + _fitted(tables.brief_overflows(facts), _LINES_OF_OVERFLOWS)
    head += _fitted(tables.brief_fp8(facts), _LINES_OF_FP8)
    tail = _fitted(tables.brief_kernels(facts), _LINES_OF_KERNELS) + _fitted(tables.memory(facts), _HEIGHT)
    tail += ["", _FOOTER]
    return "\n".join(head + _fitted(tables.brief_types(facts), _HEIGHT - len(head) - len(tail)) + tail)


def full_text(facts: Facts) -> str:
    return "\n\n".join(["\n".join(_summary(facts, None)), *map(as_text, tables.tables_of(facts))])
