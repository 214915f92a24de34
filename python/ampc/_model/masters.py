"""Trains 16-bit parameters through f32 master weights, where the user's own optimizer makes the update.

A master counts only where it rounds to its parameter. So it may start as zeros, and a write to the parameter holds.
"""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._errors import error_at_user_line
from ampc._torch_private import optimizers as private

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


def prepare(optimizer: Optimizer) -> None:
    """Lets its 16-bit parameters have f32 gradients and moments."""
    narrow = [x for x in _parameters_of(optimizer) if x.dtype in SIXTEEN_BITS and x.requires_grad]
    for parameter in narrow:
        parameter.grad_dtype = None
    if not narrow or optimizer in _PREPARED:
        return
    for parameter in narrow:
        state = optimizer.state.get(parameter, {})
        moments = {key: x for key, x in state.items() if isinstance(x, Tensor) and x.dtype == parameter.dtype}
        if moments and parameter.dtype == torch.float16:
            raise error_at_user_line(
                "the optimizer's state is in float16, which has lost its small numbers. Load it after compile_step"
            )
        state.update({key: x.float().contiguous() for key, x in moments.items()})
    _load_state_in_float32(optimizer)
    _PREPARED.add(optimizer)


@contextlib.contextmanager
def _holding_masters(parameters: Mapping[str, Tensor], masters: dict[str, Tensor]) -> Iterator[None]:
    """Meanwhile each parameter holds its master. Afterwards it is that, rounded."""
    weights = {name: (x.data, x.data.clone()) for name, x in parameters.items()}
    for name, (weight, _) in weights.items():
        if name not in masters:
            masters[name] = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
        torch.where(masters[name].to(weight.dtype) == weight, masters[name], weight, out=masters[name])
    try:
        for name, parameter in parameters.items():
            parameter.data = masters[name]
            # A fused optimizer needs all of a parameter's tensors in one order.
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad = parameter.grad.contiguous()
        yield
    finally:
        for name, (weight, before) in weights.items():
            # An optimizer may have assigned to `.data`, or written to an alias of the weight that it took earlier.
            torch.where(weight == before, parameters[name].data, weight, out=masters[name])
            parameters[name].data = weight.copy_(masters[name])


@contextlib.contextmanager
def updating(optimizer: Optimizer, parameters: Mapping[str, Tensor], masters: dict[str, Tensor]) -> Iterator[None]:
    """Surrounds its `step`, which then updates the masters of those parameters. Its hooks see them in 16 bits."""
    own = {*map(id, _parameters_of(optimizer))}
    narrow = {name: x for name, x in parameters.items() if x.dtype in SIXTEEN_BITS and id(x) in own}
    narrow = {name: x for name, x in narrow.items() if x.grad is not None}
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as held:
        depth = 0

        # The step of a subclass may call that of its base, which runs the hooks again.
        def begin() -> None:
            nonlocal depth
            depth += 1
            if depth == 1:
                held.enter_context(_holding_masters(narrow, masters))

        def end() -> None:
            nonlocal depth
            depth -= 1
            if not depth:
                held.close()

        if narrow and private.is_initialized(optimizer) and private.step_hooks(optimizer):
            hooks.enter_context(private.innermost_step_hooks(optimizer, begin, end))
        else:
            begin()
        yield
