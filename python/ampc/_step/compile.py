"""`compile_step`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ampc._capture.sites import pinned_modules
from ampc._distributed.replica import unwrap
from ampc._errors import error_at_user_line
from ampc._model import optim
from ampc._settings import LossScale, Settings
from ampc._step.loop import Loop
from ampc._step.step import Step


def compile_step(
    loss_fn: Callable[..., Any],
    model: nn.Module,
    optimizer: Optimizer,
    *,
    opt_level: str = "O2",
    dtype: torch.dtype = torch.bfloat16,
    loss_scale: LossScale | float | Literal["dynamic"] | None = None,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    scheduler: LRScheduler | None = None,
    precision: Mapping[str, torch.dtype] | None = None,
    repair: bool = True,
    fullgraph: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
) -> Step:
    """Turns an fp32 model, its loss and its optimizer into one mixed-precision training step.

    `loss_fn` runs in every call, and its tensor work is compiled. The step updates the model's and the optimizer's
    own tensors.

    Args:
        loss_fn: Called as `loss_fn(model, *batch)`. Returns the loss, or `(loss, extras)`.
        model: A module with float32 parameters, on the CPU or on one CUDA device.
        optimizer: Any optimizer. The updates of `SGD`, `Adam`, `AdamW` and `RMSprop` are compiled.
        opt_level: "O0" is all fp32. "O1" gives matrix ops 16-bit operands. "O2" also stores activations in 16 bits.
            "O3" keeps the weights themselves to 16 bits.
        dtype: `torch.bfloat16` or `torch.float16`.
        loss_scale: "dynamic", a `LossScale`, or a fixed number. By default it is dynamic for float16, and else off.
        max_grad_norm: Clips the norm of the whole gradient, in unscaled units.
        accumulate: Every n-th call updates, with the mean gradient.
        scheduler: A learning rate scheduler, which advances after each update that is applied.
        precision: Globs of module names whose matrix ops stay in fp32, as in `{"head": torch.float32}`.
        repair: Whether an op that fails only because of 16 bits is widened.
        fullgraph: Whether what cannot be compiled as one program is an error. Otherwise it runs in pieces.
        process_group: The ranks to average gradients over. All call `compile_step` together, and take the first
            one's weights. A `DistributedDataParallel` model brings its own group.
    """
    if not callable(loss_fn) or not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise error_at_user_line(
            "compile_step takes a loss function, a torch.nn.Module and an optimizer, in that order"
        )
    if scheduler is not None:
        optim.check_scheduler(scheduler, optimizer)
    settings = Settings(opt_level, dtype, loss_scale, max_grad_norm, accumulate, precision or {}, repair, fullgraph)
    if fullgraph and (reason := optim.refusal(optimizer)):
        raise error_at_user_line(reason)
    if accumulate > 1 and optim.needs_closure(optimizer):
        raise error_at_user_line(
            f"{type(optimizer).__name__} evaluates the loss several times for one update, so it cannot accumulate. "
            "Add up the micro-batches' losses within the loss function"
        )
    loss_fn, model, replica = unwrap(loss_fn, model, process_group)
    pinned_modules(model, settings.precision)
    return Step(Loop(loss_fn, model, optimizer, scheduler, settings, replica))
