"""Says once that a function runs in pieces, and measures how much of it is compiled."""

import warnings

from ampc._errors import Error, FallbackWarning, user_line
from ampc._lazy.pieces import matrix_flops
from ampc._lazy.recorder import Recorder
from ampc._native.runtime import Program

# Counting slows PyTorch's ops down, so after the first calls only one in so many is counted.
_CALLS_PER_COUNT = 64


class ShareReport:
    def __init__(self, subject: str, expects_whole: bool = True) -> None:
        """Unless it `expects_whole`, pieces are worth a warning only where PyTorch runs matrix work between them."""
        self._subject, self._expects_whole, self._calls, self._has_warned = subject, expects_whole, 0, False
        # Of the latest call that was counted.
        self._programs: list[Program] = []
        self._flops_in_pytorch = 0

    def wants_count(self) -> bool:
        self._calls += 1
        awaits_cause = self._expects_whole and not self._has_warned
        return awaits_cause or self._calls < _CALLS_PER_COUNT or self._calls % _CALLS_PER_COUNT == 0

    @property
    def compiled_share(self) -> float:
        compiled = sum(map(matrix_flops, self._programs)) if self._flops_in_pytorch else 0
        return compiled / (compiled + self._flops_in_pytorch) if self._flops_in_pytorch else 1.0

    def note(self, recorder: Recorder, programs: list[Program], cause: Error | None) -> None:
        """`cause` is None if all of the call was one program."""
        if recorder.counter is None:
            return
        self._programs, self._flops_in_pytorch = programs, recorder.counter.flops
        cause = cause if self._expects_whole else recorder.cause_of_flops
        if cause is not None and not self._has_warned:
            self._has_warned = True
            text = (
                f"{cause}. So {self._subject} runs in pieces, with {self.compiled_share:.0%} of its matrix FLOPs "
                "compiled, and PyTorch runs the rest in f32"
            )
            if recorder.has_given_autograd_back:
                text = f"{cause}. So {self._subject} runs in pieces from its next call on, and this one in PyTorch"
            warnings.warn_explicit(text, FallbackWarning, *user_line())
