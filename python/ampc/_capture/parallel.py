"""Stands in for the layers of PyTorch that would talk to other ranks themselves."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ampc._capture.norms import Cumulative, follow
from ampc._distributed.ranks import Ranks
from ampc._errors import error_at_user_line
from ampc._torch_private.modules import BatchNorm, check_norm_input

# The step's ranks, and what to call with its number of channels before PyTorch runs a norm over them.
_PEERS = ContextVar[tuple[Ranks, Callable[[int], None]]]("peers")

# Gives the result, and the mean and the corrected variance over all ranks.
torch.library.define(
    "ampc::sync_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps, int rank, int ranks) -> (Tensor, Tensor, Tensor)",
)
torch.library.register_fake(
    "ampc::sync_norm", lambda x, *_: (torch.empty_like(x), x.new_empty(x.shape[1]), x.new_empty(x.shape[1]))
)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.add_up(own.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.ranks), None


@torch.library.impl("ampc::sync_norm", "Autograd")
def _sync_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *_: int) -> tuple[Tensor, ...]:
    """For a step that runs in pieces. PyTorch's own works only on CUDA."""
    ranks, announce = _PEERS.get()
    announce(x.shape[1])
    columns = x.transpose(0, 1).flatten(1)
    sums = _SumOverRanks.apply(torch.cat([columns.sum(1), x.new_full((1,), columns.shape[1])]), ranks)
    count = sums[-1].detach()
    if count < 2:
        raise error_at_user_line("a SyncBatchNorm needs more than one value for each channel")
    mean = sums[:-1] / count
    variance = _SumOverRanks.apply((columns - mean[:, None]).square().sum(1), ranks) / count
    shape = -1, *[1] * (x.dim() - 2)
    y = (x - mean.view(shape)) * ((variance + eps).rsqrt() * (1 if weight is None else weight)).view(shape)
    return y if bias is None else y + bias.view(shape), mean.detach(), variance.detach() * count / (count - 1)


@functools.cache
def _with_forward(own: type, kind: type, forward: Callable[..., Any]) -> type:
    if own is kind:
        return type(kind.__name__, (kind,), {"forward": forward})
    return type(own.__name__, (own, _with_forward(kind, kind, forward)), {})


@contextlib.contextmanager
def replacing_forward(
    modules: Iterable[nn.Module], kind: type[nn.Module], forward: Callable[..., Any]
) -> Iterator[None]:
    """For those of the modules that are of that kind. A subclass keeps its own, and reaches this one by `super`."""
    classes = {module: type(module) for module in modules if isinstance(module, kind)}
    for module, own in classes.items():
        module.__class__ = _with_forward(own, kind, forward)  # type: ignore[arg-type]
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


def _synchronized_forward(norm: nn.SyncBatchNorm, x: Tensor) -> Any:
    if not norm.training:
        return BatchNorm.forward(norm, x)
    check_norm_input(norm, x)
    group = _PEERS.get()[0].group
    if dist.get_process_group_ranks(norm.process_group or group) != dist.get_process_group_ranks(group):
        raise error_at_user_line("a SyncBatchNorm's process group must hold the same ranks as the step's")
    if x.shape[1] != norm.num_features:
        raise error_at_user_line(f"a SyncBatchNorm of {norm.num_features} channels was given {x.shape[1]}")
    y, mean, variance = torch.ops.ampc.sync_norm(x, norm.weight, norm.bias, norm.eps, group.rank(), group.size())
    if norm.track_running_stats:
        _track(norm, mean, variance)
    return y


@contextlib.contextmanager
def synchronized_norms(modules: Iterable[nn.Module], ranks: Ranks, announce: Callable[[int], None]) -> Iterator[None]:
    token = _PEERS.set((ranks, announce))
    try:
        with replacing_forward(modules, nn.SyncBatchNorm, _synchronized_forward):
            yield
    finally:
        _PEERS.reset(token)
