"""All that a step keeps from call to call, and what its calls share, whether they run whole or in pieces."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Sequence, Set
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ampc._distributed.peers import Peers
from ampc._distributed.replica import Replica
from ampc._errors import Error
from ampc._lazy.loops import Loops
from ampc._lazy.pieces import Pieces
from ampc._lazy.report import ShareReport
from ampc._lazy.tree import Tree
from ampc._model.follower import Follower
from ampc._native.runtime import Program, target_of
from ampc._overflows.policy import OverflowPolicy
from ampc._region.probing import Round
from ampc._settings import Settings
from ampc._step import checkpoint
from ampc._step.controls import COUNTER, SEED, WINDOW, WINDOW_CONDITION, Controls, WindowCondition
from ampc._step.host_update import Evaluation, HostUpdate
from ampc._step.loss_call import LossCall
from ampc._step.result import PendingStatus
from ampc._step.scaled_run import ScaledRun
from ampc._step.statuses import Statuses
from ampc._step.whole import Operands, Planned, WholePrograms
from ampc._step.window import Window

# Python can write to any tensor between calls without a trace, so no copy of one may outlive a call.
_NO_COPIES = " weight-copies=false stage-buffers=false"


def piece_seed(controls: Controls, evaluation: int, piece: int, rank: int = 0) -> Tensor:
    key = repr((controls.count(SEED) + rank, controls.count(COUNTER), evaluation, piece)).encode()
    return torch.tensor(int.from_bytes(hashlib.blake2b(key, digest_size=7).digest()), device="cpu")


def _progress(statuses: Statuses) -> object:
    return statuses.history.calls, statuses.loaded


class Loop:
    def __init__(
        self,
        loss_fn: Callable[..., Any],
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[LRScheduler],
        settings: Settings,
        replica: Replica | None,
    ) -> None:
        self.loss_fn, self.settings, self.replica = loss_fn, settings, replica
        self.fsdp = replica.fsdp if replica else None
        sharding = replica.ranks if replica and replica.is_sharded else None
        self.model = Follower(model, optimizers, settings, replica is not None or settings.keeps_f16_weights, sharding)
        self.statuses = Statuses(schedulers, settings.repair, replica.ranks if replica else None)
        self.schedulers = schedulers
        self.report = ShareReport("the step", expects_whole=self.fsdp is None)
        self.initial_controls = checkpoint.initial_controls()
        if replica is not None:
            self.initial_controls = replica.join(self.model.inventory, settings, self.initial_controls)
        self.model.session.controls.write_all(self.initial_controls)
        # The latest call's batch and loss, and its program or else those of its pieces.
        self.latest_batch: tuple[Any, ...] | None = None
        self.latest_loss: Tensor | None = None
        self.latest: Planned | list[Program] | None = None
        # Why that call was not one program.
        self.latest_cause = ""
        self.start_afresh()

    def start_afresh(self) -> None:
        """Drops all recordings and programs."""
        self.session = session = self.model.session
        session.unload_all()
        self._level_options = self.settings.pipeline_options(target_of(session.trainer.device))
        self.tree, self.whole = Tree(Loops(not self.settings.fullgraph)), WholePrograms(session, self.options)
        # The common policy must stay alike on all ranks, so a rank's pieces have their own until the ranks agree.
        own = OverflowPolicy(self.statuses.policy.log, self.settings.repair)
        self.pieces = Pieces(self.settings, session.trainer.device, own if self.replica else self.statuses.policy)
        self.peers = Peers(self.replica, self.model, functools.partial(_progress, self.statuses))

    @property
    def lone_options(self) -> str:
        """Those of a process without ranks, and of a host that declares its writes."""
        return self._level_options + self.statuses.policy.options

    @property
    def options(self) -> str:
        gradients = " keep-gradients=true" if self.settings.keep_gradients else ""
        ranks = self.replica.pipeline_options() if self.replica else ""
        shards = self.model.shards.pipeline_options(self.model.inventory) if self.model.shards else ""
        return self.lone_options + _NO_COPIES + gradients + ranks + shards

    def follow(self, assigned: Collection[str] = ()) -> None:
        if self.fsdp:
            self.fsdp.reshard()
        self.model.follow(assigned)
        if self.model.session is not self.session:
            self.start_afresh()

    def resume(self) -> None:
        """Before a call or a flush."""
        self.statuses.settle()
        self.follow()
        self.session.split_state(self.model.inventory)
        self.model.window.resume(self.model.inventory.buffers)
        own, common = self.pieces.policy, self.statuses.policy
        if own is not common and not own.agrees_with(common):
            own.restart(common.repairs, common.schedule.probed)

    def is_mixed(self, trained: Set[str]) -> bool:
        """Whether this call ends a window that has other parameters than its program's. The host then updates."""
        window = self.model.window
        return window.position + 1 == self.settings.accumulate and not window.trained <= trained

    def new_call(self, evaluation: int = 0) -> LossCall:
        """`evaluation` counts the calls that an optimizer makes for one update."""
        inventory, controls = self.model.inventory, self.session.controls
        seed = functools.partial(piece_seed, controls, evaluation, rank=self.replica.ranks.rank if self.replica else 0)
        number = self.statuses.history.calls
        window, position = divmod(number, self.settings.accumulate)
        probes = Round(self.pieces.policy, number, None if position or evaluation else window)
        run = ScaledRun(self.pieces, probes, seed, lambda: controls.scale, self.fsdp)
        catalog = self.model.catalog(inventory)
        if self.fsdp:
            self.tree.autograd.leave_to_pytorch()
            catalog = dataclasses.replace(catalog, names=dict(catalog.names))
        switches = self.settings.fullgraph, self.report.wants_count()
        return LossCall(inventory, catalog, self.tree, run, *switches, self.model.gradient_so_far)

    def record(self, call: LossCall, batch: tuple[Any, ...]) -> None:
        self.tree.begin_call()
        if self.fsdp:
            # Until the backward pass has run, the model holds gathered weights, of which no stock may be taken.
            with self.fsdp.cutting(cast(dict[int, str], call.recorder.catalog.names)):
                call.record(self.loss_fn, batch)
            return
        call.record(self.loss_fn, batch)
        may_have_changed = call.recorder.has_touched_model or not call.inventory.has_same_groups()
        if may_have_changed or not call.inventory.assigned.issuperset(call.assigned):
            self.follow(call.assigned)
            call.inventory = self.model.inventory

    def plan(self, call: LossCall, kept: Sequence[int]) -> tuple[Planned | Error, Operands]:
        operands = Operands.of(call, kept)
        self.whole.plans.set_options(self.options)
        return self.whole.plan(call, operands, self.settings), operands

    def close_call(self, call: LossCall, is_healthy: bool) -> None:
        if not is_healthy:
            call.backups.restore(call.inventory.buffers)
        self.model.window.backups.take_over(call.backups)

    def close_window(self, is_applied: bool) -> None:
        if not is_applied:
            self.model.window.backups.restore(self.model.inventory.buffers)
        self.model.window = Window()

    @property
    def host_update(self) -> HostUpdate:
        return HostUpdate(self.model.inventory, self.session, self.settings, self.replica)

    def update(
        self, gradients: dict[str, Tensor], condition: WindowCondition, loss: Tensor, evaluate: Evaluation | None = None
    ) -> PendingStatus:
        """Ends the window with the user's own optimizer."""
        status = None
        try:
            status = self.host_update.apply(gradients, condition, loss, evaluate)
        finally:
            self.close_window(bool(status and status.applied))
        return PendingStatus(status, {})

    def update_from_sums(self, loss: Tensor) -> PendingStatus:
        window, controls = self.model.window, self.session.controls
        means, condition = (
            self.host_update.take_means(window.trained, window.position),
            WindowCondition(controls.count(WINDOW_CONDITION)),
        )
        controls.write(WINDOW, 0)
        controls.write(WINDOW_CONDITION, 0)
        return self.update(means, condition, loss)
