"""Compares a compiled step with eager fp32."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampc import _tree
from ampc._capture.forward import Forward
from ampc._inventory import Inventory
from ampc._library import Role, Symptom, Verdict
from ampc._reference import SameRandomNumbers, Values, run_eagerly
from ampc._runtime import Program, Trainer, dense_copy, is_dense
from ampc._session import COUNTER, SCALE, SEED
from ampc._settings import Settings
from ampc._source import module_text

_FP32_TOLERANCE, _MIXED_TOLERANCE = 1e-4, 3e-2
# A parameter with less than this share of the gradient's norm holds only rounding noise, as a key's bias does.
_NOISE = 1e-6
_NOISE_OF_MEANS = 1e-2
_ROWS_SHOWN = 8


@dataclass(frozen=True, repr=False)
class CheckReport:
    """How far a step is from eager fp32. Each error is a relative L2 error.

    The report is true if the loss, the whole gradient and every buffer are within `tolerance`, and `stale` is
    empty. That lists the changes which the step has not noticed, each with its remedy.
    """

    loss: float
    eager_loss: float
    gradient_error: float
    parameter_errors: dict[str, float]
    buffer_errors: dict[str, float]
    scale: float
    tolerance: float
    stale: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        loss_error = _ratio(abs(self.loss - self.eager_loss), abs(self.eager_loss))
        errors = loss_error, self.gradient_error, *self.buffer_errors.values()
        return not self.stale and all(error <= self.tolerance for error in errors)

    def __repr__(self) -> str:
        lines = [
            f"The step {'matches' if self else 'DIFFERS from'} eager fp32 (tolerance {self.tolerance:g}).",
            *self.stale,
            *(["A new step would give:"] if self.stale else []),
            f"loss      {self.loss:.6g}, against {self.eager_loss:.6g}",
            f"gradient  error {self.gradient_error:.2e}, at loss scale {self.scale:g}",
        ]
        for kind, errors in (("parameters", self.parameter_errors), ("buffers", self.buffer_errors)):
            worst = sorted(errors.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
            if worst:
                lines.append(f"{kind} with the largest errors, of {len(worst)}:")
                lines += [f"  {error:.2e}  {name}" for name, error in worst[:_ROWS_SHOWN]]
        return "\n".join(lines)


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
        found = compiled.buffers.get(name, inventory.states[name].tensor)
        size = _norm([expected])
        if name.endswith("running_mean"):
            # A true mean of zero holds only rounding, which is in proportion to the deviation.
            variance = eager.buffers.get(name.removesuffix("mean") + "var", torch.zeros(()))
            size = max(size, _NOISE_OF_MEANS * _norm([variance.sqrt()]))
        buffer_errors[name] = _ratio(_norm([_difference(found, expected)]), size)
    gradient_error = _ratio(math.hypot(*distances), whole)
    return CheckReport(compiled.loss, eager.loss, gradient_error, parameter_errors, buffer_errors, scale, tolerance)


def _run_compiled(
    inventory: Inventory,
    settings: Settings,
    options: str,
    forward: Forward,
    controls: Mapping[str, Tensor],
    batch: Sequence[Tensor],
) -> tuple[Values, float]:
    """Runs one batch on a trainer of its own, backing a dynamic scale off until the gradients are finite."""
    source = module_text(forward.lines, inventory.optimizer, dataclasses.replace(settings, accumulate=1))
    program = Program(source, f"{options} expose-gradients=true")
    trainer = Trainer(inventory.device)
    trainer.follow_stream()
    bound = []
    for slot in program.slots[Role.PARAMETER] + program.slots[Role.BUFFER]:
        tensor = inventory.states[slot.name].tensor
        bound.append(dense_copy(tensor, slot.dtype, tensor.device) if slot.written or not is_dense(tensor) else tensor)
        trainer.bind(slot.name, bound[-1])
    trainer.load(program)
    for name in controls.keys() & program.names[Role.CONTROL]:
        trainer.write(name, controls[name])

    verdict, scaler = Verdict(), settings.scaler
    while True:
        outputs = trainer.step(program, forward.inputs(batch))
        trainer.wait(verdict)
        overflowed = trainer.symptom() is Symptom.GRADIENT_NOT_FINITE
        smaller = float(torch.tensor(max(verdict.scale * scaler.backoff_factor, scaler.min), dtype=torch.float32))
        if not overflowed or SCALE not in program.names[Role.CONTROL] or smaller >= verdict.scale:
            break
        trainer.write_float(SCALE, smaller)

    def named(suffix: str) -> dict[str, Tensor]:
        pairs = zip(program.slots[Role.OUTPUT], outputs, strict=True)
        return {slot.name.removesuffix(suffix): tensor for slot, tensor in pairs if slot.name.endswith(suffix)}

    return Values(float(outputs[0]), named(":gradient"), named(":next")), verdict.scale


def _working_copy(tensor: Tensor) -> Tensor:
    return dense_copy(tensor, torch.float32 if tensor.is_floating_point() else tensor.dtype, tensor.device)


def compare_with_eager(
    loss_fn: Callable[..., Any],
    inventory: Inventory,
    settings: Settings,
    options: str,
    forward: Forward,
    controls: Mapping[str, Tensor],
    structure: _tree.Structure,
    tensors: Sequence[Tensor],
    stale: Sequence[str],
) -> CheckReport:
    compiled, scale = _run_compiled(inventory, settings, options, forward, controls, tensors)
    with torch.inference_mode(False):
        copies = (x if inventory.state_of(x) else _working_copy(x) for x in tensors)
        random_numbers = SameRandomNumbers(int(controls[SEED]), int(controls[COUNTER]), forward.streams)
        eager = run_eagerly(loss_fn, inventory, _tree.unflatten(structure, copies), random_numbers)
    tolerance = _FP32_TOLERANCE if settings.opt_level == "O0" else _MIXED_TOLERANCE
    return dataclasses.replace(_report(compiled, eager, inventory, scale, tolerance), stale=tuple(stale))
