"""Trains 16-bit parameters through f32 master weights, where the user's own optimizer makes the update.

A master counts only where it rounds to its parameter. So it may start as zeros, and a write to the parameter holds.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._errors import error_at_user_line
from ampc._model import optim
from ampc._torch_private import optimizers as private
from ampc._torch_private.distributed import local_of, set_data

_PREPARED: WeakSet[Optimizer] = WeakSet()


def update_dtype(parameter: Tensor) -> torch.dtype:
    """The type of its gradient, and of the weight that an optimizer updates."""
    return torch.float32 if parameter.dtype in SIXTEEN_BITS else parameter.dtype


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return chain.from_iterable(group["params"] for group in optimizer.param_groups)


def _load_state_in_float32(optimizer: Optimizer) -> None:
    """`load_state_dict` would round each moment to the type of its parameter, so those bypass it."""
    withheld: dict[Tensor, dict[str, Tensor]] = {}

    def withhold(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        withheld.clear()
        states = dict(saved["state"])
        numbers = chain.from_iterable(group["params"] for group in saved["param_groups"])
        for number, parameter in zip(numbers, _parameters_of(optimizer), strict=False):
            if parameter.dtype in SIXTEEN_BITS and number in states:
                state = states[number]
                moments = {key: x for key, x in state.items() if isinstance(x, Tensor) and x.is_floating_point()}
                moments.pop("step", None)
                withheld[parameter], states[number] = moments, {key: state[key] for key in state.keys() - moments}
        return saved | {"state": states}

    def restore(optimizer: Optimizer) -> None:
        while withheld:
            parameter, moments = withheld.popitem()
            optimizer.state[parameter].update(
                {key: x.to(parameter.device, torch.float32).contiguous() for key, x in moments.items()}
            )

    optimizer.register_load_state_dict_pre_hook(withhold)
    optimizer.register_load_state_dict_post_hook(restore, prepend=True)


def _widen_state(optimizer: Optimizer) -> None:
    """PyTorch's `get_state_dict` starts the state with a step of its own, in each parameter's type."""
    for parameter in (x for x in _parameters_of(optimizer) if x.dtype in SIXTEEN_BITS and x.requires_grad):
        state = optimizer.state.get(parameter, {})
        moments = {key: x for key, x in state.items() if isinstance(x, Tensor) and x.dtype == parameter.dtype}
        state.update({key: x.float().contiguous() for key, x in moments.items()})


def prepare(optimizer: Optimizer) -> None:
    """Lets its 16-bit parameters have f32 gradients and moments."""
    narrow = [x for x in _parameters_of(optimizer) if x.dtype in SIXTEEN_BITS and x.requires_grad]
    for parameter in narrow:
        parameter.grad_dtype = None
    if not narrow or optimizer in _PREPARED:
        return
    held = (x for each in narrow if each.dtype == torch.float16 for x in optimizer.state.get(each, {}).values())
    if any(isinstance(x, Tensor) and x.dtype == torch.float16 for x in held):
        raise error_at_user_line(
            "the optimizer's state is in float16, which has lost its small numbers. Load it after compile_step"
        )
    _widen_state(optimizer)
    optimizer.register_state_dict_pre_hook(_widen_state)
    _load_state_in_float32(optimizer)
    _PREPARED.add(optimizer)


@contextlib.contextmanager
def holding_masters(trained: Mapping[str, Tensor], masters: dict[str, Tensor]) -> Iterator[None]:
    """Meanwhile each 16-bit parameter holds its master. Afterwards it is that, rounded."""
    parameters = {name: x for name, x in trained.items() if x.dtype in SIXTEEN_BITS}
    weights = {name: (x.data, local_of(x).data.clone()) for name, x in parameters.items()}
    for name, (weight, before) in weights.items():
        if name not in masters:
            masters[name] = torch.zeros_like(weight, dtype=torch.float32, memory_format=torch.contiguous_format)
        masters[name] = masters[name].to(weight.device)
        master = local_of(masters[name])
        torch.where(master.to(weight.dtype) == before, master, before, out=master)
    try:
        for name, parameter in parameters.items():
            set_data(parameter, masters[name])
            # A fused optimizer needs all of a parameter's tensors in one order.
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad = parameter.grad.contiguous()
        yield
    finally:
        for name, (weight, before) in weights.items():
            own, master = local_of(weight), local_of(masters[name])
            # An optimizer may have assigned to `.data`, or written to an alias of the weight that it took earlier.
            torch.where(own == before, local_of(parameters[name]).data, own, out=master)
            own.copy_(master)
            set_data(parameters[name], weight)


@contextlib.contextmanager
def updating(optimizer: Optimizer, holding: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Surrounds its `step`, whose own arithmetic then runs within `holding`. Its hooks and patches run outside."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as held:
        depth = 0

        # The step of a subclass may call that of its base, which runs the hooks again.
        def begin() -> None:
            nonlocal depth
            depth += 1
            if depth == 1:
                held.enter_context(holding())

        def end() -> None:
            nonlocal depth
            depth -= 1
            if not depth:
                held.close()

        if private.is_initialized(optimizer) and (private.step_hooks(optimizer) or optim.is_built_in(optimizer)):
            hooks.enter_context(private.innermost_step_hooks(optimizer, begin, end))
        else:
            begin()
        yield
