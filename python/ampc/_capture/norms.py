"""Spells out the norms' writes to their running statistics, which ATen's schemas do not declare."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ampc._torch_private.autograd import functional_batch_norm
from ampc._torch_private.modules import BatchNorm


def _by_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def _check_channels(x: Tensor, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.numel() != x.shape[1]:
            raise RuntimeError(f"{name} should contain {x.shape[1]} elements not {tensor.numel()}")


def _frozen_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None, eps: float
) -> Tensor:
    if mean is None or variance is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    factor = torch.rsqrt(variance + eps)
    y = (x - _by_channel(x, mean)) * _by_channel(x, factor if weight is None else factor * weight)
    return (y if bias is None else y + _by_channel(x, bias)).to(x.dtype)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    _check_channels(x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if not training:
        return _frozen_norm(x, weight, bias, running_mean, running_var, eps)
    statistics = running_mean, running_var
    old = (torch.zeros(x.shape[1], device=x.device) if running is None else running for running in statistics)
    results: list[Tensor] = functional_batch_norm(x, weight, bias, *old, True, momentum, eps)
    y, _, _, *new = results
    for running, value in zip(statistics, new, strict=True):
        if running is not None:
            running.copy_(value)
    return y


def follow(statistics: Iterable[Tensor], latest: Iterable[Tensor], share: float | Tensor) -> None:
    """Moves each running statistic that share of the way to its latest value."""
    for running, value in zip(statistics, latest, strict=True):
        running.copy_(running * (1 - share) + value * share)


def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """PyTorch's own form folds the batch into the channels, which no channels-last tensor allows."""
    _check_channels(x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if not use_input_stats:
        return _frozen_norm(x, weight, bias, running_mean, running_var, eps)
    if running_mean is not None and running_var is not None:
        variance, mean = torch.var_mean(x.detach(), list(range(2, x.dim())))
        follow((running_mean, running_var), (mean.mean(0), variance.mean(0)), momentum)
    return torch.group_norm(x, x.shape[1], weight, bias, eps)


NORMS: dict[str, Callable[..., Any]] = {"batch_norm": _batch_norm, "instance_norm": _instance_norm}


class Cumulative(float):
    """Stands for `momentum=None`, whose factor PyTorch would read from the module's counter on the host."""

    module: nn.Module


class _CumulativeAverages(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        momentum = options.get("momentum")
        if function is not F.batch_norm or not isinstance(momentum, Cumulative) or not options["training"]:
            return function(*args, **options)
        x, *statistics = args
        latest = [running.clone() for running in statistics]
        y = function(x, *latest, **options | {"momentum": 1.0})
        follow(statistics, latest, 1 / momentum.module.get_buffer("num_batches_tracked"))
        return y


@contextlib.contextmanager
def cumulative_averages(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Lets batch norms with `momentum=None` be captured."""
    norms = [
        module
        for module in modules
        if isinstance(module, BatchNorm) and module.momentum is None and module.track_running_stats
    ]
    for module in norms:
        module.momentum = marker = Cumulative()
        marker.module = module
    try:
        with _CumulativeAverages() if norms else contextlib.nullcontext():
            yield
    finally:
        for module in norms:
            module.momentum = None
