"""One loss's scale, which lives on the device so that adjusting it waits for nothing."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ampc._foreign_scalers import RULE_KEYS, SavedScaler
from ampc._settings import LossScale


class Scaler:
    def __init__(self, loss_id: int, rule: LossScale | float) -> None:
        self.loss_id = loss_id
        self.rule = rule
        # Replaced and never written, since gradients remember the scale that they carry.
        self.scale = _scalar(rule.init if isinstance(rule, LossScale) else rule, torch.float32)
        self._clean_steps = _scalar(0, torch.int64)
        self.adjustments = 0
        # Whether a diagnosis has called the next adjustment off.
        self.is_excused = False
        self._before = self.scale, self._clean_steps

    def move_to(self, device: torch.device) -> None:
        self.scale, self._clean_steps = self.scale.to(device), self._clean_steps.to(device)

    def adjust(self, non_finite: Tensor, is_excused: Tensor) -> None:
        """Follows one backward pass. If it was excused, no scale could have kept its gradients finite."""
        rule, self._before = self.rule, (self.scale, self._clean_steps)
        self.adjustments += 1
        was_excused, self.is_excused = self.is_excused, False
        if was_excused or not isinstance(rule, LossScale):
            return
        self.move_to(non_finite.device)
        overflowed, clean = non_finite & ~is_excused, ~(non_finite | is_excused)
        streak = self._clean_steps + clean
        grows = clean & (streak >= rule.growth_interval)
        factor = torch.where(overflowed, rule.backoff_factor, torch.where(grows, rule.growth_factor, 1.0))
        self.scale = (self.scale * factor).clamp(rule.min, rule.max).float()
        self._clean_steps = streak.masked_fill(overflowed | grows, 0)

    def excuse(self, adjustment: int) -> None:
        """Calls that adjustment off, or takes it back if it is the latest."""
        if adjustment == self.adjustments:
            self.is_excused = True
        elif adjustment == self.adjustments - 1:
            self.scale, self._clean_steps = self._before

    def save(self) -> dict[str, Any]:
        """Apex's form. It ignores other keys, so a rule that is not the default can go along."""
        rule = {key: getattr(self.rule, key, getattr(LossScale, key)) for key in RULE_KEYS}
        unusual = {key: value for key, value in rule.items() if value != getattr(LossScale, key)}
        return {"loss_scale": float(self.scale), "unskipped": int(self._clean_steps), **unusual}

    def rule_after(self, saved: SavedScaler) -> LossScale | float:
        return dataclasses.replace(self.rule, **saved.rule) if isinstance(self.rule, LossScale) else self.rule

    def load(self, saved: SavedScaler, rule: LossScale | float) -> None:
        """A fixed scale is a setting, and stays as it is."""
        if isinstance(rule, LossScale):
            self.rule = rule
            self.scale = _scalar(rule.clamp(saved.scale), torch.float32)
            self._clean_steps = _scalar(saved.clean_steps, torch.int64)


class Backward:
    """One backward pass at a scaler's scale, as the regions that diagnose it see it."""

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
            if any(gradient.dtype == torch.float16 for gradient in node._input_metadata):
                return False
            parents = {parent for parent, _ in node.next_functions} - seen
            seen |= parents
            pending += parents
        return True

    def excuse(self) -> None:
        self._scaler.excuse(self._adjustment)


def _scalar(number: float | None, dtype: torch.dtype) -> Tensor:
    return torch.tensor(number, dtype=dtype, device="cpu")
