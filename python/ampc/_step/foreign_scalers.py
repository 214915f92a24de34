"""Reads the loss scalers that Apex and `torch.amp.GradScaler` save."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ampc._errors import error_at_user_line

APEX_KEY = "loss_scaler{}"
RULE_KEYS = ("growth_factor", "backoff_factor", "growth_interval")


@dataclass(frozen=True)
class SavedScaler:
    scale: float
    clean_steps: int
    # Those of `RULE_KEYS` that were saved.
    rule: dict[str, Any]


def _read(saved: Any, scale_key: str, count_key: str) -> SavedScaler:
    try:
        scale, clean_steps = float(saved[scale_key]), int(saved[count_key])
    except (KeyError, TypeError, ValueError):
        raise error_at_user_line(
            f"cannot load this state: a scaler needs the numbers {scale_key} and {count_key}, but is {saved!r}"
        ) from None
    if not 0 < scale < math.inf:
        raise error_at_user_line(f"cannot load this state: its loss scale is {scale}")
    return SavedScaler(scale, clean_steps, {key: saved[key] for key in RULE_KEYS if key in saved})


def read_scalers(state: Any) -> list[SavedScaler]:
    """The scalers by their `loss_id`, or none if the state is of neither kind."""
    if not isinstance(state, Mapping):
        return []
    if "scale" in state:
        return [_read(state, "scale", "_growth_tracker")]
    keys = [APEX_KEY.format(index) for index in range(len(state))]
    return [_read(state[key], "loss_scale", "unskipped") for key in keys] if set(keys) == set(state) else []
