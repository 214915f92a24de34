"""The scale that an optimizer's gradients carry, and whether they are fit for a step."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampc._region.watch import PROCESS
from ampc._torch_private.tensors import multiply_and_check, sparse_values
from ampc.amp._scaler import Scaler
from ampc.amp._state import STATE


@dataclass(frozen=True)
class FiniteCheck:
    """What the finite checks have found since the last optimizer step. The flags are on the device."""

    scaler: Scaler
    # The scale of the latest backward pass.
    scale: Tensor
    # Whether a gradient was not finite, and whether the loss that it came from was not either.
    skip: Tensor
    bad_loss: Tensor

    def describe(self) -> str:
        if self.bad_loss and float(self.scaler.scale) >= float(self.scale):
            return "the loss is not finite, so the loss scale is not at fault"
        return f"a gradient is not finite; the scale of loss {self.scaler.loss_id} is now {float(self.scaler.scale):g}"


@dataclass(frozen=True)
class _Carried:
    """Gradients that are yet to be unscaled."""

    scaler: Scaler
    scale: Tensor
    # Whether a loss that was not finite is the cause, if the gradients turn out not to be finite.
    bad_loss: Tensor
    # Whether the gradients were already not finite before they were brought to this scale.
    was_non_finite: Tensor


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
        multiply_and_check(tensors, factor.to(device), here)
        found = here.to(found.device)
    return found.bool()


class Gradients:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._carried: _Carried | None = None
        self.finite_check: FiniteCheck | None = None
        self.is_in_backward = False

    def _tensors(self, seen: set[int]) -> list[Tensor]:
        """The optimizer's gradients, without those of parameters in `seen`, which another optimizer has handled."""
        fresh = {id(p): p.grad for p in parameters_of(self._optimizer) if p.grad is not None and id(p) not in seen}
        seen.update(fresh)
        dense = [sparse_values(gradient) if gradient.is_sparse else gradient.detach() for gradient in fresh.values()]
        return [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in dense]

    def _forget_if_cleared(self, flag: Tensor) -> Tensor:
        """Clears the flag if the gradients are all zero or gone: a loop may drop a bad batch so, with no step."""
        tensors = self._tensors(set())
        if not tensors:
            return torch.zeros_like(flag)
        return flag & (torch.nn.utils.get_total_norm(tensors).to(flag.device) != 0)

    def _scale_up(self, scaler: Scaler, bad_loss: Tensor, seen: set[int]) -> None:
        """Multiplies the accumulated gradients up to the next backward pass's scale. That is exact, and in place."""
        before, tensors = self._carried, self._tensors(seen)
        if self.finite_check is not None:
            skip = self._forget_if_cleared(self.finite_check.skip)
            self.finite_check = replace(self.finite_check, skip=skip, bad_loss=self.finite_check.bad_loss & skip)
        if before is not None and before.scale is scaler.scale and tensors:
            was_non_finite = before.was_non_finite
            if scaler.is_dynamic and (bad_loss | before.bad_loss):
                # The first pass that made the sums non-finite decides whether the loss is to blame. Otherwise one
                # micro-batch with no labels would prevent the back-off for its whole accumulation window, and the scale
                # might never fall. The test above waits for the loss, but a forward pass in f16 has just waited for its
                # own check anyway.
                bad_loss = torch.where(_multiply(tensors, torch.ones_like(scaler.scale)), before.bad_loss, bad_loss)
            else:
                bad_loss = bad_loss | before.bad_loss
        else:
            was_non_finite = _multiply(tensors, scaler.scale / before.scale if before else scaler.scale)
        self._carried = _Carried(scaler, scaler.scale, bad_loss, was_non_finite)
        self.is_in_backward = True

    def _check_after(self, carried: _Carried, non_finite: Tensor) -> FiniteCheck:
        skip, bad_loss = non_finite, non_finite & carried.bad_loss
        if self.finite_check is not None:
            skip, bad_loss = skip | self.finite_check.skip, bad_loss | self.finite_check.bad_loss
        return FiniteCheck(carried.scaler, carried.scale, skip, bad_loss)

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
        """Unscales the gradients that still carry a scale, checks them, and adjusts their scaler."""
        seen: set[int] = set()
        scaled = [(gradients, gradients._carried) for gradients in together if gradients._carried is not None]
        if not scaled:
            return
        found = [_multiply(gradients._tensors(seen), carried.scale.reciprocal()) for gradients, carried in scaled]
        non_finite = torch.stack(found).any()
        skips_backoff = torch.stack([carried.was_non_finite for _, carried in scaled]).any()
        bad_loss = torch.stack([carried.bad_loss for _, carried in scaled]).any()
        scaler = scaled[0][1].scaler
        checks = [gradients._check_after(carried, non_finite) for gradients, carried in scaled]
        ranks = STATE.agreeing_ranks()
        if ranks is None and any(hasattr(gradients._optimizer, "synchronize") for gradients in together):
            # Horovod's ranks share only the gradients, so nothing else may decide the scale.
            skips_backoff = blames_loss = torch.zeros_like(non_finite)
            scaler.skips_backoff, scaler.heeds_diagnoses = False, False
        elif ranks is None:
            blames_loss = bad_loss & (not scaler.forces_backoff)
        else:
            # The ranks must agree. Each has its own loss and diagnosis, and under no_sync its own gradients too.
            PROCESS.settle()
            flags = [
                non_finite,
                skips_backoff | scaler.skips_backoff,
                bad_loss,
                torch.full_like(bad_loss, scaler.forces_backoff),
            ]
            flags += [flag for finite_check in checks for flag in (finite_check.skip, finite_check.bad_loss)]
            non_finite, skips_backoff, bad_loss, forces_backoff, *rest = ranks.maximum(torch.stack(flags).int()).bool()
            blames_loss = bad_loss & ~forces_backoff
            agreed = zip(checks, rest[::2], rest[1::2], strict=True)
            checks = [FiniteCheck(own.scaler, own.scale, *pair) for own, *pair in agreed]
        scaler.adjust(non_finite, skips_backoff, blames_loss)
        for (gradients, _), finite_check in zip(scaled, checks, strict=True):
            gradients.finite_check, gradients._carried = finite_check, None
