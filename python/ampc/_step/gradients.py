"""The backward pass of a loss that has run in pieces, and the check that its gradients are finite."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampc._distributed.fsdp import ShardedModel
from ampc._errors import error_at_user_line
from ampc._model.inventory import Inventory
from ampc._model.masters import update_dtype
from ampc._step.controls import WindowCondition
from ampc._step.loss_call import LossCall
from ampc._torch_private.distributed import is_dtensor


def total_norm(gradients: Iterable[Tensor]) -> float:
    """All ranks must call it if any gradient is a DTensor."""
    by_mesh: dict[object, list[Tensor]] = {None: []}
    for x in gradients:
        by_mesh.setdefault(getattr(x, "device_mesh", None), []).append(x.coalesce().values() if x.is_sparse else x)
    norms: Iterable[Any] = map(torch.nn.utils.get_total_norm, by_mesh.values())
    return math.hypot(*(float(norm.full_tensor() if is_dtensor(norm) else norm) for norm in norms))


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


def check_gradients(
    call: LossCall, loss: float, gradients: Gradients, is_at_floor: bool, fsdp: ShardedModel | None
) -> WindowCondition:
    """Whether the call must be skipped, as a compiled step would be. The policy logs the cause, and repairs it."""
    run, policy = call.pieces, call.pieces.pieces.policy
    norm = total_norm([*gradients.trained.values(), *(gradient for _, gradient in gradients.outside)])
    bad_buffer = call.backups.first_turned_non_finite(call.inventory.buffers)
    has_failed = not math.isfinite(norm) or bad_buffer is not None
    overflowed = nonfinite = None
    if has_failed and not run.has_overflowed:
        overflowed = run.overflowed_piece() if math.isfinite(loss) and bad_buffer is None else None
        nonfinite = None if overflowed else run.nonfinite_piece()
    culprit = overflowed[0] if overflowed else nonfinite
    knows_cause = run.has_overflowed or culprit is not None or bad_buffer is not None

    with contextlib.ExitStack() as lent:
        # FSDP has summed the gradients, so another rank may be the cause.
        if fsdp and lent.enter_context(fsdp.lending(run.weights_of(culprit), knows_cause)) and not knows_cause:
            return WindowCondition.CLEAN
        if run.has_overflowed or not has_failed:
            return WindowCondition.NON_FINITE_FORWARD if run.has_overflowed else WindowCondition.CLEAN
        if overflowed:
            report = overflowed[0].handle_backward(policy, overflowed[1], is_at_floor)
        elif nonfinite:
            report = nonfinite.handle_forward(policy, nonfinite.outputs())
        elif bad_buffer is None:
            report = policy.note_bad_gradient(run.number, norm)
        else:
            report = policy.note_bad_buffer(run.number, bad_buffer)
    report.show()
    return WindowCondition.OVERFLOWED if overflowed and not report.undo_backoff else WindowCondition.NON_FINITE_FORWARD
