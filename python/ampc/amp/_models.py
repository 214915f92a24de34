"""Compiles a model in place, so that its class, attributes and `state_dict` stay as they are."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampc import _torch_private
from ampc._errors import error_at_user_line
from ampc._ranks import Ranks
from ampc.amp._casts import cast
from ampc.amp._policy import NARROW, Policy
from ampc.amp._state import State


def check_model(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.dtype in NARROW:
            raise error_at_user_line(
                f"the parameter {name} is {parameter.dtype}. Leave the model in float32: ampc makes the 16-bit copies"
            )


def compile_in_place(model: nn.Module, policy: Policy, state: State) -> None:
    if isinstance(model, DistributedDataParallel):
        model = model.module
    options: dict[str, Any] = {"opt_level": policy.opt_level, "dtype": policy.dtype, "repair": policy.repair}

    # Dynamo starts no graph in PyTorch's own code, such as that of a Sequential.
    call_model = _torch_private.uncompiled_caller(model)
    # It also limits the graphs of each code object, which other models should not use up.
    call_model.__code__ = call_model.__code__.replace()
    forward = torch.compile(call_model, backend="ampc", options=options)

    def call(*args: Any, **keywords: Any) -> Any:
        args, keywords = cast((args, keywords), torch.float32)
        wrapper = _torch_private.running_data_parallel()
        if state.ranks is None and wrapper is not None:
            state.ranks = Ranks(wrapper.process_group)
        with state.buffers.watching(model):
            return cast(forward(*args, **keywords), policy.output_dtype or torch.float32)

    _torch_private.replace_call(model, call)
