"""Proves that a function's Python has no effects, and finds all that decides which calls of PyTorch it makes.

One run is watched with a profiler. The user's code in it may store only to local names, call only tensor ops and
pure builtins, and reach only the model, functions and values that cannot change. Anything else ends the proof.
"""

import builtins
import contextlib
import dis
import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, product
from operator import attrgetter
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampc import _torch_private
from ampc._lazy.functions import METADATA, name_of
from ampc._lazy.recorder import Recorder
from ampc._switches import WITHOUT_COLLECTOR

_TORCH = Path(torch.__file__).parent
_LAYERS = f"{_TORCH}/nn/modules/"
# The user's code may call any function in the first, and these in the layers. The others only serve those.
_OPS = tuple(f"{_TORCH}/{name}.py" for name in ("nn/functional", "functional", "_tensor", "_jit_internal"))
_LAYER_METHODS = {"_wrapped_call_impl", "forward", "__getattr__", "__iter__", "__len__", "__getitem__"}
_PLUMBING = (
    *(f"{_TORCH}/{name}" for name in ("overrides.py", "_VF.py", "nn/_reduction.py", "backends/")),
    f"{Path(__file__).parents[1]}/",
    contextlib.__file__,
)
_EFFECTS = ("STORE_", "DELETE_", "IMPORT_")
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_PURE_BUILTINS = {len, min, max, sum, abs, round}
# A profiler does not see a call of a type.
_PURE_TYPES = {bool, int, float, tuple, list, range, zip, enumerate, reversed, super, torch.dtype, torch.device}
_NAMESPACES = (torch, torch.functional, nn, F, math)
# These leave no trace on a tape, if they return the tensor itself.
_UNRECORDED = {*map(name_of, METADATA), "contiguous", "float", "to"}
# A tensor's place in autograd's graph is no part of its meta.
_UNGUARDED = {"grad", "grad_fn", "is_leaf", "retains_grad", "output_nr"}
_contents = attrgetter("cell_contents")


class NotProvenError(Exception):
    """The function may have an effect, or may read something that no guard would watch."""


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) in (tuple, torch.Size) else type(value) in _CONSTANTS


def codes_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from codes_within(constant) if type(constant) is CodeType else ()


class Guards:
    """While these hold, the function would make the same calls on the same batch."""

    def __init__(
        self, function: Callable[..., Any], modules: Sequence[nn.Module], names: set[str], layer_names: set[str]
    ) -> None:
        """`names` are all that the user's code spells, and `layer_names` all that PyTorch's layers do."""
        self._names, self._layer_names, self._seen = names | {"forward", "__call__"}, layer_names, {*map(id, modules)}
        self._tables = [vars(module) for module in modules]
        self._hooks = [*_torch_private.modules.global_module_hooks()]
        self._owners: list[Any] = []
        self._attributes: list[str] = []
        self._globals: list[dict[str, Any]] = []
        self._global_names: list[str] = []
        self._cells: list[CellType] = []
        # That of the user's functions which are guarded, and of the functions that those define.
        self.codes: set[CodeType] = set()
        for module in modules:
            self._admit_module(module)
        # `super` may reach any of the bases.
        for kind in {base for module in modules for base in type(module).__mro__[:-1]}:
            self._admit_attributes(kind)
            self.watch(kind, [name for name in layer_names if type(getattr(kind, name, None)) is FunctionType])
        self._admit(function)

    def _admit_module(self, module: nn.Module) -> None:
        members = {*map(id, _torch_private.modules.module_members(module))}

        def is_item(name: str) -> bool:
            """These containers keep what is no tensor under its index or key, which no code need spell."""
            return isinstance(module, nn.ParameterList | nn.ParameterDict) and not name.startswith("_")

        for name, value in vars(module).items():
            if isinstance(value, dict) and not value and id(value) not in members:
                self._hooks.append(value)
            elif name in self._names or is_item(name) or (name in self._layer_names and id(value) not in members):
                self._admit(value)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if not self._names.isdisjoint(vars(tensor)):
                raise NotProvenError

    def watch(self, owner: Any, names: Collection[str]) -> list[str]:
        """Guards those of the attributes that it has, and returns their names."""
        present = [name for name in names if inspect.getattr_static(owner, name, self) is not self]
        self._owners += [owner] * len(present)
        self._attributes += present
        return present

    def _admit_attributes(self, owner: Any) -> None:
        for name in self.watch(owner, self._names):
            self._admit(inspect.getattr_static(owner, name))

    def admit_global(self, table: dict[str, Any], name: str) -> None:
        self._globals.append(table)
        self._global_names.append(name)
        self._admit(table.get(name, getattr(builtins, name, None)))

    def _admit(self, value: Any) -> None:
        """A function may be reached, since a call of it is judged by itself."""
        if is_constant(value) or type(value) is BuiltinFunctionType or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if any(value is namespace for namespace in _NAMESPACES):
            self._admit_attributes(value)
        elif type(value) is FunctionType:
            if not value.__code__.co_filename.startswith((*_OPS, _LAYERS)):
                self._admit_function(value)
        elif type(value) is not type or value not in _PURE_TYPES:
            raise NotProvenError

    def _admit_function(self, function: FunctionType) -> None:
        if function.__kwdefaults__:
            raise NotProvenError
        self.codes.update(codes_within(function.__code__))
        self.watch(function, ["__code__", "__defaults__"])
        for name in self.watch(function, self._names & vars(function).keys()):
            self._admit(vars(function)[name])
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        # `super` uses the one that holds the class.
        closure = [cell for name, cell in cells if name != "__class__"]
        self._cells += closure
        for value in (*(function.__defaults__ or ()), *map(_contents, closure)):
            self._admit(value)

    def _read(self) -> Iterator[Any]:
        return chain(
            chain.from_iterable(self._tables),
            chain.from_iterable(map(dict.values, self._tables)),
            map(getattr, self._owners, self._attributes),
            map(dict.get, self._globals, self._global_names),
            map(_contents, self._cells),
        )

    def seal(self) -> None:
        # The values are kept, so that no other object can take their identities.
        self._values = list(self._read())
        self._identities = list(map(id, self._values))

    def hold(self) -> bool:
        try:
            return list(map(id, self._read())) == self._identities and not any(self._hooks)
        except (AttributeError, ValueError):  # An attribute or a variable has been deleted.
            return False


def _has_effects(code: CodeType) -> bool:
    """A handler of exceptions counts too, since it could test for a name that no guard knows."""
    opcodes = (each.opname for each in dis.get_instructions(code))
    return bool(code.co_exceptiontable) or any(name.startswith(_EFFECTS) and "FAST" not in name for name in opcodes)


class Witness:
    """Watches the Python that runs within it. The recorder's own work is passed over."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._has_failed = recorder, False
        # The user's functions that have run, with their globals, and the builtins that those have called.
        self._users: defaultdict[CodeType, dict[int, dict[str, Any]]] = defaultdict(dict)
        self._builtins: list[Any] = []
        self._layers: set[CodeType] = set()

    def __enter__(self) -> None:
        WITHOUT_COLLECTOR.__enter__()
        sys.setprofile(self._note)

    def __exit__(self, *_: object) -> None:
        if sys.getprofile() == self._note:
            sys.setprofile(None)
        WITHOUT_COLLECTOR.__exit__()

    def _admits(self, frame: FrameType) -> bool:
        code, file = frame.f_code, frame.f_code.co_filename
        is_called_by_user = frame.f_back is not None and frame.f_back.f_code in self._users
        if file.startswith(_LAYERS):
            self._layers.add(code)
            return not is_called_by_user or code.co_name in _LAYER_METHODS
        if file.startswith(_PLUMBING):
            return not is_called_by_user or code.co_name == "__torch_function__"
        if file not in _OPS:
            self._users[code][id(frame.f_globals)] = frame.f_globals
        return True

    def _admits_builtin(self, builtin: Any) -> bool:
        """It keeps no bound method, through which placeholders would stay alive and become outputs."""
        owner = builtin.__self__
        if isinstance(owner, Tensor):
            self._builtins.append(builtin.__name__)
        elif owner is not None and not isinstance(owner, ModuleType):
            return False
        elif owner is not math:
            self._builtins.append(builtin)
        return True

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._recorder.is_suspended or not self._recorder.is_calling:
            return
        if event == "c_call" and frame.f_code in self._users:
            is_admitted = self._admits_builtin(argument)
        else:
            is_admitted = event != "call" or self._admits(frame)
        if not is_admitted:
            self._has_failed = True
            sys.setprofile(None)

    def guards(self, function: Callable[..., Any], modules: Sequence[nn.Module]) -> Guards:
        """After the run, whose tape must be all that it has asked of PyTorch."""
        recorded = {node.function for node in self._recorder.tape.nodes}
        pure = {*recorded, *map(name_of, recorded), *_UNRECORDED, *_PURE_BUILTINS}
        names = {name for code in self._users for name in code.co_names}
        if self._has_failed or not pure.issuperset(self._builtins):
            raise NotProvenError
        if names & _UNGUARDED or any(map(_has_effects, self._users)):
            raise NotProvenError
        guards = Guards(function, modules, names, {name for code in self._layers for name in code.co_names})
        for code, tables in self._users.items():
            loaded = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
            for table, name in product(tables.values(), loaded):
                guards.admit_global(table, name)
        if not guards.codes.issuperset(self._users):
            raise NotProvenError
        ops = {name for code in self._layers if "forward" in code.co_name for name in code.co_names}
        for owner in (torch, F, Tensor):
            guards.watch(owner, ops | {*map(name_of, recorded)})
        guards.seal()
        return guards
