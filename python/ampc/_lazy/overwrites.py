"""Finds writes through `.data` to tensors that PyTorch would have saved, whose new values its backward pass reads."""

from collections.abc import Collection

import torch
from torch import Tensor

from ampc._lazy.arguments import decode, tensors_within
from ampc._lazy.tape import Tape, results_of
from ampc._lazy.tree import Node
from ampc._torch_private.tensors import is_alias_of

REASON = "a write through .data to a tensor that the backward pass will read"


def saved_slots(tape: Tape, node: Node) -> Collection[int | None]:
    """Runs the call on tensors without data, to see what autograd keeps."""
    saved: list[Tensor] = []
    metas = {slot: tape.metas[slot] for slot in node.operands}
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, Tensor.detach):
            values = {slot: x.empty("meta").requires_grad_(x.requires_grad).clone() for slot, x in metas.items()}
            args, options = decode(node.tokens, [values[slot] for slot in node.operands], tape.numbers[node.numbers])
            values |= {slot: result for slot, result, _ in results_of(node, node.function(*args, **options))}
    except Exception:  # Not every op runs without data.
        return *node.operands, *node.results
    return [slot for slot, x in values.items() if any(is_alias_of(x, each) for each in tensors_within(saved))]


def is_saved(tape: Tape, base: int, outputs: Collection[int] | None = None, before: int | None = None) -> bool:
    """Whether a call before that position would have saved the base's memory, for the gradient of the outputs."""
    tracked = [
        slot for slot in (range(len(tape.metas)) if outputs is None else outputs) if tape.metas[slot].requires_grad
    ]
    for position in tape.cone(tracked, by_gradient=True)[0]:
        node = tape.nodes[position]
        own = {slot for slot in (*node.operands, *node.results) if slot is not None and tape.bases[slot] == base}
        is_earlier = before is None or position < before
        if own and is_earlier and node.site.tracks_gradients and not own.isdisjoint(saved_slots(tape, node)):
            return True
    return False


def overwrites_saved(tape: Tape, outputs: Collection[int]) -> bool:
    """Whether one of the tape's own writes does."""
    writes = tape.end.data_writes
    return bool(writes) and tape.remembered(
        (REASON, tuple(outputs)), lambda: any(is_saved(tape, tape.bases[slot], outputs, at) for at, slot in writes)
    )
