"""Reads the update rules, numbers and moments of a `torch.optim` optimizer."""

import ctypes
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, Optimizer, RMSprop
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ampc import _torch_private
from ampc._capture.ir import text
from ampc._errors import error_at_user_line
from ampc._native.runtime import Slot, dense_copy, is_dense
from ampc._torch_private.distributed import is_dtensor

Group = dict[str, Any]


@dataclass(frozen=True)
class _Rule:
    """An update that ampc compiles, and the keys of a group that PyTorch reads for it. Both ignore any other."""

    name: str
    # The class whose `step` implements it.
    owner: type[Optimizer]
    numbers: tuple[str, ...]
    # Numbers whose zero lets the rule do less, and switches.
    structure: tuple[str, ...]


_RULES = (
    _Rule("adam", Adam, ("lr", "eps"), ("weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")),
    _Rule("sgd", SGD, ("lr",), ("weight_decay", "momentum", "dampening", "nesterov", "maximize")),
    _Rule("rmsprop", RMSprop, ("lr", "alpha", "eps"), ("weight_decay", "momentum", "centered", "maximize")),
)
# The modules of PyTorch's own wrappers of `step`, which run hooks, turn gradients off and tell a scheduler.
_WRAPPING_MODULES = (Optimizer.__module__, LRScheduler.__module__)
_GUARDED = "_ampc_guarded"


def _find_rule(optimizer: Optimizer) -> _Rule | None:
    for rule in _RULES:
        if isinstance(optimizer, rule.owner):
            return rule
    return None


def _rule_of(optimizer: Optimizer) -> _Rule:
    rule = _find_rule(optimizer)
    if rule is None:
        raise TypeError(f"ampc has no update rule for {type(optimizer).__name__}")
    return rule


def mark_as_guard(guard: Callable[..., Any], guarded: Callable[..., Any] | None) -> None:
    """Lets `refusal` look through `guard` at the instance's earlier `step`, or with None at that of its class."""
    # `functools.wraps` copies the mark to any wrapper of the guard, so the mark says whose it is.
    vars(guard)[_GUARDED] = guard, guarded


def _unwrapped(step: Any, optimizer: Optimizer) -> Any:
    """`step` without PyTorch's wrappers and ampc's. Its globals tell, which `functools.wraps` leaves alone."""
    while True:
        if type(step) is MethodType and step.__self__ is optimizer:
            step = step.__func__
        if type(step) is not FunctionType:
            return step
        if step.__globals__.get("__name__") in _WRAPPING_MODULES and hasattr(step, "__wrapped__"):
            step = step.__wrapped__
        elif (mark := getattr(step, _GUARDED, None)) and mark[0] is step:
            step = mark[1] or type(optimizer).step
        else:
            return step


def is_built_in(optimizer: Optimizer) -> bool:
    """Whether the compiler has a rule of its own for the `step` of its class. Any other is traced."""
    rule, step = _find_rule(optimizer), _unwrapped(type(optimizer).step, optimizer)
    is_stock = rule and type(step) is FunctionType and step.__globals__.get("__name__") == rule.owner.__module__
    return bool(is_stock) and not _torch_private.optimizers.overrides_state_setup(optimizer)


def _refusal(optimizer: Optimizer) -> str | None:
    name = type(optimizer).__name__
    if not _torch_private.optimizers.is_initialized(optimizer):
        return f"{name} has no groups and state of its own"
    if _unwrapped(optimizer.step, optimizer) is not _unwrapped(type(optimizer).step, optimizer):
        return f"the step of this {name} has been patched"
    if isinstance(optimizer, LBFGS):
        return f"{name} evaluates the loss several times for one update"
    if _torch_private.optimizers.step_hooks(optimizer):
        return "the optimizer has a step hook"
    if _torch_private.optimizers.is_within_grad_scaler_step(optimizer):
        return "the optimizer is left to unscale a GradScaler's gradients"
    for group in (optimizer.defaults, *optimizer.param_groups):
        if group.get("differentiable"):
            return "the optimizer has differentiable=True"
    return None


def refusal(optimizers: Iterable[Optimizer]) -> str | None:
    """Why no compiled update can stand in for their `step`, if that shows without a trace. Every step asks."""
    return next(filter(None, map(_refusal, optimizers)), None)


def groups_of(optimizers: Iterable[Optimizer]) -> list[tuple[Optimizer, Group]]:
    """A group's index in this list gives its name."""
    return [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its step evaluates the loss itself, as that of LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def takes_sparse_gradients(optimizer: Optimizer) -> bool:
    """The compiled rules give the same update from a dense gradient, if they take a sparse one at all."""
    return _find_rule(optimizer) is None


def check_scheduler(scheduler: LRScheduler, optimizers: Iterable[Optimizer]) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise error_at_user_line("ReduceLROnPlateau needs a metric. Leave out scheduler= and step it yourself")
    if not any(getattr(scheduler, "optimizer", None) is optimizer for optimizer in optimizers):
        raise error_at_user_line("the scheduler must be a learning rate scheduler of this step's optimizer")


def group_name(index: int) -> str:
    return f"param_groups[{index}]"


def hyperparameters(optimizer: Optimizer, group: Group) -> dict[str, float]:
    """The numbers that the optimizer's rule uses. A zero that lets the rule do less is left out."""
    rule = _find_rule(optimizer)
    if rule is None:
        return {key: float(value) for key, value in group.items() if isinstance(value, int | float)}
    found = {key: float(group[key]) for key in rule.numbers}
    if group["weight_decay"]:
        found["weight_decay"] = float(group["weight_decay"])
    if rule.owner is Adam:
        found["beta1"], found["beta2"] = map(float, group["betas"])
    elif group["momentum"]:
        found["momentum"] = float(group["momentum"])
        if rule.owner is SGD and group["dampening"]:
            found["dampening"] = float(group["dampening"])
    return found


def structure(optimizer: Optimizer, group: Group) -> tuple[bool, ...]:
    """All that takes another program when it changes."""
    rule = _find_rule(optimizer)
    return () if rule is None else tuple([bool(group[key]) for key in rule.structure])


def check_hyperparameters(index: int, numbers: dict[str, float]) -> None:
    for name, number in numbers.items():
        rounded, is_beta = ctypes.c_float(number).value, name.startswith("beta")
        if not (0 <= rounded < 1 if is_beta else math.isfinite(rounded)):
            raise error_at_user_line(
                f"the optimizer's {group_name(index)} has {name} = {number}, "
                f"but it must be {'in [0, 1)' if is_beta else 'finite'} when rounded to float32"
            )


def check_groups(optimizers: Iterable[Optimizer]) -> None:
    for index, (optimizer, group) in enumerate(groups_of(optimizers)):
        if _find_rule(optimizer):
            check_hyperparameters(index, hyperparameters(optimizer, group))


def declaration(optimizer: Optimizer, index: int, group: Group) -> str:
    rule, numbers = _rule_of(optimizer), hyperparameters(optimizer, group)
    check_hyperparameters(index, numbers)
    is_set = {key: bool(group[key]) for key in rule.structure}
    algorithm = "adamw" if is_set.get("decoupled_weight_decay") else rule.name
    flags = {"nesterov": is_set.get("nesterov", False) and "momentum" in numbers}
    flags |= {flag: is_set.get(flag, False) for flag in ("amsgrad", "centered", "maximize")}
    return f"amp.optimizer {text.symbol(group_name(index))} {algorithm}{text.attributes(numbers | flags)}"


def keys_that_start_at_zero(optimizer: Optimizer, group: Group) -> list[str]:
    """A parameter's whole state, if its first update is the same from zeros as from none."""
    if not is_built_in(optimizer):
        return []
    if isinstance(optimizer, Adam):
        return ["step", "exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group["amsgrad"])
    momentum = ["momentum_buffer"] * bool(group["momentum"] and not group.get("dampening"))
    return (
        momentum if isinstance(optimizer, SGD) else ["step", "square_avg", *momentum] + ["grad_avg"] * group["centered"]
    )


def is_private_moment(optimizer: Optimizer, key: str) -> bool:
    """PyTorch's SGD has no step count, and tells its first step by the lack of a momentum buffer."""
    return key == "step" and isinstance(optimizer, SGD)


def drop_step_counts(optimizer: Optimizer) -> None:
    """Migrates the saved state of a dampened SGD, where a count of zero marked a buffer that was yet to be used."""
    for state in optimizer.state.values() if isinstance(optimizer, SGD) and is_built_in(optimizer) else ():
        if "momentum_buffer" in state and not state.pop("step", 1):
            del state["momentum_buffer"]


def moment(held: Any, slot: Slot, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """What the optimizer's state holds, or a copy of it that kernels can use. `shape` is that of the whole."""
    found = torch.as_tensor(held)
    if found.shape != shape:
        raise error_at_user_line(
            f"the optimizer's state {slot.name} has the shape {tuple(found.shape)}, but needs {shape}"
        )
    if is_dtensor(found):
        return found.to(slot.dtype)
    usable = found.dtype == slot.dtype and found.device == device and is_dense(found)
    return found if usable else dense_copy(found, slot.dtype, device)
