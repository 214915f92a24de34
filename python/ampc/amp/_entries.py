"""Intercepts each entry point of a module: its call, and each of its methods.

The wrappers are attributes of the instance, so its class, its `state_dict` and all other modules stay as they are.
Copies and pickles leave them out.
"""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ampc._torch_private.hooks import is_exported_to_torchscript
from ampc._torch_private.modules import CALL, REPLICATE

# Handles an intercepted call, given the module, the name of its method, and the arguments.
Serve = Callable[[nn.Module, str, tuple[Any, ...], dict[str, Any]], Any]
_MODULE_CALL = nn.Module.__call__.__code__


class _Entry:
    """Wraps one method. It poses as that method, for code that reads its signature or scripts its source."""

    def __init__(self, serve: Serve, kind: type, name: str) -> None:
        self._serve, self._name, self.__wrapped__ = serve, name, getattr(kind, name)
        self.__doc__ = self.__wrapped__.__doc__

    __class__ = property(lambda _: FunctionType)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __call__(self, module: nn.Module, /, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return getattr(type(module), self._name)(module, *args, **options)
        caller = sys._getframe(1)
        if caller.f_code is _MODULE_CALL and (called := caller.f_locals["self"]) is not module:
            # Another module has taken over this one's `__dict__`.
            remove_entries(called)
            return called(*args, **options)
        return self._serve(module, self._name, args, options)


def _is_ours(value: object) -> bool:
    return type(value) is MethodType and type(value.__func__) is _Entry


@contextlib.contextmanager
def _without_entries(module: nn.Module) -> Iterator[None]:
    """Removes the wrappers while a module is copied or pickled.

    Many modules copy their `__dict__` themselves, so a `__getstate__` could not leave the wrappers out.
    """
    entries = remove_entries(module)
    try:
        yield
    finally:
        vars(module).update(entries)


def _reduce(module: nn.Module, _: str, args: tuple[Any, ...], __: object) -> Any:
    with _without_entries(module):
        return module.__reduce_ex__(*args)


def _copy(module: nn.Module, _: str, args: tuple[Any, ...], __: object) -> Any:
    with _without_entries(module):
        return copy.deepcopy(module, *args)


def _replicate(module: nn.Module, *_: object) -> nn.Module:
    replica: nn.Module = getattr(type(module), REPLICATE)(module)
    vars(replica).update({name: MethodType(x.__func__, replica) for name, x in vars(module).items() if _is_ours(x)})
    return replica


def _methods(kind: type) -> Iterator[str]:
    """The methods to intercept: `forward`, and those that the user's classes add.

    Generators and coroutines are left out, since they go on running after their call has returned.
    """
    names = {name for owner in kind.__mro__ if not owner.__module__.startswith("torch.") for name in vars(owner)}
    for name in ("forward", *sorted(names.difference(dir(nn.Module)))):
        method = inspect.getattr_static(kind, name)
        if type(method) is FunctionType and not name.startswith("__"):
            is_resumed = inspect.isgeneratorfunction(method) or inspect.iscoroutinefunction(method)
            yield from () if is_resumed else (name,)


def remove_entries(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module).pop(name) for name, value in list(vars(module).items()) if _is_ours(value)}


def has_entries(module: nn.Module) -> bool:
    return _is_ours(vars(module).get(CALL))


def add_entries(module: nn.Module, serve: Serve) -> None:
    remove_entries(module)
    kind, table = type(module), vars(module)
    entries = {CALL: _Entry(serve, kind, CALL), REPLICATE: _Entry(_replicate, kind, REPLICATE)}
    if not isinstance(module, torch.jit.ScriptModule):
        entries |= {name: _Entry(serve, kind, name) for name in _methods(kind) if name not in table}
    entries["__reduce_ex__"], entries["__deepcopy__"] = (_Entry(x, kind, "__reduce_ex__") for x in (_reduce, _copy))
    # `dir` would list such a method twice, and TorchScript would refuse to define it again.
    table.update({name: MethodType(x, module) for name, x in entries.items() if not is_exported_to_torchscript(x)})
