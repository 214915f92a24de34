"""Runs a recorded call in pieces, with PyTorch's autograd and the user's own optimizer."""

import itertools
import math
from typing import Any

from torch import Tensor

from ampc._errors import Error
from ampc._native.library import StepStatus
from ampc._native.signals import DeferredSignals
from ampc._step.controls import COUNTER, WINDOW, WINDOW_CONDITION, WindowCondition
from ampc._step.gradients import add_to_grads, check_gradients, differentiate, require_training
from ampc._step.host_update import Evaluation
from ampc._step.loop import Loop
from ampc._step.loss_call import LossCall
from ampc._step.result import PendingStatus, StepResult
from ampc._torch_private.autograd import gradient_hooks


def _backward(loop: Loop, call: LossCall, loss: Tensor) -> tuple[dict[str, Tensor], WindowCondition]:
    """Gives the trained parameters' gradients. Other leaves get theirs, unless the call is skipped."""
    loop.peers.meet()
    # A hook that runs after accumulation sees the window's sum, and may change it.
    hooked = {name: x for name, x in call.inventory.trained.items() if gradient_hooks(x)[1]}
    sums = {name: total for name, x in hooked.items() if (total := loop.model.gradient_so_far(x)) is not None}
    gradients = differentiate(call, loss, 1 / loop.settings.accumulate, sums)
    loop.host_update.clear_sums(sums.keys())
    is_at_floor = loop.settings.is_at_floor(call.pieces.scale())
    own = check_gradients(call, float(loss.detach()), gradients, is_at_floor, loop.fsdp)
    condition = loop.peers.agree(own, loop.pieces.policy, loop.statuses.policy)
    call.pieces.finish()
    if condition is WindowCondition.CLEAN:
        add_to_grads(loop.peers.average_others(gradients.outside))
    return loop.host_update.averaged_at_once(gradients.trained), condition


def _evaluation(loop: Loop, batch: tuple[Any, ...]) -> Evaluation:
    numbers = itertools.count(1)

    def evaluate() -> tuple[Tensor, dict[str, Tensor]]:
        while True:
            with loop.new_call(next(numbers)) as call:
                loop.record(call, batch)
                loss = call.run_rest()[0]
                gradients, condition = _backward(loop, call, loss)
            if condition is not WindowCondition.OVERFLOWED or loop.settings.is_at_floor(call.pieces.scale()):
                return loss.detach(), gradients
            # The optimizer is under way, and cannot skip.
            call.undo()
            loop.host_update.back_off()

    return evaluate


def _accumulate(loop: Loop, gradients: dict[str, Tensor], condition: WindowCondition, loss: Tensor) -> PendingStatus:
    window, controls = loop.model.window, loop.session.controls
    loop.host_update.add_to_sums(gradients)
    window.trained |= gradients.keys()
    window.position += 1
    gradients.clear()
    controls.write(WINDOW, window.position)
    controls.write(WINDOW_CONDITION, WindowCondition(controls.count(WINDOW_CONDITION)).then(condition))
    if window.position == loop.settings.accumulate:
        return loop.update_from_sums(loss)
    return PendingStatus(StepStatus(float(loss), controls.scale, math.nan, False, False), {})


def run_in_pieces(loop: Loop, call: LossCall, cause: Error) -> StepResult:
    if loop.settings.fullgraph:
        raise cause
    loss, extras = call.run_rest()
    require_training(loss, call.inventory)
    loop.report.note(call.recorder, call.pieces.programs, call.recorder.cause or cause)
    gradients, condition = _backward(loop, call, loss)
    loss = loss.detach().reshape(()).clone()
    with DeferredSignals():
        loop.latest, loop.latest_batch, loop.latest_loss = call.pieces.programs, call.batch, loss
        loop.close_call(call, condition is WindowCondition.CLEAN)
        if loop.settings.accumulate == 1:
            pending = loop.update(gradients, condition, loss, _evaluation(loop, call.batch))
        else:
            pending = _accumulate(loop, gradients, condition, loss)
        loop.statuses.expect(pending)
        loop.session.controls.write(COUNTER, loop.session.controls.count(COUNTER) + 1)
        loop.peers.share_buffers()
        loop.statuses.settle()
    return StepResult(loss, extras, pending)
