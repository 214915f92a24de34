"""What `explain` returns."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ampc._errors import Error
from ampc._explain import page
from ampc._explain.facts import Facts, Spread
from ampc._explain.tables import as_text, tables_of

_Report = TypeVar("_Report")


class Explanation:
    """Each type and its reason, the kernels and the memory. It prints as text, and shows in a notebook as a page.

    Attributes:
        matrix_ops, commands, memory: The rows behind the tables.
        narrow_share: The share of the matrix FLOPs whose operands have 16 bits.
        compiled_share: The share of the matrix FLOPs that ran in ampc. The other attributes describe those alone.
    """

    def __init__(self, facts: Facts, measure: Callable[[], list[Spread]]) -> None:
        self.matrix_ops, self.commands, self.memory = facts.matrix_ops, facts.commands, facts.memory
        self.narrow_share, self.compiled_share = facts.narrow_share, facts.compiled_share
        self._facts, self._measure = facts, measure

    @functools.cached_property
    def _spreads(self) -> list[Spread] | str:
        try:
            return self._measure()
        except Error as error:
            return f"No batch was profiled: {error}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained HTML page, which adds the loss scale's history and each layer's exponents."""
        Path(path).write_text(page.document(self._facts, self._spreads), encoding="utf-8")

    def _repr_html_(self) -> str:
        return page.fragment(self._facts, self._spreads)

    def __repr__(self) -> str:
        return "\n\n".join([self._facts.title, *map(as_text, tables_of(self._facts))])


def shown(report: _Report, quiet: bool) -> _Report:
    """Prints it, unless a prompt or a notebook is about to show it as the call's value."""
    if not quiet and not hasattr(sys, "ps1"):
        print(report)
    return report
