"""The `options` of `torch.compile`, and the precision that they and `torch.autocast` ask for."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._capture.sites import is_autocast_narrow
from ampc._dynamo.shared import SharedRegion
from ampc._region.region import Region
from ampc._settings import require, require_budget, require_fp8, require_level
from ampc._torch_private.autograd import is_within_autocast

_KEYS = ("opt_level", "dtype", "repair", "verbose", "memory_budget", "fp8")


@dataclass(frozen=True)
class Options:
    opt_level: str | None = None
    dtype: torch.dtype | None = None
    verbose: bool = False
    repair: bool = True
    memory_budget: float | None = None
    fp8: bool | int = False
    # PyTorch's `activation_memory_budget`, which is no key of `options`.
    saved_share: float = 1

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "Options":
        if not given:
            return cls()
        for name in given:
            require(name in _KEYS, "an option of the ampc back end", f"one of {', '.join(map(repr, _KEYS))}", name)
        options = cls(**given)
        if options.opt_level is not None:
            require_level(options.opt_level)
        require(options.dtype in (None, *SIXTEEN_BITS), "dtype", "torch.bfloat16 or torch.float16", options.dtype)
        require(isinstance(options.repair, bool), "repair", "True or False", options.repair)
        require_budget(options.memory_budget)
        require_fp8(options.fp8)
        return options

    @property
    def overrides(self) -> bool:
        return self.opt_level is not None or self.dtype is not None or bool(self.fp8)

    def current_dtype(self, device_type: str) -> torch.dtype:
        """The type of the operands of a matrix op that is called now."""
        if is_autocast_narrow(device_type):
            dtype = self.dtype or torch.get_autocast_dtype(device_type)
        elif self.overrides and not (torch.is_autocast_enabled(device_type) or is_within_autocast()):
            dtype = self.dtype or torch.bfloat16
        else:
            return torch.float32
        return torch.float32 if self.opt_level == "O0" else dtype

    def region(
        self, function: Callable[..., Any], in_pytorch: Callable[..., Any], dtype: torch.dtype, key: str
    ) -> SharedRegion:
        limits: dict[str, Any] = {"memory_budget": self.memory_budget, "saved_share": self.saved_share}
        if dtype == torch.float32:
            return SharedRegion(Region(function, in_pytorch, "O0", **limits))
        level = self.opt_level or "O2"
        return SharedRegion(
            Region(function, in_pytorch, level, dtype, repair=self.repair, key=key, fp8=self.fp8, **limits)
        )


# The options of the compiled call that is running.
current_options = ContextVar[Options | None]("options", default=None)
