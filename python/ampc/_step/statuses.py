"""Reads each call's status when it is needed, and does what follows: diagnosis, repairs and the schedule."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.optim.lr_scheduler import LRScheduler

from ampc._distributed.ranks import Ranks
from ampc._errors import FailedAssertionError
from ampc._native.library import StepStatus, Symptom
from ampc._native.runtime import Program, Trainer
from ampc._overflows.history import History
from ampc._overflows.triage import Case, Remedies, Ruling, Triage, new_log
from ampc._settings import Settings
from ampc._step.result import Outcome

REMEDIES = Remedies(
    overflowed_gradient="skipped the update, and backed the loss scale off",
    otherwise="skipped the update, and left the loss scale alone",
)


@dataclass(frozen=True)
class Replay:
    """What it takes to diagnose the call of a whole program."""

    trainer: Trainer
    program: Program
    input_names: Callable[[], list[str]]
    settings: Settings


class Statuses:
    def __init__(self, schedulers: Sequence[LRScheduler], may_repair: bool, ranks: Ranks | None) -> None:
        self.triage, self.history = Triage(new_log(), REMEDIES, may_repair), History()
        self.scheduler_is_due = False
        # What tells the latest loaded state from another, which other ranks might have loaded.
        self.loaded: object = None
        self._schedulers, self._ranks = schedulers, ranks
        self._unread: tuple[Outcome, Replay | None, bool] | None = None
        self._unapplied: tuple[Outcome, Replay | None] | None = None

    def expect(self, outcome: Outcome, replay: Replay | None = None, is_call: bool = True) -> None:
        self._unread = outcome, replay, is_call

    def restart(self, calls: int, scheduler_is_due: bool) -> None:
        self.history, self.scheduler_is_due, self._unapplied = History(calls), scheduler_is_due, None

    def read(self) -> None:
        """Waits for the latest status, and leaves the scheduler alone."""
        if self._unread is None:
            return
        outcome, replay, is_call = self._unread
        status = outcome.status()
        self.scheduler_is_due = bool(status.applied and self._schedulers)
        self._unread = None
        self.history.note(status, is_call)
        if status.applied:
            self.triage.note_success()
            return
        self._unapplied = outcome, replay
        # Ranks raise and diagnose together, and so only within a call, which is the one thing that all are sure to do.
        if self._ranks is None:
            self._handle_failure()

    def settle(self) -> None:
        """Does all that the latest call has left to do."""
        self.read()
        self._handle_failure()
        self.advance_scheduler()

    def advance_scheduler(self) -> None:
        is_due, self.scheduler_is_due = self.scheduler_is_due, False
        for scheduler in self._schedulers if is_due else ():
            scheduler.step()

    def _handle_failure(self) -> None:
        if self._unapplied is None:
            return
        (outcome, replay), self._unapplied = self._unapplied, None
        # An assert that a value is finite may have failed only because of f16.
        may_be_ours = isinstance(outcome.fault, FailedAssertionError) and replay and replay.settings.can_overflow
        if outcome.fault is not None and (not may_be_ours or self._ranks is not None):
            raise outcome.fault
        ruling = None if replay is None else self._examine(outcome.status(), replay)
        if outcome.fault is not None and not (ruling and ruling.is_repaired):
            raise outcome.fault
        if ruling:
            self.triage.report(ruling)
        self.history.warn_if_stalled(next(reversed(self.triage.log), None))

    def _examine(self, status: StepStatus, replay: Replay) -> Ruling | None:
        """Diagnoses the latest call if it was not finite, and mends what can be mended."""
        trainer = replay.trainer
        symptom = trainer.symptom()
        if symptom is Symptom.HEALTHY:
            return None
        in_gradient = symptom is Symptom.GRADIENT_NOT_FINITE
        case = Case(
            step=self.history.calls - 1,
            in_gradient=in_gradient,
            inputs=trainer.batch,
            input_names=replay.input_names(),
            diagnose=functools.partial(trainer.diagnose, replay.program),
            results=[torch.tensor(status.loss, device="cpu")],
            is_at_floor=in_gradient and replay.settings.is_at_floor(status.scale),
        )
        if self._ranks is not None:
            case = replace(case, gather=functools.partial(self._ranks.gather, device=trainer.device))
        ruling = self.triage.examine(case)
        if in_gradient and ruling.excuses_scale:
            trainer.excuse_scale()
        return ruling
