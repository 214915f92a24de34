"""Runs the forward and backward passes of regions. All those on one device share a trainer, and so an arena."""

import ctypes
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ampc._native.library import BackwardPlan, CTensor, Role, Symptom, library
from ampc._native.runtime import Batch, Program, Slot, Trainer, dense_copy, describe, usable
from ampc._overflows.policy import Occasion, OverflowReport
from ampc._step.controls import COUNTER, SEED


class _Shared:
    def __init__(self, device: torch.device) -> None:
        self.trainer = Trainer(device)
        # Autograd runs backward passes on threads of its own.
        self.lock = threading.RLock()
        # Programs to unload before the next load. The garbage collector may release one in the middle of a call, when
        # it cannot be unloaded.
        self.unused: list[Program] = []


@functools.cache
def _shared(device: torch.device) -> _Shared:
    return _Shared(device)


def _gradient_descriptors(slots: Sequence[Slot]) -> ctypes.Array[CTensor]:
    return (CTensor * len(slots))(*(describe(torch.float32, slot.shape) for slot in slots))


def _point(descriptors: ctypes.Array[CTensor], tensors: Sequence[Tensor | None]) -> None:
    for descriptor, tensor in zip(descriptors, tensors, strict=True):
        descriptor.data = None if tensor is None else tensor.data_ptr()


def with_memory(tensor: Tensor) -> Tensor:
    """The tensor, or a dense copy if its elements are not at its address, as for a sparse or a lazy zero tensor."""
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    # A program keeps a view of a complex tensor, which those who look after its inputs would not know again.
    has_memory = tensor.data_ptr() and not tensor.is_neg() and not tensor.is_complex()
    return tensor if has_memory else dense_copy(tensor, tensor.dtype, tensor.device)


class Passes:
    """A loaded program's forward and backward passes.

    The program stays loaded while a plan, or a backward pass that is still to run, holds this object.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self._device, self._shared = program, device, _shared(device)
        self._inputs, self._outputs = program.slots[Role.INPUT], program.slots[Role.OUTPUT]
        self._input_gradients, self._output_gradients = map(_gradient_descriptors, (self._inputs, self._outputs))
        trainer = self._shared.trainer
        self.is_asynchronous = trainer.is_asynchronous
        with self._shared.lock:
            while self._shared.unused:
                trainer.unload(self._shared.unused.pop())
            trainer.load(program)
            weakref.finalize(self, self._shared.unused.append, program).atexit = False
            self._handles = trainer.handle, program.handle
            whole = self._plan_backward([True] * len(self._outputs))
            self._saved_bytes, self._is_read = whole.saved_bytes, whole.input_is_read[: len(self._inputs)]

    def _plan_backward(self, is_used: Sequence[bool]) -> BackwardPlan:
        plan = BackwardPlan()
        flags = (ctypes.c_int32 * len(is_used))(*is_used)
        library().ampc_trainer_plan_backward(*self._handles, flags, len(is_used), plan)
        return plan

    def _new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _seed(self, seed: Tensor | None, passes_run: int) -> None:
        if seed is not None:
            self._shared.trainer.write(SEED, seed)
            self._shared.trainer.write(COUNTER, torch.tensor(passes_run, device="cpu"))

    def forward(self, inputs: Sequence[Tensor], seed: Tensor | None) -> tuple[list[Tensor], list[Tensor | None], bool]:
        """Returns the outputs, what `backward` needs, and whether every checked value was finite."""
        program, trainer = self.program, self._shared.trainer
        inputs = [usable(with_memory(x), slot, self._device) for x, slot in zip(inputs, self._inputs, strict=True)]
        outputs = [self._new(slot.shape, slot.dtype) for slot in self._outputs]
        saved = self._new((self._saved_bytes,), torch.uint8)
        with self._shared.lock:
            trainer.follow_stream()
            self._seed(seed, 0)
            _point(program.inputs, inputs)
            _point(program.outputs, outputs)
            tensors = program.inputs, len(inputs), program.outputs, len(outputs)
            library().ampc_trainer_forward(*self._handles, *tensors, saved.data_ptr(), saved.nbytes)
            is_healthy = trainer.symptom() is Symptom.HEALTHY
        read = (x if is_read else None for x, is_read in zip(inputs, self._is_read, strict=True))
        return outputs, [saved, *read], is_healthy

    def backward(self, kept: Sequence[Any], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The inputs' gradients, from what `forward` kept and the gradients of the outputs that the loss uses."""
        saved, *inputs = kept
        # Saved-tensor hooks may have moved the inputs to another device or layout.
        inputs = [
            x if x is None else usable(x, slot, self._device) for x, slot in zip(inputs, self._inputs, strict=True)
        ]
        given = [
            None if gradient is None else usable(with_memory(gradient), slot, self._device)
            for gradient, slot in zip(gradients, self._outputs, strict=True)
        ]
        with self._shared.lock:
            self._shared.trainer.follow_stream()
            plan = self._plan_backward([gradient is not None for gradient in given])
            found = [
                self._new(slot.shape, torch.float32) if plan.input_has_gradient[index] else None
                for index, slot in enumerate(self._inputs)
            ]
            _point(self.program.inputs, inputs)
            _point(self._input_gradients, found)
            _point(self._output_gradients, given)
            tensors = self.program.inputs, self._input_gradients, len(inputs), self._output_gradients, len(given)
            library().ampc_trainer_backward(*self._handles, *tensors, saved.data_ptr(), saved.nbytes)
        return found

    def _to_replay(self, inputs: Sequence[Tensor], seed: Tensor | None, gradients: Sequence[Tensor | None]) -> Batch:
        self._shared.trainer.follow_stream()
        self._seed(seed, 1)
        gradients = [x if x is None else with_memory(x) for x in gradients]
        return Batch(self.program, self._device, [*map(with_memory, inputs)], gradients)

    def consult(
        self,
        policy: Callable[[Trainer, Program, Occasion], OverflowReport],
        occasion: Occasion,
        inputs: Sequence[Tensor],
        seed: Tensor | None,
        gradients: Sequence[Tensor | None] = (),
    ) -> OverflowReport:
        """Has the policy handle or probe the forward pass, or given the outputs' gradients, the backward pass."""
        with self._shared.lock:
            occasion = dataclasses.replace(occasion, batch=self._to_replay(inputs, seed, gradients))
            return policy(self._shared.trainer, self.program, occasion)

    def measure(self, inputs: Sequence[Tensor], seed: Tensor | None, gradients: Sequence[Tensor | None]) -> Any:
        with self._shared.lock:
            return self._shared.trainer.measure(self.program, self._to_replay(inputs, seed, gradients))
