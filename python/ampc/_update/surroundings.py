"""All that a step can reach beside its groups and its state: attributes, globals, closures and what those hold.

Before a function of the user's runs, whatever it can reach by the names in its code is noted. If that could have an
effect or an answer of its own, as `print` or `random`, the trace ends. If the step changes it, the change is undone and
the trace ends. Otherwise the notes are the rule's guards.
"""

import builtins
import contextlib
import dis
import enum
import functools
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    TracebackType,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampc._errors import is_users
from ampc._lazy.purity import codes_within
from ampc._switches import WITHOUT_COLLECTOR
from ampc._update.groups import kind_of
from ampc._update.refusal import Untraceable, refusal_for
from ampc._update.shims import shim_for

_MISSING = object()
_TORCH_OPTIM = f"{Path(torch.optim.__file__).parent}/"
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.memory_format)
_CONTAINERS = (list, set, deque, dict, OrderedDict, defaultdict)
_PURE_MODULES = {"torch", "math", "operator", "_operator", "functools", "_functools", "itertools", "collections"}
_PURE_MODULES |= {"typing", "contextlib", "copy", "abc"}
# `id` and `type` would tell a stand-in from the real thing.
_PURE_BUILTINS = (
    "abs all any bool callable complex dict divmod enumerate filter float frozenset getattr hasattr int isinstance "
    "iter len list map max min next object pow range repr reversed round set slice sorted str sum super tuple zip"
)
_PURE = {id(getattr(builtins, name)) for name in _PURE_BUILTINS.split()}
# Through these, a step would get round the notes, or have PyTorch make an effect.
_REFUSED_NAMES = {"__dict__", "__globals__", "data_ptr", "manual_seed", "seed", "set_rng_state", "save", "load"}
_IMPLICIT_NAMES = {"step", "__call__", "__getattr__", "__getitem__", "__iter__", "__contains__", "__wrapped__"}


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    return type(value) in _CONSTANTS or isinstance(value, enum.Enum | torch.finfo) or kind_of(value) is not None


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and is_constant(a) and is_constant(b) and a == b)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_pure(module: Any) -> bool:
    return str(module).partition(".")[0] in _PURE_MODULES


def _is_steps_own(error: BaseException, traceback: TracebackType | None) -> bool:
    """Whether real tensors and numbers would raise it too. The traceback begins at a frame of the step."""
    is_lookup = isinstance(error, LookupError | AttributeError) and not (traceback and traceback.tb_next)
    return is_lookup or isinstance(error, ZeroDivisionError | StopIteration | GeneratorExit)


def _table(owner: Any) -> Any:
    """A dict stands for a module's globals."""
    return owner if type(owner) is dict else vars(owner)


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
    elif value is _MISSING:
        del _table(owner)[name]
    else:
        _table(owner)[name] = value


class Surroundings:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        self._names, self._codes = set(_IMPLICIT_NAMES), set[CodeType]()
        # That of the user's functions which have been reached. Libraries that only PyTorch calls are not watched.
        self._watched: set[CodeType] = set()
        # By identity: all that has been reached, and of that the objects whose attributes are reached by name.
        self._seen: dict[int, Any] = {}
        self._namespaces: list[Any] = []
        self._bindings: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._containers: list[tuple[Any, Any, list[Any]]] = []
        self._cells: list[tuple[Any, str, Any]] = []
        # The globals that are replaced while a step runs, each with its shim and its own value.
        self._shims: dict[tuple[int, str], tuple[dict[str, Any], str, Any, Any]] = {}
        self._place: tuple[str, int] | None = None
        self._refusal: Untraceable | None = None

    def _refuse(self, reason: str) -> Untraceable:
        self._refusal = Untraceable(reason, self._place)
        return self._refusal

    def _note(self, owner: Any, name: str) -> None:
        if (id(owner), name) in self._bindings or (owner is self._optimizer and name in ("state", "param_groups")):
            return
        # The instance's `step` is a scheduler's wrapper, which the trace passes by.
        if owner is self._optimizer and name == "step":
            return
        shimmed = self._shims.get((id(_table(owner)), name))
        value = shimmed[3] if shimmed else _table(owner).get(name, _MISSING)
        self._bindings[id(owner), name] = owner, name, value
        if value is not _MISSING:
            self.admit(value, name)

    def _add_namespace(self, owner: Any) -> None:
        self._namespaces.append(owner)
        for name in sorted(self._names):
            self._note(owner, name)

    def _add_names(self, names: Iterable[str]) -> None:
        new = sorted(set(names) - self._names)
        self._names.update(new)
        for owner in list(self._namespaces) if new else ():
            for name in new:
                self._note(owner, name)

    def _admit_all(self, values: Iterable[Any], name: str) -> None:
        for value in values:
            self.admit(value, name)

    def _admit_function(self, function: FunctionType, name: str) -> None:
        if _is_pure(function.__globals__.get("__name__")):
            self.admit(getattr(function, "__wrapped__", None), name)
            return
        if not is_users(function.__code__.co_filename) and function.__module__ != "ampc.optimizers":
            raise self._refuse(f"calls {name}, which may have an effect")
        self._watched.update(codes_within(function.__code__))
        self._add_namespace(function)
        self._admit_all((function.__defaults__, function.__kwdefaults__), name)
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._cells.append((cell, variable, cell.cell_contents))
            self.admit(cell.cell_contents, variable)

    def _admit_class(self, kind: type, name: str) -> None:
        if issubclass(kind, BaseException) or (_is_pure(kind.__module__) and not issubclass(kind, Optimizer)):
            return
        if kind.__new__ is not object.__new__ and not issubclass(kind, tuple | Optimizer):
            raise self._refuse(f"uses {name}, which ampc cannot watch")
        self._add_namespace(kind)
        self._admit_all(kind.__bases__, name)

    def _admit_object(self, value: Any, name: str) -> None:
        kind = type(value)
        is_foreign = isinstance(value, Optimizer | nn.Module) or kind.__module__.startswith("torch.")
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        if is_foreign or has_slots or not hasattr(value, "__dict__"):
            raise self._refuse(f"uses {name}, of the type {kind.__name__}, which ampc cannot watch")
        if kind is not SimpleNamespace:
            self.admit(kind, name)
        self._add_namespace(value)

    def admit(self, value: Any, name: str) -> None:
        """Notes a value that the step can reach under that name."""
        if id(value) in self._seen or id(value) in _PURE or is_constant(value):
            return
        self._seen[id(value)] = value
        kind = type(value)
        if isinstance(value, Tensor):
            # The tracer refuses any other tensor when it is used.
            if id(value) in self._parameters:
                raise self._refuse(f"reaches a parameter through {name}, and not through its groups")
        elif kind in _CONTAINERS:
            self._containers.append((value, value.copy(), _items(value)))
            self._admit_all(_items(value), name)
        elif isinstance(value, tuple | frozenset):
            self._admit_all(value, name)
        elif kind is FunctionType:
            self._admit_function(value, name)
        elif kind is BuiltinFunctionType:
            if not _is_pure(value.__module__):
                raise self._refuse(f"calls {name}, which may have an effect")
        elif kind in (MethodType, staticmethod, classmethod):
            self._admit_all((getattr(value, "__self__", None), value.__func__), name)
        elif kind is property:
            self._admit_all((value.fget, value.fset), name)
        elif kind is functools.partial:
            self._admit_all((value.func, value.args, value.keywords), name)
        elif isinstance(value, type):
            self._admit_class(value, name)
        elif isinstance(value, ModuleType):
            if not _is_pure(value.__name__):
                self._add_namespace(value)
        elif kind.__module__ != "typing" and (kind.__module__, kind.__name__) != ("numpy", "ufunc"):
            self._admit_object(value, name)

    def _reading_by_name(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def read(owner: Any, name: str, *default: Any) -> Any:
            self._add_names([name])
            return function(owner, name, *default)

        return read

    def _shim(self, table: dict[str, Any], name: str) -> None:
        own = table.get(name, _MISSING)
        value = getattr(builtins, name, None) if own is _MISSING else own
        shim = self._reading_by_name(value) if value is getattr or value is hasattr else shim_for(value)
        if shim is not None:
            self._shims[id(table), name] = table, name, shim, own
            table[name] = shim

    def _enter(self, frame: FrameType, *_: object) -> Any:
        """Python calls this before each function."""
        self._note_code(frame)
        if frame.f_code not in self._watched:
            return None
        frame.f_trace_lines = False
        return self._note_error

    def _note_error(self, _: FrameType, event: str, raised: Any) -> Any:
        """An error that only stand-ins cause ends the trace even if the step catches it, as real tensors would not."""
        if event == "exception" and self._refusal is None and not _is_steps_own(raised[1], raised[2]):
            self._refusal = refusal_for(raised[1])
        return self._note_error

    def _note_code(self, frame: FrameType) -> None:
        code, table = frame.f_code, frame.f_globals
        if code in self._codes:
            return
        self._codes.add(code)
        if is_users(code.co_filename) and frame.f_back is not None and frame.f_back.f_code in self._watched:
            self._watched.update(codes_within(code))
        is_watched = code in self._watched
        if not is_watched and not code.co_filename.startswith(_TORCH_OPTIM):
            return
        self._place = (code.co_filename, code.co_firstlineno) if is_watched else None
        if is_watched and (refused := _REFUSED_NAMES.intersection(code.co_names)):
            raise self._refuse(f"uses {min(refused)}")
        self._add_names(code.co_names)
        for each in dis.get_instructions(code):
            name = each.argval
            if is_watched and each.opname == "IMPORT_NAME" and not _is_pure(name):
                raise self._refuse(f"imports {name or 'a module'}")
            if is_watched and each.opname.endswith("_GLOBAL"):
                self._note(table, name)
                if name not in table:
                    self.admit(getattr(builtins, name, None), name)
            if each.opname == "LOAD_GLOBAL":
                self._shim(table, name)

    def _undo_changes(self) -> list[str]:
        changed = []
        for owner, name, value in self._bindings.values():
            if not _is_same(_table(owner).get(name, _MISSING), value):
                _assign(owner, name, value)
                changed.append(name)
        for cell, name, value in self._cells:
            if not _is_same(cell.cell_contents, value):
                cell.cell_contents = value
                changed.append(name)
        for container, copy, items in self._containers:
            if not self._has_items(container, items):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(copy)
                changed.append(f"a {type(container).__name__} outside its state")
        return changed

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds one run of the step."""
        if not self._namespaces:
            self._add_namespace(self._optimizer)
            self.admit(type(self._optimizer), "its class")
        outer = sys.gettrace()
        for table, name, shim, _ in self._shims.values():
            table[name] = shim
        with WITHOUT_COLLECTOR:
            sys.settrace(self._enter)
            try:
                yield
            except Exception:
                if self._refusal is None:
                    raise
            finally:
                sys.settrace(outer)
                for table, name, _, own in self._shims.values():
                    _assign(table, name, own)
                changed = self._undo_changes()
        if changed or self._refusal:
            raise self._refusal or Untraceable(f"changes {changed[0]}")

    @staticmethod
    def _has_items(container: Any, items: list[Any]) -> bool:
        now = _items(container)
        return len(now) == len(items) and all(map(_is_same, now, items))

    def are_unchanged(self) -> bool:
        return (
            all(_is_same(_table(owner).get(name, _MISSING), value) for owner, name, value in self._bindings.values())
            and all(_is_same(cell.cell_contents, value) for cell, _, value in self._cells)
            and all(self._has_items(container, items) for container, _, items in self._containers)
        )
