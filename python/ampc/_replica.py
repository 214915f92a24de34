"""What makes a compiled step one replica of a data-parallel run. See docs/distributed.md."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ampc._capture.parallel import replacing_forward
from ampc._errors import error_at_user_line
from ampc._inventory import Inventory
from ampc._ranks import Comparison, Ranks
from ampc._session import SEED
from ampc._settings import Settings, require

LossFunction = Callable[..., Any]


@dataclass(frozen=True)
class Replica:
    ranks: Ranks
    shares_buffers: bool = True
    bucket_bytes: int | None = None

    def pipeline_options(self) -> str:
        buckets = "" if self.bucket_bytes is None else f" bucket-bytes={self.bucket_bytes}"
        return f" ranks={self.ranks.size} rank={self.ranks.rank}{buckets}"

    def join(self, inventory: Inventory, settings: Settings, controls: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Takes the first rank's weights and buffers. Returns the controls with its seed."""
        shared = [state for state in inventory.states.values() if state.is_parameter or self.shares_buffers]
        self.ranks.require_same(
            {
                "have different models": [(state.name, state.tensor.shape, state.tensor.dtype) for state in shared],
                "gave compile_step different options": (settings, self.bucket_bytes, self.shares_buffers),
            },
            inventory.device,
        )
        for state in shared:
            self.ranks.copy_from_first([state.tensor])
        seed = self.ranks.gather(int(controls[SEED]), inventory.device)[0]
        return {**controls, SEED: controls[SEED].new_tensor(seed)}

    def compare(self, sum_signature: int, progress: object, inventory: Inventory) -> Comparison:
        facts = {
            "train different parameters or buffers in this call, or reach different SyncBatchNorms. "
            "Every rank's loss function must take the same path through the model": sum_signature,
            "are at different points of training. Load the same checkpoint on every rank": progress,
        }
        return Comparison(self.ranks, facts, inventory.device)


def _through(wrapper: DistributedDataParallel, loss_fn: LossFunction) -> LossFunction:
    """The loss function still gets the wrapper, but its calls go straight to the module."""

    def call(module: nn.Module, *batch: Any) -> Any:
        with replacing_forward([wrapper], DistributedDataParallel, lambda _, *args, **kwargs: module(*args, **kwargs)):
            return loss_fn(wrapper, *batch)

    return call


def unwrap(loss_fn: LossFunction, model: nn.Module, group: Any) -> tuple[LossFunction, nn.Module, Replica | None]:
    """The loss function and the model of this process alone, and its replica if there is a process group."""
    if isinstance(model, DistributedDataParallel):
        require(group in (None, model.process_group), "process_group", "left out, or be the model's own", group)
        if model._comm_hooks or model.parameters_to_ignore:
            raise error_at_user_line(
                "a compiled step averages every gradient itself, "
                "so it cannot heed DistributedDataParallel's communication hooks or ignored parameters"
            )
        replica = Replica(Ranks(model.process_group), model.broadcast_buffers, max(model.bucket_bytes_cap, 1))
        loss_fn, model = _through(model, loss_fn), model.module
    elif group is None:
        return loss_fn, model, None
    else:
        replica = Replica(Ranks(group))
    return loss_fn, model, replica
