"""What the ranks of a step tell one another in a call, whether each runs one program or pieces.

Every call begins with a comparison. If that shows different programs, all ranks run the call in pieces.
"""

import contextlib
from collections.abc import Callable, Set

import torch
from torch import Tensor

from ampc._capture.parallel import synchronized_norms
from ampc._distributed.ranks import Comparison
from ampc._distributed.replica import Replica
from ampc._distributed.sums import PathsDifferError, Sums
from ampc._errors import Error
from ampc._model.follower import Follower
from ampc._native.runtime import Program
from ampc._overflows.policy import OverflowPolicy
from ampc._overflows.repairs import merged, updated
from ampc._step.controls import WindowCondition

# Leaves of autograd's graph, with their gradients.
LeafGradients = list[tuple[Tensor, Tensor]]


class Peers:
    """One rank's side of that exchange. Without a replica, as in a single process, every method does nothing."""

    def __init__(self, replica: Replica | None, model: Follower, progress: Callable[[], object]) -> None:
        self._replica, self._model, self._progress = replica, model, progress
        self._sums = None if replica is None else Sums(replica.ranks, model.session.trainer)
        self.has_compared = False

    def _compare(
        self, replica: Replica, path: object, fits: bool = True, gathers: bool = False, probes: bool = False
    ) -> Comparison:
        self.has_compared = True
        return replica.compare(
            path,
            self._progress(),
            self._model.inventory,
            self._model.is_touched() and not gathers,
            fits,
            gathers,
            probes,
        )

    def around(self, program: Program, is_mixed: bool = False) -> contextlib.AbstractContextManager[None]:
        """Wrap a run of the program in this. It raises `PathsDifferError` unless every rank runs the same program."""
        if self._replica is None or self._sums is None:
            return contextlib.nullcontext()
        return self._sums.serving(self._compare(self._replica, (program.sum_signature, is_mixed)))

    def refuse_for_budget(self) -> None:
        """In place of a run that does not fit. The other ranks' calls then fail too, and so all stay in step."""
        if self._replica is not None:
            with contextlib.suppress(Error):
                self._compare(self._replica, None, fits=False).finish()

    def meet_for_probe(self, program: Program, is_mixed: bool) -> None:
        """Raises `PathsDifferError` unless every rank has the same program. Those that run it come to probe."""
        path = program.sum_signature, is_mixed
        if self._replica is not None and not self._compare(self._replica, path, probes=True).finish():
            raise PathsDifferError

    def unite(self, names: Set[str]) -> Set[str]:
        if self._replica is None:
            return names
        return set().union(*self._replica.ranks.gather(set(names), self._model.inventory.device))

    def meet_to_gather(self) -> None:
        """A rank that came alone would leave the others hanging."""
        if self._replica is not None:
            self._compare(self._replica, None, gathers=True).finish()

    def meet(self, channels: int | None = None) -> None:
        """Checks that the ranks are in step, before a call that runs in pieces communicates.

        `channels` is that of the SyncBatchNorm about to run, or None before the backward pass.
        """
        if self._replica is None:
            return
        if not self.has_compared:
            self._compare(self._replica, None).finish()
        if self._model.inventory.sync_norms:
            fact = "reach different SyncBatchNorms. Every rank must run the same ones, in the same order"
            Comparison(self._replica.ranks, self._model.inventory.device, {fact: channels}).finish()

    def norms(self) -> contextlib.AbstractContextManager[None]:
        norms = self._model.inventory.sync_norms
        if self._replica is None or not norms:
            return contextlib.nullcontext()
        return synchronized_norms(norms, self._replica.ranks, self.meet)

    def _share_repairs(self, replica: Replica, own: OverflowPolicy, common: OverflowPolicy) -> None:
        news = dict(own.repairs.items() - common.repairs.items()), own.schedule.probed
        everyones = replica.ranks.gather(news, self._model.inventory.device)
        repairs = updated(common.repairs, merged(each for each, _ in everyones))
        probed = common.schedule.probed.union(*(names for _, names in everyones))
        for policy in own, common:
            policy.restart(repairs, probed)

    def agree(self, own: WindowCondition, own_policy: OverflowPolicy, common: OverflowPolicy) -> WindowCondition:
        """After the pieces' backward pass. What each rank's own policy has repaired becomes common to all."""
        if self._replica is None:
            return own
        has_news = not own_policy.agrees_with(common)
        flags = [own is WindowCondition.NON_FINITE_FORWARD, own is WindowCondition.OVERFLOWED, has_news]
        found = self._replica.ranks.maximum(torch.tensor(flags, dtype=torch.int64, device=self._model.inventory.device))
        if found[2]:
            self._share_repairs(self._replica, own_policy, common)
        if found[0]:
            return WindowCondition.NON_FINITE_FORWARD
        return WindowCondition.OVERFLOWED if found[1] else WindowCondition.CLEAN

    @property
    def averages_others(self) -> bool:
        return self._replica is not None and bool(self._model.inventory.others)

    def average_others(self, gradients: LeafGradients) -> LeafGradients:
        """Averages over the ranks the gradients of the model's parameters that are not in the optimizer.

        DistributedDataParallel would do the same. The gradients of other leaves are returned unchanged.
        """
        others = self._model.inventory.others
        if self._replica is None or not others:
            return gradients
        names = {id(tensor): name for name, tensor in others.items()}
        own: dict[str, Tensor] = {}
        for name, gradient in ((names[id(leaf)], gradient) for leaf, gradient in gradients if id(leaf) in names):
            own[name] = own[name] + gradient if name in own else gradient
        means = [
            (others[name], mean.to(others[name].dtype)) for name, mean in self._replica.average(others, own).items()
        ]
        return [(leaf, gradient) for leaf, gradient in gradients if id(leaf) not in names] + means

    def share_buffers(self, written: list[Tensor] | None = None) -> None:
        """Copies rank 0's values to the `written` buffers, or by default to all buffers."""
        if self._replica is not None and self._replica.shares_buffers:
            states = self._model.inventory.states.values()
            every = [state.tensor for state in states if not state.is_parameter]
            self._replica.ranks.copy_from_first(every if written is None else written)
