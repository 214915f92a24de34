"""A reentrant checkpoint that PyTorch runs, as one between pieces is.

PyTorch calls its function again in the backward pass. That second run finds the model's buffers as the first one did,
and its writes to them are taken back. So the buffers and the gradients are those of the model without the checkpoint.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ampc._lazy.catalog import Catalog
from ampc._lazy.functions import Function, write_targets
from ampc._model.overlap import storage_of

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder
    from ampc._model.inventory import Buffer

# A larger tensor's copy is dropped if it proves unchanged. Finding that out waits for the device.
_MOST_UNCOMPARED_ELEMENTS = 2**16


def _storage(tensor: Tensor | None) -> int:
    """Zero if it has no memory of its own, as a sparse or a batched tensor."""
    with contextlib.suppress(RuntimeError):
        if tensor is not None and type(tensor) in (Tensor, nn.Parameter):
            return storage_of(tensor)
    return 0


class _Copy:
    """A tensor's values, and the memory that it lay in, which an assignment to `.data` changes."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._memory, self._values = tensor, tensor.data, tensor.data.clone()

    def is_needed(self) -> bool:
        is_large = self._values.numel() > _MOST_UNCOMPARED_ELEMENTS
        return not (is_large and self.tensor.is_set_to(self._memory) and torch.equal(self._memory, self._values))

    def restore(self) -> None:
        self._memory.copy_(self._values)
        if not self.tensor.is_set_to(self._memory):
            self.tensor.data = self._memory


def _restore(held: Iterable[tuple["Buffer", Tensor | None]], copies: Sequence[_Copy]) -> None:
    for buffer, tensor in held:
        buffer.table[buffer.key] = tensor
    for copy in reversed(copies):
        copy.restore()


class FirstRun:
    """What the model held before the first run of a checkpoint's function, as far as that run has changed it."""

    def __init__(self, catalog: Catalog) -> None:
        self._held = [(buffer, buffer.tensor) for buffer in catalog.buffers]
        self._buffer_storages, self._storages = {_storage(tensor) for _, tensor in self._held}, catalog.storages
        self._copies: dict[tuple[Any, ...], _Copy] = {}
        # No function mode sees TorchScript's writes. Its modules' tables are no dicts.
        for buffer, tensor in self._held:
            if tensor is not None and not isinstance(buffer.table, dict) and _storage(tensor):
                self._copy(tensor)

    def _copy(self, tensor: Tensor) -> None:
        if (key := (tensor.data_ptr(), tensor.shape, tensor.stride())) not in self._copies:
            self._copies[key] = _Copy(tensor)

    def before_call(self, function: Function, args: Any, options: dict[str, Any]) -> None:
        """A weight is copied only for an in-place op, since any op of an extension counts as a possible write."""
        for tensor in write_targets(function, args, options):
            storage, is_in_place = _storage(tensor), getattr(function, "__name__", "").endswith("_")
            if storage and (storage in self._buffer_storages or (is_in_place and storage in self._storages)):
                self._copy(tensor)

    def finish(self) -> None:
        self._held = [(buffer, tensor) for buffer, tensor in self._held if buffer.tensor is not tensor]
        self._copies = {key: copy for key, copy in self._copies.items() if copy.is_needed()}
        self._buffer_storages.clear()

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Surrounds the second run and its backward pass, which may read what that run has written."""
        copies = list(self._copies.values())
        latest = [(buffer, buffer.tensor) for buffer, _ in self._held], [_Copy(copy.tensor) for copy in copies]
        _restore(self._held, copies)
        try:
            yield
        finally:
            _restore(*latest)


class ReentrantCheckpoint(CheckpointFunction):
    """PyTorch's own, with the recorder as a further first argument."""

    @staticmethod
    def forward(ctx: Any, recorder: "Recorder", *args: Any) -> Any:
        ctx.first_run = recorder.first_run = FirstRun(recorder.catalog)
        try:
            return CheckpointFunction.forward(ctx, *args)
        finally:
            recorder.first_run = None
            ctx.first_run.finish()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        with ctx.first_run.rewound():
            return None, *CheckpointFunction.backward(ctx, *gradients)
