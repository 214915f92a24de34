"""What the keywords of `initialize` ask of the compiler and the scalers."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ampc._errors import error_at_user_line
from ampc._settings import LossScale, require, require_level, require_scale
from ampc._torch_private.tensors import tree_leaves, tree_map_only

_T = TypeVar("_T")
NARROW = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Policy:
    # The level that the user gave, and the level that is compiled.
    apex_level: str
    opt_level: str
    dtype: torch.dtype
    loss_scale: LossScale | float
    output_dtype: torch.dtype | None
    repair: bool


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def cast(values: _T, dtype: torch.dtype) -> _T:
    """Converts the 16- and 32-bit floats within the values. If none needs it, the same containers are returned."""

    def needs_it(tensor: Tensor) -> bool:
        return tensor.dtype != dtype and tensor.dtype in (torch.float32, *NARROW)

    if not any(needs_it(tensor) for tensor in tensors_in(values)):
        return values
    converted: _T = tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if needs_it(tensor) else tensor, values)
    return converted


def _given(value: Any) -> Any:
    """Parses a keyword that was given as text, as command lines and configuration files give it."""
    if not isinstance(value, str):
        return value
    words = {"none": None, "true": True, "false": False}
    word = value.strip().lower()
    if word in words:
        return words[word]
    try:
        return float(word)
    except ValueError:
        named = getattr(torch, word.removeprefix("torch."), None)
        return named if isinstance(named, torch.dtype) else word


def flag(name: str, value: Any) -> bool | None:
    found = _given(value)
    require(found in (None, True, False), name, "True, False or None", value)
    return None if found is None else bool(found)


def count(name: str, value: Any, least: int) -> int:
    found = _given(value)
    is_whole = isinstance(found, int | float) and float(found).is_integer()
    require(is_whole and found >= least, name, f"an integer of at least {least}", value)
    return int(found)


def _float_type(name: str, value: Any) -> torch.dtype | None:
    found = _given(value)
    if found is False:
        return torch.float32
    require(found in (None, torch.float32, *NARROW), name, "torch.float16, bfloat16 or float32", value)
    return found if isinstance(found, torch.dtype) else None


def _scale_rule(loss_scale: Any, least: Any, most: Any) -> LossScale | float:
    if isinstance(loss_scale, LossScale):
        return loss_scale
    if loss_scale != "dynamic":
        require(not isinstance(loss_scale, str), "loss_scale", "'dynamic' or a number", loss_scale)
        require_scale("loss_scale", loss_scale)
        return float(loss_scale)
    least, most = LossScale.min if least is None else least, LossScale.max if most is None else most
    require_scale("min_loss_scale", least)
    require_scale("max_loss_scale", most)
    if least > most:
        raise error_at_user_line(f"min_loss_scale is {least}, which is more than max_loss_scale, {most}")
    return LossScale(min=least, max=most)


def choose_policy(
    opt_level: str,
    *,
    cast_model_type: Any,
    patch_torch_functions: Any,
    loss_scale: Any,
    cast_model_outputs: Any,
    min_loss_scale: Any,
    max_loss_scale: Any,
    repair: Any,
) -> Policy:
    """A keyword that is not `None` overrides the level."""
    require_level(opt_level)
    cast = _float_type("cast_model_type", cast_model_type)
    if cast is None:
        cast = torch.float16 if opt_level in ("O2", "O3") else torch.float32
    casts_ops = flag("patch_torch_functions", patch_torch_functions)
    if casts_ops is None:
        casts_ops = opt_level == "O1"
    scale = _given(loss_scale)
    if scale is None:
        scale = "dynamic" if opt_level in ("O1", "O2") else 1.0
    return Policy(
        apex_level=opt_level,
        opt_level="O2" if cast in NARROW else "O1" if casts_ops else "O0",
        dtype=cast if cast in NARROW else torch.float16,
        loss_scale=_scale_rule(scale, _given(min_loss_scale), _given(max_loss_scale)),
        output_dtype=_float_type("cast_model_outputs", cast_model_outputs),
        repair=flag("repair", repair) is not False,
    )
