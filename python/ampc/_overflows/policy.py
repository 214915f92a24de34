"""The runtime's overflow policy, which makes every decision. This binds it, logs its reports and shows its messages."""

import ctypes
import logging
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass

from torch import Tensor

from ampc._errors import Error, OverflowWarning, user_line
from ampc._native import library as native
from ampc._native.library import MessageKind, RepairMode, ScaleLevel, StepStatus
from ampc._native.runtime import Batch, Program, Trainer, describe
from ampc._native.signals import DeferredSignals
from ampc._overflows.overflow import Cause, Overflow
from ampc._overflows.probes import ProbeSchedule
from ampc._overflows.repairs import Repairs, as_options, scaled_ops

_MOST_LOGGED = 10_000
_LOGGER = logging.getLogger("ampc")


def new_log() -> deque[Overflow]:
    return deque(maxlen=_MOST_LOGGED)


@dataclass(frozen=True)
class OverflowReport:
    """As `ampc_overflow_report`."""

    overflows: Sequence[Overflow] = ()
    messages: Sequence[tuple[MessageKind, str]] = ()
    is_repaired: bool = False
    undo_backoff: bool = False

    @property
    def cause(self) -> Cause:
        return self.overflows[0].cause

    def show(self) -> None:
        """Comes after acting on the report, since the user may have turned warnings into errors."""
        for kind, text in self.messages:
            if kind is MessageKind.NEW_PLACE:
                # As a warning, it would end such a run at its first bad batch.
                _LOGGER.warning("ampc: %s", text)
            else:
                warnings.warn_explicit(text, OverflowWarning, *user_line())


_EMPTY_REPORT = OverflowReport()


class Gather:
    """An `ampc_gather`. An exception cannot pass through C, so it is kept in `error`."""

    def __init__(self, ranks: int, all_gather: Callable[[bytes], list[bytes]]) -> None:
        self.error: BaseException | None = None

        def callback(_: object, own: int, size: int, everyones: int) -> bool:
            try:
                parts = all_gather(ctypes.string_at(own, size))
                ctypes.memmove(everyones, b"".join(part.ljust(size) for part in parts), size * ranks)
            except BaseException as error:
                self.error = error
            return self.error is None

        self.raw = native.CGather(None, ranks, native.ALL_GATHER(callback))


@dataclass(frozen=True)
class Occasion:
    """What Python knows of a step or pass that was not finite, or is to be probed, as in `ampc_overflow_context`."""

    step: int
    input_names: Sequence[str] = ()
    gather: Gather | None = None
    batch: Batch | None = None
    outputs: Sequence[Tensor] = ()
    scale_level: ScaleLevel = ScaleLevel.UNKNOWN
    is_quiet_about_fp32: bool = False

    def context(self) -> native.COverflowContext:
        names = [name.encode(errors="backslashreplace") for name in self.input_names]
        outputs = [describe(x.dtype, x.shape, x.data_ptr()) for x in self.outputs]
        return native.COverflowContext(
            self.step,
            (ctypes.c_char_p * len(names))(*names),
            self.gather and ctypes.pointer(self.gather.raw),
            self.batch and ctypes.pointer(self.batch.raw),
            (native.CTensor * len(outputs))(*outputs),
            len(outputs),
            self.scale_level,
            self.is_quiet_about_fp32,
        )


def _overflow_of(raw: native.COverflow) -> Overflow:
    found = raw.finding
    texts = found.op, found.name, found.module, found.source, raw.action, raw.place, raw.text
    op, name, module, source, action, place, text = (each.decode(errors="replace") for each in texts)
    evidence = list(Cause)[found.cause], op, name, module, source, bool(found.in_gradient), found.magnitude
    return Overflow(raw.step, *evidence, action, bool(raw.replayed), None if raw.rank < 0 else raw.rank, place, text)


class OverflowPolicy:
    """Python compiles the repairs itself, with `options`, as it keeps a program for each shape and each piece."""

    def __init__(
        self,
        log: deque[Overflow],
        may_repair: bool,
        *,
        is_advisory: bool = False,
        is_quiet: bool = False,
    ) -> None:
        self.log, self._is_advisory, self._is_quiet = log, is_advisory, is_quiet
        self._mode = RepairMode.BY_HOST if may_repair else RepairMode.NEVER
        # Autograd runs backward passes on threads of its own.
        self._lock = threading.RLock()
        self._library, self._report = native.library(), native.COverflowReport()
        self._destroy: Callable[[], object] = lambda: None
        self.restart({})

    def restart(self, repairs: Repairs, probed: Iterable[str] = ()) -> None:
        """Goes on from a checkpoint, and forgets all failures but for the log."""
        listed = [native.CRepair(op.encode(), kind.encode()) for op, kind in repairs.items()]
        given = (native.CRepair * len(listed))(*listed)
        handle = ctypes.c_void_p()
        self._library.ampc_overflow_policy_create(
            native.COverflowSettings(self._mode, self._is_advisory, given, len(given)), handle
        )
        with self._lock:
            self._destroy()
            self._handle = handle
            self._destroy = finalizer = weakref.finalize(self, self._library.ampc_overflow_policy_destroy, handle)
            finalizer.atexit = False
            self._set_repairs(repairs)
            self.schedule = ProbeSchedule(probed)

    def _set_repairs(self, repairs: Repairs) -> None:
        self.repairs: Repairs = dict(repairs)
        self.options = as_options(repairs)
        self.scaled_ops = scaled_ops(repairs) if self._mode is not RepairMode.NEVER else set()

    def _take_report(self, is_quiet_about_fp32: bool = False) -> OverflowReport:
        raw = self._report
        if not raw.overflow_count and not raw.message_count:
            return _EMPTY_REPORT
        if raw.repaired:
            self._set_repairs({each.op.decode(): each.kind.decode() for each in raw.repairs[: raw.repair_count]})
        messages = [] if self._is_quiet else raw.messages[: raw.message_count]
        report = OverflowReport(
            [*map(_overflow_of, raw.overflows[: raw.overflow_count])],
            [(MessageKind(message.kind), message.text.decode(errors="replace")) for message in messages],
            bool(raw.repaired),
            bool(raw.undo_backoff),
        )
        if report.overflows and (report.cause is Cause.FP32 or (report.cause is Cause.FORWARD and report.is_repaired)):
            self.schedule.note_void(report.overflows[0].step)
        if not is_quiet_about_fp32 or report.is_repaired or report.cause is not Cause.FP32:
            self.log.extend(report.overflows)
        return report

    def _consult(
        self, function: Callable[..., None], trainer: Trainer, program: Program, occasion: Occasion
    ) -> OverflowReport:
        trainer.follow_stream()
        with self._lock, DeferredSignals():
            try:
                function(trainer.handle, program.handle, self._handle, occasion.context(), self._report)
            except Error:
                if occasion.gather is not None and occasion.gather.error is not None:
                    raise occasion.gather.error from None
                raise
            return self._take_report(occasion.is_quiet_about_fp32)

    def handle(self, trainer: Trainer, program: Program, occasion: Occasion) -> OverflowReport:
        """For a step, this takes the place of `note_status`."""
        return self._consult(self._library.ampc_trainer_handle_overflow, trainer, program, occasion)

    def agrees_with(self, other: "OverflowPolicy") -> bool:
        """Whether both have the same repairs, and have probed the same ops."""
        return self.repairs == other.repairs and self.schedule.probed == other.schedule.probed

    def wants_probe(self, program: Program, subjects: Set[str], step: int | None) -> bool:
        return self._mode is not RepairMode.NEVER and self.schedule.is_due(program, subjects, step)

    def probe(self, trainer: Trainer, program: Program, occasion: Occasion) -> OverflowReport:
        return self._consult(self._library.ampc_trainer_probe, trainer, program, occasion)

    def note_status(self, status: StepStatus | None) -> OverflowReport:
        """None stands for a finite forward pass that has no backward pass."""
        # Policies share the log, so the latest overflow may be another's.
        latest = str(self.log[-1]).encode() if status is not None and status.skipped and self.log else None
        with self._lock:
            self._library.ampc_overflow_policy_note_status(self._handle, status, latest, self._report)
            return self._take_report()

    def note_bad_gradient(self, step: int, norm: float) -> OverflowReport:
        """For one that comes from code that PyTorch runs in f32."""
        return self._note_finding(step, native.CFinding(in_gradient=True, op=b"output", magnitude=norm))

    def note_bad_buffer(self, step: int, name: str) -> OverflowReport:
        encoded = name.encode(errors="backslashreplace")
        return self._note_finding(step, native.CFinding(op=b"buffer", name=encoded, magnitude=float("nan")))

    def _note_finding(self, step: int, finding: native.CFinding) -> OverflowReport:
        finding.cause = list(Cause).index(Cause.FP32)
        with self._lock:
            self._library.ampc_overflow_policy_note_finding(self._handle, step, finding, self._report)
            return self._take_report()
