"""Reads each call's status when it is needed, and does what follows: diagnosis, repairs and the schedule."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler

from ampc._distributed.ranks import Ranks
from ampc._errors import Error, FailedAssertionError
from ampc._native.library import Symptom
from ampc._native.runtime import Program, Trainer
from ampc._overflows.history import History
from ampc._overflows.policy import Gather, Occasion, OverflowPolicy, new_log
from ampc._overflows.repairs import Repairs
from ampc._settings import Settings
from ampc._step.result import PendingStatus


@dataclass(frozen=True)
class Replay:
    """What it takes to diagnose the call of a whole program."""

    trainer: Trainer
    program: Program
    input_names: Callable[[], list[str]]
    settings: Settings


class Statuses:
    def __init__(self, schedulers: Sequence[LRScheduler], may_repair: bool, ranks: Ranks | None) -> None:
        self.policy, self.history = OverflowPolicy(new_log(), may_repair), History()
        self.scheduler_is_due = False
        # Identifies the checkpoint that was loaded last, so that ranks can check that they loaded the same one.
        self.loaded: object = None
        self._schedulers, self._ranks = schedulers, ranks
        self._unread: tuple[PendingStatus, Replay | None, bool] | None = None
        self._unapplied: tuple[PendingStatus, Replay | None] | None = None

    def expect(self, pending: PendingStatus, replay: Replay | None = None, is_call: bool = True) -> None:
        self._unread = pending, replay, is_call

    def restart(self, calls: int, scheduler_is_due: bool, repairs: Repairs, probed: Iterable[str]) -> None:
        self.policy.restart(repairs, probed)
        self.history, self.scheduler_is_due, self._unapplied = History(calls), scheduler_is_due, None

    def read(self) -> None:
        """Waits for the latest status, and leaves the scheduler alone."""
        if self._unread is None:
            return
        pending, replay, is_call = self._unread
        status = pending.status()
        self.scheduler_is_due = bool(status.applied and self._schedulers)
        self._unread = None
        self.history.note(status, is_call)
        if status.applied:
            self.policy.note_status(status)
            return
        self._unapplied = pending, replay
        # A diagnosis needs every rank. One rank alone may be reading `overflows`, so it waits for the next call.
        if self._ranks is None:
            self._handle_unapplied()

    def settle(self) -> None:
        """Finishes the latest call: reads its status, handles any overflow, and steps the scheduler."""
        self.read()
        self._handle_unapplied()
        self.advance_scheduler()

    def advance_scheduler(self) -> None:
        is_due, self.scheduler_is_due = self.scheduler_is_due, False
        for scheduler in self._schedulers if is_due else ():
            scheduler.step()

    def gather(self, trainer: Trainer) -> Gather | None:
        ranks = self._ranks
        return None if ranks is None else Gather(ranks.size, functools.partial(ranks.gather, device=trainer.device))

    def _handle_unapplied(self) -> None:
        if self._unapplied is None:
            return
        (call, replay), self._unapplied = self._unapplied, None
        if replay is not None and self._needs_diagnosis(call.fault, replay):
            occasion = Occasion(self.history.calls - 1, replay.input_names(), self.gather(replay.trainer))
            # The runtime also undoes a back-off that was not the scale's fault.
            report = self.policy.handle(replay.trainer, replay.program, occasion)
        else:
            report = self.policy.note_status(call.status())
        report.show()
        if call.fault is not None and not report.is_repaired:
            raise call.fault

    def _needs_diagnosis(self, fault: Error | None, replay: Replay) -> bool:
        # An assert that a value is finite may have failed only because of f16. Any other fault is the user's.
        may_be_overflow = isinstance(fault, FailedAssertionError) and replay.settings.can_overflow
        if fault is not None and (not may_be_overflow or self._ranks is not None):
            return False
        return replay.trainer.symptom() is not Symptom.HEALTHY
