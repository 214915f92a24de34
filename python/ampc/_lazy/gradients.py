"""Records `torch.autograd.grad` and new leaves of autograd's graph, for a step that is one program."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture import derivatives
from ampc._lazy.effects import FRESH, TRACED_FORMS, Effect, Outline, Source
from ampc._lazy.meta import dense_meta
from ampc._lazy.placeholder import Placeholder, exchange
from ampc._lazy.tape import Tape
from ampc._lazy.tree import Node

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder


def _new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _gradients(outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "materialize_grads": True}
    # PyTorch may give one tensor for several inputs, or a broadcast one.
    found = torch.autograd.grad(outputs, inputs, seeds, **options)
    return tuple(x.to_dense().clone(memory_format=torch.contiguous_format) for x in found)


TRACED_FORMS.update({_new_leaf: derivatives.new_leaf, _gradients: derivatives.gradients})


def make_leaf(recorder: "Recorder", tensor: Tensor) -> bool:
    """Makes a placeholder require a gradient. False if that is left to PyTorch."""
    tape = recorder.tape
    if type(tensor) is not Placeholder or tensor.ampc_tape is not tape or not recorder.records_autograd or tape.packed:
        return False
    if not recorder.can_differentiate(tensor) or not _torch_private.tensors.is_sole_owner(tensor):
        return False
    # A real leaf gets its `.grad` from the program, should Python keep it. Draws are better left to the program.
    slots = [tensor.ampc_slot]
    is_cheap = tape.is_light(slots) and not any(tape.nodes[at].outline.is_random for at in tape.cone(slots)[0])
    if is_cheap and not recorder.is_exporting:
        return False
    effect = Effect(Outline(None, (Source("view", 0),)), (tape.metas[tensor.ampc_slot].with_gradient(),))
    with torch.enable_grad():
        leaf = recorder.record(_new_leaf, (tensor,), {}, effect)
    if type(leaf) is not Placeholder:
        return False
    tape.live()  # Neither may go back to its node as a spare.
    exchange(tensor, leaf)
    tape.leaves.add(tensor.ampc_slot)
    tape.has_autograd_call = True
    return True


def _last_changes(nodes: Sequence[Node], bases: Sequence[int], slots: Sequence[int]) -> dict[int, int]:
    """For each of the slots that a call makes or writes, the position of the last such call."""
    found: dict[int, int] = {}
    for position, node in enumerate(nodes):
        written = {bases[node.operands[index]] for index in node.outline.written}
        found |= {slot: position for slot in slots if slot in node.results or bases[slot] in written}
    return found


def differentiated_slots(nodes: Sequence[Node], bases: Sequence[int]) -> dict[int, set[int]]:
    """By position, the inputs of `autograd.grad` that have their value after that call."""
    slots = defaultdict(set)
    for position, node in enumerate(nodes):
        if node.function is _gradients:
            for slot, at in _last_changes(nodes[:position], bases, node.operands[-len(node.results) :]).items():
                slots[at].add(slot)
    return slots


def _has_hidden_write(tape: Tape, slots: Sequence[int]) -> bool:
    """Whether the memory of one of them has been written without giving it a new place in autograd's graph."""
    made = {slot: position for position, node in enumerate(tape.nodes) for slot in node.results}
    return any(
        tape.bases[slot] != slot or not node.site.tracks_gradients or not tape.metas[target].requires_grad
        for position, node in enumerate(tape.nodes)
        for target in (node.operands[index] for index in node.outline.written)
        for slot in slots
        if tape.bases[slot] == tape.bases[target] and position > made.get(slot, -1)
    )


def _used_inputs(tape: Tape, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[bool] | None:
    """Whether the outputs depend on each input. None if only PyTorch can find their gradients."""
    ends, starts = tuple(map(tape.slot_of, outputs)), tuple(map(tape.slot_of, inputs))
    if None in ends or not tape.nodes:
        return None

    def follow() -> set[int] | None:
        met = tape.cone([slot for slot in ends if slot is not None], by_gradient=True)[1]
        used = [slot for slot in starts if slot is not None and slot in met]
        return None if _has_hidden_write(tape, used) else met

    met = tape.remembered(("gradients", ends, starts), follow)
    externals = [(slot, x) for slot, x in tape.externals.items() if slot in (met or ())]
    if met is None or any(not x.is_leaf or tape.slot_of(x) != slot for slot, x in externals):
        return None
    return [slot in met for slot in starts]


def record_gradients(recorder: "Recorder", outputs: Any, inputs: Any, options: dict[str, Any]) -> Any:
    """Does what `torch.autograd.grad` does. None if that is left to PyTorch, which also has the errors."""
    tape, seeds = recorder.tape, options.get("grad_outputs")
    seeds = [None] * len(outputs) if seeds is None else [seeds] if isinstance(seeds, Tensor) else list(seeds)
    if not recorder.records_autograd or tape.packed or options.get("is_grads_batched") or len(seeds) != len(outputs):
        return None
    if not all(
        isinstance(x, Tensor) and x.requires_grad and recorder.can_differentiate(x) for x in (*outputs, *inputs)
    ):
        return None
    for output, seed in zip(outputs, seeds, strict=True):
        fits = isinstance(seed, Tensor) and seed.shape == output.shape and recorder.can_differentiate(seed)
        if not fits and (seed is not None or output.numel() != 1):
            return None
    used = _used_inputs(tape, outputs, inputs)
    if used is None or not (all(used) or options.get("allow_unused")):
        return None
    wanted, creates_graph = [x for x, is_used in zip(inputs, used, strict=True) if is_used], options["create_graph"]
    if any(any(_torch_private.autograd.gradient_hooks(x)) for x in wanted if type(x) is not Placeholder):
        return None
    found: Any = ()
    if wanted:
        pairs = zip(outputs, seeds, strict=True)
        seeds = [recorder.record(torch.ones_like, (x,), {}) if seed is None else seed for x, seed in pairs]
        likes = (tape.metas[slot] for slot in map(tape.slot_of, wanted) if slot is not None)
        metas = tuple(dense_meta(like.shape, like, bool(creates_graph)) for like in likes)
        effect = Effect(Outline(tuple, (FRESH,) * len(metas), differentiates=True), metas)
        with torch.set_grad_enabled(bool(creates_graph)):
            found = recorder.record(_gradients, (tuple(outputs), tuple(seeds), tuple(wanted)), {}, effect)
        tape.has_autograd_call = True
    remaining = iter(found)

    def unused(like: Tensor) -> Tensor | None:
        zeros = recorder.record(torch.zeros_like, (like,), {}) if options.get("materialize_grads") else None
        if zeros is not None and creates_graph and not make_leaf(recorder, zeros):
            return recorder.run_in_pytorch(Tensor.requires_grad_, (zeros,), {}, "torch.autograd.grad")  # type: ignore[no-any-return]
        return zeros

    return tuple(next(remaining) if is_used else unused(x) for x, is_used in zip(inputs, used, strict=True))
