"""When to probe: as the runtime's schedule says, and whenever a call has a matrix op that no probe has seen."""

import functools
from collections.abc import Iterable, Set
from typing import Any

from ampc._errors import error_at_user_line
from ampc._native import library as native
from ampc._native.runtime import Program


@functools.lru_cache  # Every call of a step asks.
def with_fp8_ops(subjects: frozenset[str], fp8_ops: frozenset[str]) -> frozenset[str]:
    """A larger batch may bring a product that has been probed before up to FP8's size."""
    return subjects | {f"{name}:fp8" for name in fp8_ops}


def subjects_of(program: Program, has_gradients: bool) -> Set[str]:
    """What a probe of the program covers. One that saw no gradients does not stand in for one that would."""
    names = with_fp8_ops(program.narrow_ops, program.fp8_ops)
    return names if has_gradients else {f"{name}:forward" for name in names}


class ProbeSchedule:
    def __init__(self, probed: Iterable[str] = ()) -> None:
        """`probed` goes into checkpoints, so that a resumed run probes the very calls that the first one would."""
        self.probed = set(probed)
        self._latest_step, self._latest_news = -1, set[str]()

    def is_due(self, program: Program, subjects: Set[str], step: int | None) -> bool:
        """`step` is as in `ampc_probe_is_due`, or None within a region's window of micro-batches."""
        is_scheduled = step is not None and native.library().ampc_probe_is_due(program.handle, step)
        return bool(subjects) and bool(is_scheduled or not self.probed >= subjects)

    def note_probe(self, subjects: Set[str], step: int) -> None:
        if step != self._latest_step:
            self._latest_step, self._latest_news = step, set()
        self._latest_news |= subjects - self.probed
        self.probed |= subjects

    def note_void(self, step: int) -> None:
        """A probe learns nothing from a batch that is not finite, or whose forward pass overflows."""
        if step == self._latest_step:
            self.probed -= self._latest_news


def read_probed(saved: Any) -> list[str]:
    if not isinstance(saved, list | tuple) or not all(isinstance(name, str) for name in saved):
        raise error_at_user_line(f"cannot load this state: its probed ops should be a list of names, not {saved!r}")
    return list(saved)
