"""Compiles the modules that Dynamo passes over when Python calls them: `torch.nn`'s own, and scripted ones.

Python calls a module wherever Dynamo has given up on its caller, as it does for a graph break within a loop.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ampc import _torch_private
from ampc._dynamo import scripted
from ampc._dynamo.options import current_options

_Call = Callable[..., Any]
_kinds = WeakIdKeyDictionary()
_numbers = itertools.count()


def forget() -> None:
    _caller.cache_clear()


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


@functools.cache
def _caller(*_: Hashable) -> _Call:
    """A new function for Dynamo to compile, for each key.

    Dynamo allows only a few graphs for each code object, and tracks dynamic sizes by the code's name.
    """
    code = _call_forward.__code__.replace(co_name=f"call_forward_{next(_numbers)}")
    return types.FunctionType(code, globals())


def _structure(module: nn.Module) -> Hashable:
    parts = list(module.modules())
    settings = [[x for x in vars(part).values() if type(x) in (int, float, str, tuple)] for part in parts]
    return *map(type, parts), repr(settings), *(parameter.shape for parameter in module.parameters())


def _kind(module: nn.Module) -> Hashable:
    """A key that is equal for modules that can share graphs.

    It is None if Dynamo compiles the module without help, or if the module has no matrix op.
    """
    if module not in _kinds:
        is_pytorchs = getattr(type(module).forward, "__module__", "").startswith("torch.nn.modules.")
        is_served = isinstance(module, nn.RNNBase | nn.Embedding | nn.EmbeddingBag)
        parameters = list(module.parameters()) if is_pytorchs and not is_served else []
        if any(map(nn.parameter.is_lazy, parameters)):
            return None
        _kinds[module] = _structure(module) if any(parameter.dim() > 1 for parameter in parameters) else None
    kind: Hashable = _kinds[module]
    return kind


@_torch_private.dynamo.hidden_from_dynamo
def _caller_for(module: nn.Module, args: tuple[Any, ...]) -> _Call:
    operands = ((x.dim(), x.dtype, x.requires_grad) for x in args if isinstance(x, Tensor))
    return _caller(_kind(module), module.training, torch.is_grad_enabled(), *operands)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _caller_for(module, args)(module, *args, **kwargs)


def _call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the module with only its `forward` compiled.

    A hook that breaks the graph, such as FSDP's, would otherwise leave `forward` to Python too.
    """
    vars(module)["forward"] = forward = types.MethodType(_forward, module)
    try:
        return _torch_private.modules.call_module(module, *args, **kwargs)
    finally:
        if vars(module).get("forward") is forward:
            del vars(module)["forward"]


@_torch_private.dynamo.hidden_from_dynamo
def _call_of(module: nn.Module) -> _Call | None:
    if (options := current_options.get()) is None:
        return None
    has_hooks = _torch_private.modules.has_hooks(module)
    if isinstance(module, torch.jit.ScriptModule):
        # A subclass may have a `forward` in plain Python.
        is_scripted = isinstance(getattr(module, "forward", None), torch.ScriptMethod)
        return functools.partial(scripted.call, options, module) if is_scripted and not has_hooks else None
    if _kind(module) is None or "forward" in vars(module):
        return None
    return functools.partial(_call_with_hooks if has_hooks else _forward, module)


class _Interceptor:
    """A descriptor for the attribute in which `Module.compile` stores its function.

    It has no `__set__`, so a module that was itself compiled keeps its own function.
    """

    def __get__(self, module: nn.Module | None, _: type | None = None) -> _Call | None:
        if torch.compiler.is_dynamo_compiling() or module is None or not _torch_private.dynamo.is_dynamo_watching():
            return None
        call: _Call | None = _call_of(module)
        return call


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    for function in (_Interceptor.__get__, _forward, _call_with_hooks):
        _torch_private.dynamo.set_skipped(function.__code__, True)
    with _torch_private.modules.default_module_call(_Interceptor()):
        yield
