"""What `explain` returns."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ampc._errors import Error
from ampc._explain import page
from ampc._explain.facts import Facts, Histogram
from ampc._explain.text import brief_text, full_text

_Report = TypeVar("_Report")


class Explanation:
    """A summary, each type and its reason, the kernels and the memory. It prints as text, and a notebook shows a page.

    Attributes:
        matrix_ops, commands, memory: The rows behind the tables.
        narrow_share: The share of the matrix FLOPs whose operands have 16 bits or fewer.
        fp8_share: The share whose operands have 8.
        compiled_share: The share of the matrix FLOPs that ran in ampc. The other attributes describe those alone.
    """

    def __init__(self, facts: Facts, measure: Callable[[], list[Histogram]], full: bool = False) -> None:
        self._facts, self._measure, self._is_full = facts, measure, full
        if any(op.fp8 for op in facts.matrix_ops) and not isinstance(self._histograms, str):
            facts.add_fp8_errors(self._histograms)
        self.matrix_ops, self.commands, self.memory = facts.matrix_ops, facts.commands, facts.memory
        self.narrow_share, self.compiled_share = facts.narrow_share, facts.compiled_share
        self.fp8_share = facts.fp8_share

    @functools.cached_property
    def _histograms(self) -> list[Histogram] | str:
        try:
            return self._measure()
        except Error as error:
            return f"No batch was profiled: {error}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained HTML page, which adds the loss scale's history and each layer's exponents."""
        Path(path).write_text(page.document(self._facts, self._histograms), encoding="utf-8")

    def _repr_html_(self) -> str:
        return page.fragment(self._facts, self._histograms)

    def __repr__(self) -> str:
        return full_text(self._facts) if self._is_full else brief_text(self._facts)


def shown(report: _Report, quiet: bool) -> _Report:
    """Prints the report, unless an interactive prompt or a notebook is about to show it as the call's value."""
    if not quiet and not hasattr(sys, "ps1"):
        print(report)
    return report
