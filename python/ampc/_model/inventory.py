"""The tensors of a model and its optimizer, under the names that they have in the IR."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ampc._capture.ir import text
from ampc._capture.sites import Sites
from ampc._lazy.catalog import Catalog
from ampc._lazy.exposure import MOST_BYTES_COPIED
from ampc._lazy.holders import Search, needs_search
from ampc._lazy.meta import meta_of
from ampc._model import optim
from ampc._model.masters import update_dtype
from ampc._model.overlap import overlapping_pairs, storage_of
from ampc._torch_private.autograd import gradient_hooks
from ampc._torch_private.distributed import is_dtensor
from ampc._torch_private.modules import module_members

# A colon marks the compiler's names, and a bracket those of parameter groups.
ESCAPES = str.maketrans({"%": "%25", ":": "%3A", "[": "%5B"})
_members = methodcaller("values")
_tensor_marks = attrgetter("shape", "dtype", "requires_grad")
# The models whose tensors have been searched for NumPy's arrays.
_SEARCHED: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True, eq=False)
class State:
    name: str
    tensor: Tensor
    is_parameter: bool
    # The index of the group that trains it, if any does. One rule serves a traced optimizer, under its first group.
    group: int | None = None

    def declaration(self) -> str:
        trainer = "" if self.group is None else f" trained_by {text.symbol(optim.group_name(self.group))}"
        return (
            f"amp.state {'parameter' if self.is_parameter else 'buffer'} {text.symbol(self.name)}{trainer}"
            f" : {text.tensor_type(tuple(self.tensor.shape), self.tensor.dtype)}"
        )


@dataclass(frozen=True, eq=False)
class Buffer:
    """A name in a module's table of buffers, which a forward pass may give another tensor."""

    name: str
    table: Any
    key: str

    @property
    def tensor(self) -> Tensor | None:
        found: Tensor | None = self.table[self.key] if self.key in self.table else None  # noqa: SIM401
        return found


def _refusal_to_train(state: State, device: torch.device) -> str | None:
    """Why a compiled update cannot train the parameter, if so."""
    tensor, subject = state.tensor, f"the parameter {state.name}"
    if is_dtensor(tensor):
        return f"{subject} is a DTensor"
    if update_dtype(tensor) != torch.float32 or tensor.layout != torch.strided:
        return f"{subject} is {tensor.dtype if tensor.layout == torch.strided else tensor.layout}"
    if tensor.device != device:
        return f"{subject} is on {tensor.device}, but others are on {device}"
    return f"{subject} has a gradient hook" if any(gradient_hooks(tensor)) else None


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = tensor.layout == torch.strided and not tensor.is_meta and not is_lazy(tensor)
    return is_ordinary and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


class Inventory:
    """Holds while `is_current()`. Its *states* are the tensors that a compiled step uses where they lie.

    A step takes the others as inputs: those that share memory, that are of other types, that need a gradient but are
    in no group, and the buffers named in `assigned`, whose tensors the forward pass replaces.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        assigned: Collection[str] = (),
        gives_gradients: bool = True,
    ) -> None:
        """Unless it `gives_gradients` to parameters that are in no group, those are states too."""
        self._gives_gradients = gives_gradients
        self.model, self.optimizers, self.assigned = model, tuple(optimizers), frozenset(assigned)
        named = dict(model.named_modules())
        self.modules = list(named.values())
        self.sync_norms = [module for module in self.modules if isinstance(module, nn.SyncBatchNorm)]
        self.buffers = [
            Buffer(f"{path}.{key}".lstrip(".").translate(ESCAPES), table, key)
            for path, module in named.items()
            for table in module_members(module)[2:]
            for key in table.keys()  # noqa: SIM118
        ]
        self._assigned = [buffer for buffer in self.buffers if buffer.name in self.assigned]
        found = self._find_tensors()
        self.tensors = {state.name: state.tensor for state in found}
        self.trained = {state.name: state.tensor for state in found if state.group is not None}
        # By a parameter's identity.
        self.optimizer_of = grouped = {id(x): optimizer for optimizer, group in self.groups for x in group["params"]}
        # Those of the optimizers. One that is frozen now may have had a gradient earlier in the window.
        self.grouped = {name: tensor for name, tensor in self.tensors.items() if id(tensor) in grouped}
        # The model's parameters that some other optimizer may train.
        self.others = {s.name: s.tensor for s in found if s.group is None and s.tensor.requires_grad}
        placed = [*self.trained.values(), *(state.tensor for state in found)]
        self.device = placed[0].device if placed else torch.device("cpu")
        # Why no compiled step can update these parameters, if so.
        refusals = [_refusal_to_train(state, self.device) for state in found if state.group is not None]
        if len(grouped) < sum(len(group["params"]) for _, group in self.groups):
            refusals.append("a parameter is in the optimizers' groups more than once")
        self.refusal, self.is_aliased = next(filter(None, refusals), None), False
        # Those of lazy modules. Their first call gives them shapes.
        self._uninitialized = [state.tensor for state in found if is_lazy(state.tensor)]
        self.states = self._choose_states(found)
        self.by_identity = {id(state.tensor): state for state in self.states.values()}
        self.metas = {identity: meta_of(state.tensor) for identity, state in self.by_identity.items()}
        self.storages = {storage_of(state.tensor) for state in self.states.values()}
        self._exposable = {storage_of(s.tensor): s.tensor for s in self.states.values() if s.tensor.is_cpu}
        self._is_new = True
        self._names = {id(state.tensor): state.name for state in found if state.name not in self.assigned}
        self._tensors = [s.tensor for s in found if s.name not in self.assigned and _is_plain(s.tensor)]
        # Equal signatures can share programs. A string, since its hash is computed only once.
        described = [
            (state.name, state.tensor.shape, state.tensor.dtype, state.group) for state in self.states.values()
        ]
        built_in = [*map(optim.is_built_in, self.optimizers)]
        self.signature = repr((described, built_in, [optim.structure(*each) for each in self.groups]))
        changing = {id(buffer.table) for buffer in self._assigned}
        self._tables = [
            table for module in self.modules for table in module_members(module) if id(table) not in changing
        ]
        self._settled = [b for b in self.buffers if id(b.table) in changing and b.name not in self.assigned]
        self._fingerprint, self._quick_fingerprint = self._take_fingerprint(), self._take_quick_fingerprint()

    @property
    def groups(self) -> list[tuple[Optimizer, optim.Group]]:
        return optim.groups_of(self.optimizers)

    def _find_tensors(self) -> list[State]:
        names = {id(tensor): name.translate(ESCAPES) for name, tensor in self.model.named_parameters()}
        found = {id(tensor): State(names[id(tensor)], tensor, True) for tensor in self.model.parameters()}
        for buffer in self.buffers:
            if (tensor := buffer.tensor) is not None:
                found.setdefault(id(tensor), State(buffer.name, tensor, False))
        first_groups: dict[int, int] = {}
        for index, (optimizer, group) in enumerate(self.groups):
            trainer = index if optim.is_built_in(optimizer) else first_groups.setdefault(id(optimizer), index)
            for position, tensor in enumerate(group["params"]):
                name = names.get(id(tensor), f"{optim.group_name(index)}[{position}]")
                found[id(tensor)] = State(name, tensor, True, trainer if tensor.requires_grad else None)
        return list(found.values())

    def _is_bindable(self, state: State) -> bool:
        tensor = state.tensor
        is_own = state.name not in self.assigned and not (self._gives_gradients and state.name in self.others)
        fits = tensor.dtype in text.ELEMENTS and tensor.device == self.device
        return is_own and fits and _is_plain(tensor) and tensor.numel() > 0

    def _choose_states(self, found: list[State]) -> dict[str, State]:
        states = {state.name: state for state in found if self._is_bindable(state)}
        for names in list(overlapping_pairs({name: state.tensor for name, state in states.items()})):
            if all(name in self.trained for name in names):
                self.is_aliased, self.refusal = (
                    True,
                    f"the trained parameters {' and '.join(sorted(names))} share memory",
                )
            for name in names:
                if name not in self.trained:
                    states.pop(name, None)
        return states

    def names(self) -> dict[int, str]:
        """Those of the tensors as they are now, by identity."""
        if not self._assigned:
            return self._names
        return self._names | {id(buffer.tensor): buffer.name for buffer in self._assigned}

    def _replacements(self) -> set[int]:
        """The storages that a loop may take from NumPy anew for each call. To copy them is quicker than to search."""
        norms = (module for module in self.modules if "track_running_stats" in vars(module))
        statistics = {id(tensor) for norm in norms for tensor in norm.buffers(recurse=False)}
        new = {at: x for at, x in self._exposable.items() if needs_search(x) and id(x) not in statistics}
        return set(new) if sum(x.untyped_storage().nbytes() for x in new.values()) <= MOST_BYTES_COPIED else set()

    def _exposed(self) -> set[int]:
        """The addresses of the storages that a NumPy array may share."""
        assumed, search = self._replacements() if self._is_new and self.model in _SEARCHED else set(), Search()
        if self._is_new and any(map(needs_search, self._exposable.values())):
            _SEARCHED.add(self.model)
        self._is_new = False
        return {at for at, tensor in self._exposable.items() if at in assumed or search.may_find_array(tensor)}

    def catalog(self, sites: Sites, keeps_sparse: bool = False, is_trial: bool = False) -> Catalog:
        """The program of a trial must hold the whole call, and so takes every tensor as it is."""
        names, metas, exposed = self.names(), self.metas, () if is_trial else self._exposed()
        if exposed:
            metas = {
                key: meta for key, meta in metas.items() if storage_of(self.by_identity[key].tensor) not in exposed
            }
        steady = names.keys() if is_trial else ()
        return Catalog(self.device, sites, names, metas, self.storages, exposed, steady, keeps_sparse, self.buffers)

    def holds_a_trained_parameter(self) -> bool:
        return not {*map(id, self.model.parameters())}.isdisjoint(map(id, self.trained.values()))

    def _take_fingerprint(self) -> tuple[list[Any], ...]:
        """It runs in every call, so its loops are those of C."""
        return (
            list(map(id, chain.from_iterable(map(_members, self._tables)))),
            [id(buffer.tensor) for buffer in self._settled],
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(Tensor.stride, self._tensors)),
            list(map(_tensor_marks, self._tensors)),
            list(map(any, map(gradient_hooks, self.trained.values()))),
        )

    def _take_quick_fingerprint(self) -> list[Any]:
        marks: list[Any] = [*map(is_lazy, self._uninitialized), *map(optim.is_built_in, self.optimizers)]
        for optimizer, group in self.groups:
            marks += optim.structure(optimizer, group)
            marks += map(id, group["params"])
        return marks

    def has_same_groups(self) -> bool:
        """Whether the optimizers are as they were, and no lazy module has begun. A recorder would notice neither."""
        return self._take_quick_fingerprint() == self._quick_fingerprint

    def is_current(self) -> bool:
        """Whether no module, tensor or update rule has changed."""
        return self._take_fingerprint() == self._fingerprint and self.has_same_groups()
