"""Apex's older interface, and the private state that its callers reach into."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ampc._errors import error_at_user_line
from ampc._lazy.interception import listening
from ampc._settings import require_scale
from ampc._step.foreign_scalers import SavedScaler
from ampc.amp._casts import disable_casts
from ampc.amp._entries import has_entries
from ampc.amp._guard import Guard, find_guard
from ampc.amp._interface import initialize, scale_loss
from ampc.amp._models import ServedModel
from ampc.amp._scaler import Scaler
from ampc.amp._state import STATE


def _guarded(optimizer: Optimizer) -> Optimizer:
    if STATE.policy is not None and find_guard(optimizer) is None:
        Guard(optimizer, STATE.buffers, STATE.verbosity > 0)
    return optimizer


class Handle:
    """What `amp.init` returns."""

    def is_active(self) -> bool:
        return STATE.policy is not None

    @contextlib.contextmanager
    def scale_loss(self, loss: Tensor, optimizer: Optimizer) -> Iterator[Tensor]:
        with scale_loss(loss, _guarded(optimizer)) as scaled:
            yield scaled

    def wrap_optimizer(self, optimizer: Optimizer, num_loss: int = 1) -> Optimizer:
        """Gives the optimizer a `scale_loss(loss)`. Its losses share one scale."""
        vars(optimizer)["scale_loss"] = lambda loss: self.scale_loss(loss, optimizer)
        return _guarded(optimizer)

    _disable_casts = staticmethod(disable_casts)

    def _deactivate(self) -> None:
        STATE.deactivate()

    def _clear_cache(self) -> None:
        """Does nothing, since ampc caches no 16-bit copy between calls."""


def _serve_if_new(module: nn.Module, _: object) -> None:
    is_new = not has_entries(module) and listening() is None
    if is_new and STATE.policy and any(parameter.requires_grad for parameter in module.parameters()):
        STATE.models.add(ServedModel(module, STATE.policy, STATE))


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> Handle:
    """Runs at O1 each module with trained parameters that is called from now on.

    `enable_caching`, `verbose` and `allow_banned` change nothing.
    """
    initialize([], enabled=enabled, opt_level="O1", loss_scale=loss_scale)
    if STATE.policy is not None:
        STATE.search = nn.modules.module.register_module_forward_pre_hook(_serve_if_new)
    return Handle()


class _LossScaler:
    def __init__(self, scaler: Scaler) -> None:
        self._scaler, self.dynamic = scaler, scaler.is_dynamic

    def loss_scale(self) -> float:
        return float(self._scaler.scale)

    @property
    def _unskipped(self) -> int:
        return int(self._scaler.save()["unskipped"])

    @property
    def _loss_scale(self) -> float:
        return self.loss_scale()

    @_loss_scale.setter
    def _loss_scale(self, scale: float) -> None:
        require_scale("_loss_scale", scale)
        if not self.dynamic:
            raise error_at_user_line("this loss scale is fixed. Pass another to amp.initialize")
        self._scaler.load(SavedScaler(scale, self._unskipped, {}), self._scaler.rule)


class AmpState:
    """`amp._amp_state`."""

    handle = Handle()

    @property
    def verbosity(self) -> int:
        return STATE.verbosity

    @property
    def loss_scalers(self) -> list[_LossScaler]:
        return list(map(_LossScaler, STATE.scalers))

    @property
    def opt_properties(self) -> Any:
        """As in Apex, this attribute is missing before `initialize`."""
        policy = STATE.policy
        if not STATE.is_initialized:
            raise AttributeError("opt_properties")
        scale = 1.0 if policy is None else policy.loss_scale if isinstance(policy.loss_scale, float) else "dynamic"
        options = {"enabled": policy is not None, "opt_level": policy and policy.apex_level, "loss_scale": scale}
        return SimpleNamespace(**options, master_weights=False, options=options)
