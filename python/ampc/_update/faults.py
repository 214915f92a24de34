"""Where a step's Python would raise, its rule fails an assertion, which withholds the update.

An error counts only on the path that meets it. So each holder's results end in a *fault*: the number of its first
error. The paths merge that as they do a moment, and the assertions test the merged faults.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ampc._capture.ir import text
from ampc._capture.ir.graph import Site
from ampc._capture.ir.value import Value, arithmetic, select, splat
from ampc._update.graph import RuleGraph

# Larger than any error's number, so that the least of several faults is the one that the step met first.
_NO_FAULT = 2**30


@dataclass(frozen=True)
class Cause:
    # It continues "the optimizer's step ...".
    words: str
    place: tuple[str, int]


class Faults:
    """Those of one trace."""

    def __init__(self, graph: RuleGraph) -> None:
        self._graph = graph
        self._numbers: dict[Cause, int] = {}

    def number(self, cause: Cause) -> int:
        return self._numbers.setdefault(cause, len(self._numbers))

    def first(self, errors: Sequence[tuple[Value, int]]) -> Value:
        """Each error is a condition and its cause's number."""
        fault = splat(self._graph, _NO_FAULT, (), torch.int32)
        for condition, number in reversed({(x.name, number): (x, number) for x, number in errors}.values()):
            fault = select(condition, number, fault)
        return fault

    def assertions(self, faults: Iterable[str]) -> Iterator[tuple[str, str]]:
        """For the holders' merged faults, the name of each condition, and the line that asserts it."""
        values = [Value(self._graph, name, (), torch.int32) for name in dict.fromkeys(faults)]
        if not values or not self._numbers:
            return
        least = functools.reduce(functools.partial(arithmetic, "min"), values)
        for cause, number in self._numbers.items():
            holds, message = least.ne(number), f"the optimizer's step {cause.words}, so the update was not applied"
            location = Site("", *cause.place).location()
            yield holds.name, f"amp.assert {holds}, {text.string(message)} : {holds.type} {location}"
