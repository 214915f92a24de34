"""Notices, explains and repairs overflows in regions, whose loss, scale and update are someone else's."""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ampc._overflow import Overflow
from ampc._passes import Passes
from ampc._repairs import Repairs
from ampc._triage import Case, Remedies, Triage, new_log

_REMEDIES = Remedies(overflowed_gradient="left it to the loss scaler", otherwise="passed the values on as they were")


class Scaling(Protocol):
    """The scale of one backward pass, where ampc is the one that sets it."""

    def is_at_floor(self) -> bool: ...
    def excuse(self) -> None: ...


@dataclass(frozen=True)
class Call:
    """One forward pass, with all that it takes to replay it."""

    number: int
    passes: Passes
    inputs: Sequence[Tensor]
    seed: Tensor | None

    def case(self, gradients: Sequence[Tensor | None] = (), is_at_floor: bool = False) -> Case:
        diagnose = functools.partial(self.passes.diagnose, self.inputs, self.seed, gradients)
        kinds = ("parameter" if isinstance(x, nn.Parameter) else "tensor" for x in self.inputs)
        names = [f"a {kind} of shape {tuple(x.shape)}" for kind, x in zip(kinds, self.inputs, strict=True)]
        return Case(self.number, bool(gradients), self.inputs, names, diagnose, is_at_floor)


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


def _total_norm(tensors: Sequence[Tensor | None]) -> Tensor:
    return torch.nn.utils.get_total_norm([tensor for tensor in tensors if tensor is not None])


class RegionWatch:
    def __init__(self, key: str, may_repair: bool) -> None:
        """`key` names the region in a checkpoint. With none, it is in no checkpoint."""
        self.key, self.triage = key, Triage(PROCESS.log, _REMEDIES, may_repair)
        self.numbers = itertools.count()
        if key:
            PROCESS.watches.add(self)
            self.take_loaded_repairs()

    def take_loaded_repairs(self) -> None:
        self.triage.repairs = Repairs.load(PROCESS.loaded_repairs.get(self.key, {}))

    def repair_forward(self, call: Call) -> bool:
        """For a forward pass that was not finite. Returns whether it is worth running again."""
        ruling = self.triage.examine(call.case())
        self.triage.report(ruling)
        return ruling.is_repaired

    def note_backward(self, call: Call, given: Sequence[Tensor | None], found: Sequence[Tensor | None]) -> None:
        """On CUDA the gradients are judged after the next forward pass, which has waited for them anyway."""
        norm, scaling = _total_norm(found), PROCESS.scaling

        def judge() -> None:
            # What arrived as an infinity is another piece's to explain.
            if norm.isfinite() or not _total_norm(given).isfinite():
                return
            ruling = self.triage.examine(call.case(given, scaling is not None and scaling.is_at_floor()))
            if scaling is not None and ruling.excuses_scale:
                scaling.excuse()
            self.triage.report(ruling)

        with PROCESS.lock:
            PROCESS.unsettled.append(judge)
        if not call.passes.is_asynchronous:
            PROCESS.settle()
