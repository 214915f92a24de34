"""What makes a compiled step one replica of a data-parallel run. See docs/distributed.md."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ampc import _torch_private
from ampc._capture.parallel import replacing_forward
from ampc._distributed.fsdp import ShardedModel, process_group_of
from ampc._distributed.ranks import Comparison, Ranks
from ampc._errors import error_at_user_line
from ampc._model import optim
from ampc._model.inventory import Inventory
from ampc._model.masters import update_dtype
from ampc._settings import Settings, require
from ampc._step.controls import SEED
from ampc._torch_private.distributed import is_dtensor

LossFunction = Callable[..., Any]


@dataclass(frozen=True)
class Replica:
    ranks: Ranks
    shares_buffers: bool = True
    bucket_bytes: int | None = None
    # Whether the ranks split the optimizer's state, as `shard=True` asks, and whether FSDP splits the model too.
    is_sharded: bool = False
    fsdp: ShardedModel | None = None

    @property
    def splits_sums(self) -> bool:
        return self.is_sharded or self.fsdp is not None

    def pipeline_options(self) -> str:
        buckets = "" if self.bucket_bytes is None else f" bucket-bytes={self.bucket_bytes}"
        return f" ranks={self.ranks.size} rank={self.ranks.rank}{buckets}"

    def join(self, inventory: Inventory, settings: Settings, controls: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Takes the first rank's weights and buffers. Returns the controls with its seed."""
        trained = (tensor for _, group in inventory.groups for tensor in group["params"])
        model = inventory.model
        held = {id(x): x for x in (*model.parameters(), *trained, *(model.buffers() if self.shares_buffers else ()))}
        shared = [
            x for x in held.values() if x.device == inventory.device and x.layout == torch.strided and not is_dtensor(x)
        ]
        self.ranks.require_same(
            {
                "have different models": [(tensor.shape, tensor.dtype) for tensor in shared],
                "gave compile_step different options": (settings, self.bucket_bytes, self.shares_buffers),
            },
            inventory.device,
        )
        for tensor in shared:
            self.ranks.copy_from_first([tensor])
        seed = self.ranks.gather(int(controls[SEED]), inventory.device)[0]
        return {**controls, SEED: controls[SEED].new_tensor(seed)}

    def compare(
        self,
        path: object,
        progress: object,
        inventory: Inventory,
        is_touched: bool,
        fits: bool,
        gathers: bool,
        probes: bool,
    ) -> Comparison:
        facts = {
            "do not gather together. All must call step.gather(), and step.state_dict() between two updates": gathers,
            "differ in whether their batches fit the memory budget": fits,
            "are at different points of training. Load the same checkpoint on every rank": progress,
            "have different learning rates, or other settings of the optimizer. Give a scheduler the same "
            "metric on every rank": [
                (optim.structure(*each), optim.hyperparameters(*each)) for each in inventory.groups
            ],
        }
        meaning = "hold different weights or optimizer state. Load or change them alike on every rank"
        return Comparison(
            self.ranks, inventory.device, facts, lambda: {meaning: _checksum(inventory)}, is_touched, path, probes
        )

    def average(self, tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The mean gradient of each of those tensors that has one on any rank. It overwrites this rank's `own`."""
        # FSDP has averaged the gradients of what it shards.
        done = {name: own[name] for name, x in tensors.items() if is_dtensor(x) and name in own}
        tensors = {name: x for name, x in tensors.items() if not is_dtensor(x)}
        if not tensors:
            return done
        kinds = [0 if name not in own else 1 if own[name].is_sparse else 2 for name in tensors]
        device, sums = next(iter(tensors.values())).device, {}
        for name, kind in zip(tensors, self.ranks.maximum(torch.tensor(kinds, device=device)).tolist(), strict=True):
            if kind:
                gradient = own[name].to_dense() if name in own else torch.zeros_like(tensors[name])
                sums[name] = gradient.to(update_dtype(tensors[name])).contiguous(), kind
        for work in [self.ranks.start_sum(gradient) for gradient, _ in sums.values()]:
            self.ranks.finish(work)
        means = ((name, total.div_(self.ranks.size), kind) for name, (total, kind) in sums.items())
        return done | {name: mean.to_sparse(1) if kind == 1 else mean for name, mean, kind in means}


def _checksum(inventory: Inventory) -> int:
    trained = list(inventory.trained.values())
    moments = [moment for x in trained for moment in inventory.optimizer_of[id(x)].state.get(x, {}).values()]
    floats = [
        x
        for x in (*trained, *moments)
        if isinstance(x, Tensor) and not is_dtensor(x) and update_dtype(x) == torch.float32
    ]
    return sum(int(x.detach().view(torch.int32 if x.element_size() == 4 else torch.int16).sum()) for x in floats)


def _call_module(wrapper: DistributedDataParallel, *args: Any, **options: Any) -> Any:
    return wrapper.module(*args, **options)


def _through(wrapper: DistributedDataParallel, loss_fn: LossFunction) -> LossFunction:
    """The loss function still gets the wrapper, but its calls go straight to the module."""

    def call(_: nn.Module, *batch: Any) -> Any:
        with replacing_forward([wrapper], DistributedDataParallel, _call_module):
            return loss_fn(wrapper, *batch)

    return call


def _of_fsdp(model: nn.Module, group: Any) -> Replica | None:
    if any(map(_torch_private.distributed.is_legacy_fsdp_module, model.modules())):
        raise error_at_user_line(
            "FullyShardedDataParallel flattens the parameters, so a step cannot update them. Use fully_shard, of FSDP2"
        )
    if not any(map(_torch_private.distributed.is_fsdp_module, model.modules())):
        return None
    ranks = Ranks(process_group_of(model) if group is None else group)
    fsdp = ShardedModel(model, ranks)
    fsdp.reshard()
    return Replica(ranks, shares_buffers=False, fsdp=fsdp)


def unwrap(
    loss_fn: LossFunction, model: nn.Module, group: Any, shard: bool
) -> tuple[LossFunction, nn.Module, Replica | None]:
    """The loss function and the model of this process alone, and its replica if there is a process group."""
    if replica := _of_fsdp(model, group):
        return loss_fn, model, replica
    # What torch.compile returns holds the wrapper.
    if isinstance(inner := _torch_private.modules.without_compile_wrapper(model), DistributedDataParallel):
        model = inner
        require(group in (None, model.process_group), "process_group", "left out, or be the model's own", group)
        if _torch_private.modules.has_communication_hooks(model) or model.parameters_to_ignore:
            raise error_at_user_line(
                "a compiled step averages every gradient itself, "
                "so it cannot heed DistributedDataParallel's communication hooks or ignored parameters"
            )
        replica = Replica(Ranks(model.process_group), model.broadcast_buffers, max(model.bucket_bytes_cap, 1))
        loss_fn, model = _through(model, loss_fn), model.module
    elif group is not None:
        replica = Replica(Ranks(group))
    elif shard and dist.is_available() and dist.is_initialized():
        replica = Replica(Ranks(dist.group.WORLD))  # type: ignore[arg-type]
    else:
        return loss_fn, model, None
    return loss_fn, model, replace(replica, is_sharded=shard and replica.ranks.size > 1)
