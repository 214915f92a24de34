"""Notices, explains and repairs overflows in regions, whose loss, scale and update are someone else's."""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ampc._errors import OverflowWarning, user_line
from ampc._overflows.history import LONG_RUN
from ampc._overflows.overflow import Cause, Overflow
from ampc._overflows.repairs import Repairs
from ampc._overflows.triage import Case, Remedies, Ruling, Triage, new_log
from ampc._region.executor import Passes

_REMEDIES = Remedies(overflowed_gradient="left it to the loss scaler", otherwise="left the values as they are")


class Scaling(Protocol):
    """The scale of one backward pass, where ampc is the one that sets it."""

    # Whether a piece's gradients have not been finite.
    has_failed: bool

    def is_at_floor(self) -> bool: ...
    def is_all_f32_outside_regions(self) -> bool: ...
    def excuse(self) -> None: ...
    def blame(self) -> None: ...


@dataclass(frozen=True)
class Call:
    """One forward pass, with all that it takes to replay it."""

    number: int
    passes: Passes
    inputs: Sequence[Tensor]
    seed: Tensor | None
    is_finite: bool = True

    def case(
        self, results: Sequence[Tensor], gradients: Sequence[Tensor | None] = (), is_at_floor: bool | None = None
    ) -> Case:
        diagnose = functools.partial(self.passes.diagnose, self.inputs, self.seed, gradients)
        kinds = ("parameter" if isinstance(x, nn.Parameter) else "tensor" for x in self.inputs)
        names = [f"a {kind} of shape {tuple(x.shape)}" for kind, x in zip(kinds, self.inputs, strict=True)]
        return Case(self.number, bool(gradients), self.inputs, names, diagnose, results, is_at_floor)

    def is_finite_at_a_lower_scale(self, gradients: Sequence[Tensor | None]) -> bool:
        """The backward pass is linear, so that holds if it takes zeros to zeros, and not to 0 * inf or 0 * NaN."""
        kept = self.passes.forward(self.inputs, self.seed)[1]
        zeros = [None if gradient is None else torch.zeros_like(gradient) for gradient in gradients]
        return bool(norm_of(self.passes.backward(kept, zeros)).isfinite())


class _Process:
    """What all regions share. Dynamo makes them, so no object of the user's leads to them."""

    def __init__(self) -> None:
        self.log = new_log()
        self.watches: WeakSet[RegionWatch] = WeakSet()
        # Those of a checkpoint, by the key of their region, which may be yet to come.
        self.loaded_repairs: dict[str, dict[str, str]] = {}
        self.scaling: Scaling | None = None
        # Hears of each pass that runs, with the outputs' gradients if it is a backward one.
        self.observer: Callable[[Call, Sequence[Tensor | None]], None] | None = None
        # The backward passes whose gradients the device may still be computing.
        self.unsettled: list[Callable[[], None]] = []
        self.has_stalled = False
        self.lock = threading.RLock()

    def observe(self, call: Call, gradients: Sequence[Tensor | None] = ()) -> None:
        if self.observer is not None:
            self.observer(call, gradients)

    def settle(self) -> None:
        with self.lock:
            while self.unsettled:
                self.unsettled.pop(0)()

    def save_repairs(self) -> dict[str, dict[str, str]]:
        self.settle()
        saved = {key: dict(repairs) for key, repairs in self.loaded_repairs.items()}
        for watch in self.watches:
            if repairs := watch.triage.repairs.save():
                saved.setdefault(watch.key, {}).update(repairs)
        return saved

    def forget_loaded_repairs(self) -> None:
        self.loaded_repairs = {}

    def load_repairs(self, repairs: Mapping[str, Repairs]) -> None:
        self.settle()
        self.loaded_repairs = {key: each.save() for key, each in repairs.items()}
        for watch in self.watches:
            watch.take_loaded_repairs()


PROCESS = _Process()


def overflows() -> list[Overflow]:
    """What has not been finite in f16 under `torch.compile`, `ampc.amp` and `compile_forward`, oldest first."""
    PROCESS.settle()
    return list(PROCESS.log)


def norm_of(tensors: Sequence[Tensor | None]) -> Tensor:
    return torch.nn.utils.get_total_norm([tensor for tensor in tensors if tensor is not None])


def _tell_whether_at_fault(
    scaling: Scaling, call: Call, given: Sequence[Tensor | None], ruling: Ruling | None, is_first: bool
) -> None:
    """Says nothing if it cannot tell, as when an earlier piece of this backward pass handed on bad gradients."""
    if ruling is not None:
        if ruling.excuses_scale:
            scaling.excuse()
        elif ruling.events[0].cause is Cause.GRADIENT:
            scaling.blame()
    elif not call.is_finite:
        # A NaN among the outputs, such as the loss of a head with no labels, need not reach any gradient.
        if not call.is_finite_at_a_lower_scale(given):
            scaling.excuse()
        elif norm_of(given).isfinite():
            scaling.blame()
        elif is_first and scaling.is_all_f32_outside_regions():
            scaling.excuse()


class RegionWatch:
    def __init__(self, key: str, may_repair: bool) -> None:
        """`key` names the region in a checkpoint. With none, it is in no checkpoint."""
        self.key, self.triage = key, Triage(PROCESS.log, _REMEDIES, may_repair)
        self.numbers = itertools.count()
        self._failures_in_a_row = 0
        if key:
            PROCESS.watches.add(self)
            self.take_loaded_repairs()

    def take_loaded_repairs(self) -> None:
        self.triage.repairs = Repairs.load(PROCESS.loaded_repairs.get(self.key, {}))

    def repair_forward(self, call: Call, outputs: Sequence[Tensor]) -> bool:
        """For a forward pass that was not finite. Returns whether it is worth running again."""
        ruling = self.triage.examine(call.case(outputs))
        self.triage.report(ruling)
        return ruling.is_repaired

    def note_backward(self, call: Call, given: Sequence[Tensor | None], found: Sequence[Tensor | None]) -> None:
        """On CUDA the gradients are judged after the next forward pass, which has waited for them anyway."""
        norm, scaling = norm_of(found), PROCESS.scaling

        def judge() -> None:
            if norm.isfinite():
                self._failures_in_a_row = 0
                self.triage.note_success()
            else:
                self._examine_backward(call, given, scaling)

        with PROCESS.lock:
            PROCESS.unsettled.append(judge)
        if not call.passes.is_asynchronous:
            PROCESS.settle()

    def _examine_backward(self, call: Call, given: Sequence[Tensor | None], scaling: Scaling | None) -> None:
        is_first = scaling is not None and not scaling.has_failed
        if scaling is not None:
            scaling.has_failed = True
        ruling = None
        if call.is_finite and norm_of(given).isfinite():
            ruling = self.triage.examine(call.case((), given, scaling.is_at_floor() if scaling else None))
        elif call.is_finite and scaling is not None and is_first and scaling.is_all_f32_outside_regions():
            # No other piece and no 16-bit op can have spoilt what arrived.
            size = float(norm_of(given))
            ruling = Ruling(
                [Overflow(call.number, Cause.FP32, "output", "", "", "", True, size, _REMEDIES.otherwise)], False
            )
            PROCESS.log.extend(ruling.events)
        if scaling is not None:
            _tell_whether_at_fault(scaling, call, given, ruling, is_first)
        if ruling:
            self.triage.report(ruling)
        self._failures_in_a_row += 1
        if self._failures_in_a_row == LONG_RUN and not PROCESS.has_stalled:
            PROCESS.has_stalled = True
            latest = f". The latest was {PROCESS.log[-1]}" if PROCESS.log else ""
            text = f"training has stalled: the last {LONG_RUN} backward passes were not finite{latest}"
            warnings.warn_explicit(text, OverflowWarning, *user_line())
