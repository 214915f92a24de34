"""What a call of a step returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ampc._errors import Error, as_assertion
from ampc._native.library import StepStatus, Symptom
from ampc._native.runtime import Trainer


class PendingStatus:
    """One step's status. It must be read before the trainer's next step."""

    def __init__(self, source: Trainer | StepStatus, origins: Mapping[str, set[str]]) -> None:
        """`origins` has the lines of the user's own that led to each line of an installed package."""
        self._origins = origins
        self._trainer = source if isinstance(source, Trainer) else None
        self._status = source if isinstance(source, StepStatus) else StepStatus()
        self.fault: Error | None = None

    @property
    def is_ready(self) -> bool:
        """Whether reading it is sure to wait for nothing."""
        return self._trainer is None or not self._trainer.is_asynchronous

    def status(self) -> StepStatus:
        if self._trainer is not None:
            try:
                self._trainer.wait(self._status)
            except Error as fault:
                own = [line for place, lines in self._origins.items() if f"{place}:" in str(fault) for line in lines]
                self.fault = as_assertion(Error(f"{fault} (reached from {' or '.join(sorted(own))})") if own else fault)
            self._trainer = None
        return self._status

    def is_healthy(self, trainer: Trainer) -> bool:
        """Whether the call gave no cause to skip, and was not skipped. It must be the trainer's latest."""
        return not self.status().skipped and self.fault is None and trainer.symptom() is Symptom.HEALTHY


class StepResult:
    """The result of one call. It stays valid through later calls.

    `loss` and the tensors in `extras` are on the model's device. Reading any other attribute waits for the device.
    """

    def __init__(self, loss: Tensor, extras: Any, pending: PendingStatus) -> None:
        self.loss = loss
        self.extras = extras
        self._pending = pending

    @property
    def skipped(self) -> bool:
        """Whether an update was due, and was dropped because what it would write was not finite."""
        return bool(self._pending.status().skipped)

    @property
    def scale(self) -> float:
        """The loss scale that this call used."""
        return float(self._pending.status().scale)

    @property
    def grad_norm(self) -> float:
        """The norm of the whole gradient, unscaled and before clipping. NaN for a call that only accumulates."""
        return float(self._pending.status().grad_norm)

    def __repr__(self) -> str:
        return (
            f"StepResult(loss={float(self.loss):.6g}, skipped={self.skipped}, scale={self.scale:g}, "
            f"grad_norm={self.grad_norm:.6g})"
        )
