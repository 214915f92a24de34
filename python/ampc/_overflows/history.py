"""A run's loss scales and skips, for the page that `explain` draws."""

from collections import deque
from typing import NamedTuple

from ampc._native.library import StepStatus

_MOST_MARKS = 10_000


class Mark(NamedTuple):
    step: int
    scale: float
    skipped: bool


class History:
    def __init__(self, calls: int = 0) -> None:
        self.calls = calls
        # The calls that were skipped, or that had another scale than the one before.
        self.marks: deque[Mark] = deque(maxlen=_MOST_MARKS)

    def note(self, status: StepStatus, is_call: bool = True) -> None:
        if status.skipped or not self.marks or self.marks[-1].scale != status.scale:
            self.marks.append(Mark(self.calls, status.scale, bool(status.skipped)))
        self.calls += is_call
