"""Notices, explains and repairs overflows in regions, whose loss, scale and update are someone else's."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ampc._native.library import ScaleLevel, StepStatus
from ampc._overflows.overflow import Cause, Overflow
from ampc._overflows.policy import Occasion, OverflowPolicy, OverflowReport, new_log
from ampc._overflows.repairs import Repairs, merged
from ampc._region.executor import Passes
from ampc._region.probing import GradientWatch, Round, norm_of

_MOST_LAYERS = 256
_SCALE_LEVELS = {None: ScaleLevel.UNKNOWN, False: ScaleLevel.ABOVE_FLOOR, True: ScaleLevel.AT_FLOOR}


class Scaling(Protocol):
    """The scale of one backward pass, where ampc is the one that sets it."""

    # Whether a piece's gradients have not been finite.
    has_failed: bool

    def is_at_floor(self) -> bool: ...
    def is_all_f32_outside_regions(self) -> bool: ...
    def undo_backoff(self) -> None: ...
    def confirm_backoff(self) -> None: ...


@dataclass(frozen=True)
class Call:
    """One forward pass, with all that it takes to replay it."""

    number: int
    passes: Passes
    inputs: Sequence[Tensor]
    seed: Tensor | None
    is_finite: bool = True
    probe: GradientWatch | None = None

    def backward(
        self, kept: Sequence[Any], gradients: Sequence[Tensor | None], is_at_floor: bool | None, is_last: bool
    ) -> list[Tensor | None]:
        """`is_last` says that nothing reads `kept` afterwards."""
        if self.probe is None:
            return self.passes.backward(kept, gradients, is_last)
        level = _SCALE_LEVELS[is_at_floor]
        return self.probe.backward(self.passes, self.seed, kept, gradients, level, is_last)

    def outputs(self) -> list[Tensor]:
        """Runs the forward pass again."""
        return self.passes.forward(self.inputs, self.seed)[0]

    def _input_names(self) -> list[str]:
        kinds = ("parameter" if isinstance(x, nn.Parameter) else "tensor" for x in self.inputs)
        return [f"a {kind} of shape {tuple(x.shape)}" for kind, x in zip(kinds, self.inputs, strict=True)]

    def handle_forward(
        self, policy: OverflowPolicy, outputs: Sequence[Tensor], is_quiet_about_fp32: bool = False
    ) -> OverflowReport:
        """Hands a forward pass that was not finite to the policy."""
        occasion = Occasion(self.number, self._input_names(), outputs=outputs, is_quiet_about_fp32=is_quiet_about_fp32)
        return self.passes.consult(policy.handle, occasion, self.inputs, self.seed)

    def handle_backward(
        self, policy: OverflowPolicy, gradients: Sequence[Tensor | None], is_at_floor: bool | None
    ) -> OverflowReport:
        """Likewise for a backward pass. `is_at_floor` is None if the loss scale is not ampc's."""
        occasion = Occasion(self.number, self._input_names(), scale_level=_SCALE_LEVELS[is_at_floor])
        return self.passes.consult(policy.handle, occasion, self.inputs, self.seed, gradients)

    def is_finite_at_a_lower_scale(self, gradients: Sequence[Tensor | None]) -> bool:
        """The backward pass is linear, so some scale is low enough unless zero gradients give a NaN, as 0 * inf."""
        kept = self.passes.forward(self.inputs, self.seed)[1]
        zeros = [None if gradient is None else torch.zeros_like(gradient) for gradient in gradients]
        return bool(norm_of(self.passes.backward(kept, zeros)).isfinite())


@dataclass(frozen=True)
class Progress:
    """What a checkpoint holds of a region."""

    repairs: Repairs = field(default_factory=dict)
    probed: Set[str] = frozenset()
    # How many calls each of its parts has had.
    calls: Mapping[str, int] = field(default_factory=dict)

    def merged(self, other: "Progress") -> "Progress":
        calls = {
            part: max(self.calls.get(part, 0), other.calls.get(part, 0)) for part in sorted({*self.calls, *other.calls})
        }
        return Progress(merged([self.repairs, other.repairs]), self.probed | other.probed, calls)


class _Process:
    """What all regions share. Dynamo makes them, so no object of the user's leads to them."""

    def __init__(self) -> None:
        self.log = new_log()
        self.watches: WeakSet[RegionWatch] = WeakSet()
        # What a checkpoint held, by the key of each region, which may not have been compiled yet.
        self.loaded: dict[str, Progress] = {}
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

    def is_at_floor(self) -> bool | None:
        return self.scaling.is_at_floor() if self.scaling else None

    def save(self) -> dict[str, Progress]:
        self.settle()
        live: dict[str, Progress] = {}
        for watch in self.watches:
            live[watch.key] = watch.progress().merged(live.get(watch.key, Progress()))
        return {key: each for key, each in sorted((self.loaded | live).items()) if each.repairs or each.probed}

    def forget_loaded(self) -> None:
        self.loaded = {}

    def load(self, saved: Mapping[str, Progress]) -> None:
        self.settle()
        self.loaded = dict(saved)
        for watch in self.watches:
            watch.resume(saved.get(watch.key, Progress()))


PROCESS = _Process()


def overflows() -> list[Overflow]:
    """What has failed in 16 bits under `torch.compile`, `ampc.amp` and `compile_forward`, oldest first."""
    PROCESS.settle()
    return list(PROCESS.log)


def _judge_backoff(
    scaling: Scaling, call: Call, given: Sequence[Tensor | None], report: OverflowReport | None, is_first: bool
) -> None:
    """Tells the scaler whether its scale caused a bad gradient, unless an earlier piece handed that gradient on."""
    if report is not None:
        if report.undo_backoff:
            scaling.undo_backoff()
        elif report.cause is Cause.GRADIENT:
            scaling.confirm_backoff()
    elif not call.is_finite:
        # A NaN among the outputs, such as the loss of a head with no labels, need not reach any gradient.
        if not call.is_finite_at_a_lower_scale(given):
            scaling.undo_backoff()
        elif norm_of(given).isfinite():
            scaling.confirm_backoff()
        elif is_first and scaling.is_all_f32_outside_regions():
            scaling.undo_backoff()


class RegionWatch:
    def __init__(self, key: str, may_repair: bool) -> None:
        """`key` names the region in a checkpoint. With none, it is in no checkpoint."""
        self.key, self.policy = key, OverflowPolicy(PROCESS.log, may_repair, is_advisory=True)
        self.numbers = itertools.count()
        self._layers: dict[int, str] = {}
        self.resume(PROCESS.loaded.get(key, Progress()))
        if key:
            PROCESS.watches.add(self)

    def resume(self, progress: Progress) -> None:
        self.policy.restart(progress.repairs, progress.probed)
        self._calls = Counter(progress.calls)

    def progress(self) -> Progress:
        return Progress(self.policy.repairs, frozenset(self.policy.schedule.probed), dict(self._calls))

    def name_of(self, layer: Tensor | None) -> str:
        """Numbers the layers that share a region, in the order of their first calls."""
        # Code that makes a new parameter for each call would otherwise be probed in every one.
        if len(self._layers) < _MOST_LAYERS:
            self._layers.setdefault(id(layer), f"layer {len(self._layers)}")
        return self._layers.get(id(layer), "others")

    def next_round(self, part: str, has_gradients: bool) -> Round:
        """Each part counts its own calls, so that none takes another's turn to be probed."""
        part += "" if has_gradients else ":forward"
        self._calls[part] += 1
        return Round(self.policy, self._calls[part] - 1, self._calls[part] - 1)

    def repair_forward(self, call: Call, outputs: Sequence[Tensor]) -> bool:
        """For a forward pass that was not finite. Returns whether it is worth running again."""
        report = call.handle_forward(self.policy, outputs)
        report.show()
        return report.is_repaired

    def note_backward(self, call: Call, given: Sequence[Tensor | None], found: Sequence[Tensor | None]) -> None:
        """On CUDA the gradients are checked after the next forward pass, which has waited for them anyway."""
        norm, scaling = norm_of(found), PROCESS.scaling

        def check() -> None:
            is_finite = bool(norm.isfinite())
            if not is_finite:
                self._handle_bad_gradients(call, given, scaling)
            report = self.policy.note_status(StepStatus(applied=is_finite, skipped=not is_finite))
            # A model's regions all stall together, and one warning is enough.
            if report.messages and not PROCESS.has_stalled:
                PROCESS.has_stalled = True
                report.show()

        with PROCESS.lock:
            PROCESS.unsettled.append(check)
        if not call.passes.is_asynchronous:
            PROCESS.settle()

    def _handle_bad_gradients(self, call: Call, given: Sequence[Tensor | None], scaling: Scaling | None) -> None:
        is_first = scaling is not None and not scaling.has_failed
        if scaling is not None:
            scaling.has_failed = True
        report = None
        if call.is_finite and norm_of(given).isfinite():
            report = call.handle_backward(self.policy, given, scaling.is_at_floor() if scaling else None)
        elif call.is_finite and scaling is not None and is_first and scaling.is_all_f32_outside_regions():
            # The gradients arrived non-finite, and neither another piece nor a 16-bit op came before this one.
            report = self.policy.note_bad_gradient(call.number, float(norm_of(given)))
        if scaling is not None:
            _judge_backoff(scaling, call, given, report, is_first)
        if report is not None:
            report.show()
