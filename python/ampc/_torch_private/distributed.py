"""Collectives, DTensors and FSDP. Their modules are slow to import, and nothing can be sharded before they are."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn


def start_all_gather(group: "dist.ProcessGroup", wholes: list[Tensor], parts: list[Tensor]) -> "dist.Work":
    work: dist.Work = group.allgather_into_tensor_coalesced(wholes, parts)
    return work


def start_reduce_scatter(group: "dist.ProcessGroup", parts: list[Tensor], wholes: list[Tensor]) -> "dist.Work":
    work: dist.Work = group.reduce_scatter_tensor_coalesced(parts, wholes, dist.ReduceScatterOptions())
    return work


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def set_data(parameter: Tensor, value: Tensor) -> None:
    """Assigns to `.data`, which alone would leave a DTensor its old part."""
    parameter.data = value
    if is_dtensor(parameter):
        parameter._local_tensor, parameter._spec = value._local_tensor, value._spec  # type: ignore[attr-defined]


def is_fsdp_module(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_legacy_fsdp_module(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def end_fsdp_pass(module: Any) -> None:
    """Makes FSDP forget a pass that an error has ended, or that no backward pass has followed."""
    state = module._get_fsdp_state()
    state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
    state._modules_to_run_forward.clear()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    for each in state, *groups:
        each._training_state = type(each._training_state).IDLE


Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextlib.contextmanager
def wrapping_fsdp_hooks(module: Any, before: Wrap, after: Wrap) -> Iterator[None]:
    """Wraps FSDP's hooks around the module's `forward`, and around the methods that are registered with it."""
    state = module._get_fsdp_state()
    hooks = [
        (table, key, hook, wrap)
        for table, wrap in ((module._forward_pre_hooks, before), (module._forward_hooks, after))
        for key, hook in table.items()
        if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
    ]
    try:
        for table, key, hook, wrap in hooks:
            table[key] = wrap(hook)
        state._pre_forward, state._post_forward = before(state._pre_forward), after(state._post_forward)
        yield
    finally:
        for table, key, hook, _ in hooks:
            table[key] = hook
        for name in "_pre_forward", "_post_forward":
            vars(state).pop(name, None)
