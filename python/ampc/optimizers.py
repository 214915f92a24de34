"""What `apex.optimizers` gives, on PyTorch's own. See docs/migrating.md."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Adam
from torch.optim.optimizer import ParamsT

__all__ = ["FusedAdam"]


class FusedAdam(Adam):
    """Adam with Apex's arguments and defaults, whose checkpoints it loads."""

    def __new__(cls, params: Any = None, lr: Any = None, bias_correction: bool = True, *_: Any, **__: Any) -> Any:
        # A `step` of its own would keep ampc from using its built-in rule.
        return super().__new__(_UncorrectedAdam if cls is FusedAdam and not bias_correction else cls)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if not bias_correction and (amsgrad or not isinstance(self, _UncorrectedAdam)):
            raise ValueError("bias_correction=False works neither with amsgrad nor in a subclass of FusedAdam")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode)
        self.defaults["set_grad_none"] = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Apex counts steps by the group, and keeps the kind of decay outside it."""
        for group in state["param_groups"]:
            count = group.pop("step", 0)
            for key, default in (state.get("defaults") or self.defaults).items():
                group.setdefault(key, default)
            for moments in filter(None, map(state["state"].get, group["params"])):
                moments.setdefault("step", count)
        super().__setstate__(state)  # type: ignore[no-untyped-call]


class _UncorrectedAdam(FusedAdam):
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            rate, decay, (first, second) = group["lr"], group["weight_decay"], group["betas"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, gradient = self.state[weight], weight.grad
                if not state:
                    state.update(
                        step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                    )
                if group["decoupled_weight_decay"]:
                    weight.mul_(1 - rate * decay)
                else:
                    gradient = gradient.add(weight, alpha=decay)
                state["step"] += 1
                state["exp_avg"].lerp_(gradient, 1 - first)
                state["exp_avg_sq"].lerp_(gradient.square(), 1 - second)
                weight.addcdiv_(state["exp_avg"], state["exp_avg_sq"].sqrt().add_(group["eps"]), value=-rate)
        return loss
