"""Forms of `min`, `max`, `float`, `int` and `math` that take traced scalars. For other arguments they are Python's."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ampc._update.scalars import Scalar


def _numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        numbers = [x.item() if isinstance(x, Tensor) else x for x in args]
        traced = [x for x in numbers if type(x) is Scalar]
        return traced[0].scalars.apply(function, *numbers) if traced and not options else function(*args, **options)

    return call


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    """The builtin would compare, and each comparison doubles the paths to trace."""

    def of_two(a: Any, b: Any) -> Any:
        is_traced = Scalar in (type(a), type(b)) and not isinstance(a, Tensor) and not isinstance(b, Tensor)
        return _numeric(function)(a, b) if is_traced else function(a, b)

    def call(*args: Any, **options: Any) -> Any:
        if options or not args:
            return function(*args, **options)
        items = list(args[0] if len(args) == 1 else args)
        return functools.reduce(of_two, items) if items else function(items)

    return call


def _conversion(kind: type) -> type:
    class Conversion(type):
        __call__ = staticmethod(_numeric(kind))

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

    return Conversion(kind.__name__, (kind,), {})


_MATH = {name: _numeric(value) if callable(value) else value for name, value in vars(math).items() if name[0] != "_"}
_BY_IDENTITY: dict[int, Any] = {
    **{id(getattr(math, name)): shim for name, shim in _MATH.items() if callable(shim)},
    **{id(function): _extreme(function) for function in (min, max)},
    **{id(kind): _conversion(kind) for kind in (float, int)},
    id(math): SimpleNamespace(**_MATH),
}


def shim_for(value: Any) -> Any:
    """None if it needs none."""
    return _BY_IDENTITY.get(id(value))
