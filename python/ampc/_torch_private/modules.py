"""Modules, and the functions behind the recurrent ones."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

BatchNorm = _BatchNorm
# The attribute that holds a module's submodules, as it stands in the paths that Dynamo spells.
SUBMODULE_TABLE = "_modules"
# A module's own submodules, parameters and buffers, as three tables by name.
module_members: Callable[[nn.Module], tuple[dict[str, Any], ...]] = attrgetter("_modules", "_parameters", "_buffers")


def global_module_hooks() -> list[dict[int, Any]]:
    """The tables of hooks that run around the call of any module."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def check_norm_input(norm: BatchNorm, x: Tensor) -> None:
    norm._check_input_dim(x)


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` was given, if this is what it returned."""
    return getattr(module, "_orig_mod", module)


# A module's `__call__` goes to this method, which runs its hooks and its `forward`.
CALL = "_call_impl"
# With this, `DataParallel` makes a shallow copy of each module.
REPLICATE = "_replicate_for_data_parallel"


call_module: Callable[..., Any] = nn.Module._call_impl


def has_hooks(module: nn.Module) -> bool:
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(own) or any(global_module_hooks())


@contextlib.contextmanager
def default_module_call(descriptor: Any) -> Iterator[None]:
    """A module that is not compiled itself calls what the descriptor gives in its place, unless that is None."""
    before = vars(nn.Module)["_compiled_call_impl"]
    nn.Module._compiled_call_impl = descriptor
    try:
        yield
    finally:
        nn.Module._compiled_call_impl = before


def running_data_parallel() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return DistributedDataParallel._active_ddp_module


def has_communication_hooks(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._comm_hooks)


# What `torch.nn`'s recurrent modules call: `lstm`, `gru` and so on.
NATIVE_FUNCTIONS: Any = torch._VF
pad_packed: Callable[..., tuple[Tensor, Tensor]] = NATIVE_FUNCTIONS._pad_packed_sequence
pack_padded: Callable[..., tuple[Tensor, Tensor]] = NATIVE_FUNCTIONS._pack_padded_sequence


@contextlib.contextmanager
def native_functions_replaced(callers: Sequence[ModuleType], replacement: object) -> Iterator[None]:
    """Makes those modules of PyTorch use `replacement` for `NATIVE_FUNCTIONS`, in every thread."""
    before = [vars(caller)["_VF"] for caller in callers]
    try:
        for caller in callers:
            vars(caller)["_VF"] = replacement
        yield
    finally:
        for caller, functions in zip(callers, before, strict=True):
            vars(caller)["_VF"] = functions
