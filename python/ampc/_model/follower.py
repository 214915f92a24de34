"""Keeps a step's inventory and session in line with a model that the user may change at any time."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampc import _torch_private
from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._capture.sites import Sites
from ampc._distributed import fsdp
from ampc._distributed.ranks import Ranks
from ampc._distributed.shards import GATHER_FIRST, Shards
from ampc._errors import error_at_user_line
from ampc._lazy.catalog import Catalog
from ampc._lazy.recorder import Recorder
from ampc._model import masters, optim
from ampc._model.inventory import Inventory
from ampc._settings import Settings
from ampc._step.session import Session
from ampc._step.window import Window
from ampc._torch_private.distributed import is_dtensor


def _inventory(model: nn.Module, optimizers: Sequence[Optimizer], assigned: Collection[str] = ()) -> Inventory:
    inventory = Inventory(model, optimizers, assigned)
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in inventory.modules):
        raise error_at_user_line(
            "a part of the model is a DistributedDataParallel. Wrap all of it, or none and pass process_group"
        )
    if not inventory.trained:
        raise error_at_user_line("the optimizer has no parameter that requires a gradient")
    for optimizer in optimizers:
        masters.prepare(optimizer)
    return inventory


class Follower:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        settings: Settings,
        watches_weights: bool,
        sharding: Ranks | None = None,
    ) -> None:
        """`is_touched` needs `watches_weights`. The ranks of `sharding` split the state."""
        self._settings, self._watches_weights = settings, watches_weights
        self.inventory, self.window = _inventory(model, optimizers), Window()
        self.sites = self._new_sites()
        self.shards = Shards(sharding, self.inventory) if sharding else None
        self.session = Session(self.inventory.device, {}, settings.initial_scale, self.shards)
        self._start_state()
        self._marks: object = None

    def _start_state(self) -> None:
        if self.shards:
            self.shards.start_state(self.inventory)
            self.session.split_state(self.inventory)

    def _new_sites(self) -> Sites:
        return Sites(self.inventory.model, self._settings.precision, self.inventory.device.type, Recorder.call.__code__)

    def catalog(self, inventory: Inventory, is_trial: bool = False) -> Catalog:
        return inventory.catalog(self.sites, any(map(optim.takes_sparse_gradients, inventory.optimizers)), is_trial)

    def gradient_so_far(self, parameter: Tensor) -> Tensor | None:
        """What `.grad` would hold in an eager loop, which has divided the window's earlier losses by `accumulate`."""
        name = self.inventory.names().get(id(parameter))
        if name not in self.window.trained:
            return None
        total = self.session.sums[name]
        return (self.shards.ranks.whole(total) if self.shards else total) / self._settings.accumulate

    def all_masters(self) -> dict[str, Tensor]:
        """With zeros for those that no update has made yet."""
        found = dict(self.session.masters)
        for name, x in self.inventory.grouped.items():
            if x.dtype in SIXTEEN_BITS and x.requires_grad and name not in found:
                owner = self.inventory.optimizer_of[id(x)]
                found[name] = (
                    torch.zeros_like(x, dtype=torch.float32) if is_dtensor(x) else self.session.zeros(owner, x.shape)
                )
        return found

    def distributed(self, loaded: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint's sums or masters, each split as this step splits it."""
        found = {}
        for name, tensor in loaded.items():
            parameter = self.inventory.tensors[name]
            owner = self.inventory.optimizer_of.get(id(parameter))
            if self.shards and owner and self.shards.splits(owner):
                found[name] = self.shards.split(tensor, self.inventory.device)
            elif is_dtensor(parameter):
                found[name] = fsdp.sharded_like(parameter, tensor)
            elif is_dtensor(tensor):
                raise error_at_user_line(
                    f"cannot load this state: it has only one rank's part of {name}. {GATHER_FIRST}"
                )
            else:
                found[name] = tensor
        return found

    def _carried_sums(self, inventory: Inventory) -> Mapping[str, Tensor]:
        """Those with which the window goes on after the model has changed its shapes or its device."""
        sums = {name: self.session.sums[name] for name in self.window.trained & inventory.tensors.keys()}
        if any(total.shape != inventory.tensors[name].shape for name, total in sums.items()):
            raise error_at_user_line("a parameter changed its shape within an accumulation window. Call flush() first")
        return {name: total.to(inventory.device) for name, total in sums.items()}

    def _carried_masters(self, inventory: Inventory) -> dict[str, Tensor]:
        narrow = {name: x for name, x in inventory.tensors.items() if x.dtype in SIXTEEN_BITS}
        held = self.session.masters.items()
        return {name: x.to(narrow[name].device) for name, x in held if name in narrow and x.shape == narrow[name].shape}

    def follow(self, assigned: Collection[str] = ()) -> None:
        """Takes stock again if the model or the optimizer has changed, or if more buffers are being assigned."""
        old = self.inventory
        if old.assigned.issuperset(assigned) and old.is_current():
            return
        inventory = _inventory(old.model, old.optimizers, old.assigned.union(assigned))
        sums, weights = self._carried_sums(inventory), self._carried_masters(inventory)
        if not self.session.fits(inventory):
            self.session = Session(
                inventory.device, self.session.controls.read_all(), self._settings.initial_scale, self.shards
            )
        self.session.forget_bindings()
        self.session.masters = weights
        self.session.sums, self.inventory, origins = dict(sums), inventory, self.sites.origins
        self.sites = self._new_sites()
        self.sites.origins = origins
        self._start_state()

    def _take_marks(self) -> object:
        return self.session.changes, _torch_private.tensors.versions_of(list(self.inventory.trained.values()))

    def is_touched(self) -> bool:
        """Whether the user is known to have changed a weight or a moment since `note_untouched`."""
        return self._take_marks() != self._marks

    def note_untouched(self) -> None:
        """At the end of a call. What changes from here on is the user's doing."""
        self.window.backups.mark(self.inventory.buffers)
        if self._watches_weights:
            self._marks = self._take_marks()

    def zero_grad(self) -> None:
        for parameter in self.inventory.grouped.values():
            if parameter.grad is not None:
                parameter.grad = None

    @contextlib.contextmanager
    def setting_grads_aside(self) -> Iterator[None]:
        """Surrounds a trial, whose backward pass must neither add to the kept gradients nor drop them."""
        kept = [(parameter, parameter.grad) for parameter in self.inventory.grouped.values()]
        self.zero_grad()
        try:
            yield
        finally:
            for parameter, gradient in kept:
                parameter.grad = gradient

    def require_weights_fit_f16(self) -> None:
        for name, tensor in self.inventory.trained.items():
            if (tensor.detach().half().isinf() & tensor.isfinite()).any():
                raise error_at_user_line(f"{name} is beyond float16, in which O3 keeps weights. Use O2 or bfloat16")
