"""Runs one batch in a step's compiled code and in PyTorch, and changes nothing."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, Protocol

import torch
from torch import Tensor

from ampc._capture.calls import autocast_flag
from ampc._capture.module_text import module_text
from ampc._capture.parallel import local_norms
from ampc._check.backends import FULL_PRECISION, WITHOUT_ONEDNN
from ampc._check.eager import Arithmetic, leave_to_pytorch
from ampc._check.report import (
    AUTOCAST,
    FP8_TOLERANCE,
    FP32_TOLERANCE,
    MIXED_TOLERANCE,
    CheckReport,
    Judgement,
    Values,
    errors_of,
    norm,
)
from ampc._check.unrounded import Nudged, Unrounded
from ampc._errors import Error
from ampc._lazy.flops import FlopCounter
from ampc._lazy.pieces import Pieces
from ampc._model.inventory import Inventory
from ampc._native.library import Role, StepStatus, Symptom
from ampc._native.runtime import Batch, Program, Trainer, dense_copy, is_dense
from ampc._overflows.policy import Occasion
from ampc._overflows.probes import subjects_of
from ampc._settings import Settings
from ampc._step.controls import COUNTER, SCALE, SEED
from ampc._step.gradients import differentiate
from ampc._step.loop import Loop
from ampc._step.loss_call import LossCall
from ampc._step.standalone import Standalone, capture_alone, lone_call, lone_policy
from ampc._step.whole import obstacle

# In f16, autocast's scale is the first at which its gradient is finite, of those that give the true one these norms.
_SCALED_NORMS = 2.0**14, 2.0**9, 2.0**4, 2.0**-1
_NOTHING_TO_COMPARE = "The gradient is not finite in eager fp32, so the batch or the model is at fault."

_ABOUT_FP8 = "If the step holds at O0, its error is FP8's rounding. precision= keeps modules in 16 bits."


class _Passes(Protocol):
    """The ways to run the batch."""

    # Whether 16-bit values of the model's own pass through PyTorch, which rounds them at any level.
    has_seams: bool

    def compiled(self) -> tuple[Values, float]:
        """Also gives the loss scale, which backs off until the gradients are finite if it is dynamic."""

    def compiled_at_o0(self) -> Values: ...
    def eager(self, arithmetic: Arithmetic) -> Values: ...


def _lower_scale(settings: Settings, scale: float) -> float:
    """The same scale if it cannot back off."""
    if settings.is_at_floor(scale):
        return scale
    lower = max(scale * settings.scaler.backoff_factor, settings.scaler.min)
    return float(torch.tensor(lower, dtype=torch.float32, device="cpu"))


def _load(loop: Loop, inventory: Inventory, program: Program) -> tuple[Trainer, list[Tensor]]:
    """Gives a trainer of its own, and the tensors that must outlive it."""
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
    return trainer, bound


def _as_probed(loop: Loop, inventory: Inventory, program: Program, standalone: Standalone) -> Program:
    """With the repairs that the step's next call would begin with, if it has yet to probe these ops."""
    policy = lone_policy(loop, may_repair=loop.settings.repair)
    if not policy.wants_probe(program, subjects_of(program, has_gradients=True), None):
        return program
    trainer, _bound = _load(loop, inventory, program)
    batch = Batch(program, inventory.device, standalone.forward.inputs(standalone.loose))
    is_repaired = policy.probe(trainer, program, Occasion(0, batch=batch)).is_repaired
    return Program(program.source, program.options + policy.options) if is_repaired else program


def _run_program(loop: Loop, inventory: Inventory, program: Program, standalone: Standalone) -> tuple[Values, float]:
    """Runs one batch, backing a dynamic scale off until the gradients are finite."""
    trainer, _bound = _load(loop, inventory, program)
    status = StepStatus()
    while True:
        outputs = trainer.step(program, standalone.forward.inputs(standalone.loose))
        trainer.wait(status)
        lower = _lower_scale(loop.settings, status.scale)
        if trainer.symptom() is not Symptom.GRADIENT_NOT_FINITE or lower >= status.scale:
            break
        trainer.write_float(SCALE, lower)

    def named(suffix: str) -> dict[str, Tensor]:
        pairs = zip(program.slots[Role.OUTPUT], outputs, strict=True)
        return {slot.name.removesuffix(suffix): tensor for slot, tensor in pairs if slot.name.endswith(suffix)}

    return Values(float(outputs[0]), named(":gradient"), named(":next")), status.scale


class _Whole:
    """All of its passes come from one run of the user's Python."""

    has_seams = False

    def __init__(self, loop: Loop, call: LossCall) -> None:
        self._loop, self._call, self._standalone = loop, call, capture_alone(call)
        forward, optimizers, settings = self._standalone.forward, call.inventory.optimizers, loop.settings
        lines, rules = forward.lines, loop.whole.rules.find(call.inventory, forward.trained)
        loop.whole.latest = module_text(lines, optimizers, rules, settings), ""
        self._source = module_text(lines, optimizers, rules, dataclasses.replace(settings, accumulate=1))
        self._options = f"{loop.lone_options} expose-gradients=true memory-budget=0"
        self._program = Program(self._source, self._options)

    def compiled(self) -> tuple[Values, float]:
        program = _as_probed(self._loop, self._call.inventory, self._program, self._standalone)
        return _run_program(self._loop, self._call.inventory, program, self._standalone)

    def compiled_at_o0(self) -> Values:
        program = Program(self._source, f"{self._options} opt-level=O0")
        return _run_program(self._loop, self._call.inventory, program, self._standalone)[0]

    def eager(self, arithmetic: Arithmetic) -> Values:
        call, controls = self._call, self._loop.model.session.controls
        tape, inventory = call.recorder.tape, call.inventory
        key = controls.count(SEED), controls.count(COUNTER), self._standalone.forward.streams
        values = arithmetic.run(tape, tape.inputs_to_spare(), inventory.device, key)
        buffers = {name: state.tensor for name, state in inventory.states.items() if not state.is_parameter}
        written = {inventory.by_identity.get(id(tape.externals[slot])): slot for slot in tape.written}
        changed = written | self._standalone.assigned
        buffers |= {state.name: values[slot].detach() for state, slot in changed.items() if state}
        assert isinstance(call.loss, int)
        with arithmetic.mode:
            loss = values[call.loss].float()
            found = torch.autograd.grad(loss * arithmetic.scale, list(inventory.trained.values()), allow_unused=True)
        pairs = zip(inventory.trained, found, strict=True)
        gradients = {name: x.to_dense() / arithmetic.scale for name, x in pairs if x is not None}
        return Values(float(loss.detach()), gradients, buffers)


class _InPieces:
    """Each of its passes runs the user's Python."""

    has_seams = True

    def __init__(self, loop: Loop, batch: tuple[Any, ...]) -> None:
        self._loop, self._batch = loop, batch

    def _run(self, call: LossCall, arithmetic: Arithmetic) -> Values:
        call.recorder.records_autograd = False
        with call.changing_nothing():
            call.record(self._loop.loss_fn, self._batch)
            loss = call.run_rest()[0]
            with arithmetic.mode:
                loss = loss.float() if loss.itemsize == 2 else loss
                found = differentiate(call, loss, arithmetic.scale).trained
            gradients = {name: x.to_dense() / arithmetic.scale for name, x in found.items()}
            held = ((buffer.name, buffer.tensor) for buffer in call.inventory.buffers)
            buffers = {name: x.detach().to_dense().clone() for name, x in held if x is not None}
        return Values(float(loss.detach()), gradients, buffers)

    def compiled(self) -> tuple[Values, float]:
        loop, scale = self._loop, self._loop.model.session.controls.scale
        policy = lone_policy(loop, may_repair=loop.settings.repair)
        while True:
            call = lone_call(loop, scale=scale, policy=policy)
            call.recorder.counter = FlopCounter()
            values, lower = self._run(call, Arithmetic()), _lower_scale(loop.settings, scale)
            # For `explain`.
            cause = call.recorder.cause_of_flops or call.recorder.cause or obstacle(call)
            loop.latest, loop.latest_cause = call.pieces.programs, str(cause or "")
            loop.report.note(call.recorder, call.pieces.programs, None)
            if values.has_finite_gradients or lower >= scale or not math.isfinite(values.loss) or not self._is_curable:
                return values, scale
            scale = lower

    @functools.cached_property
    def _is_curable(self) -> bool:
        return self.eager(Arithmetic()).has_finite_gradients

    def compiled_at_o0(self) -> Values:
        call, settings = (
            lone_call(self._loop),
            dataclasses.replace(self._loop.settings, opt_level="O0", memory_budget=None),
        )
        call.pieces.pieces = Pieces(settings, call.inventory.device, call.pieces.pieces.policy)
        return self._run(call, Arithmetic())

    def eager(self, arithmetic: Arithmetic) -> Values:
        call = lone_call(self._loop)
        leave_to_pytorch(call, arithmetic)
        return self._run(call, arithmetic)


class _Judge:
    def __init__(self, passes: _Passes, inventory: Inventory) -> None:
        self._passes, self._unrounded = passes, Unrounded()
        self.exact = passes.eager(Arithmetic(self._unrounded))
        tensors = {**inventory.tensors, **inventory.trained}
        self._errors = functools.partial(errors_of, expected=self.exact, tensors=tensors)

    def _under_autocast(self, dtype: torch.dtype) -> Values | None:
        """Its loss scale is its own, so that a step's poor one is not excused."""
        size = norm(self.exact.gradients.values())
        has_scale = dtype == torch.float16 and size > 0
        for scale in [2.0 ** round(math.log2(scaled / size)) for scaled in _SCALED_NORMS] if has_scale else [1]:
            values = self._passes.eager(Arithmetic(autocast=dtype, scale=scale))
            if values.has_finite_gradients:
                return values
        return None

    def in_16_bits(self, found: Values, dtype: torch.dtype) -> Judgement:
        errors, theirs = self._errors(found), None
        if not self.exact.has_finite_gradients:
            return Judgement(errors, MIXED_TOLERANCE, note=_NOTHING_TO_COMPARE)
        for kernels in contextlib.nullcontext(), WITHOUT_ONEDNN:
            # PyTorch lacks some 16-bit kernels.
            with contextlib.suppress(RuntimeError), kernels:
                theirs = self._under_autocast(dtype)
                break
        if theirs is None:
            return Judgement(
                errors, MIXED_TOLERANCE, note="PyTorch's autocast gives no finite gradient for this batch."
            )
        return Judgement(errors, MIXED_TOLERANCE, self._errors(theirs), AUTOCAST)

    def in_32_bits(self, found: Values) -> Judgement:
        errors = self._errors(found)
        if not self.exact.has_finite_gradients:
            return Judgement(errors, FP32_TOLERANCE, note=_NOTHING_TO_COMPARE)
        if errors.largest <= FP32_TOLERANCE:
            return Judgement(errors, FP32_TOLERANCE)
        if self._passes.has_seams and self._unrounded.has_met_16_bits:
            note = "The model's own 16-bit values are rounded between pieces. 'eager' is PyTorch with those types."
            return Judgement(errors, MIXED_TOLERANCE, self._errors(self._passes.eager(Arithmetic())), "eager", note)
        nudged = (self._errors(self._passes.eager(Arithmetic(Nudged(sign)))) for sign in (1, -1))
        note = "'nudged' is eager fp32 with its products moved in their last bits, which can flip a ReLU or a maximum."
        return Judgement(errors, FP32_TOLERANCE, max(nudged, key=lambda each: each.gradient), "nudged", note)


def _report(passes: _Passes, settings: Settings, inventory: Inventory) -> CheckReport:
    (found, scale), judge = passes.compiled(), _Judge(passes, inventory)
    if settings.opt_level == "O0":
        return CheckReport.of(found, judge.exact, scale, judge.in_32_bits(found), None)
    judgement = judge.in_16_bits(found, settings.dtype)
    if settings.asks_for_fp8:
        judgement = dataclasses.replace(
            judgement, least_tolerance=FP8_TOLERANCE, note=f"{judgement.note}\n{_ABOUT_FP8}".strip()
        )
    # A tolerance that autocast or FP8 has widened could hide a fault, which the same step in f32 would show.
    needs_o0 = judgement.is_lenient or settings.asks_for_fp8
    at_o0 = judge.in_32_bits(passes.compiled_at_o0()) if needs_o0 else None
    return CheckReport.of(found, judge.exact, scale, judgement, at_o0)


def _compare_whole(loop: Loop, batch: tuple[Any, ...]) -> CheckReport | None:
    call = lone_call(loop)
    call.recorder.loss_divisor = 1
    with call.changing_nothing():
        call.record(loop.loss_fn, batch)
        if call.recorder.cause or obstacle(call):
            return None
        try:
            passes = _Whole(loop, call)
        except Error:
            return None
        return _report(passes, loop.settings, call.inventory)


def compare_with_eager(loop: Loop, batch: tuple[Any, ...]) -> CheckReport:
    inventory = loop.model.inventory
    with local_norms(inventory.sync_norms), FULL_PRECISION, autocast_flag(inventory.device.type, False):
        report = _compare_whole(loop, batch)
        return _report(_InPieces(loop, batch), loop.settings, inventory) if report is None else report
