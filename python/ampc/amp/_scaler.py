"""One loss's scale, which lives on the device so that adjusting it waits for nothing."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ampc._settings import LossScale
from ampc._step.foreign_scalers import RULE_KEYS, SavedScaler
from ampc._torch_private.autograd import incoming_gradient_types


class Scaler:
    def __init__(self, loss_id: int, rule: LossScale | float) -> None:
        self.loss_id = loss_id
        self.rule = rule
        # The tensor is replaced and never written in place, since scaled gradients keep a reference to their scale.
        self.scale = _scalar(rule.init if isinstance(rule, LossScale) else rule, torch.float32)
        self._clean_steps = _scalar(0, torch.int64)
        self.adjustments = 0
        # Whether a diagnosis has found that the scale is not at fault, so that the next adjustment is left out.
        self.skips_backoff = False
        # Whether a diagnosis has found that the scale is too high, so that it backs off even if the loss was not
        # finite.
        self.forces_backoff = False
        # Whether a diagnosis that arrives after its adjustment may undo that adjustment.
        self.heeds_diagnoses = True
        self._before = self.scale, self._clean_steps
        # The flags of the latest adjustment, without the loss's part, so that `force_backoff` can redo it. None if it
        # was left out.
        self._latest: tuple[Tensor, Tensor] | None = None

    @property
    def is_dynamic(self) -> bool:
        return isinstance(self.rule, LossScale)

    def move_to(self, device: torch.device) -> None:
        self.scale, self._clean_steps = self.scale.to(device), self._clean_steps.to(device)

    def adjust(self, non_finite: Tensor, skips_backoff: Tensor, blames_loss: Tensor) -> None:
        """Grows the scale or backs it off, after one backward pass.

        There is no back-off if `skips_backoff`, which means that no scale could have kept the gradients finite. Nor is
        there one if `blames_loss`, since the loss itself was not finite, unless a diagnosis later calls
        `force_backoff`.
        """
        self._before = self.scale, self._clean_steps
        self._latest = None if self.skips_backoff else (non_finite, skips_backoff)
        self.adjustments += 1
        if not self.skips_backoff:
            self._follow(non_finite, skips_backoff | (non_finite & blames_loss))
        self.skips_backoff = self.forces_backoff = False

    def _follow(self, non_finite: Tensor, skips_backoff: Tensor) -> None:
        rule = self.rule
        if not isinstance(rule, LossScale):
            return
        self.move_to(non_finite.device)
        overflowed, clean = non_finite & ~skips_backoff, ~(non_finite | skips_backoff)
        streak = self._clean_steps + clean
        grows = clean & (streak >= rule.growth_interval)
        factor = torch.where(overflowed, rule.backoff_factor, torch.where(grows, rule.growth_factor, 1.0))
        self.scale = (self.scale * factor).clamp(rule.min, rule.max).float()
        self._clean_steps = streak.masked_fill(overflowed | grows, 0)

    def undo_backoff(self, adjustment: int) -> None:
        """Leaves out that adjustment, or undoes it if it is the latest, since the scale was not at fault."""
        if adjustment == self.adjustments:
            self.skips_backoff = True
        elif adjustment == self.adjustments - 1 and self.heeds_diagnoses:
            (self.scale, self._clean_steps), self._latest = self._before, None

    def force_backoff(self, adjustment: int) -> None:
        """Lets that adjustment back off whatever the loss was, and redoes it if it is the latest."""
        if adjustment == self.adjustments:
            self.forces_backoff = True
        elif adjustment == self.adjustments - 1 and self._latest is not None:
            self.scale, self._clean_steps = self._before
            self._follow(*self._latest)

    def save(self) -> dict[str, Any]:
        """The scaler in Apex's format. Apex ignores other keys, so the rule's settings are added if not the default."""
        rule = {key: getattr(self.rule, key, getattr(LossScale, key)) for key in RULE_KEYS}
        unusual = {key: value for key, value in rule.items() if value != getattr(LossScale, key)}
        return {"loss_scale": float(self.scale), "unskipped": int(self._clean_steps), **unusual}

    def rule_after(self, saved: SavedScaler) -> LossScale | float:
        return dataclasses.replace(self.rule, **saved.rule) if isinstance(self.rule, LossScale) else self.rule

    def load(self, saved: SavedScaler, rule: LossScale | float) -> None:
        """Loads a dynamic scale. A fixed scale is a setting and not state, so it stays as it is."""
        if isinstance(rule, LossScale):
            self.rule = rule
            self.scale = _scalar(rule.clamp(saved.scale), torch.float32)
            self._clean_steps = _scalar(saved.clean_steps, torch.int64)


class Backward:
    """One backward pass and its loss scale. Through this, a region's diagnosis corrects the scaler's adjustment."""

    def __init__(self, scaler: Scaler, loss: Tensor) -> None:
        self._scaler, self._scale, self._adjustment = scaler, scaler.scale, scaler.adjustments
        self._graph = loss.grad_fn
        self.has_failed = False

    def is_at_floor(self) -> bool:
        rule = self._scaler.rule
        return not isinstance(rule, LossScale) or rule.is_at_floor(float(self._scale))

    def is_all_f32_outside_regions(self) -> bool:
        pending: list[Any] = [self._graph]
        seen = {None, self._graph}
        while node := pending and pending.pop():
            if torch.float16 in incoming_gradient_types(node):
                return False
            parents = {parent for parent, _ in node.next_functions} - seen
            seen |= parents
            pending += parents
        return True

    def undo_backoff(self) -> None:
        self._scaler.undo_backoff(self._adjustment)

    def confirm_backoff(self) -> None:
        self._scaler.force_backoff(self._adjustment)


def _scalar(number: float | None, dtype: torch.dtype) -> Tensor:
    return torch.tensor(number, dtype=dtype, device="cpu")
