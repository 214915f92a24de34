"""The backward pass of a loss that has run in pieces, and the status on its gradients."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ampc._errors import error_at_user_line
from ampc._model.inventory import Inventory
from ampc._overflows.overflow import Cause, Overflow
from ampc._overflows.triage import Ruling
from ampc._step.controls import Trouble
from ampc._step.loss_call import LossCall


def total_norm(gradients: Iterable[Tensor]) -> float:
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    return float(torch.nn.utils.get_total_norm(dense))


def _leaves(loss: Tensor) -> list[Tensor]:
    leaves, seen, pending = [] if loss.grad_fn else [loss], set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if node.name().endswith("::AccumulateGrad"):
                leaves.append(node.variable)  # type: ignore[attr-defined]
    return leaves


def require_training(loss: Tensor, inventory: Inventory) -> None:
    """A call may leave every trained parameter idle, but not because the optimizer has lost touch with the model."""
    trained = {*map(id, inventory.trained.values())}
    if inventory.others and not inventory.holds_a_trained_parameter() and trained.isdisjoint(map(id, _leaves(loss))):
        raise error_at_user_line(
            "the loss does not depend on any parameter that the optimizer trains, and the model holds none of them. "
            "If its parameters were replaced, as by load_state_dict(assign=True), make a new optimizer and a new step"
        )


@dataclass(frozen=True)
class Gradients:
    """They are those of the loss times `factor`."""

    trained: dict[str, Tensor]
    # Each leaf that the step's optimizer does not hold, with its gradient.
    outside: list[tuple[Tensor, Tensor]]


def differentiate(
    call: LossCall, loss: Tensor, factor: float = 1, sums: Mapping[str, Tensor] | None = None
) -> Gradients:
    """Leaves no gradient in any `.grad`, since one that has overflowed must reach no optimizer.

    The gradients of the parameters that `sums` names start from those.
    """
    inventory = call.inventory
    trained = {*map(id, inventory.trained.values())}
    leaves = {id(leaf): leaf for leaf in (*_leaves(loss), *inventory.others.values()) if id(leaf) not in trained}
    earlier = [(leaf, leaf.grad) for leaf in leaves.values()]
    call.pieces.is_final = True
    try:
        for leaf, _ in earlier:
            leaf.grad = None
        for name, total in (sums or {}).items():
            inventory.trained[name].grad = total
        torch.autograd.backward(loss, torch.full_like(loss, factor))
        return Gradients(
            {name: tensor.grad for name, tensor in inventory.trained.items() if tensor.grad is not None},
            [(leaf, leaf.grad) for leaf, _ in earlier if leaf.grad is not None],
        )
    finally:
        for leaf, gradient in (*earlier, *((tensor, None) for tensor in inventory.trained.values())):
            leaf.grad = gradient


def add_to_grads(outside: Iterable[tuple[Tensor, Tensor]]) -> None:
    for leaf, gradient in outside:
        if leaf.grad is None:
            leaf.grad = gradient
        elif leaf.grad.is_sparse:
            leaf.grad = gradient + leaf.grad
        else:
            leaf.grad += gradient


def set_grads(parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.grad = gradients.get(name)


def judge(call: LossCall, loss: float, gradients: Gradients, is_at_floor: bool) -> Trouble:
    """By the rules of a compiled step. It logs the cause, and repairs what can be repaired."""
    run, triage = call.pieces, call.pieces.pieces.triage
    if run.has_overflowed:
        return Trouble.UNSOUND
    norm = total_norm([*gradients.trained.values(), *(gradient for _, gradient in gradients.outside)])
    spoiled = call.backups.first_spoiled(call.inventory.buffers)
    if math.isfinite(norm) and spoiled is None:
        return Trouble.NONE
    trouble = Trouble.UNSOUND
    if math.isfinite(loss) and spoiled is None and (overflowed := run.overflowed_piece()):
        ruling = triage.examine(overflowed[0].case((), overflowed[1], is_at_floor))
        trouble = Trouble.UNSOUND if ruling.excuses_scale else Trouble.OVERFLOWED
    elif unsound := run.unsound_piece():
        ruling = triage.examine(unsound[0].case(unsound[1]))
    else:
        place = ("output", "", "", "", True, norm) if spoiled is None else ("buffer", spoiled, "", "", False, math.nan)
        ruling = Ruling([Overflow(run.number, Cause.FP32, *place, triage.remedies.otherwise)], False)
        triage.log.extend(ruling.events)
    triage.report(ruling)
    return trouble
