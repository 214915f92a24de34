"""What `apex.parallel` gives, on PyTorch's own. See docs/migrating.md."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

__all__ = ["DistributedDataParallel", "SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"]

SyncBatchNorm = nn.SyncBatchNorm


def _sum(group: dist.ProcessGroup, bucket: Any) -> Future[Tensor]:
    summed: Future[list[Tensor]] = dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
    return summed.then(lambda done: done.value()[0])


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """As Apex's, it leaves each rank its own buffers. Apex's other keywords tune its messages, and change nothing."""

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        *,
        gradient_average: bool = True,
        **_: Any,
    ) -> None:
        # Callers delay it because their steps leave parameters idle.
        super().__init__(module, broadcast_buffers=False, find_unused_parameters=delay_allreduce)
        if not gradient_average:
            self.register_comm_hook(self.process_group, _sum)

    def disable_allreduce(self) -> None:
        self.require_backward_grad_sync = False

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    """PyTorch's norm takes either memory format, so `channel_last` changes nothing."""
    converted: nn.Module = SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    return converted


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's group of that many neighbours. For 0 it is None, which stands for all ranks."""
    return dist.new_subgroups(group_size)[0] if group_size else None
