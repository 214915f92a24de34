"""Ends an accumulation window with the user's own optimizers, by the rules of a compiled update."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampc import _torch_private
from ampc._distributed.replica import Replica
from ampc._distributed.shards import as_one_transaction
from ampc._model import masters, optim
from ampc._model.inventory import Inventory
from ampc._native.library import StepStatus
from ampc._settings import Settings
from ampc._step.controls import GROWTH_TRACKER, SCALE, WindowCondition
from ampc._step.gradients import set_grads, total_norm
from ampc._step.session import Session
from ampc._torch_private.distributed import local_of

# Evaluates the loss again, and gives it with its gradients.
Evaluation = Callable[[], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class HostUpdate:
    inventory: Inventory
    session: Session
    settings: Settings
    replica: Replica | None

    def _part_of(self, name: str, gradient: Tensor) -> Tensor:
        shards, optimizer = self.session.shards, self.inventory.optimizer_of[id(self.inventory.grouped[name])]
        return shards.split(gradient.to_dense(), gradient.device) if shards and shards.splits(optimizer) else gradient

    def averaged_at_once(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Ranks that split their sums average the gradients in each call, and not once for an update."""
        is_due = self.replica is not None and self.replica.splits_sums
        return self.replica.average(self.inventory.grouped, gradients) if self.replica and is_due else gradients

    def add_to_sums(self, gradients: Mapping[str, Tensor]) -> None:
        """The gradients are those of the loss divided by `accumulate`, and the sums are undivided."""
        sums, count = self.session.sums, self.settings.accumulate
        for name, whole in gradients.items():
            gradient = self._part_of(name, whole)
            if name not in sums:
                sums[name] = gradient * count
            elif sums[name].is_sparse:
                sums[name] = gradient * count + sums[name]
            else:
                sums[name].add_(gradient, alpha=count)

    def take_means(self, names: set[str], count: int) -> dict[str, Tensor]:
        """Empties the sums."""
        sums = self.session.sums
        means = {name: sums[name] / count for name in self.inventory.grouped if name in names and name in sums}
        if shards := self.session.shards:
            means = {name: shards.ranks.whole(mean).to(self.inventory.device) for name, mean in means.items()}
        self.clear_sums(names)
        return means

    def clear_sums(self, names: Iterable[str]) -> None:
        sums = self.session.sums
        for name in sums.keys() & names:
            sums.pop(name) if sums[name].is_sparse else sums[name].zero_()

    def _offer(self, gradients: Mapping[str, Tensor], kept: dict[str, Tensor] | None = None) -> float:
        """Gives the optimizers the gradients. Returns their norm, and fills `kept`, before clipping."""
        trained, limit = self.inventory.grouped, self.settings.max_grad_norm
        owners = self.inventory.optimizer_of
        gradients = {
            name: x.to_dense() if x.is_sparse and not optim.takes_sparse_gradients(owners[id(trained[name])]) else x
            for name, x in gradients.items()
        }
        if self.replica is not None and not self.replica.splits_sums:
            gradients = self.replica.average(trained, gradients)
        if kept is not None and self.settings.keep_gradients:
            kept.update({name: gradient.clone() for name, gradient in gradients.items()})
        norm = total_norm(gradients.values())
        # The guard against a zero norm is that of PyTorch's clip_grad_norm_.
        if limit is not None and (factor := limit / (norm + 1e-6)) < 1:
            _torch_private.tensors.multiply_each([*map(local_of, gradients.values())], factor)
        set_grads(trained, gradients)
        return norm

    def _step_with_closure(self, optimizer: Optimizer, first_loss: Tensor, evaluate: Evaluation) -> None:
        losses = [first_loss]

        def closure() -> Tensor:
            if losses:
                return losses.pop()
            set_grads(self.inventory.grouped, {})
            loss, gradients = evaluate()
            self._offer(gradients)
            return loss

        optimizer.step(closure)  # type: ignore[arg-type]

    def _step(self, optimizer: Optimizer, loss: Tensor, evaluate: Evaluation | None) -> None:
        optim.drop_step_counts(optimizer)
        if evaluate is not None and optim.needs_closure(optimizer):
            self._step_with_closure(optimizer, loss, evaluate)
        else:
            with torch.autocast(self.inventory.device.type, enabled=False):
                optimizer.step()
        _torch_private.optimizers.note_optimizer_stepped(optimizer)

    @contextlib.contextmanager
    def _holding(self, optimizer: Optimizer) -> Iterator[None]:
        """Has the optimizer's parameters hold what it updates: this rank's parts, and their masters."""
        shards, owners = self.session.shards, self.inventory.optimizer_of
        trained = {
            name: x for name, x in self.inventory.grouped.items() if x.grad is not None and owners[id(x)] is optimizer
        }
        with contextlib.ExitStack() as held:
            if shards and shards.splits(optimizer):
                held.enter_context(shards.holding_parts(optimizer, trained, self.session.masters))
            held.enter_context(masters.holding_masters(trained, self.session.masters))
            yield

    def _step_all(self, loss: Tensor, evaluate: Evaluation | None) -> None:
        inventory, shards = self.inventory, self.session.shards
        if shards:
            shards.require_elementwise(
                inventory, frozenset(x for x, p in inventory.grouped.items() if p.grad is not None)
            )
        with as_one_transaction(inventory, self.session.masters) if shards else contextlib.nullcontext():
            for optimizer in inventory.optimizers:
                with masters.updating(optimizer, functools.partial(self._holding, optimizer)):
                    self._step(optimizer, loss, evaluate)

    def back_off(self) -> None:
        controls, rule = self.session.controls, self.settings.scaler
        if self.settings.has_dynamic_scale:
            controls.write(SCALE, max(controls.scale * rule.backoff_factor, rule.min))
            controls.write(GROWTH_TRACKER, 0)

    def _grow(self) -> None:
        controls, rule = self.session.controls, self.settings.scaler
        if self.settings.has_dynamic_scale:
            streak = controls.count(GROWTH_TRACKER) + 1
            grows = streak >= rule.growth_interval
            controls.write(SCALE, min(controls.scale * rule.growth_factor, rule.max) if grows else controls.scale)
            controls.write(GROWTH_TRACKER, 0 if grows else streak)

    def apply(
        self,
        gradients: Mapping[str, Tensor],
        condition: WindowCondition,
        loss: Tensor,
        evaluate: Evaluation | None = None,
    ) -> StepStatus:
        optimizers, scale = self.inventory.optimizers, self.session.controls.scale
        optim.check_groups(optimizers)
        kept: dict[str, Tensor] = {}
        try:
            norm = self._offer(gradients, kept)
            applies = condition is WindowCondition.CLEAN and math.isfinite(norm)
            if applies:
                self._step_all(loss, evaluate)
        finally:
            set_grads(self.inventory.grouped, kept)
        if applies:
            self._grow()
        elif condition is WindowCondition.OVERFLOWED:
            self.back_off()
        return StepStatus(float(loss), scale, norm, applies, not applies)
