"""Programs and trainers of the C API, as objects that free themselves."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ampc._errors import BudgetError, Error, FallbackWarning, error_at_user_line, user_line
from ampc._native import device as _backend
from ampc._native.library import (
    DTYPES,
    CBatch,
    CExchanges,
    CNamedTensor,
    CRanks,
    CTensor,
    CTiming,
    KernelCounts,
    Role,
    StepStatus,
    Symptom,
    library,
)
from ampc._native.pairs import as_pairs
from ampc._native.pool import Pool
from ampc._native.signals import DeferredSignals

SOURCE_NAME = "step.mlir"
_BUDGET_COMPLAINT = re.compile(r"(?:error: )?(the memory budget of .*)")


def target_of(device: torch.device) -> str:
    return _backend.backend_of(device).target


def is_dense(tensor: Tensor) -> bool:
    """Whether kernels can use the tensor's memory as it is. Weights mapped from a file may start at any byte."""
    alignment = max(tensor.element_size(), _backend.backend_of(tensor.device).alignment)
    return tensor.is_contiguous() and tensor.data_ptr() % alignment == 0 and not tensor.is_neg()


def dense_copy(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=dtype, device=device)
    # A blocking copy would wait for the device. Unless memory is pinned, it is read before the call returns anyway.
    is_queued = tensor.is_cpu and not copy.is_cpu and not tensor.is_pinned()
    return copy.copy_(tensor.detach(), non_blocking=is_queued)


def users_line(source: str) -> str:
    """Empty for a line of the module that ampc itself wrote."""
    return "" if source.startswith(f"{SOURCE_NAME}:") else source


def _source_arguments(source: str, options: str) -> tuple[bytes, int, bytes, bytes]:
    encoded = source.encode()
    return encoded, len(encoded), SOURCE_NAME.encode(), options.encode()


def _text_from(function: Callable[..., None], *arguments: Any) -> str:
    text = ctypes.c_void_p()
    function(*arguments, text)
    try:
        return ctypes.string_at(text).decode()
    finally:
        library().ampc_text_destroy(text)


def lower(source: str, options: str) -> str:
    return _text_from(library().ampc_lower, *_source_arguments(source, options))


def explain(source: str, options: str) -> Any:
    return json.loads(_text_from(library().ampc_explain, *_source_arguments(source, options)))


def random_uniform(seed: int, counter: int, stream: int, shape: Sequence[int]) -> Tensor:
    numbers = torch.empty(shape, dtype=torch.float32, device="cpu")
    library().ampc_random_uniform(seed, counter, stream, numbers.data_ptr(), numbers.numel())
    return numbers


@dataclass(frozen=True)
class Slot:
    name: str
    role: Role
    dtype: torch.dtype
    shape: tuple[int, ...]
    written: bool

    def zeros(self, device: torch.device | str) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Timing:
    """One command of a step. ampc.h explains the fields."""

    kind: str
    name: str
    source: str
    bytes: int
    flops: int
    seconds: float

    @staticmethod
    def of(raw: CTiming) -> "Timing":
        return Timing(raw.kind.decode(), raw.name.decode(), raw.source.decode(), raw.bytes, raw.flops, raw.seconds)


def describe(dtype: torch.dtype, shape: Sequence[int], data: int | None = None) -> CTensor:
    return CTensor(data, DTYPES.index(dtype), len(shape), (ctypes.c_int64 * len(shape))(*shape))


def usable(tensor: Tensor, slot: Slot, device: torch.device) -> Tensor:
    """The tensor as the slot takes it, which may be a copy."""
    tensor = as_pairs(tensor)
    if tensor.shape != slot.shape:
        raise Error(f"a tensor that the step reads had the shape {slot.shape}, and now has {tensor.shape}")
    fits = tensor.dtype == slot.dtype and tensor.device == device and is_dense(tensor)
    return tensor if fits else dense_copy(tensor, slot.dtype, device)


class Batch:
    """Tensors to replay a program on. It keeps the copies that it makes."""

    def __init__(
        self,
        program: "Program",
        device: torch.device,
        inputs: Sequence[Tensor],
        gradients: Sequence[Tensor | None] = (),
    ) -> None:
        self._kept: list[Tensor] = []

        def descriptors(tensors: Sequence[Tensor | None], role: Role) -> tuple[ctypes.Array[CTensor], int]:
            found = (CTensor * len(tensors))()
            for index, (tensor, slot) in enumerate(zip(tensors, program.slots[role], strict=False)):
                if tensor is not None:
                    self._kept.append(usable(tensor, slot, device))
                    found[index] = describe(slot.dtype, slot.shape, self._kept[-1].data_ptr())
            return found, len(tensors)

        self.raw = CBatch(*descriptors(inputs, Role.INPUT), *descriptors(gradients, Role.OUTPUT))


class Program:
    """A compiled step."""

    def __init__(self, source: str, options: str, sizes: str = "") -> None:
        """`sizes` is the option that gives a module's symbolic sizes their values, if it has any."""
        self.source, self.options, self.is_symbolic = source, options + sizes, bool(sizes)
        self.handle = ctypes.c_void_p()
        try:
            library().ampc_compile(*_source_arguments(source, self.options), self.handle)
        except Error as error:
            if complaint := _BUDGET_COMPLAINT.fullmatch(str(error)):
                raise BudgetError(str(error_at_user_line(complaint[1]))) from None
            raise
        weakref.finalize(self, library().ampc_program_destroy, self.handle).atexit = False
        self.slots: dict[Role, list[Slot]] = {role: [] for role in Role}
        for index in range(library().ampc_program_slot_count(self.handle)):
            raw = library().ampc_program_slot(self.handle, index).contents
            shape = tuple(raw.shape[: raw.rank])
            slot = Slot(raw.name.decode(), Role(raw.role), DTYPES[raw.type], shape, bool(raw.written))
            self.slots[slot.role].append(slot)
        self.names = {role: {slot.name for slot in slots} for role, slots in self.slots.items()}
        self.narrow_ops = self._listed(library().ampc_program_narrow_op)
        self.fp8_ops = self._listed(library().ampc_program_fp8_op)
        self.sum_signature: int = library().ampc_program_sum_signature(self.handle)
        self.inputs, self.outputs = self._descriptors(Role.INPUT), self._descriptors(Role.OUTPUT)

    @property
    def kernel_counts(self) -> KernelCounts:
        counts: KernelCounts = library().ampc_program_kernel_counts(self.handle)
        return counts

    def _listed(self, name_at: Callable[[Any, int], bytes]) -> frozenset[str]:
        names = (name_at(self.handle, index) for index in itertools.count())
        return frozenset(name.decode() for name in itertools.takewhile(bool, names))

    def _descriptors(self, role: Role) -> ctypes.Array[CTensor]:
        slots = self.slots[role]
        return (CTensor * len(slots))(*(describe(slot.dtype, slot.shape) for slot in slots))


class Trainer:
    """Named state and an arena on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        backend = _backend.backend_of(device)
        self._current_stream = backend.current_stream
        self.is_asynchronous = backend.current_stream is not None
        self._pool = None if backend.allocate is None else Pool(backend.allocate)
        self.handle = ctypes.c_void_p()
        library().ampc_trainer_create(backend.name.encode(), self.handle)
        self.programs: set[Program] = set()
        self._fallbacks_reported = 0
        # The latest step's inputs, which the device or a diagnosis may still read.
        self.batch: list[Tensor] = []
        # Not at exit, when the driver may be gone and the pool could no longer be called.
        destroy = library().ampc_trainer_destroy
        weakref.finalize(self, self._destroy, destroy, self.handle, self.programs, self._pool).atexit = False
        if self._pool is not None:
            library().ampc_trainer_set_allocator(self.handle, self._pool.allocator)

    @staticmethod
    def _destroy(
        destroy: Callable[[ctypes.c_void_p], None], handle: ctypes.c_void_p, programs: set[Program], _pool: Pool | None
    ) -> None:
        destroy(handle)
        programs.clear()

    def follow_stream(self) -> None:
        """Queues later work on PyTorch's current stream."""
        if self._current_stream is not None:
            library().ampc_trainer_set_stream(self.handle, self._current_stream())

    def set_ranks(self, sums: CRanks, exchanges: CExchanges) -> None:
        library().ampc_trainer_set_ranks(self.handle, sums)
        library().ampc_trainer_set_exchanges(self.handle, exchanges)

    def tensor_at(self, address: int, count: int, dtype: torch.dtype) -> Tensor:
        """A view of a part of the arena."""
        size = count * dtype.itemsize
        if self._pool is None:
            return torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=dtype)
        return self._pool.bytes_at(address, size).view(dtype)

    def load(self, program: Program) -> None:
        # The pool's memory is ready for use only on the stream that it was taken on.
        self.follow_stream()
        try:
            with DeferredSignals():
                library().ampc_trainer_load(self.handle, program.handle)
        except Error as error:
            if self._pool is not None:
                self._pool.explain(error)
            raise
        if self._pool is not None:
            self._pool.forgive()
        self.programs.add(program)
        self._report_fallbacks()

    def _report_fallbacks(self) -> None:
        while reason := library().ampc_trainer_fallback(self.handle, self._fallbacks_reported):
            self._fallbacks_reported += 1
            warnings.warn_explicit(reason.decode(), FallbackWarning, *user_line())

    def options_of(self, program: Program) -> str:
        """With the budget that a load has given it, if it would not have fitted in the free memory."""
        budget = library().ampc_trainer_memory_budget(self.handle, program.handle)
        return program.options + f" memory-budget={budget}" * bool(budget)

    def unload(self, program: Program) -> None:
        library().ampc_trainer_unload(self.handle, program.handle)
        self.programs.discard(program)

    def bind(self, name: str, tensor: Tensor) -> None:
        library().ampc_trainer_bind(self.handle, name.encode(), describe(tensor.dtype, tensor.shape, tensor.data_ptr()))

    def write(self, name: str, host: Tensor) -> None:
        library().ampc_trainer_write(self.handle, name.encode(), host.data_ptr(), host.nbytes)

    def write_float(self, name: str, number: float) -> None:
        value = ctypes.c_float(number)
        library().ampc_trainer_write(self.handle, name.encode(), ctypes.byref(value), ctypes.sizeof(value))

    def read(self, slot: Slot) -> Tensor:
        host = slot.zeros("cpu")
        library().ampc_trainer_read(self.handle, slot.name.encode(), host.data_ptr(), host.nbytes)
        return host

    def save(self, program: Program, path: Path, inputs: Mapping[Slot, Tensor]) -> None:
        """Writes a checkpoint, which also holds the values of those inputs."""
        host = {slot: usable(tensor, slot, torch.device("cpu")) for slot, tensor in inputs.items()}
        named = (
            CNamedTensor(slot.name.encode(), describe(slot.dtype, slot.shape, x.data_ptr())) for slot, x in host.items()
        )
        self.follow_stream()
        library().ampc_trainer_save(
            self.handle, program.handle, os.fsencode(path), (CNamedTensor * len(host))(*named), len(host)
        )

    def refresh(self) -> None:
        library().ampc_trainer_refresh(self.handle)

    def step(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        timings: list[Timing] | None = None,
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> list[Tensor]:
        """Queues a step, and returns its outputs as new tensors. Given a list, it adds each command's timing to it.

        `around` is entered once the batch has been accepted.
        """
        # The previous step's fallbacks are reported now, since a warning that raises must not split an update.
        if self.is_asynchronous:
            self._report_fallbacks()
        batch = []
        for slot, descriptor, tensor in zip(program.slots[Role.INPUT], program.inputs, inputs, strict=True):
            batch.append(usable(tensor, slot, self.device))
            descriptor.data = batch[-1].data_ptr()
        outputs = [torch.empty(slot.shape, dtype=slot.dtype, device=self.device) for slot in program.slots[Role.OUTPUT]]
        for descriptor, tensor in zip(program.outputs, outputs, strict=True):
            descriptor.data = tensor.data_ptr()
        arguments = self.handle, program.handle, program.inputs, len(batch), program.outputs, len(outputs)
        with around():
            if timings is None:
                library().ampc_trainer_step(*arguments)
            else:
                first, count = ctypes.POINTER(CTiming)(), ctypes.c_size_t()
                library().ampc_trainer_profile(*arguments, first, count)
                timings += map(Timing.of, first[: count.value])
        self.batch = batch
        return outputs

    def wait(self, status: StepStatus) -> None:
        """Fills in the latest step's status, even if it then raises that step's fault."""
        library().ampc_trainer_verdict(self.handle, status)

    def symptom(self) -> Symptom:
        symptom = ctypes.c_int()
        library().ampc_trainer_symptom(self.handle, symptom)
        return Symptom(symptom.value)

    def measure(self, program: Program, batch: Batch, every_op: bool = False) -> Any:
        self.follow_stream()
        with DeferredSignals():
            text = _text_from(library().ampc_trainer_measure, self.handle, program.handle, batch.raw, every_op)
        return json.loads(text)["values"]
