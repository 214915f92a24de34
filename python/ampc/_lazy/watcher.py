"""Watches the Python of a custom autograd Function with a profiler, which hears of each call before it is made."""

import builtins
import contextlib
import dis
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampc._switches import WITHOUT_COLLECTOR

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder

_TORCH = Path(torch.__file__).parent
_OPS = "nn/functional nn/grad nn/_reduction nn/modules/utils functional _tensor _jit_internal overrides _VF"
_MODES = (
    "autograd/grad_mode autograd/function amp/autocast_mode cuda/amp/autocast_mode utils/_contextlib _functorch/utils"
)
# Their code only computes, or sets a mode and puts it back.
_TRUSTED = (
    *(f"{_TORCH}/{name}.py" for name in f"{_OPS} {_MODES}".split()),
    f"{Path(__file__).parents[1]}/",
    *(str(module.__file__) for module in (contextlib, functools, inspect)),
)
_PURE = "len min max sum abs round pow divmod any all sorted iter isinstance issubclass callable getattr hasattr id"
_PURE_BUILTINS = {getattr(builtins, name) for name in _PURE.split()}
_IMMUTABLE = (tuple, str, int, float, frozenset)
_READING_METHODS = {"get", "items", "keys", "values", "index", "count", "copy"}
_OP_MODULES = {"torch", *(f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special"))}
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")

# Is given each function's frame as it begins, and each builtin that code calls, apart from trusted code.
Judge = Callable[[Any], None]


def is_pure(builtin: Any) -> bool:
    """Whether it has no effect, or else is a call of PyTorch that the recorder will see."""
    owner, name = builtin.__self__, builtin.__name__
    if owner is None or isinstance(owner, ModuleType):
        is_query = builtin.__module__ == "torch._C" and name.lstrip("_").startswith(("is_", "get_"))
        return builtin in _PURE_BUILTINS or owner is math or builtin.__module__ in _OP_MODULES or is_query
    if isinstance(owner, type):
        return issubclass(owner, torch.autograd.Function) or builtin.__module__ in _OP_MODULES
    return isinstance(owner, (Tensor, *_IMMUTABLE)) or (isinstance(owner, dict | list) and name in _READING_METHODS)


def may_take_memory(builtin: Any) -> bool:
    """Whether it may be an extension's, which needs real tensors."""
    owner = builtin.__self__
    module = builtin.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
    is_pythons = module.partition(".")[0] in sys.stdlib_module_names and type(owner).__name__ != "PyCapsule"
    return not is_pythons and not is_pure(builtin)


@functools.lru_cache(1024)
def stores_outside(code: CodeType) -> bool:
    """Whether it assigns to an attribute, a global or a variable of an outer function."""
    return any(
        each.opname in _STORES or (each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def can_watch() -> bool:
    """A profiler that is written in C could not be put back."""
    return (other := sys.getprofile()) is None or callable(other)


@contextlib.contextmanager
def watching(recorder: "Recorder", judge: Judge) -> Iterator[None]:
    """If `judge` raises an error, the call that it was given is not made."""

    def note(frame: FrameType, event: str, builtin: Any) -> None:
        if recorder.is_suspended or event not in ("call", "c_call") or frame.f_code.co_filename.startswith(_TRUSTED):
            return
        judge(frame if event == "call" else builtin)

    # A `backward` may apply another Function, whose `forward` its own stricter judge goes on watching.
    if not can_watch() or getattr(sys.getprofile(), "__code__", None) is note.__code__:
        yield
        return
    other = sys.getprofile()
    with WITHOUT_COLLECTOR:
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(other)
