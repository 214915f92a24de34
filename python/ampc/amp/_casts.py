"""Chooses by hand the precision of a function, such as a custom op that the compiler cannot see into."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ampc._errors import error_at_user_line
from ampc._region.forward import pinned
from ampc.amp._policy import NARROW, Policy, cast, tensors_in
from ampc.amp._state import STATE

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _with_operands(
    function: Callable[_P, _T], choose: Callable[[Policy, list[Tensor]], torch.dtype], sets_precision: bool
) -> Callable[_P, _T]:
    @functools.wraps(function)
    def call(*args: _P.args, **options: _P.kwargs) -> _T:
        policy, tensors = STATE.policy, tensors_in((args, options))
        if policy is None or policy.opt_level == "O0" or not tensors:
            return function(*args, **options)
        dtype = choose(policy, tensors)
        args, options = cast((args, options), dtype)
        if not sets_precision:
            return cast(function(*args, **options), torch.float32)
        with torch.autocast(tensors[0].device.type, policy.dtype) if dtype in NARROW else pinned():
            return cast(function(*args, **options), torch.float32)

    return call


def _widest(_: Policy, tensors: list[Tensor]) -> torch.dtype:
    found = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    return found[0] if found and all(dtype == found[0] for dtype in found) else torch.float32


def half_function(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """The function gets 16-bit tensors. Its results are widened to float32."""
    return _with_operands(function, lambda policy, _: policy.dtype, True)


def float_function(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """The function gets float32 tensors, and its matrix ops stay in float32, forward and backward."""
    return _with_operands(function, lambda *_: torch.float32, True)


def promote_function(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """The function gets tensors of one type, which is float32 if they differ."""
    return _with_operands(function, _widest, False)


def _register(decorator: Callable[[Any], Any], module: Any, name: str) -> None:
    if not callable(getattr(module, name, None)):
        raise error_at_user_line(f"{getattr(module, '__name__', type(module).__name__)} has no function named {name!r}")
    setattr(module, name, decorator(getattr(module, name)))


def register_half_function(module: Any, name: str) -> None:
    """Replaces `module.name` with its `half_function`."""
    _register(half_function, module, name)


def register_float_function(module: Any, name: str) -> None:
    """Replaces `module.name` with its `float_function`."""
    _register(float_function, module, name)


def register_promote_function(module: Any, name: str) -> None:
    """Replaces `module.name` with its `promote_function`."""
    _register(promote_function, module, name)


def disable_casts() -> AbstractContextManager[None]:
    """The matrix ops within this stay in float32, forward and backward."""
    return pinned()
