"""Stands in for the layers of PyTorch that would talk to other ranks themselves."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ampc._capture.norms import Cumulative, follow
from ampc._errors import error_at_user_line
from ampc._torch_private import BatchNorm, check_norm_input

# Gives the result, and the mean and the corrected variance over all ranks.
torch.library.define(
    "ampc::sync_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps, int rank, int ranks) -> (Tensor, Tensor, Tensor)",
)
torch.library.register_fake(
    "ampc::sync_norm", lambda x, *_: (torch.empty_like(x), x.new_empty(x.shape[1]), x.new_empty(x.shape[1]))
)


@contextlib.contextmanager
def replacing_forward(
    modules: Iterable[nn.Module], kind: type[nn.Module], forward: Callable[..., Any]
) -> Iterator[None]:
    """For those of the modules that are of that kind. A subclass keeps its own, and reaches this one by `super`."""
    base = type(kind.__name__, (kind,), {"forward": forward})
    classes = {module: type(module) for module in modules if isinstance(module, kind)}
    for module, own in classes.items():
        module.__class__ = base if own is kind else type(own.__name__, (own, base), {})
    try:
        yield
    finally:
        for module, own in classes.items():
            module.__class__ = own


def local_norms(modules: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    return replacing_forward(modules, nn.SyncBatchNorm, BatchNorm.forward)


def _track(norm: nn.SyncBatchNorm, mean: Tensor, variance: Tensor) -> None:
    count = norm.get_buffer("num_batches_tracked").add_(1)
    share = 1 / count if norm.momentum is None or isinstance(norm.momentum, Cumulative) else norm.momentum
    follow(map(norm.get_buffer, ("running_mean", "running_var")), (mean, variance), share)


def synchronized_norms(
    modules: Iterable[nn.Module], group: "dist.ProcessGroup"
) -> contextlib.AbstractContextManager[None]:
    def forward(norm: nn.SyncBatchNorm, x: Tensor) -> Any:
        if not norm.training:
            return BatchNorm.forward(norm, x)
        check_norm_input(norm, x)
        if dist.get_process_group_ranks(norm.process_group or group) != dist.get_process_group_ranks(group):
            raise error_at_user_line("a SyncBatchNorm's process group must hold the same ranks as the step's")
        if x.shape[1] != norm.num_features:
            raise error_at_user_line(f"a SyncBatchNorm of {norm.num_features} channels was given {x.shape[1]}")
        y, mean, variance = torch.ops.ampc.sync_norm(x, norm.weight, norm.bias, norm.eps, group.rank(), group.size())
        if norm.track_running_stats:
            _track(norm, mean, variance)
        return y

    return replacing_forward(modules, nn.SyncBatchNorm, forward)
