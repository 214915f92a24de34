"""Probes one call of a region or a piece, so that a repair serves that very call."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ampc import _torch_private
from ampc._native.library import ScaleLevel
from ampc._overflows.policy import Occasion, OverflowPolicy
from ampc._overflows.probes import subjects_of
from ampc._region.executor import Passes, with_memory


def norm_of(tensors: Sequence[Tensor | None]) -> Tensor:
    return torch.nn.utils.get_total_norm([tensor for tensor in tensors if tensor is not None])


def layer_of(inputs: Sequence[Tensor]) -> Tensor | None:
    """Like layers share a program, and their first weights tell them apart."""
    return next((tensor for tensor in inputs if isinstance(tensor, nn.Parameter)), None)


def _snapshot(tensor: Tensor) -> Tensor:
    """The user may overwrite a batch before its backward pass, and leave no trace. A weight is too large to copy."""
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(_torch_private.tensors.base_of(tensor), nn.Parameter)
    return tensor if is_weight else with_memory(tensor).detach().clone()


@dataclass
class Round:
    """The probes of one call of a model or a layer. A loop may run a piece many times, and it is probed once."""

    policy: OverflowPolicy
    # The number that messages give it, and that for the schedule. See `ProbeSchedule.is_due`.
    number: int
    step: int | None
    done: set[Hashable] = field(default_factory=set)

    def is_first(self, key: Hashable) -> bool:
        is_new = key not in self.done
        self.done.add(key)
        return is_new

    def probe_forward(
        self, passes: Passes, inputs: Sequence[Tensor], seed: Tensor | None, has_gradients: bool, call: int
    ) -> Hashable | None:
        """Comes before the forward pass. Returns None if no probe is due, and otherwise a key for `GradientWatch`."""
        policy = self.policy
        subjects, key = subjects_of(passes.program, has_gradients), (passes.program.source, id(layer_of(inputs)))
        if key not in self.done and not policy.wants_probe(passes.program, subjects, self.step):
            return None
        if self.is_first(key):
            report = passes.consult(policy.probe, Occasion(self.number), inputs, seed)
            policy.schedule.note_probe(subjects, call)
            report.show()
        return key

    def watch_gradients(
        self, key: Hashable | None, passes: Passes, current: Callable[[], Passes], inputs: Sequence[Tensor]
    ) -> "GradientWatch | None":
        """For a pass in f16 or FP8 with gradients. `current` gives the passes again, with any later repairs."""
        has_scales = not passes.program.narrow_ops.isdisjoint(self.policy.scaled_ops)
        return GradientWatch(self, key, current, [*map(_snapshot, inputs)]) if key or has_scales else None


@dataclass(frozen=True)
class GradientWatch:
    """Probes a backward pass if that is due, or if an op's own scale may have made it overflow.

    No loss scaler need be there to skip such a step, and one that is should not back off for it.
    """

    round: Round
    key: Hashable | None
    current: Callable[[], Passes]
    inputs: list[Tensor]

    def backward(
        self,
        passes: Passes,
        seed: Tensor | None,
        kept: Sequence[Any],
        gradients: Sequence[Tensor | None],
        scale_level: ScaleLevel,
        frees: bool,
    ) -> list[Tensor | None]:
        """Runs the backward pass, and after a repair both passes again.

        `frees` is that of `Passes.backward`.
        """
        found, policy = passes.backward(kept, gradients, frees), self.round.policy
        # FSDP frees the weights that a backward pass does not read.
        if not all(x.untyped_storage().nbytes() for x in self.inputs):
            return found
        is_due = self.key is not None and self.round.is_first((self.key, "backward"))
        if not is_due and (norm_of(found).isfinite() or not norm_of(gradients).isfinite()):
            return found
        occasion = Occasion(self.round.number, scale_level=scale_level)
        passes.consult(policy.probe, occasion, self.inputs, seed, gradients).show()
        if (repaired := self.current()) is passes:
            return found
        del found
        return repaired.backward(repaired.forward(self.inputs, seed)[1], gradients, frees=True)
