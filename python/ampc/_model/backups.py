"""What a model's buffers go back to if an update is skipped."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ampc._model.inventory import Buffer
from ampc._torch_private.tensors import version_of


@dataclass
class _Backup:
    # The tensor that the module held, and its values if it has been written since.
    tensor: Tensor | None
    values: Tensor | None = None


def _marks(buffer: Buffer) -> tuple[int, int]:
    return id(buffer.tensor), 0 if buffer.tensor is None else version_of(buffer.tensor)


def _turned_non_finite(old: Tensor, new: Tensor) -> bool:
    """Whether a finite element has become infinite, or a number NaN."""
    if not (new.is_floating_point() or new.is_complex()) or new.layout != torch.strided or old.shape != new.shape:
        return False
    old = old.to(new.device)
    return bool(((old.isfinite() & ~new.isfinite()) | (~old.isnan() & new.isnan())).any())


class Backups:
    """Those of one call, or of the calls of one accumulation window."""

    def __init__(self) -> None:
        self._saved: dict[str, _Backup] = {}
        self._marks: dict[str, tuple[int, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._saved)

    def before_write(self, buffer: Buffer, tensor: Tensor) -> None:
        backup = self._saved.setdefault(buffer.name, _Backup(tensor))
        if backup.tensor is tensor and backup.values is None:
            backup.values = tensor.detach().clone()

    def note_assignment(self, buffer: Buffer, old: Tensor | None) -> None:
        """At the end of a call. A backup that was taken after the assignment is of the wrong tensor."""
        if buffer.name not in self._saved or self._saved[buffer.name].tensor is not old:
            self._saved[buffer.name] = _Backup(old)

    def has_values_of(self, buffer: Buffer) -> bool:
        return buffer.name in self._saved and self._saved[buffer.name].values is not None

    def take_over(self, later: "Backups") -> None:
        self._saved, later._saved = later._saved | self._saved, {}

    def _saved_among(self, buffers: Iterable[Buffer]) -> list[tuple[Buffer, _Backup]]:
        return [(buffer, self._saved[buffer.name]) for buffer in buffers if buffer.name in self._saved]

    def restore(self, buffers: Iterable[Buffer]) -> None:
        for buffer, backup in self._saved_among(buffers) if self._saved else ():
            tensor, values = backup.tensor, backup.values
            if tensor is not None and values is not None:
                if tensor.shape != values.shape or tensor.layout != torch.strided:
                    tensor = values
                elif not torch.equal(tensor, values.to(tensor.device)):
                    tensor.data.copy_(values)
            if buffer.tensor is not tensor:
                buffer.table[buffer.key] = tensor
        self._saved = {}

    def values(self) -> dict[str, Tensor]:
        found = {
            name: backup.tensor if backup.values is None else backup.values for name, backup in self._saved.items()
        }
        return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}

    def first_turned_non_finite(self, buffers: Iterable[Buffer]) -> str | None:
        old = self.values()
        changed = ((buffer.name, buffer.tensor) for buffer in buffers if buffer.name in old)
        return next((name for name, new in changed if new is not None and _turned_non_finite(old[name], new)), None)

    def adopt(self, values: Mapping[str, Tensor], buffers: Iterable[Buffer]) -> None:
        """Takes backups from a checkpoint."""
        for buffer in buffers:
            if buffer.name in values and buffer.tensor is not None:
                self._saved[buffer.name] = _Backup(buffer.tensor, values[buffer.name].to(buffer.tensor.device))

    def mark(self, buffers: Iterable[Buffer]) -> None:
        """At the end of a call."""
        self._marks = {buffer.name: _marks(buffer) for buffer, _ in self._saved_among(buffers)} if self._saved else {}

    def drop_overwritten(self, buffers: Iterable[Buffer]) -> None:
        """What the user has written since the last call stays, even if the update is skipped."""
        for buffer in buffers if self._marks else ():
            if self._marks.get(buffer.name, marks := _marks(buffer)) != marks:
                self._saved.pop(buffer.name, None)
