"""Runs a recorded call as one program."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ampc._distributed.sums import PathsDifferError, ProbeWantedError
from ampc._errors import BudgetError, Error
from ampc._lazy.tape import Tape, Values
from ampc._native.library import Role
from ampc._native.pairs import from_pairs
from ampc._native.signals import DeferredSignals
from ampc._step.controls import WINDOW
from ampc._step.loop import Loop
from ampc._step.loss_call import LossCall
from ampc._step.probing import is_probe_due, probe
from ampc._step.result import PendingStatus, StepResult
from ampc._step.session import Bindings
from ampc._step.statuses import Replay
from ampc._step.whole import Operands, Planned, kept_bases


def _in_float32(tape: Tape, values: Values) -> Values:
    """What Python keeps must not hold an overflow. The weights are still those of the forward pass."""
    with contextlib.suppress(RuntimeError, IndexError):
        exact = tape.evaluate(list(values))
        tape.packed.clear()
        return {slot: exact[slot].detach() for slot in values}
    return values


class _WholeCall:
    def __init__(self, loop: Loop, call: LossCall, planned: Planned, operands: Operands, kept: Sequence[int]) -> None:
        self._loop, self._call, self._planned, self._operands, self._kept = loop, call, planned, operands, kept
        self._program, self._forward = planned.plan.program, planned.plan.trace.captured
        self._bindings: Bindings = loop.session.prepare(self._program, call.inventory, planned.rules)
        self._window = window = loop.model.window
        is_last = window.position + 1 == loop.settings.accumulate
        self._is_mixed = loop.is_mixed(self._bindings.trained)
        self._commits = is_last and not self._is_mixed

    def _back_up_buffers(self) -> None:
        written = {*map(id, self._bindings.written_buffers)}
        for buffer in self._call.inventory.buffers if written else ():
            tensor = buffer.tensor
            if tensor is not None and id(tensor) in written and not self._call.backups.has_values_of(buffer):
                self._window.backups.before_write(buffer, tensor)

    def _launch(self) -> list[Tensor]:
        session = self._loop.session
        if not self._commits:
            self._back_up_buffers()
        if self._is_mixed:
            session.controls.write(WINDOW, 0)
        around = functools.partial(self._loop.peers.around, self._program, self._is_mixed)
        try:
            return session.step(self._program, self._call.inventory, self._planned.inputs, around)
        except BaseException:
            if self._is_mixed:
                session.controls.write(WINDOW, self._window.position)
            raise

    def _keep_gradients(self, outputs: list[Tensor]) -> list[Tensor]:
        """Returns the other outputs."""
        parameters = {f"{name}:gradient": tensor for name, tensor in self._call.inventory.trained.items()}
        named = [*zip((slot.name for slot in self._program.slots[Role.OUTPUT][1:]), outputs, strict=True)]
        for name, gradient in named if self._commits else ():
            if name in parameters:
                parameters[name].grad = gradient
        return [output for name, output in named if name not in parameters]

    def _hand_over(self, values: Values, writes: bool) -> None:
        """Makes the tape's writes to tensors that are no states, and gives Python what it has kept."""
        tape = self._call.recorder.tape
        if writes and (targets := {slot: tape.externals[slot] for slot in values if slot in tape.externals}):
            self._call.before_write(list(targets.values()))
            for slot, target in targets.items():
                with torch.inference_mode(target.is_inference()):
                    target.detach().copy_(from_pairs(values[slot], target.dtype))
        if tape.live():
            tape.settle({slot: x for slot, x in values.items() if slot not in tape.externals})

    def _deliver(self, gradients: Sequence[Tensor]) -> None:
        """Through autograd, which runs the leaves' hooks."""
        leaves = [self._operands.loose[position] for position in self._forward.wanting]
        count = self._loop.settings.accumulate
        given = zip(leaves, gradients, strict=True)
        own = [(x, from_pairs(gradient, x.dtype).to(x.device, x.dtype).div_(count)) for x, gradient in given]
        if pairs := self._loop.peers.average_others(own):
            torch.autograd.backward([leaf for leaf, _ in pairs], [gradient for _, gradient in pairs])

    def _take_effects(self, pending: PendingStatus, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the extras' values. Only a call that hands Python more than those waits for its status."""
        loop, call, count = self._loop, self._call, len(self._call.extra_slots)
        results, written, gradients = self._forward.split(outputs)
        slots = *self._kept, *(self._operands.slots[position] for position in self._forward.written)
        values = dict(zip(slots, (*results[count:], *written), strict=True))
        delivers = gradients or loop.peers.averages_others
        may_take_back = call.backups or (self._commits and (self._window.backups or self._bindings.has_news))
        is_healthy = not (values or delivers or may_take_back) or pending.is_healthy(loop.session.trainer)
        if values and not is_healthy and pending.fault is None and loop.settings.can_overflow:
            values = _in_float32(call.recorder.tape, values)
        self._hand_over(values, writes=pending.fault is None)
        if is_healthy and delivers:
            self._deliver(gradients)
        if is_healthy and self._commits:
            loop.session.publish_moments(self._bindings, call.inventory)
        loop.close_call(call, is_healthy)
        if self._commits:
            loop.close_window(is_healthy)
        return results[:count]

    def run(self) -> StepResult:
        loop, call, trainer = self._loop, self._call, self._loop.session.trainer
        loss, *outputs = self._launch()
        if loop.settings.keep_gradients:
            outputs = self._keep_gradients(outputs)
        pending = PendingStatus(trainer, loop.model.sites.origins)
        names = functools.partial(self._planned.input_names, call.inventory)
        loop.statuses.expect(pending, Replay(trainer, self._program, names, loop.settings))
        loop.latest, loop.latest_batch, loop.latest_loss = self._planned, call.batch, loss
        self._window.position += 1
        self._window.trained |= self._bindings.trained
        extras = call.extras(self._take_effects(pending, outputs))
        loop.peers.share_buffers(self._bindings.written_buffers)
        if self._is_mixed:
            try:
                loop.statuses.settle()
            finally:
                pending = loop.update_from_sums(loss)
                loop.statuses.expect(pending, is_call=False)
        if not trainer.is_asynchronous:
            loop.statuses.settle()
        return StepResult(loss, extras, pending)


def run_planned(loop: Loop, call: LossCall, planned: Planned, operands: Operands, kept: Sequence[int]) -> StepResult:
    whole = _WholeCall(loop, call, planned, operands, kept)
    if loop.settings.keeps_f16_weights and loop.model.is_touched():
        loop.model.require_weights_fit_f16()
    with DeferredSignals():
        return whole.run()


def _plan_repaired(loop: Loop, call: LossCall, kept: Sequence[int]) -> tuple[Planned | Error, Operands]:
    """After a probe, for which the ranks have met. They are about to meet again."""
    try:
        return loop.plan(call, kept)
    except BudgetError:
        loop.peers.refuse_for_budget()
        raise


def _probe_and_run(loop: Loop, call: LossCall, kept: Sequence[int], is_invited: bool) -> StepResult | Error:
    planned, operands = loop.plan(call, kept)
    if (
        isinstance(planned, Planned)
        and (is_invited or is_probe_due(loop, planned.plan.program))
        and probe(loop, planned, call.inventory, has_met=is_invited)
    ):
        planned, operands = _plan_repaired(loop, call, kept)
    if isinstance(planned, Error):
        return planned
    loop.report.note(call.recorder, [*call.pieces.programs, planned.plan.program], call.recorder.cause)
    return run_planned(loop, call, planned, operands, kept)


def run_whole(loop: Loop, call: LossCall) -> StepResult | Error:
    """Gives the cause if the call must run in pieces after all. Then nothing has changed."""
    kept = kept_bases(call)
    try:
        with contextlib.suppress(ProbeWantedError):
            return _probe_and_run(loop, call, kept, is_invited=False)
        return _probe_and_run(loop, call, kept, is_invited=True)
    except PathsDifferError:
        return call.recorder.note_cause("the ranks take different paths through the loss function")
