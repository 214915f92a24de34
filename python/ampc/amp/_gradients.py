"""The scale that an optimizer's gradients carry, and whether they are fit for a step."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampc._region_watch import PROCESS
from ampc.amp._scaler import Scaler
from ampc.amp._state import STATE


@dataclass(frozen=True)
class Finding:
    """What the backward passes since the last step came to. The flags are on the device."""

    scaler: Scaler
    skip: Tensor
    bad_loss: Tensor

    def describe(self) -> str:
        if self.bad_loss:
            return "the loss is not finite, so the loss scale is not at fault"
        return f"a gradient is not finite; the scale of loss {self.scaler.loss_id} is now {float(self.scaler.scale):g}"


@dataclass(frozen=True)
class _Carried:
    """Gradients that are yet to be unscaled."""

    scaler: Scaler
    scale: Tensor
    bad_loss: Tensor
    # Whether they were not finite even before they were scaled.
    spoiled: Tensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _multiply(gradients: Iterable[Tensor], factor: Tensor) -> Tensor:
    """Multiplies in place, and returns whether any element was not finite."""
    alike = defaultdict(list)
    for gradient in gradients:
        alike[gradient.device, gradient.dtype].append(gradient)
    found = torch.zeros_like(factor)
    for (device, _), tensors in alike.items():
        here = found.to(device)
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, here, factor.to(device))
        found = here.to(found.device)
    return found.bool()


class Gradients:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._carried: _Carried | None = None
        self.finding: Finding | None = None
        self.is_in_backward = False

    def _tensors(self, seen: set[int]) -> list[Tensor]:
        """Leaves out those that another optimizer has `seen`."""
        fresh = {id(p): p.grad for p in parameters_of(self._optimizer) if p.grad is not None and id(p) not in seen}
        seen.update(fresh)
        dense = [gradient._values() if gradient.is_sparse else gradient.detach() for gradient in fresh.values()]
        return [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in dense]

    def _forget_if_cleared(self, flag: Tensor) -> Tensor:
        """A loop may drop a bad batch by clearing the gradients, with no step."""
        tensors = self._tensors(set())
        if not tensors:
            return torch.zeros_like(flag)
        return flag & (torch.nn.utils.get_total_norm(tensors).to(flag.device) != 0)

    def _scale_up(self, scaler: Scaler, bad_loss: Tensor, seen: set[int]) -> None:
        """Brings the sums so far to the scale of the next backward pass, which is exact and takes no memory."""
        before, tensors = self._carried, self._tensors(seen)
        if self.finding is not None:
            skip = self._forget_if_cleared(self.finding.skip)
            self.finding = Finding(self.finding.scaler, skip, self.finding.bad_loss & skip)
        if before is not None and before.scale is scaler.scale and tensors:
            bad_loss, spoiled = bad_loss | before.bad_loss, before.spoiled
        else:
            spoiled = _multiply(tensors, scaler.scale / before.scale if before else scaler.scale)
        self._carried = _Carried(scaler, scaler.scale, bad_loss, spoiled)
        self.is_in_backward = True

    def _finding_after(self, carried: _Carried, non_finite: Tensor) -> Finding:
        skip, bad_loss = non_finite | carried.bad_loss, carried.bad_loss
        if self.finding is not None:
            skip, bad_loss = skip | self.finding.skip, bad_loss | self.finding.bad_loss
        return Finding(carried.scaler, skip, bad_loss)

    @staticmethod
    def scale(together: Sequence["Gradients"], scaler: Scaler, loss: Tensor) -> Tensor:
        """Prepares for a backward pass, and returns the scaled loss."""
        scaler.move_to(loss.device)
        bad_loss, seen = ~loss.detach().isfinite().all(), set[int]()
        for gradients in together:
            gradients._scale_up(scaler, bad_loss, seen)
        return loss.float() * scaler.scale

    @staticmethod
    def unscale(together: Sequence["Gradients"]) -> None:
        """Unscales those that carry a scale, checks them, and adjusts their scaler."""
        seen: set[int] = set()
        scaled = [(gradients, gradients._carried) for gradients in together if gradients._carried is not None]
        if not scaled:
            return
        found = [_multiply(gradients._tensors(seen), carried.scale.reciprocal()) for gradients, carried in scaled]
        non_finite = torch.stack(found).any()
        is_excused = torch.stack([carried.bad_loss | carried.spoiled for _, carried in scaled]).any()
        scaler = scaled[0][1].scaler
        findings = [gradients._finding_after(carried, non_finite) for gradients, carried in scaled]
        if STATE.ranks is not None:
            # Under no_sync the gradients are this rank's own, and a loss or a diagnosis always is.
            PROCESS.settle()
            flags = [non_finite, is_excused | scaler.is_excused]
            flags += [flag for finding in findings for flag in (finding.skip, finding.bad_loss)]
            non_finite, is_excused, *rest = STATE.ranks.maximum(torch.stack(flags).int()).bool()
            findings = [Finding(own.scaler, *pair) for own, *pair in zip(findings, rest[::2], rest[1::2], strict=True)]
        scaler.adjust(non_finite, is_excused)
        for (gradients, _), finding in zip(scaled, findings, strict=True):
            gradients.finding, gradients._carried = finding, None
