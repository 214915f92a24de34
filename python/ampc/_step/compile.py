"""`compile_step`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._capture.sites import module_types
from ampc._distributed import fsdp
from ampc._distributed.replica import unwrap
from ampc._errors import error_at_user_line
from ampc._model import optim
from ampc._settings import LossScale, Settings
from ampc._step.loop import Loop
from ampc._step.step import Step

_T = TypeVar("_T")


def _listed(given: _T | Sequence[_T], what: str) -> list[_T]:
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if len({*map(id, items)}) < len(items):
        raise error_at_user_line(f"the same {what} is in the list twice")
    return items


def compile_step(
    loss_fn: Callable[..., Any],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    opt_level: str = "O2",
    dtype: torch.dtype = torch.bfloat16,
    loss_scale: LossScale | float | Literal["dynamic"] | None = None,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
    precision: Mapping[str, torch.dtype] | None = None,
    repair: bool = True,
    fullgraph: bool = False,
    keep_gradients: bool = False,
    memory_budget: float | None = None,
    shard: bool = False,
    fp8: bool | int = False,
    process_group: "dist.ProcessGroup | None" = None,
) -> Step:
    """Turns an fp32 model, its loss and its optimizer into one mixed-precision training step.

    `loss_fn` runs in every call, and its tensor work is compiled. The step updates the model's and the optimizer's
    own tensors.

    Args:
        loss_fn: Called as `loss_fn(model, *batch)`. Returns the loss, or `(loss, extras)`.
        model: A module with float32 or 16-bit parameters, on the CPU or on one CUDA device.
        optimizer: Any optimizer, or a list of them. Its update is compiled if its `step` is tensor arithmetic.
        opt_level: "O0" is all fp32. "O1" gives matrix ops 16-bit operands. "O2" also stores activations in 16 bits.
            "O3" keeps the weights themselves to 16 bits.
        dtype: `torch.bfloat16` or `torch.float16`.
        loss_scale: "dynamic", a `LossScale`, or a fixed number. By default it is dynamic for float16, and else off.
        max_grad_norm: Clips the norm of the whole gradient, in unscaled units.
        accumulate: Every n-th call updates, with the mean gradient.
        scheduler: A learning rate scheduler, or a list of them. Each advances after each update that is applied.
        precision: Globs of module names whose matrix ops stay in fp32, as in `{"head": torch.float32}`. The step's
            `dtype` keeps them out of FP8, and `torch.float8_e4m3fn` puts them in it.
        repair: Whether an op that fails only because of 16 bits is widened.
        fullgraph: Whether what cannot be compiled as one program is an error. Otherwise it runs in pieces.
        keep_gradients: Whether an updating call leaves the unscaled, unclipped gradient in `.grad`, until the next.
        memory_budget: The bytes for activations and gradients. The step recomputes what it must to fit.
        shard: Whether the ranks split the optimizer's state and the gradients. They are all ranks, unless given.
        fp8: Whether large products take 8-bit operands where a probe finds that safe. A number is their least size.
        process_group: The ranks to average gradients over. All call `compile_step` together, and take the first
            one's weights. A `DistributedDataParallel` model brings its own group.
    """
    optimizers, schedulers = (
        _listed(optimizer, "optimizer"),
        [] if scheduler is None else _listed(scheduler, "scheduler"),
    )
    are_optimizers = optimizers and all(isinstance(each, Optimizer) for each in optimizers)
    if not callable(loss_fn) or not isinstance(model, nn.Module) or not are_optimizers:
        raise error_at_user_line(
            "compile_step takes a loss function, a torch.nn.Module and an optimizer or a list of them, in that order"
        )
    for each in schedulers:
        optim.check_scheduler(each, optimizers)
    switches = repair, fullgraph, keep_gradients
    settings = Settings(
        opt_level, dtype, loss_scale, max_grad_norm, accumulate, precision or {}, *switches, memory_budget, shard, fp8
    )
    if fullgraph and (reason := optim.refusal(optimizers)):
        raise error_at_user_line(reason)
    for evaluator in filter(optim.needs_closure, optimizers):
        subject = f"{type(evaluator).__name__} evaluates the loss several times for one update, so it cannot"
        if accumulate > 1:
            raise error_at_user_line(f"{subject} accumulate. Add up the micro-batches' losses within the loss function")
        if any(x.dtype in SIXTEEN_BITS for group in evaluator.param_groups for x in group["params"]):
            raise error_at_user_line(f"{subject} keep master weights for 16-bit parameters. Call model.float()")
        if len(optimizers) > 1:
            raise error_at_user_line(f"{subject} share a step with another optimizer. Give each a step of its own")
    loss_fn, model, replica = unwrap(loss_fn, model, process_group, shard)
    if fullgraph and replica and replica.fsdp:
        raise error_at_user_line(f"{fsdp.REASON}, so the step cannot be one program")
    module_types(model, settings.precision)
    return Step(Loop(loss_fn, model, optimizers, schedulers, settings, replica))
