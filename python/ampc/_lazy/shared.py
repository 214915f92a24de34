"""Finds the objects that a custom Function's `backward` shares with other code, so that its changes can be undone.

A profiler hears of no `table[key] += 1`, `log += [x]` or `for x in iterator`. But code can only come by an object
through its context, its globals and its closure, and then through items and the attributes that it spells. So as each
function begins, those ways are followed. For `statistics()["calls"] += 1`, the function `statistics` names a global
dict, which is therefore copied before the write.
"""

import dis
import functools
import gc
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_LIBRARIES = {*sys.stdlib_module_names, "torch", "ampc"}
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_CONTAINERS = (list, dict, set, deque, np.ndarray)
# They hand calls or reads on to the objects that they refer to.
_WRAPPERS = (
    *(tuple, frozenset, staticmethod, classmethod, property, functools.partial),
    *(types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType),
)
# Written in C, but their calls are pure, or reach the profiler, or change only an object that has been found.
_HARMLESS_CALLABLES = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias),
    *(np.ufunc, operator.itemgetter, type(np.sum), type(functools.cache(abs))),
)
# Python reads these attributes without any code spelling them.
_IMPLICIT_NAMES = "__call__", "__getitem__", "__init__", "__wrapped__"
# A longer container, such as a growing log, is passed over unless the code has an instruction that could change it.
_LONG = 1024


class IrreversibleError(Exception):
    """The code could change an object in a way that is neither seen nor undone. This holds the object's type."""


class _Code(NamedTuple):
    # Its strings count as names too, since `getattr` takes them.
    names: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    nested: frozenset[CodeType]
    changes_items: bool


@functools.lru_cache(1024)
def _read(code: CodeType) -> _Code:
    instructions = list(dis.get_instructions(code))

    def arguments_of(opname: str) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if each.opname == opname)

    def changes_items(each: dis.Instruction) -> bool:
        is_augmented = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
        return is_augmented or each.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")

    names = frozenset({*code.co_names, *(x for x in code.co_consts if type(x) is str)})
    nested = frozenset(x for x in code.co_consts if type(x) is CodeType)
    loaded, imported = arguments_of("LOAD_GLOBAL"), arguments_of("IMPORT_NAME")
    return _Code(names, loaded, imported, nested, any(map(changes_items, instructions)))


def _is_librarys(module: object) -> bool:
    """Whether the module of that name has no state of the user's."""
    return str(module).partition(".")[0] in _LIBRARIES


def _is_in_c(kind: type, method: str) -> bool:
    found = next((vars(base)[method] for base in kind.__mro__ if method in vars(base)), None)
    return isinstance(found, types.WrapperDescriptorType)


def _copy(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.copy()
    return dict(container) if isinstance(container, dict) else list(container)


def _restore(container: Any, copy: Any) -> None:
    if isinstance(container, np.ndarray):
        if container.flags.writeable:
            container[...] = copy
    elif isinstance(container, dict):
        if [*map(id, container), *map(id, container.values())] != [*map(id, copy), *map(id, copy.values())]:
            container.clear()
            container.update(copy)
    elif [*map(id, container)] != [*map(id, copy)]:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(copy)


class SharedObjects:
    """Those of one run of one `backward`."""

    def __init__(self) -> None:
        self._names, self._nested, self._changes_items = set(_IMPLICIT_NAMES), set[CodeType](), False
        self._found: dict[int, Any] = {}
        # The tables of the attributes of those objects.
        self._tables: list[Mapping[str, Any]] = []
        # What matters only once some code changes items.
        self._deferred: list[Any] = []
        # By identity: containers with their earlier items, and the other lists that have grown with their lengths.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._lengths: dict[int, tuple[list[Any], int]] = {}

    def follow(self, values: Iterable[Any]) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if type(value) not in _SCALARS and id(value) not in self._found:
                self._found[id(value)] = value
                pending += self._within(value)

    def _attributes(self, table: Mapping[str, Any]) -> list[Any]:
        self._tables.append(table)
        if "__dict__" in self._names and type(table) is dict:
            self._copies.setdefault(id(table), (table, dict(table)))
        return [table[name] for name in self._names if name in table]

    def _within(self, value: Any) -> list[Any]:
        """The objects that the code could get from it."""
        kind = type(value)
        if issubclass(kind, ModuleType):
            return [] if _is_librarys(vars(value).get("__name__")) else self._attributes(vars(value))
        if issubclass(kind, type):
            return [] if _is_librarys(value.__module__) else [*self._attributes(vars(value)), *value.__bases__]
        if issubclass(kind, weakref.ref):
            return [value()]
        table = getattr(value, "__dict__", None)
        found = [kind, *(self._attributes(table) if isinstance(table, dict) else ())]
        if kind is FunctionType:
            return [*found, value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        if issubclass(kind, _WRAPPERS):
            return found + gc.get_referents(value)
        if issubclass(kind, (Tensor, np.generic, *_HARMLESS_CALLABLES)):
            return found
        if _is_in_c(kind, "__next__") or _is_in_c(kind, "__call__"):
            raise IrreversibleError(kind.__name__)
        if issubclass(kind, _CONTAINERS) or _is_in_c(kind, "__setitem__"):
            return found + self._items(value)
        return found + gc.get_referents(value) if table is None or hasattr(kind, "__slots__") else found

    def _items(self, container: Any) -> list[Any]:
        is_known, is_array = isinstance(container, _CONTAINERS), isinstance(container, np.ndarray)
        if not self._changes_items and (not is_known or (container.size if is_array else len(container)) > _LONG):
            self._deferred.append(container)
            return []
        if not is_known:
            raise IrreversibleError(type(container).__name__)
        copy = self._copies.setdefault(id(container), (container, _copy(container)))[1]
        items = () if is_array else [*copy, *copy.values()] if type(copy) is dict else copy
        return [] if _SCALARS.issuperset(map(type, items)) else list(items)

    def before_function(self, frame: FrameType) -> None:
        """Its arguments come from a caller, whose objects have been found."""
        code, table, found = _read(frame.f_code), frame.f_globals, list[Any]()
        is_librarys = _is_librarys(table.get("__name__"))
        self._nested |= code.nested
        # `nn.Module` looks its members up in `__dict__`, and changes nothing.
        if names := code.names - self._names - ({"__dict__"} if is_librarys else set()):
            tables, self._names = self._tables, self._names | names
            self._tables = []
            found += (value for each in tables for value in self._attributes(each))
        if code.changes_items and not self._changes_items:
            self._changes_items = True
            found += (item for container in self._deferred for item in self._items(container))
        if not is_librarys:
            found += map(table.get, code.globals)
            modules = {
                each for name in code.imports for each in (name, name.partition(".")[0], table.get("__package__"))
            }
            found += (sys.modules.get(name) for name in modules if name)
        # The variables of a function that has begun here are the run's own, or have been found.
        if frame.f_code not in self._nested:
            found += map(frame.f_locals.get, frame.f_code.co_freevars)
        self.follow(found)

    def before_append(self, grown: list[Any]) -> None:
        if id(grown) not in self._copies:
            self._lengths.setdefault(id(grown), (grown, len(grown)))

    def finish(self) -> None:
        """Keeps only what `undo` needs. The run's own objects would keep its tensors alive."""
        self._found, self._tables, self._deferred = {}, [], []
        self._lengths[0] = [], 0
        counts = {key: sys.getrefcount(entry[0]) for key, entry in self._lengths.items()}
        self._lengths = {key: entry for key, entry in self._lengths.items() if counts[key] > counts[0]}

    def undo(self) -> None:
        for container, copy in reversed(self._copies.values()):
            _restore(container, copy)
        for grown, length in self._lengths.values():
            del grown[length:]
