"""The format of `Step.state_dict()`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ampc._errors import Error, error_at_user_line
from ampc._foreign_scalers import SavedScaler, read_scalers
from ampc._inventory import Inventory
from ampc._repairs import Repairs
from ampc._runtime import dense_copy
from ampc._session import COUNTER, SCALE, SEED, WINDOW
from ampc._settings import Settings

_FORMAT = "ampc.step"
# Version 1 has no repairs.
_VERSION = 2

_GROWTH_TRACKER = "amp:growth_tracker"
_COUNTS = (SEED, COUNTER, WINDOW, _GROWTH_TRACKER, "amp:spoiled")


def initial_controls() -> dict[str, Tensor]:
    seed = torch.randint(2**63 - 1, (), device="cpu")
    return {SEED: seed, COUNTER: torch.tensor(0, device="cpu")}


def save(
    controls: Mapping[str, Tensor], settings: Settings, scheduler_is_due: bool, repairs: Repairs
) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "accumulate": int(settings.accumulate),
        "scheduler_is_due": scheduler_is_due,
        "controls": dict(controls),
        "repairs": repairs.save(),
    }


def _refusal(reason: str) -> Error:
    return error_at_user_line(f"cannot load this state: {reason}")


def _expected_type(name: str, inventory: Inventory) -> tuple[torch.dtype, tuple[int, ...]]:
    if name == SCALE or name in _COUNTS:
        return torch.float32 if name == SCALE else torch.int64, ()
    owner, _, kind = name.rpartition(":")
    if owner not in inventory.states or kind not in ("accumulated", "staged"):
        raise _refusal(f"it holds {name}, which does not belong to this model")
    tensor = inventory.states[owner].tensor
    return tensor.dtype, tuple(tensor.shape)


def _controls_after(scalers: list[SavedScaler], settings: Settings, initial: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if len(scalers) > 1:
        raise _refusal(
            f"it holds {len(scalers)} of Apex's scalers, and a step has one. "
            "Choose it, as in {'loss_scaler0': state['loss_scaler1']}"
        )
    return {
        **initial,
        SCALE: torch.tensor(settings.scaler.clamp(scalers[0].scale), dtype=torch.float32, device="cpu"),
        _GROWTH_TRACKER: torch.tensor(scalers[0].clean_steps, device="cpu"),
    }


def load(
    state: Any, settings: Settings, inventory: Inventory, initial: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], bool, Repairs]:
    """Checks a saved state. Returns copies of its controls, whether the scheduler is due, and its repairs.

    A scaler's state has no random counter, and takes the `initial` one.
    """
    if scalers := read_scalers(state):
        return _controls_after(scalers, settings, initial), False, Repairs()
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT or not isinstance(state.get("version"), int):
        raise _refusal("it does not come from the state_dict() of an ampc step, Apex or an enabled GradScaler")
    if state["version"] > _VERSION:
        raise _refusal(f"it has version {state['version']}, but this ampc reads up to {_VERSION}. Upgrade ampc")
    saved = state.get("controls")
    if not isinstance(saved, Mapping) or SEED not in saved or COUNTER not in saved or "scheduler_is_due" not in state:
        raise _refusal("it is incomplete")
    controls = {}
    for name, tensor in saved.items():
        dtype, shape = _expected_type(str(name), inventory)
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise _refusal(f"{name} should be a {dtype} tensor of shape {shape}")
        controls[name] = dense_copy(tensor, dtype, torch.device("cpu"))
    if SCALE in controls and not 0 < float(controls[SCALE]) < torch.inf:
        raise _refusal(f"its loss scale is {float(controls[SCALE])}")
    position = int(controls.get(WINDOW, 0))
    if position and (state.get("accumulate") != settings.accumulate or not 0 < position < settings.accumulate):
        raise _refusal(
            f"it was saved after {position} of {state.get('accumulate')} micro-batches, "
            f"but this step has accumulate={settings.accumulate}"
        )
    return controls, bool(state["scheduler_is_due"]), Repairs.load(state.get("repairs", {}))


def carry_over(controls: Mapping[str, Tensor], inventory: Inventory) -> dict[str, Tensor]:
    """The controls with which training goes on after the model has changed its shapes or its device."""
    if not int(controls.get(WINDOW, 0)):
        return {name: tensor for name, tensor in controls.items() if name == SCALE or name in _COUNTS}
    if any(tensor.shape != _expected_type(name, inventory)[1] for name, tensor in controls.items()):
        raise error_at_user_line("a parameter or buffer changed its shape within an accumulation window")
    return dict(controls)
