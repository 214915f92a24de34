"""The calls that a training loop makes."""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ampc._distributed.ranks import Ranks
from ampc._errors import error_at_user_line, user_line
from ampc._lazy.interception import aside
from ampc._region.watch import PROCESS
from ampc._settings import LossScale, require
from ampc._step.foreign_scalers import APEX_KEY, read_scalers
from ampc.amp import _stored
from ampc.amp._gradients import Gradients, parameters_of
from ampc.amp._guard import Guard, find_guard
from ampc.amp._models import ServedModel, check_model
from ampc.amp._policy import choose_policy, count, flag
from ampc.amp._scaler import Backward, Scaler
from ampc.amp._state import STATE

_Models = TypeVar("_Models", bound=nn.Module | Sequence[nn.Module])
_Optimizers = TypeVar("_Optimizers", bound=Optimizer | Sequence[Optimizer])
_T = TypeVar("_T")
_REPAIRS_KEY = "ampc_repairs"


def _listed(name: str, given: Any, kind: type[_T]) -> list[_T]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise error_at_user_line(
                f"{name} must be a torch {kind.__name__} or a list of them, not a {type(item).__name__}"
            )
    return list({id(item): item for item in items}.values())


@overload
def initialize(models: _Models, optimizers: None = None, *args: Any, **keywords: Any) -> _Models: ...
@overload
def initialize(
    models: _Models, optimizers: _Optimizers, *args: Any, **keywords: Any
) -> tuple[_Models, _Optimizers]: ...
def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool | str = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | str | None = None,
    patch_torch_functions: bool | str | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | str | None = None,
    loss_scale: LossScale | float | str | None = None,
    cast_model_outputs: torch.dtype | str | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | str | None = None,
    max_loss_scale: float | str | None = 2.0**24,
    *,
    repair: bool | str = True,
    process_group: "dist.ProcessGroup | None" = None,
) -> Any:
    """Compiles the models and guards the optimizers, in place, and returns them as they were given.

    The keywords are Apex's, and may be strings. Parameters and batch norm stay float32 whatever they say.
    `repair` is as for `compile_step`. The ranks of `process_group` agree on each skip and scale. By default
    those of a `DistributedDataParallel` do, or else all. If this raises an error, nothing has changed.
    """
    result = models if optimizers is None else (models, optimizers)
    if not flag("enabled", enabled):
        STATE.start(None, [])
        return result
    flag("keep_batchnorm_fp32", keep_batchnorm_fp32)
    flag("master_weights", master_weights)
    policy = choose_policy(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        loss_scale=loss_scale,
        cast_model_outputs=cast_model_outputs,
        min_loss_scale=min_loss_scale,
        max_loss_scale=max_loss_scale,
        repair=repair,
    )
    scalers = [Scaler(loss_id, policy.loss_scale) for loss_id in range(count("num_losses", num_losses, 1))]
    verbosity = count("verbosity", verbosity, 0)
    ranks = None if process_group is None else Ranks(process_group)
    all_models = _listed("models", models, nn.Module)
    all_optimizers = _listed("optimizers", [] if optimizers is None else optimizers, Optimizer)
    for model in all_models:
        check_model(model)

    PROCESS.forget_loaded()
    STATE.start(policy, scalers, ranks)
    STATE.verbosity = verbosity
    STATE.models.update(ServedModel(model, policy, STATE) for model in all_models)
    for optimizer in all_optimizers:
        Guard(optimizer, STATE.buffers, verbosity > 0)
    return result


def _guard_of(optimizer: Optimizer) -> Guard:
    guard = find_guard(optimizer)
    if guard is None:
        raise error_at_user_line(f"this {type(optimizer).__name__} was not passed to amp.initialize")
    return guard


@contextlib.contextmanager
def _announced(backward: Backward) -> Iterator[None]:
    """Tells the regions which backward pass is running: the latest that is still open.

    The passes of two threads may end in either order.
    """
    with PROCESS.lock:
        STATE.open_backwards.append(backward)
        PROCESS.scaling = backward
    try:
        yield
    finally:
        with PROCESS.lock:
            STATE.open_backwards.remove(backward)
            PROCESS.scaling = STATE.open_backwards[-1] if STATE.open_backwards else None


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Optimizer | Sequence[Optimizer],
    loss_id: int = 0,
    model: nn.Module | None = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Gives the loss to call `backward` on, and then unscales and checks the optimizers' gradients.

    If one is not finite, the next `step` of each does nothing. A loss that is not finite skips nothing by itself.
    `delay_unscale` saves two passes over the gradients, by leaving them scaled until the next `scale_loss`,
    `master_params` or `step` without it. `model` and `delay_overflow_check` change nothing, as the check never waits
    for the device.
    """
    STATE.require_initialized("scale_loss")
    if STATE.policy is None:
        yield loss
        return
    if not isinstance(loss, Tensor):
        raise error_at_user_line(f"the loss must be a tensor, not a {type(loss).__name__}")
    losses = len(STATE.scalers)
    require(loss_id in range(losses), "loss_id", f"less than amp.initialize's num_losses, which is {losses}", loss_id)
    together = [_guard_of(optimizer).gradients for optimizer in _listed("optimizers", optimizers, Optimizer)]
    if any(gradients.is_in_backward for gradients in together):
        raise error_at_user_line("one amp.scale_loss is within another of the same optimizer. Put it after")
    # Pause any recording, since the training loop may itself be a method of the model.
    with aside("amp.scale_loss"):
        STATE.warn_unless_compiled()
        PROCESS.settle()
        scaled = Gradients.scale(together, STATE.scalers[loss_id], loss)
        try:
            with _announced(Backward(STATE.scalers[loss_id], loss)):
                yield scaled
        finally:
            for gradients in together:
                gradients.is_in_backward = False
            if not delay_unscale:
                Gradients.unscale(together)


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The optimizer's parameters, with unscaled gradients: what to clip."""
    if guard := find_guard(optimizer):
        guard.settle("amp.master_params")
    return iter(parameters_of(optimizer))


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The scalers, in Apex's form, and any repairs."""
    STATE.require_initialized("state_dict")
    regions = PROCESS.save()
    state = OrderedDict() if destination is None else destination
    state.update({APEX_KEY.format(scaler.loss_id): scaler.save() for scaler in STATE.scalers})
    if regions and STATE.scalers:
        # Apex refuses any other key beside the scalers, and ignores one within them.
        state[APEX_KEY.format(0)][_REPAIRS_KEY] = _stored.save(regions)
    return state


def load_state_dict(state: Mapping[str, Any]) -> None:
    """Takes what `state_dict`, Apex or a `GradScaler` saved. If it raises an error, nothing has changed."""
    STATE.require_initialized("load_state_dict")
    if STATE.policy is None:
        return
    saved = read_scalers(state)
    if not saved and state != {}:
        raise error_at_user_line("cannot load this state: it does not come from amp.state_dict() or a GradScaler")
    stored = state.get(APEX_KEY.format(0), {}).get(_REPAIRS_KEY)
    regions = {} if stored is None else _stored.load(stored, [model.key for model in STATE.models])
    if "scale" in state:
        saved *= len(STATE.scalers)
    pairs = [(scaler, each, scaler.rule_after(each)) for scaler, each in zip(STATE.scalers, saved, strict=False)]
    if len(saved) != len(STATE.scalers):
        message = f"the state has {len(saved)} loss scalers, but num_losses is {len(STATE.scalers)}"
        warnings.warn_explicit(f"{message}: {len(pairs)} are loaded", UserWarning, *user_line())
    PROCESS.load(regions)
    for scaler, each, rule in pairs:
        scaler.load(each, rule)
