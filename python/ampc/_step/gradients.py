"""The backward pass of a loss that has run in pieces, and the check that its gradients are finite."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ampc._errors import error_at_user_line
from ampc._model.inventory import Inventory
from ampc._model.masters import update_dtype
from ampc._step.controls import WindowCondition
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
    """A call may use no trained parameter. It is an error only if the model no longer holds any of them either."""
    trained = {*map(id, inventory.trained.values())}
    if inventory.others and not inventory.holds_a_trained_parameter() and trained.isdisjoint(map(id, _leaves(loss))):
        raise error_at_user_line(
            "the loss does not depend on any parameter that the optimizer trains, and the model holds none of them. "
            "If its parameters were replaced, as by load_state_dict(assign=True), make a new optimizer and a new step"
        )


@dataclass(frozen=True)
class Gradients:
    """The gradients of the loss times the `factor` of `differentiate`."""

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
            {name: x.grad.to(update_dtype(x)) for name, x in inventory.trained.items() if x.grad is not None},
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


def check_gradients(call: LossCall, loss: float, gradients: Gradients, is_at_floor: bool) -> WindowCondition:
    """Whether the call must be skipped, as a compiled step would be. The policy logs the cause, and repairs it."""
    run, policy = call.pieces, call.pieces.pieces.policy
    if run.has_overflowed:
        return WindowCondition.NON_FINITE_FORWARD
    norm = total_norm([*gradients.trained.values(), *(gradient for _, gradient in gradients.outside)])
    bad_buffer = call.backups.first_turned_non_finite(call.inventory.buffers)
    if math.isfinite(norm) and bad_buffer is None:
        return WindowCondition.CLEAN
    backs_off = False
    if math.isfinite(loss) and bad_buffer is None and (overflowed := run.overflowed_piece()):
        report = overflowed[0].handle_backward(policy, overflowed[1], is_at_floor)
        backs_off = not report.undo_backoff
    elif nonfinite := run.nonfinite_piece():
        report = nonfinite[0].handle_forward(policy, nonfinite[1])
    elif bad_buffer is None:
        report = policy.note_bad_gradient(run.number, norm)
    else:
        report = policy.note_bad_buffer(run.number, bad_buffer)
    report.show()
    return WindowCondition.OVERFLOWED if backs_off else WindowCondition.NON_FINITE_FORWARD
