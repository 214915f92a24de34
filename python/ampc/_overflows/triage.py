"""Decides what to do about a call that was not finite: whether to replay it, what to widen, and what to say."""

import dataclasses
import logging
import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ampc._errors import Error, OverflowWarning, user_line
from ampc._native.runtime import Finding
from ampc._overflows.overflow import Cause, Overflow
from ampc._overflows.repairs import WIDEN, Repairs

_MOST_EVENTS = 10_000
# Failures that look alike get this many replays at once, and then one in so many calls.
_BURST, _CALLS_PER_REPLAY = 8, 32
_OPS_NAMED = 3
# Where ranks find different causes, the earlier one accounts for the later.
_PRECEDENCE = (Cause.FP32, Cause.FORWARD, Cause.GRADIENT, Cause.UNDECIDED)
_LOGGER = logging.getLogger("ampc")


@dataclass(frozen=True)
class Case:
    step: int
    in_gradient: bool
    # The inputs, and what the user calls each.
    inputs: Sequence[Tensor]
    input_names: Sequence[str]
    diagnose: Callable[[], list[Finding]]
    # The loss, or a region's outputs.
    results: Sequence[Tensor]
    # Whether the loss scale can go no lower. None if that is not known, as the scale is someone else's.
    is_at_floor: bool | None
    # Takes something of this rank's, and gives that of each rank. All then come to one ruling.
    gather: Callable[[Any], list[Any]] = lambda own: [own]


@dataclass(frozen=True)
class _Replayed:
    findings: list[Finding]
    input_names: Sequence[str]
    error: str = ""


@dataclass(frozen=True)
class Remedies:
    """What becomes of a call that is not repaired."""

    overflowed_gradient: str
    otherwise: str


@dataclass(frozen=True)
class Ruling:
    events: list[Overflow]
    is_repaired: bool

    @property
    def excuses_scale(self) -> bool:
        return self.events[0].cause in (Cause.FORWARD, Cause.FP32)


class _Allowance:
    """The replays that one kind of failure has left."""

    def __init__(self, step: int) -> None:
        self.replays, self._step = float(_BURST), step
        self.latest: Overflow | None = None

    def spend(self, step: int) -> bool:
        self.replays = min(self.replays + abs(step - self._step) / _CALLS_PER_REPLAY, _BURST)
        self._step = step
        is_allowed = self.replays >= 1
        self.replays -= is_allowed
        return is_allowed


def new_log() -> deque[Overflow]:
    return deque(maxlen=_MOST_EVENTS)


class Triage:
    def __init__(self, log: deque[Overflow], remedies: Remedies, may_repair: bool, is_quiet: bool = False) -> None:
        self.log, self.repairs = log, Repairs()
        self.remedies, self._may_repair, self._is_quiet = remedies, may_repair, is_quiet
        self._allowances: dict[tuple[bool | None, ...], _Allowance] = {}
        self._logged: set[tuple[object, ...]] = set()

    def note_success(self) -> None:
        """A failure after this one begins a new run, whose cause may be another."""
        for allowance in self._allowances.values():
            allowance.latest = None

    def examine(self, case: Case) -> Ruling:
        """Logs the case, and notes its repairs. The caller applies the ruling, and then calls `report`."""
        # Failures that look different have allowances of their own, so that bad data cannot delay a repair.
        flaws = case.gather((*_flaws(case.inputs), *_flaws(case.results)))
        kind = case.in_gradient, case.is_at_floor, *map(any, zip(*flaws, strict=True))
        allowance = self._allowances.setdefault(kind, _Allowance(case.step))
        if allowance.spend(case.step) or allowance.latest is None:
            ruling = self._replay(case)
            # Neither can go on for long.
            lowers_scale = case.is_at_floor is False and ruling.events[0].cause is Cause.GRADIENT
            allowance.replays += ruling.is_repaired or lowers_scale
            allowance.latest = ruling.events[0]
        else:
            ruling = Ruling([dataclasses.replace(allowance.latest, step=case.step, replayed=False)], False)
        self.log.extend(ruling.events)
        return ruling

    def _replay(self, case: Case) -> Ruling:
        replays: list[_Replayed] = case.gather(_replay_own(case))
        cause = min((replayed.findings[0].cause for replayed in replays), key=_PRECEDENCE.index)
        telling = [(rank, replayed) for rank, replayed in enumerate(replays) if replayed.findings[0].cause is cause]

        def event(rank: int, found: Finding, remedy: str) -> Overflow:
            is_input = found.op == "input"
            name = replays[rank].input_names[int(found.name.removeprefix("input "))] if is_input else found.name
            evidence = found.cause, found.op, name, found.module, found.source, found.in_gradient, found.magnitude
            is_located = len(replays) > 1 and bool(found.op)
            return Overflow(case.step, *evidence, remedy, rank=rank if is_located else None)

        widened = [
            event(rank, found, _describe_repair(found))
            for rank, replayed in telling
            if self._may_repair and _needs_repair(case, replayed.findings[0])
            for found in replayed.findings
            if self.repairs.add(found.name, found.repair)
        ]
        if widened:
            return Ruling(widened, True)
        rank, replayed = max(telling, key=lambda each: bool(each[1].error or each[1].findings[0].op))
        first = replayed.findings[0]
        return Ruling([event(rank, first, self._remedy(case, first) + replayed.error)], False)

    def _remedy(self, case: Case, finding: Finding) -> str:
        if _needs_repair(case, finding):
            obstacle = "widening did not help" if self._may_repair else "repair=False keeps it from being widened"
            return f"{self.remedies.otherwise}; {obstacle}"
        blames_scale = case.in_gradient and finding.cause is not Cause.FP32 and not case.is_at_floor
        return self.remedies.overflowed_gradient if blames_scale else self.remedies.otherwise

    def report(self, ruling: Ruling) -> None:
        """Warns of each repair, and logs each other place once. A lower scale is routine, and is not mentioned."""
        if self._is_quiet:
            return
        first, *others = ruling.events
        key = first.cause, first.op, first.name, first.source
        if ruling.is_repaired:
            names = [event.module or event.source for event in others[:_OPS_NAMED]]
            more = f" and {len(others) - len(names)} more" if len(others) > len(names) else ""
            also = f". It also widened ops in {', '.join(names)}{more}" if others else ""
            warnings.warn_explicit(f"{first}{also}", OverflowWarning, *user_line())
        elif key not in self._logged and (first.cause, first.remedy) != (
            Cause.GRADIENT,
            self.remedies.overflowed_gradient,
        ):
            self._logged.add(key)
            # Not a warning, which a run that turns those into errors would die of at its first bad batch.
            _LOGGER.warning("ampc: %s", first)


def _flaws(tensors: Sequence[Tensor]) -> tuple[bool, bool]:
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    return any(x.isnan().any() for x in floats), any(x.isinf().any() for x in floats)


def _needs_repair(case: Case, finding: Finding) -> bool:
    return bool(finding.repair) and (finding.cause is not Cause.GRADIENT or bool(case.is_at_floor))


def _describe_repair(finding: Finding) -> str:
    return f"widened {'the op' if finding.repair == WIDEN else 'its result'} to f32"


def _replay_own(case: Case) -> _Replayed:
    try:
        return _Replayed(case.diagnose(), case.input_names)
    except Error as error:
        nothing = Finding(Cause.UNDECIDED, case.in_gradient, "", "", "", "", math.nan, "")
        return _Replayed([nothing], (), f"; the replay failed: {error}")
