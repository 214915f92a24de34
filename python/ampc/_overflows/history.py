"""A run's loss scales and skips, and the warning that it has stalled."""

import math
import warnings
from collections import deque
from typing import NamedTuple

from ampc._errors import OverflowWarning, user_line
from ampc._native.library import StepStatus
from ampc._overflows.overflow import Overflow

# The default dynamic scale falls from its largest value to its smallest in 38.
LONG_RUN = 50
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
        self._run, self._next_warning = 0, LONG_RUN
        self._has_bad_loss = self._window_has_bad_loss = False

    def note(self, status: StepStatus, is_call: bool = True) -> None:
        if status.skipped or not self.marks or self.marks[-1].scale != status.scale:
            self.marks.append(Mark(self.calls, status.scale, bool(status.skipped)))
        self.calls += is_call
        self._window_has_bad_loss |= is_call and not math.isfinite(status.loss)
        if status.applied or status.skipped:
            self._has_bad_loss, self._window_has_bad_loss = self._window_has_bad_loss, False
            self._run = self._run + 1 if status.skipped else 0

    def warn_if_stalled(self, latest: Overflow | None) -> None:
        """After 50 skips in a row, and again after 500, 5,000 and so on."""
        if self._run < self._next_warning:
            return
        self._next_warning *= 10
        if self._has_bad_loss:
            symptom = "the loss is not finite, which no loss scale can cure"
        elif latest is not None and not latest.in_gradient:
            symptom = "a value of the forward pass is not finite, though the loss is"
        else:
            symptom = f"the gradients are not finite at loss scale {self.marks[-1].scale:g}, though the loss is"
        warnings.warn_explicit(
            f"training has stalled: the last {self._run} updates were all skipped: {symptom}. The latest was {latest}",
            OverflowWarning,
            *user_line(),
        )
