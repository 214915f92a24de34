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
from ampc._region.executor import Passes


def layer_of(inputs: Sequence[Tensor]) -> Tensor | None:
    """Like layers share a program, and their first weights tell them apart."""
    return next((tensor for tensor in inputs if isinstance(tensor, nn.Parameter)), None)


@dataclass
class Round:
    """The probes of one call of a model. A loop may run a piece many times, and it is probed once."""

    policy: OverflowPolicy
    # The call's number for messages, and for the schedule. See `ProbeSchedule.is_due`.
    number: int
    step: int | None
    done: set[Hashable] = field(default_factory=set)

    def is_first(self, key: Hashable) -> bool:
        is_new = key not in self.done
        self.done.add(key)
        return is_new

    def probe_forward(
        self,
        passes: Passes,
        current: Callable[[], Passes],
        inputs: Sequence[Tensor],
        seed: Tensor | None,
        has_gradients: bool,
    ) -> "GradientProbe | None":
        """Comes before the forward pass. `current` gives the passes again, with any later repairs.

        Returns None unless the call is one to probe.
        """
        policy = self.policy
        subjects, key = subjects_of(passes.program, has_gradients), (passes.program.source, id(layer_of(inputs)))
        if key not in self.done and not policy.wants_probe(passes.program, subjects, self.step):
            return None
        if self.is_first(key):
            report = passes.probe(policy, Occasion(self.number), inputs, seed)
            policy.schedule.note_probe(subjects, self.number)
            report.show()
        return GradientProbe(self, key, current, {id(x): _torch_private.tensors.version_of(x) for x in inputs})


@dataclass(frozen=True)
class GradientProbe:
    round: Round
    key: Hashable
    current: Callable[[], Passes]
    # By their identity, the versions of the inputs in the forward pass.
    versions: dict[int, int]

    def backward(
        self,
        passes: Passes,
        inputs: Sequence[Tensor],
        seed: Tensor | None,
        kept: Sequence[Any],
        gradients: Sequence[Tensor | None],
        scale_level: ScaleLevel,
        frees: bool,
    ) -> list[Tensor | None]:
        """Runs the backward pass and probes it, and after a repair runs both passes again.

        With `frees`, nothing reads the saved activations later, and the probe's take their place in memory.
        """
        found = passes.backward(kept, gradients)
        # FSDP frees the weights that a backward pass does not read.
        is_whole = all(x.untyped_storage().nbytes() for x in inputs if x.layout is torch.strided)
        if not is_whole or not self.round.is_first((self.key, "backward")):
            return found
        if frees:
            kept[0].untyped_storage().resize_(0)
        occasion = Occasion(self.round.number, scale_level=scale_level)
        report = passes.probe(self.round.policy, occasion, inputs, seed, gradients)
        report.show()
        versions = (
            (self.versions[id(x)], _torch_private.tensors.version_of(x)) for x in inputs if id(x) in self.versions
        )
        if self.current() is passes or any(then != now for then, now in versions):
            return found
        del found
        repaired = self.current()
        return repaired.backward(repaired.forward(inputs, seed)[1], gradients)
