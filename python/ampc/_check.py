"""Compares a compiled step with eager fp32."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampc._capture.parallel import local_norms
from ampc._controls import COUNTER, SCALE, SEED
from ampc._errors import Error
from ampc._gradients import differentiate
from ampc._inventory import Inventory
from ampc._library import Role, Symptom, Verdict
from ampc._loop import Loop
from ampc._loss_call import LossCall
from ampc._reference import same_random_numbers
from ampc._runtime import Program, Trainer, dense_copy, is_dense
from ampc._settings import Settings
from ampc._source import module_text
from ampc._standalone import Standalone, capture_alone, lone_call
from ampc._whole import obstacle

_FP32_TOLERANCE, _MIXED_TOLERANCE = 1e-4, 3e-2
# A parameter with less than this share of the gradient's norm holds only rounding noise, as a key's bias does.
_NOISE = 1e-6
_NOISE_OF_MEANS = 1e-2
_ROWS_SHOWN = 8


@dataclass(frozen=True, repr=False)
class CheckReport:
    """How far a step is from eager fp32. Each error is a relative L2 error.

    The report is true if the loss, the whole gradient and every buffer are within `tolerance`.
    """

    loss: float
    eager_loss: float
    gradient_error: float
    parameter_errors: dict[str, float]
    buffer_errors: dict[str, float]
    scale: float
    tolerance: float
    # A step notices every change, so this is empty.
    stale: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        loss_error = _ratio(abs(self.loss - self.eager_loss), abs(self.eager_loss))
        errors = loss_error, self.gradient_error, *self.buffer_errors.values()
        return all(error <= self.tolerance for error in errors)

    def __repr__(self) -> str:
        lines = [
            f"The step {'matches' if self else 'DIFFERS from'} eager fp32 (tolerance {self.tolerance:g}).",
            f"loss      {self.loss:.6g}, against {self.eager_loss:.6g}",
            f"gradient  error {self.gradient_error:.2e}, at loss scale {self.scale:g}",
        ]
        for kind, errors in (("parameters", self.parameter_errors), ("buffers", self.buffer_errors)):
            worst = sorted(errors.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
            if worst:
                lines.append(f"{kind} with the largest errors, of {len(worst)}:")
                lines += [f"  {error:.2e}  {name}" for name, error in worst[:_ROWS_SHOWN]]
        return "\n".join(lines)


@dataclass(frozen=True)
class Values:
    """What a pass computed. The tensors go by the names of their parameters and buffers."""

    loss: float
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]


def _ratio(error: float, size: float) -> float:
    return error / size if size else error


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor.double())) for tensor in tensors))


def _difference(found: Tensor, expected: Tensor) -> Tensor:
    return torch.where(found == expected, 0, found.double() - expected.double())


def _report(compiled: Values, eager: Values, inventory: Inventory, scale: float, tolerance: float) -> CheckReport:
    whole = _norm(eager.gradients.values())
    distances, parameter_errors = [], {}
    for name in compiled.gradients | eager.gradients:
        zero = torch.zeros((), device=inventory.device)
        expected = eager.gradients.get(name, zero)
        distances.append(_norm([_difference(compiled.gradients.get(name, zero), expected)]))
        size = _norm([expected])
        parameter_errors[name] = _ratio(distances[-1], size if size > _NOISE * whole else whole)
    buffer_errors = {}
    for name, expected in eager.buffers.items():
        found = compiled.buffers.get(name, inventory.tensors.get(name, expected))
        size = _norm([expected])
        if name.endswith("running_mean"):
            # A true mean of zero holds only rounding, which is in proportion to the deviation.
            variance = eager.buffers.get(name.removesuffix("mean") + "var", torch.zeros(()))
            size = max(size, _NOISE_OF_MEANS * _norm([variance.sqrt()]))
        buffer_errors[name] = _ratio(_norm([_difference(found, expected)]), size)
    gradient_error = _ratio(math.hypot(*distances), whole)
    return CheckReport(compiled.loss, eager.loss, gradient_error, parameter_errors, buffer_errors, scale, tolerance)


def _lower_scale(settings: Settings, scale: float) -> float:
    """The same scale if it cannot back off."""
    if settings.is_at_floor(scale):
        return scale
    lower = max(scale * settings.scaler.backoff_factor, settings.scaler.min)
    return float(torch.tensor(lower, dtype=torch.float32, device="cpu"))


def _run_whole(loop: Loop, inventory: Inventory, program: Program, standalone: Standalone) -> tuple[Values, float]:
    """Runs one batch on a trainer of its own, backing a dynamic scale off until the gradients are finite."""
    trainer = Trainer(inventory.device)
    trainer.follow_stream()
    bound = []
    for slot in program.slots[Role.PARAMETER] + program.slots[Role.BUFFER]:
        tensor = inventory.states[slot.name].tensor
        bound.append(dense_copy(tensor, slot.dtype, tensor.device) if slot.written or not is_dense(tensor) else tensor)
        trainer.bind(slot.name, bound[-1])
    trainer.load(program)
    for name, value in loop.model.session.controls.read_all().items():
        if name in (SEED, COUNTER, SCALE) and name in program.names[Role.CONTROL]:
            trainer.write(name, value)

    verdict = Verdict()
    while True:
        outputs = trainer.step(program, standalone.forward.inputs(standalone.loose))
        trainer.wait(verdict)
        lower = _lower_scale(loop.settings, verdict.scale)
        if trainer.symptom() is not Symptom.GRADIENT_NOT_FINITE or lower >= verdict.scale:
            break
        trainer.write_float(SCALE, lower)

    def named(suffix: str) -> dict[str, Tensor]:
        pairs = zip(program.slots[Role.OUTPUT], outputs, strict=True)
        return {slot.name.removesuffix(suffix): tensor for slot, tensor in pairs if slot.name.endswith(suffix)}

    return Values(float(outputs[0]), named(":gradient"), named(":next")), verdict.scale


def _replay(loop: Loop, call: LossCall, standalone: Standalone) -> Values:
    """Has PyTorch run the recorded calls."""
    tape, inventory, controls = call.recorder.tape, call.inventory, loop.model.session.controls
    with same_random_numbers(controls.count(SEED), controls.count(COUNTER), standalone.forward.streams):
        values = tape.run(range(len(tape.nodes)), tape.inputs_to_spare())
    assert isinstance(call.loss, int)
    buffers = {name: state.tensor for name, state in inventory.states.items() if not state.is_parameter}
    written = {inventory.by_identity.get(id(tape.externals[slot])): slot for slot in tape.written}
    buffers |= {state.name: values[slot].detach() for state, slot in (written | standalone.assigned).items() if state}
    found = torch.autograd.grad(values[call.loss], list(inventory.trained.values()), allow_unused=True)
    gradients = {name: x.to_dense() for name, x in zip(inventory.trained, found, strict=True) if x is not None}
    return Values(float(values[call.loss].detach()), gradients, buffers)


def _compare_whole(loop: Loop, batch: tuple[Any, ...]) -> tuple[Values, Values, float] | None:
    call = lone_call(loop)
    with call.changing_nothing():
        call.record(loop.loss_fn, batch)
        if call.recorder.cause or obstacle(call):
            return None
        try:
            standalone, optimizer = capture_alone(call), call.inventory.optimizer
            lines, settings = standalone.forward.lines, loop.settings
            loop.whole.latest = module_text(lines, optimizer, settings), ""
            source = module_text(lines, optimizer, dataclasses.replace(settings, accumulate=1))
            program = Program(source, f"{loop.lone_options} expose-gradients=true")
        except Error:
            return None
        compiled, scale = _run_whole(loop, call.inventory, program, standalone)
        return compiled, _replay(loop, call, standalone), scale


def _run_pieces(loop: Loop, batch: tuple[Any, ...], scale: float, is_reference: bool) -> Values:
    call = lone_call(loop, scale=scale)
    call.pieces.is_reference = is_reference
    with call.changing_nothing():
        call.record(loop.loss_fn, batch)
        loss = call.run_rest()[0]
        gradients = {name: x.to_dense() for name, x in differentiate(call, loss).trained.items()}
        buffers = {b.name: b.tensor.detach().to_dense().clone() for b in call.inventory.buffers if b.tensor is not None}
    loop.latest = call.pieces.programs
    return Values(float(loss.detach()), gradients, buffers)


def _compare_pieces(loop: Loop, batch: tuple[Any, ...]) -> tuple[Values, Values, float]:
    eager, scale = _run_pieces(loop, batch, 1, is_reference=True), loop.model.session.controls.scale
    while True:
        compiled, lower = _run_pieces(loop, batch, scale, is_reference=False), _lower_scale(loop.settings, scale)
        is_curable = math.isfinite(compiled.loss + _norm(eager.gradients.values())) and lower < scale
        if not is_curable or math.isfinite(_norm(compiled.gradients.values())):
            return compiled, eager, scale
        scale = lower


def compare_with_eager(loop: Loop, batch: tuple[Any, ...]) -> CheckReport:
    inventory = loop.model.inventory
    with local_norms(inventory.sync_norms):
        compiled, eager, scale = _compare_whole(loop, batch) or _compare_pieces(loop, batch)
    tolerance = _FP32_TOLERANCE if loop.settings.opt_level == "O0" else _MIXED_TOLERANCE
    return _report(compiled, eager, inventory, scale, tolerance)
