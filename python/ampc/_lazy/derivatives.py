"""Shows autograd how the outputs of a compiled piece depend on one another.

A piece is one node. If it gives `features` and `logits = head(features)`, the gradient through `logits` would never
reach `features`, where a hook, `retain_grad` or `autograd.grad` may wait for it. So `logits` passes through a *link*,
which has an edge to `features`:

    piece ──▶ features ──▶ handle ──▶ link ──▶ logits
      └─────────────────────────────────┘

Most backward passes send nothing along that edge. One that watches `features` runs the piece again in PyTorch. In that
*replica*, the head reads `features` through a *gate*, which leads to the handle, and so each node takes its own share.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._lazy.tape import Tape, Values


@dataclass(frozen=True)
class Dependencies:
    # For each output, in an order in which they can be made, the nearest live slots that it depends on.
    sources: dict[int, list[int]]
    # For each of those slots, the position of the call after which it has its final value.
    gates: dict[int, int]


def find_dependencies(tape: Tape, outputs: Collection[int], live: Collection[int]) -> Dependencies:
    bases, metas = tape.bases, tape.metas
    made = {slot: position for position, node in enumerate(tape.nodes) for slot in node.results}
    written = {bases[node.operands[i]]: at for at, node in enumerate(tape.nodes) for i in node.outline.written}
    final = {slot: max(made.get(slot, -1), written.get(bases[slot], -1)) for slot in (*outputs, *live)}
    closing = defaultdict(list)
    for slot in (slot for slot in live if metas[slot].requires_grad):
        closing[final[slot]].append(slot)
    # What has flowed into each base, and what a gated slot, or a view of one, stands for instead.
    behind, gated = defaultdict[int, set[int]](set), dict[int, set[int]]()
    for position, node in enumerate(tape.nodes):
        tracked = [slot for slot in node.operands if metas[slot].requires_grad and node.site.tracks_gradients]
        reached = set[int]().union(*(gated.get(slot, behind[bases[slot]]) for slot in tracked))
        for result, (kind, operand) in zip(node.results, node.outline.sources, strict=True):
            if result is not None and kind == "fresh":
                behind[result] = reached
            elif result is not None and node.operands[operand] in gated:
                gated[result] = gated[node.operands[operand]]
        for base in (bases[node.operands[index]] for index in node.outline.written):
            behind[base] = behind[base] | reached
        gated |= {slot: {slot} for slot in closing.get(position, ())}
    ordered = sorted(outputs, key=final.__getitem__)
    sources = {slot: sorted(behind[slot]) if metas[slot].requires_grad else [] for slot in ordered}
    return Dependencies(sources, {slot: final[slot] for slots in sources.values() for slot in slots})


class _Standing(torch.autograd.Function):
    """Gives the value of one tensor, which it is handed in a list, the gradient's way of another."""

    @staticmethod
    def forward(ctx: Any, value: list[Tensor], _: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient


@dataclass(frozen=True)
class Replica:
    """A piece's work in PyTorch, for one backward pass."""

    # Aliases of the inputs, each slot's value before its gate, and the gates.
    inputs: Values
    values: Values
    gates: Values

    def differentiate(self, given: Mapping[int, Tensor], sources: Sequence[Tensor | None]) -> list[Tensor | None]:
        ends = {slot: self.values[slot] for slot in given if self.values[slot].requires_grad}
        wanted = [x for x in sources if x is not None and x.requires_grad]
        if not ends or not wanted:
            return [None] * len(sources)
        gradients = [given[slot].to(end.dtype) for slot, end in ends.items()]
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
        found = iter(torch.autograd.grad(list(ends.values()), wanted, gradients, **options))
        return [next(found) if x is not None and x.requires_grad else None for x in sources]


# Gives the running backward pass its replica, if it needs one, given some of its gradients.
_Replicator = Callable[[Sequence[Tensor | None]], Replica | None]


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, replica: _Replicator, slots: tuple[int, list[int]], output: Tensor, *handles: Tensor
    ) -> Tensor:
        ctx.replica, ctx.slots, ctx.handles = replica, slots, handles
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        slot, sources = ctx.slots
        if gradient is None or (replica := ctx.replica([gradient])) is None:
            return None, None, gradient, *[None] * len(sources)
        return None, None, gradient, *replica.differentiate({slot: gradient}, list(map(replica.gates.get, sources)))


class Links:
    """Those of one piece. They hold the piece, so this holds their tensors weakly."""

    def __init__(self, dependencies: Dependencies) -> None:
        self.dependencies = dependencies
        self._handles = weakref.WeakValueDictionary[int, Tensor]()
        self._watched: list[tuple[weakref.ref[Tensor], Mapping[int, object]]] = []

    def _handle(self, slot: int, tensor: Tensor) -> Tensor:
        """It takes no memory, so that Python alone decides how long the tensor lives."""
        handle = self._handles.get(slot)
        if handle is None:
            handle = self._handles[slot] = _Standing.apply([tensor.new_zeros(()).expand(tensor.shape)], tensor)
            self._watched.append((weakref.ref(tensor), _torch_private.autograd.hook_table(tensor)))
        return handle

    def attach(self, slot: int, output: Tensor, values: Values, replica: _Replicator) -> Tensor:
        """`values` has the output's sources."""
        sources = [source for source in self.dependencies.sources[slot] if values[source].requires_grad]
        if not sources or not output.requires_grad:
            return output
        handles = [self._handle(source, values[source]) for source in sources]
        linked: Tensor = _Link.apply(replica, (slot, sources), output, *handles)
        return linked

    def are_watched(self) -> bool:
        """Whether the running backward pass may want the gradient of an output that the piece has used."""
        alive = [tensor for reference, _ in self._watched if (tensor := reference()) is not None]
        has_hooks = any(hooks for _, hooks in self._watched)
        return has_hooks or any(x.retains_grad or _torch_private.autograd.backward_pass_has_inputs() for x in alive)

    def replicate(self, tape: Tape, inputs: Values) -> tuple[Values, Values]:
        """Runs the tape in PyTorch. Gives each slot's value before its gate, and the gates."""
        values, ungated, gates, start = dict(inputs), {}, {}, 0
        positions = self.dependencies.gates
        for slot, handle in sorted(self._handles.items(), key=lambda item: positions[item[0]]):
            tape.run(range(start, positions[slot] + 1), values)
            start, ungated[slot] = positions[slot] + 1, values[slot]
            values[slot] = gates[slot] = _Standing.apply([values[slot]], handle)
        return tape.run(range(start, len(tape.nodes)), values) | ungated, gates
