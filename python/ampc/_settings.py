"""The arguments of `compile_step`, checked, and their form in the IR."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ampc._capture.ir import text
from ampc._errors import error_at_user_line

_LEVELS = ("O0", "O1", "O2", "O3")
_FLOAT32 = torch.finfo(torch.float32)


def require(holds: bool, name: str, expected: str, found: object) -> None:
    if not holds:
        raise error_at_user_line(f"{name} must be {expected}, not {found!r}")


def _is_positive(number: Any) -> bool:
    return isinstance(number, numbers.Real) and not isinstance(number, bool) and float(number) > 0


def require_scale(name: str, number: Any) -> None:
    fits = _is_positive(number) and _FLOAT32.tiny <= number <= _FLOAT32.max
    require(fits, name, "a positive number within float32's range", number)


def require_level(level: Any) -> None:
    require(level in _LEVELS, "opt_level", "'O0', 'O1', 'O2' or 'O3' (the letter O)", level)


def require_budget(budget: Any) -> None:
    is_bytes = budget is None or (_is_positive(budget) and 1 < budget < 2**63)
    require(is_bytes, "memory_budget", "a number of bytes, such as 8 * 2**30", budget)


def require_fp8(fp8: Any) -> None:
    is_size = isinstance(fp8, numbers.Integral) and _is_positive(fp8) and fp8 < 2**63
    require(isinstance(fp8, bool) or is_size, "fp8", "True, False, or the least size of a product, such as 256", fp8)


def _require_count(name: str, number: Any) -> None:
    require(_is_positive(number) and isinstance(number, numbers.Integral), name, "a positive integer", number)


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """A dynamic loss scale.

    It is multiplied by `backoff_factor` when a gradient overflows, and by `growth_factor` after `growth_interval`
    applied updates in a row. It stays between `min` and `max`. By default it starts at the value nearest to 65536.
    """

    init: float | None = None
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min: float = 2.0**-14
    max: float = 2.0**24

    def __post_init__(self) -> None:
        for name in ("growth_factor", "backoff_factor", "min", "max"):
            require_scale(name, getattr(self, name))
        _require_count("growth_interval", self.growth_interval)
        require(self.growth_factor >= 1, "growth_factor", "at least 1", self.growth_factor)
        require(self.backoff_factor < 1, "backoff_factor", "less than 1", self.backoff_factor)
        require(self.min <= self.max, "min", f"at most max, which is {self.max}", self.min)
        init = self.clamp(2.0**16) if self.init is None else self.init
        require_scale("init", init)
        require(self.min <= init <= self.max, "init", f"between {self.min} and {self.max}", init)
        object.__setattr__(self, "init", init)

    def clamp(self, scale: float) -> float:
        """The nearest scale that this rule allows."""
        return min(max(scale, self.min), self.max)

    def is_at_floor(self, scale: float) -> bool:
        return scale <= self.min * (1 + _FLOAT32.eps)


@dataclass(frozen=True)
class Settings:
    opt_level: str
    dtype: torch.dtype
    loss_scale: LossScale | float | str | None
    max_grad_norm: float | None
    accumulate: int
    precision: Mapping[str, torch.dtype]
    repair: bool = True
    fullgraph: bool = False
    keep_gradients: bool = False
    memory_budget: float | None = None
    shard: bool = False
    fp8: bool | int = False

    def __post_init__(self) -> None:
        require_level(self.opt_level)
        require(self.dtype in (torch.bfloat16, torch.float16), "dtype", "torch.bfloat16 or torch.float16", self.dtype)
        if isinstance(self.loss_scale, str):
            require(self.loss_scale == "dynamic", "loss_scale", "'dynamic', a number or a LossScale", self.loss_scale)
        elif not isinstance(self.loss_scale, LossScale | None):
            require_scale("loss_scale", self.loss_scale)
        if self.max_grad_norm is not None:
            require(_is_positive(self.max_grad_norm), "max_grad_norm", "a positive number", self.max_grad_norm)
        require_budget(self.memory_budget)
        _require_count("accumulate", self.accumulate)
        require(isinstance(self.precision, Mapping), "precision", "a dict from globs to types", self.precision)
        for glob, dtype in self.precision.items():
            require(isinstance(glob, str), "a key of precision", "a glob of module names", glob)
            allowed = torch.float32, self.dtype, torch.float8_e4m3fn
            require(dtype in allowed, f"precision[{glob!r}]", "{}, {} or {}".format(*allowed), dtype)
        require_fp8(self.fp8)
        for name in ("repair", "fullgraph", "keep_gradients", "shard"):
            require(isinstance(getattr(self, name), bool), name, "True or False", getattr(self, name))
        object.__setattr__(self, "precision", dict(self.precision))

    @property
    def scaler(self) -> LossScale:
        """The rule for the scale, should it be dynamic."""
        return self.loss_scale if isinstance(self.loss_scale, LossScale) else LossScale()

    @property
    def has_dynamic_scale(self) -> bool:
        is_asked_for = isinstance(self.loss_scale, LossScale | str)
        return is_asked_for or (self.loss_scale is None and self.dtype == torch.float16)

    @property
    def initial_scale(self) -> float:
        return float((self.scaler.init if self.has_dynamic_scale else self.loss_scale) or 1)  # type: ignore[arg-type]

    @property
    def can_overflow(self) -> bool:
        """Only f16 can fail where f32 would not."""
        return self.dtype == torch.float16 and self.opt_level != "O0"

    @property
    def asks_for_fp8(self) -> bool:
        return bool(self.fp8) or torch.float8_e4m3fn in self.precision.values()

    @property
    def keeps_f16_weights(self) -> bool:
        return self.dtype == torch.float16 and self.opt_level == "O3"

    def is_at_floor(self, scale: float) -> bool:
        """Whether an overflow at that scale would leave it as it is."""
        return not self.has_dynamic_scale or self.scaler.is_at_floor(scale)

    def pipeline_options(self, target: str) -> str:
        budget = "" if self.memory_budget is None else f" memory-budget={int(self.memory_budget)}"
        fp8 = " fp8=true" * bool(self.fp8) + ("" if isinstance(self.fp8, bool) else f" fp8-size={int(self.fp8)}")
        return f"target={target} opt-level={self.opt_level} dtype={text.ELEMENTS[self.dtype]}{budget}{fp8}"

    def declarations(self) -> list[str]:
        clips = self.max_grad_norm is not None and math.isfinite(self.max_grad_norm)
        training = {
            "accumulate": int(self.accumulate) if self.accumulate > 1 else None,
            "max_grad_norm": float(self.max_grad_norm or 0) if clips else None,
        }
        lines = [f"amp.training{text.attributes(training)}"]
        if isinstance(self.loss_scale, LossScale | str):
            rule = {name: float(number) for name, number in dataclasses.asdict(self.scaler).items()}
            lines.append(f"amp.loss_scale{text.attributes(rule | {'growth_interval': int(rule['growth_interval'])})}")
        elif self.loss_scale is not None:
            lines.append(f"amp.loss_scale{text.attributes({'fixed': float(self.loss_scale)})}")
        return lines
