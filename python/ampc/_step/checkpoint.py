"""The format of `Step.state_dict()`."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ampc._errors import Error, error_at_user_line
from ampc._lazy.autograd_mode import AutogradMode
from ampc._model.inventory import Inventory
from ampc._model.masters import update_dtype
from ampc._overflows.probes import read_probed
from ampc._overflows.repairs import Repairs, read_repairs
from ampc._settings import Settings
from ampc._step.controls import COUNTER, COUNTS, GROWTH_TRACKER, SCALE, SEED, WINDOW
from ampc._step.foreign_scalers import RULE_KEYS, SavedScaler, read_scalers
from ampc._step.session import MASTER
from ampc._step.window import Window

_FORMAT = "ampc.step"
# Version 1 has no repairs. Up to 2, a window has `B:staged` in place of `B:backup`, and there is no rule.
_VERSION = 3
_SHARDED_FORMAT, _SHARDED_VERSION = "ampc.sharded_step", 1
_SUM, _BACKUP, _RUNNING_VALUE = "accumulated", "backup", "staged"


@dataclass
class Checkpoint:
    controls: dict[str, Tensor]
    window: Window = field(default_factory=Window)
    # The gradient sums of the window's parameters.
    sums: dict[str, Tensor] = field(default_factory=dict)
    scheduler_is_due: bool = False
    repairs: Repairs = field(default_factory=dict)
    # The parts of the scale's rule that came from a GradScaler's state.
    rule: dict[str, Any] = field(default_factory=dict)
    # The call that finds a step to need pieces draws other random numbers, and must not come again after a resume.
    autograd: AutogradMode = field(default_factory=AutogradMode)
    probed: Collection[str] = ()
    masters: dict[str, Tensor] = field(default_factory=dict)


def initial_controls() -> dict[str, Tensor]:
    seed = torch.randint(2**63 - 1, (), device="cpu")
    return {SEED: seed, COUNTER: torch.tensor(0, device="cpu")}


def with_rule(settings: Settings, rule: Mapping[str, Any]) -> Settings:
    if not rule or not settings.has_dynamic_scale:
        return settings
    return dataclasses.replace(settings, loss_scale=dataclasses.replace(settings.scaler, **rule))


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def save(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    window = checkpoint.window
    parts = {
        _SUM: checkpoint.sums,
        MASTER: checkpoint.masters,
        _BACKUP: window.loaded_backups | window.backups.values(),
        _RUNNING_VALUE: window.loaded_running_values,
    }
    held = {f"{name}:{kind}": _host_copy(x) for kind, tensors in parts.items() for name, x in sorted(tensors.items())}
    state = {
        "format": _FORMAT,
        "version": _VERSION,
        "accumulate": int(settings.accumulate),
        "scheduler_is_due": checkpoint.scheduler_is_due,
        "controls": checkpoint.controls | held,
        "repairs": dict(checkpoint.repairs),
        "probed": sorted(checkpoint.probed),
        "rule": dict(checkpoint.rule),
        "autograd": dataclasses.asdict(checkpoint.autograd),
    }
    return state | {"entries": _count_entries(state)}


def _count_entries(state: Mapping[str, Any]) -> int:
    """Of the tables whose keys vary. `torch.distributed.checkpoint` drops those that a new step lacks."""
    return sum(len(state.get(table, ())) for table in ("controls", "repairs", "rule"))


def save_sharded(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    """`torch.distributed.checkpoint` loads only the keys that a new step's state has too.

    So the masters are all there from the start, and all else is in a tuple, which it takes as one value.
    """
    rest = save(dataclasses.replace(checkpoint, masters={}), settings)
    masters = {name: master.clone() for name, master in sorted(checkpoint.masters.items())}
    return {"format": _SHARDED_FORMAT, "version": _SHARDED_VERSION, "masters": masters, "rest": (rest,)}


def _unsharded(state: Mapping[str, Any]) -> dict[str, Any]:
    if state.get("version") != _SHARDED_VERSION:
        raise _refusal(f"it has version {state.get('version')}, but this ampc reads {_SHARDED_VERSION}. Upgrade ampc")
    try:
        (rest,) = state["rest"]
        return {**rest, "controls": rest["controls"] | {f"{x}:{MASTER}": y for x, y in state["masters"].items()}}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise _refusal("it is incomplete") from None


def _refusal(reason: str) -> Error:
    return error_at_user_line(f"cannot load this state: {reason}")


def _check_tensor(name: str, tensor: Any, inventory: Inventory) -> None:
    owner, _, kind = name.rpartition(":")
    if name == SCALE or name in COUNTS:
        like: Tensor | None = torch.zeros((), dtype=torch.float32 if name == SCALE else torch.int64, device="cpu")
    elif kind in (_SUM, MASTER):
        like = inventory.tensors.get(owner)
        like = like if like is None else torch.empty(like.shape, dtype=update_dtype(like), device="meta")
    else:
        is_known = kind in (_BACKUP, _RUNNING_VALUE)
        like = next((buffer.tensor for buffer in inventory.buffers if is_known and buffer.name == owner), None)
    if like is None:
        raise _refusal(f"it holds {name}, which does not belong to this model")
    # A buffer that the forward pass assigns may have grown since its backup.
    if not isinstance(tensor, Tensor) or (kind != _BACKUP and (tensor.dtype, tensor.shape) != (like.dtype, like.shape)):
        raise _refusal(f"{name} should be a {like.dtype} tensor of shape {tuple(like.shape)}")


def _after_scaler(scalers: list[SavedScaler], settings: Settings, initial: Mapping[str, Tensor]) -> Checkpoint:
    if len(scalers) > 1:
        raise _refusal(
            f"it holds {len(scalers)} of Apex's scalers, and a step has one. "
            "Choose it, as in {'loss_scaler0': state['loss_scaler1']}"
        )
    scale = torch.tensor(settings.scaler.clamp(scalers[0].scale), dtype=torch.float32, device="cpu")
    scaler = {SCALE: scale, GROWTH_TRACKER: torch.tensor(scalers[0].clean_steps, device="cpu")}
    return Checkpoint({**initial, **scaler}, rule=scalers[0].rule)


def load(state: Any, settings: Settings, inventory: Inventory, initial: Mapping[str, Tensor]) -> Checkpoint:
    """Checks a saved state, and copies it. A scaler's state has no random counter, and takes the `initial` one."""
    if scalers := read_scalers(state):
        return _after_scaler(scalers, settings, initial)
    if isinstance(state, Mapping) and state.get("format") == _SHARDED_FORMAT:
        state = _unsharded(state)
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT or not isinstance(state.get("version"), int):
        raise _refusal("it does not come from the state_dict() of an ampc step, Apex or an enabled GradScaler")
    if state["version"] > _VERSION:
        raise _refusal(f"it has version {state['version']}, but this ampc reads up to {_VERSION}. Upgrade ampc")
    saved, rule = state.get("controls"), state.get("rule", {})
    if not isinstance(saved, Mapping) or SEED not in saved or COUNTER not in saved or "scheduler_is_due" not in state:
        raise _refusal("it is incomplete")
    if not isinstance(rule, Mapping) or not set(rule) <= set(RULE_KEYS):
        raise _refusal(f"its rule for the loss scale is {rule!r}")
    autograd = state.get("autograd", {})
    if not isinstance(autograd, Mapping) or not set(autograd) <= set(vars(AutogradMode())):
        raise _refusal(f"its entry 'autograd' is {autograd!r}")
    for name, tensor in saved.items():
        _check_tensor(str(name), tensor, inventory)
    controls = {name: _host_copy(tensor) for name, tensor in saved.items() if name == SCALE or name in COUNTS}
    if SCALE in controls and not 0 < float(controls[SCALE]) < torch.inf:
        raise _refusal(f"its loss scale is {float(controls[SCALE])}")
    position = int(controls.get(WINDOW, 0))
    if position and (state.get("accumulate") != settings.accumulate or not 0 < position < settings.accumulate):
        raise _refusal(
            f"it was saved after {position} of {state.get('accumulate')} micro-batches, "
            f"but this step has accumulate={settings.accumulate}"
        )

    def part(kind: str) -> dict[str, Tensor]:
        names = [name for name in saved if (position or kind == MASTER) and name.endswith(f":{kind}")]
        return {name.rpartition(":")[0]: saved[name].detach().to(inventory.device, copy=True) for name in names}

    sums = part(_SUM)
    window = Window(position, set(sums), loaded_backups=part(_BACKUP), loaded_running_values=part(_RUNNING_VALUE))
    repairs = read_repairs(state.get("repairs", {}))
    if isinstance(entries := state.get("entries"), int) and _count_entries(state) < entries:
        raise _refusal(
            "some of its entries are missing. torch.distributed.checkpoint loads only those that a new step has too, "
            "so give it the step's state in a tuple, as (step.state_dict(),)"
        )
    parts = controls, window, sums, bool(state["scheduler_is_due"]), repairs, dict(rule), AutogradMode(**autograd)
    return Checkpoint(*parts, read_probed(state.get("probed", [])), part(MASTER))
