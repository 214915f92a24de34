"""Splits the optimizers' state among the ranks, for `shard=True`. See docs/distributed.md.

Whatever is split is a DTensor, so that `torch.distributed.checkpoint` can save it and cut it anew.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampc._distributed.ranks import Ranks
from ampc._errors import Error, FallbackWarning, error_at_user_line, user_line
from ampc._model import optim
from ampc._model.inventory import Inventory
from ampc._native.runtime import dense_copy, is_dense
from ampc._torch_private.distributed import is_dtensor, local_of
from ampc._update.cache import Rules

GATHER_FIRST = (
    "Save and load with torch.distributed.checkpoint, or call step.gather() on all ranks before you save or export"
)


@functools.cache
def _split_dim(shape: Sequence[int], ranks: int) -> int | None:
    """The first of which every rank gets a part, as in lib/Transforms/Update/Shards.h."""
    return next((dim for dim, size in enumerate(shape) if (ranks - 1) * -(size // -ranks) < size), None)


def _why_whole(inventory: Inventory, index: int, rules: Rules, trained: frozenset[str]) -> str | None:
    optimizer = inventory.optimizers[index]
    if optim.is_built_in(optimizer):
        return None
    try:
        rule = rules.rule_of(inventory, index, trained)
    except Error as error:
        return str(error)
    return None if rule.is_elementwise else f"the update of {type(optimizer).__name__} is not elementwise"


class Shards:
    def __init__(self, ranks: Ranks, inventory: Inventory) -> None:
        self.ranks, self._rules, self._meshes = ranks, Rules(), dict[str, Any]()
        # The optimizers whose state stays whole, by their positions.
        self._whole: list[int] = []
        for index in range(len(inventory.optimizers)):
            if reason := _why_whole(inventory, index, self._rules, frozenset(inventory.trained)):
                self._whole.append(index)
                text = f"{reason}. So every rank keeps all of that optimizer's state"
                warnings.warn_explicit(text, FallbackWarning, *user_line())
        self._optimizers = [each for index, each in enumerate(inventory.optimizers) if index not in self._whole]

    def pipeline_options(self, inventory: Inventory) -> str:
        counts = [len(optimizer.param_groups) for optimizer in inventory.optimizers]
        return " shard=true" + "".join(f" unsharded={optim.group_name(sum(counts[:index]))}" for index in self._whole)

    def splits(self, optimizer: Optimizer) -> bool:
        return any(each is optimizer for each in self._optimizers)

    def part_of(self, whole: Tensor) -> Tensor:
        """A view of this rank's part."""
        dim = _split_dim(whole.shape, self.ranks.size)
        return whole if dim is None else whole.chunk(self.ranks.size, dim)[self.ranks.rank]

    def _mesh(self, device: torch.device) -> Any:
        if device.type not in self._meshes:
            self._meshes[device.type] = torch.distributed.device_mesh.DeviceMesh.from_group(
                self.ranks.group, device.type
            )
        return self._meshes[device.type]

    def joined(self, part: Tensor, shape: torch.Size) -> Tensor:
        """The tensor of that shape of which this rank holds `part`."""
        from torch.distributed.tensor import DTensor, Shard

        if (dim := _split_dim(shape, self.ranks.size)) is None:
            return part
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(part, self._mesh(part.device), [Shard(dim)], shape=shape, stride=strides)

    def _own_part(self, tensor: Any) -> Tensor:
        """Of a DTensor that was loaded, or lies on another device."""
        mesh, dim = tensor.device_mesh, _split_dim(tensor.shape, self.ranks.size)
        if mesh.size() != self.ranks.size or list(mesh.get_coordinate() or ()) != [self.ranks.rank]:
            raise error_at_user_line(
                f"rank {self.ranks.rank} of {self.ranks.size} was given another rank's part of the optimizer's state. "
                + GATHER_FIRST
            )
        if not tensor.placements[0].is_shard(dim):
            raise error_at_user_line("the optimizer's state is split in another way than this step's. Load it whole")
        return local_of(tensor)

    def split(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Gives the tensor itself if it is as the step needs it, and else a copy. It involves no other rank."""
        if is_dtensor(tensor):
            if tensor.device_mesh is self._mesh(device) and is_dense(local_of(tensor)):  # type: ignore[attr-defined]
                return tensor
            part = self._own_part(tensor)
        elif _split_dim(tensor.shape, self.ranks.size) is None:
            return tensor
        else:
            part = self.part_of(tensor.detach())
        return self.joined(dense_copy(part, part.dtype, device), tensor.shape)

    def _tables(self, inventory: Inventory, extras: Sequence[dict[str, Tensor]]) -> Iterator[tuple[Any, Any]]:
        """Each table and key under which a tensor is to be split. `extras` are keyed by the parameters' names."""
        for optimizer in self._optimizers:
            for state in optimizer.state.values():
                yield from ((state, key) for key, value in state.items() if isinstance(value, Tensor) and value.ndim)
        for table in extras:
            owners = ((name, inventory.optimizer_of.get(id(inventory.tensors[name]))) for name in table)
            yield from ((table, name) for name, owner in owners if owner is not None and self.splits(owner))

    def split_state(self, inventory: Inventory, *extras: dict[str, Tensor]) -> bool:
        """Returns whether anything has changed."""
        has_changed = False
        for table, key in list(self._tables(inventory, extras)):
            old, table[key] = table[key], self.split(table[key], inventory.device)
            has_changed |= table[key] is not old
        return has_changed

    def start_state(self, inventory: Inventory) -> None:
        """A distributed checkpoint loads only into tensors that exist."""
        for optimizer, group in optim.groups_of(self._optimizers):
            for parameter in (x for x in group["params"] if id(x) in inventory.by_identity and x.requires_grad):
                if not optimizer.state.get(parameter) and (keys := optim.keys_that_start_at_zero(optimizer, group)):
                    optimizer.state[parameter] = {
                        key: self.zeros(() if key == "step" else parameter.shape, torch.float32, inventory.device)
                        for key in keys
                    }

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        part = self.part_of(torch.empty(shape, device="meta"))
        return self.joined(torch.zeros(part.shape, dtype=dtype, device=device), torch.Size(shape))

    def gather_state(self, inventory: Inventory, keeps: bool, *extras: dict[str, Tensor]) -> None:
        """The whole tensors lie in the host's memory, since the device may have no room for them."""
        for table, key in list(self._tables(inventory, extras)):
            whole = self.ranks.whole(table[key])
            if keeps and is_dtensor(table[key]):
                table[key] = whole.cpu()

    def require_elementwise(self, inventory: Inventory, trained: frozenset[str]) -> None:
        for index in range(len(inventory.optimizers)):
            if index not in self._whole and (reason := _why_whole(inventory, index, self._rules, trained)):
                raise error_at_user_line(
                    f"{reason}, but the ranks have split its state. Gather it, and make a new step"
                )

    @contextlib.contextmanager
    def holding_parts(
        self, optimizer: Optimizer, parameters: Mapping[str, Tensor], masters: dict[str, Tensor]
    ) -> Iterator[None]:
        """Meanwhile each of those parameters is this rank's part, as are its gradient, its state and its master."""
        wholes = {name: (x.data, x.grad) for name, x in parameters.items() if self.part_of(x.data).shape != x.shape}

        def places(name: str) -> list[tuple[Any, str]]:
            state = optimizer.state.get(parameters[name], {})
            moments = [(state, key) for key, x in state.items() if isinstance(x, Tensor) and x.ndim]
            return moments + [(masters, name)] * (name in masters)

        parts = {}
        try:
            for name, (weight, gradient) in wholes.items():
                assert gradient is not None
                parameters[name].grad = None
                parameters[name].data = self.part_of(weight).clone(memory_format=torch.contiguous_format)
                parameters[name].grad = self.part_of(gradient.to_dense()).contiguous()
                for table, key in places(name):
                    table[key] = local_of(table[key])
            yield
        finally:
            for name, (weight, gradient) in wholes.items():
                parts[name], parameters[name].grad = parameters[name].data, None
                for table, key in places(name):
                    if table[key].shape == parts[name].shape:
                        table[key] = self.joined(table[key], weight.shape)
                parameters[name].data, parameters[name].grad = weight, gradient
        for name, (weight, _) in wholes.items():
            weight.copy_(self.ranks.whole(self.joined(parts.pop(name), weight.shape)))


@contextlib.contextmanager
def as_one_transaction(inventory: Inventory, masters: dict[str, Tensor]) -> Iterator[None]:
    """Surrounds an update in PyTorch, and takes it back if a rank is lost before its weights have arrived."""
    states = [optimizer.state for optimizer in inventory.optimizers]
    tables: list[dict[Any, Any]] = [
        masters,
        *(group for _, group in inventory.groups),
        *states,
        *(x for each in states for x in each.values()),
    ]
    contents = [dict(table) for table in tables]
    held = (x for table in contents for x in table.values() if isinstance(x, Tensor))
    tensors = [local_of(x).data for x in (*inventory.trained.values(), *held)]
    before = [x.clone() for x in tensors]
    try:
        yield
    except Error:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)
        raise
