"""Puts running statistics back when the step that they belong to is skipped."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ampc._torch_private.tensors import copy_each, version_of


@dataclass
class _Copy:
    """Buffers of one type and device, and all their values before the first forward pass of a step."""

    buffers: list[Tensor]
    values: Tensor
    # Their values after the latest forward pass.
    latest: Tensor

    def adopt_writes(self) -> None:
        """Keeps what the user wrote to the buffers since the latest forward pass, so that no skip undoes it.

        A write through `.data` or NumPy changes no version counter, so the values are compared.
        """
        current = _joined(self.buffers)
        is_untouched = (current.view(torch.uint8) == self.latest.view(torch.uint8)).all()
        self.values, self.latest = torch.where(is_untouched, self.values, current), current

    def restore_if(self, skip: Tensor) -> None:
        self.latest = torch.where(skip.to(self.values.device), self.values, self.latest)
        pieces = self.latest.split([buffer.numel() for buffer in self.buffers])
        # Write through `.data`: another loss may yet run backward through a batch norm that saved these buffers.
        targets = [buffer.data for buffer in self.buffers]
        copy_each(targets, [piece.view(to.shape) for piece, to in zip(pieces, targets, strict=True)])


def _joined(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().reshape(-1) for buffer in buffers])


def _running_statistics(model: nn.Module) -> list[Tensor]:
    tracking = [module for module in model.modules() if module.training and vars(module).get("track_running_stats")]
    buffers = [buffer for module in tracking for buffer in module.buffers(recurse=False)]
    return [buffer for buffer in buffers if not nn.parameter.is_lazy(buffer) and not buffer.is_inference()]


def _fingerprints(buffers: list[Tensor]) -> list[tuple[object, ...]]:
    return [(id(buffer), version_of(buffer), buffer.shape, buffer.dtype, buffer.device) for buffer in buffers]


@dataclass
class _Staged:
    model: nn.Module
    copies: list[_Copy]
    buffers: list[Tensor]
    # The buffers' fingerprints after the latest forward pass.
    fingerprints: list[tuple[object, ...]]

    def belongs_to(self, parameters: Sequence[Tensor]) -> bool:
        trained = {id(parameter) for parameter in self.model.parameters() if parameter.requires_grad}
        return not trained or not trained.isdisjoint(map(id, parameters))

    def restore_if_failed(self, skip: Tensor | None) -> None:
        """Puts the buffers back if the step is skipped, or if any of them is not finite.

        A batch that the loop dropped, or another model's loss, may have left a NaN with no skip to undo it.
        """
        if self.fingerprints != _fingerprints(self.buffers):
            return
        for copy in self.copies:
            copy.adopt_writes()
        flags = [~copy.latest.isfinite().all() for copy in self.copies] + ([] if skip is None else [skip])
        has_failed = torch.stack([flag.to(flags[0].device) for flag in flags]).any()
        for copy in self.copies:
            copy.restore_if(has_failed)


class StagedBuffers:
    def __init__(self) -> None:
        # Keyed by the model's id.
        self._staged: dict[int, _Staged] = {}

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Wrap a forward pass in this. The user's own writes, and passes with no gradients, are never undone."""
        earlier = self._staged.pop(id(model), None)
        buffers = _running_statistics(model) if torch.is_grad_enabled() else []
        if earlier is not None and earlier.fingerprints == _fingerprints(buffers):
            copies = earlier.copies
            for copy in copies:
                copy.adopt_writes()
        else:
            alike = defaultdict(list)
            for buffer in buffers:
                alike[buffer.device, buffer.dtype].append(buffer)
            copies = [_Copy(group, values := _joined(group), values) for group in alike.values()]
        yield
        for copy in copies:
            copy.latest = _joined(copy.buffers)
        if copies:
            self._staged[id(model)] = _Staged(model, copies, buffers, _fingerprints(buffers))

    def commit_unless(self, skip: Tensor | None, parameters: Sequence[Tensor]) -> None:
        """Keeps or undoes the new statistics of the models that have `parameters`, which an optimizer is updating."""
        for identity, staged in list(self._staged.items()):
            is_own = staged.belongs_to(parameters)
            staged.restore_if_failed(skip if is_own else None)
            if is_own:
                del self._staged[identity]
