"""`compile_forward`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ampc._capture.sites import module_types
from ampc._errors import error_at_user_line
from ampc._lazy.report import ShareReport
from ampc._region.forward import Forward
from ampc._settings import Settings


def compile_forward(
    model: nn.Module,
    function: Callable[..., Any] | None = None,
    *,
    opt_level: str = "O2",
    dtype: torch.dtype = torch.bfloat16,
    precision: Mapping[str, torch.dtype] | None = None,
    repair: bool = True,
    fp8: bool | int = False,
) -> Callable[..., Any]:
    """Compiles a model's forward pass in mixed precision, with no gradients, for evaluation.

    The result is called as the model is. Its Python runs in every call, and reads the model's own tensors.

    Args:
        model: A module with float32 parameters.
        function: Called as `function(model, *batch, **keywords)` in place of the model, say to add a metric.
        opt_level: As for `compile_step`. So are `dtype`, `precision`, `repair` and `fp8`.
    """
    if not isinstance(model, nn.Module) or not (function is None or callable(function)):
        raise error_at_user_line("compile_forward takes a torch.nn.Module, and then perhaps a function of it")
    settings = Settings(opt_level, dtype, None, None, 1, precision or {}, repair, fp8=fp8)
    module_types(model, settings.precision)
    forward = Forward(model, settings, ShareReport("the forward pass"))
    called = model if function is None else functools.partial(function, model)

    @torch.no_grad()
    def evaluate(*batch: Any, **keywords: Any) -> Any:
        return forward(called, batch, keywords)

    return evaluate
