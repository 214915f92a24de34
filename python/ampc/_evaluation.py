"""`compile_forward`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ampc._capture.sites import pinned_modules
from ampc._errors import error_at_user_line
from ampc._marks import module_marks
from ampc._region import Region


class _Identities:
    """Equal while the model has the same modes, hooks, modules and tensors. It keeps those identities in use."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._held = modules, list(model.parameters()), list(model.buffers())
        self._marks = module_marks(modules), [(x.shape, x.dtype) for tensors in self._held[1:] for x in tensors]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identities) and self._marks == other._marks


def compile_forward(
    model: nn.Module,
    function: Callable[..., Any] | None = None,
    *,
    opt_level: str = "O2",
    dtype: torch.dtype = torch.bfloat16,
    precision: Mapping[str, torch.dtype] | None = None,
    repair: bool = True,
) -> Callable[..., Any]:
    """Compiles a model's forward pass in mixed precision, with no gradients, for evaluation.

    The result is called as the model is. It reads the model's own tensors in each call, and follows its mode.

    Args:
        model: A module with float32 parameters.
        function: Called as `function(model, *batch, **keywords)` in place of the model, say to add a metric.
        opt_level: As for `compile_step`. So are `dtype`, `precision` and `repair`.
    """
    if not isinstance(model, nn.Module) or not (function is None or callable(function)):
        raise error_at_user_line("compile_forward takes a torch.nn.Module, and then perhaps a function of it")

    def call(batch: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return model(*batch, **keywords) if function is None else function(model, *batch, **keywords)

    region = Region(call, opt_level, dtype, precision, model, repair=repair)
    pinned_modules(model, precision or {})

    def forward(*batch: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            return region(batch, keywords, state=_Identities(model))

    return forward
