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

from ampc._native import device as _backend
from ampc._native.library import BackwardPlan, BackwardStages, CTensor, Role, Symptom, library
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


def with_memory(tensor: Tensor) -> Tensor:
    """The tensor, or a dense copy if its elements are not at its address, as for a sparse or a lazy zero tensor."""
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    # A program keeps a view of a complex tensor, which those who look after its inputs would not know again.
    has_memory = tensor.data_ptr() and not tensor.is_neg() and not tensor.is_complex()
    return tensor if has_memory else dense_copy(tensor, tensor.dtype, tensor.device)


class _Operands:
    """The descriptors of one list of a pass's tensors."""

    def __init__(self, slots: Sequence[Slot], array: ctypes.Array[CTensor], device: torch.device) -> None:
        self.slots, self.array, self._device = slots, array, device
        self._descriptors, self._alignment = (
            list(array),
            max(_backend.backend_of(device).alignment, torch.int64.itemsize),
        )

    def point_at(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        """Returns the tensors that it points at, which are copies where kernels cannot use the given ones."""
        used, device, alignment = [], self._device, self._alignment
        for x, slot, descriptor in zip(tensors, self.slots, self._descriptors, strict=True):
            address = None
            if x is not None:
                is_alike = x.layout is torch.strided and x.dtype is slot.dtype and x.shape == slot.shape
                address = x.data_ptr() if is_alike and x.is_contiguous() and x.device == device else 0
                if not address or address % alignment or x.is_neg():
                    x = usable(with_memory(x), slot, device)
                    address = x.data_ptr()
            descriptor.data = address
            used.append(x)
        return used

    def allocate(self, index: int) -> Tensor:
        slot = self.slots[index]
        tensor = torch.empty(slot.shape, dtype=slot.dtype, device=self._device)
        self._descriptors[index].data = tensor.data_ptr()
        return tensor


def _gradient_operands(slots: Sequence[Slot], device: torch.device) -> _Operands:
    wide = [dataclasses.replace(slot, dtype=torch.float32) for slot in slots]
    return _Operands(wide, (CTensor * len(wide))(*(describe(slot.dtype, slot.shape) for slot in wide)), device)


class Passes:
    """A loaded program's forward and backward passes.

    The program stays loaded while a plan, or a backward pass that is still to run, holds this object.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self._device, self._shared = program, device, _shared(device)
        inputs, outputs = program.slots[Role.INPUT], program.slots[Role.OUTPUT]
        self._inputs = _Operands(inputs, program.inputs, device)
        self._outputs = _Operands(outputs, program.outputs, device)
        self._input_gradients, self._output_gradients = (_gradient_operands(x, device) for x in (inputs, outputs))
        # By which outputs are used: for each stage of the backward pass, the inputs whose gradients it begins.
        self._stages: dict[tuple[bool, ...], list[list[int]]] = {}
        trainer = self._shared.trainer
        self.is_asynchronous = trainer.is_asynchronous
        with self._shared.lock:
            while self._shared.unused:
                trainer.unload(self._shared.unused.pop())
            trainer.load(program)
            weakref.finalize(self, self._shared.unused.append, program).atexit = False
            self._handles = trainer.handle, program.handle
            plan, stages = self._plan_backward((True,) * len(outputs))
            self.saved_bytes: int = plan.saved_bytes
            self._is_read, self._part_bytes = plan.input_is_read[: len(inputs)], stages.part_bytes[: stages.count]
        self._parts = (ctypes.c_void_p * stages.count)()

    def _plan_backward(self, is_used: tuple[bool, ...]) -> tuple[BackwardPlan, BackwardStages]:
        plan, stages = BackwardPlan(), BackwardStages()
        flags = (ctypes.c_int32 * len(is_used))(*is_used)
        library().ampc_trainer_plan_backward(*self._handles, flags, len(is_used), plan)
        library().ampc_trainer_plan_stages(*self._handles, flags, len(is_used), stages)
        self._stages[is_used] = [[] for _ in range(stages.count)]
        for index in range(len(self._inputs.slots)):
            if plan.input_has_gradient[index]:
                self._stages[is_used][stages.stage_of_gradient[index]].append(index)
        return plan, stages

    def _seed(self, seed: Tensor | None, passes_run: int) -> None:
        if seed is not None:
            self._shared.trainer.write(SEED, seed)
            self._shared.trainer.write(COUNTER, torch.tensor(passes_run, device="cpu"))

    def forward(self, inputs: Sequence[Tensor], seed: Tensor | None) -> tuple[list[Tensor], list[Tensor | None], bool]:
        """Returns the outputs, what `backward` needs, and whether every checked value was finite.

        What it needs is the parts of the saved memory, and then each input if it reads that.
        """
        trainer = self._shared.trainer
        parts = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in self._part_bytes]
        with self._shared.lock:
            inputs = self._inputs.point_at(inputs)
            outputs = list(map(self._outputs.allocate, range(len(self._outputs.slots))))
            trainer.follow_stream()
            self._seed(seed, 0)
            self._parts[:] = list(map(Tensor.data_ptr, parts))
            tensors = self._inputs.array, len(inputs), self._outputs.array, len(outputs)
            library().ampc_trainer_forward_in_parts(*self._handles, *tensors, self._parts, len(parts))
            is_healthy = trainer.symptom() is Symptom.HEALTHY
        read = (x if is_read else None for x, is_read in zip(inputs, self._is_read, strict=True))
        return outputs, [*parts, *read], is_healthy

    def backward(
        self, kept: Sequence[Any], gradients: Sequence[Tensor | None], frees: bool = False
    ) -> list[Tensor | None]:
        """The inputs' gradients, from what `forward` kept and the gradients of the outputs that the loss uses.

        With `frees`, nothing reads the saved memory later, and the gradients take its place part by part.
        """
        parts, is_used = kept[: len(self._parts)], tuple([gradient is not None for gradient in gradients])
        found: list[Tensor | None] = [None] * len(self._is_read)
        with self._shared.lock:
            # Saved-tensor hooks may have moved the inputs to another device or layout.
            inputs, given = self._inputs.point_at(kept[len(parts) :]), self._output_gradients.point_at(gradients)
            self._input_gradients.point_at(found)
            self._shared.trainer.follow_stream()
            if is_used not in self._stages:
                self._plan_backward(is_used)
            self._parts[:] = list(map(Tensor.data_ptr, parts))
            tensors = self._inputs.array, self._input_gradients.array, len(inputs), self._output_gradients.array
            for stage, begun in enumerate(self._stages[is_used]):
                for index in begun:
                    found[index] = self._input_gradients.allocate(index)
                library().ampc_trainer_backward_stage(
                    *self._handles, *tensors, len(given), self._parts, len(parts), stage
                )
                if frees:
                    parts[stage].untyped_storage().resize_(0)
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
