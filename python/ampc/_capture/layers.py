"""Layers and losses in terms of other ops, where PyTorch has no decomposition or one with a wrong gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ampc._errors import UnsupportedError
from ampc._torch_private.autograd import assert_async

_SUM, _MEAN, _MAX = range(3)


def _embedding(
    table: Tensor, tokens: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    if not by_frequency:
        return NotImplemented
    if sparse:
        raise UnsupportedError("with scale_grad_by_freq and sparse gradients")
    rows, flat = torch.embedding(table, tokens, padding), tokens.flatten().long()
    counts = table.new_zeros(table.shape[0]).scatter_add(0, flat, table.new_ones(flat.shape))
    shares = rows / counts[tokens].unsqueeze(-1)
    return rows.detach() + (shares - shares.detach())


def _largest_in_bags(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """As in PyTorch, only a larger element replaces an earlier one, so a NaN counts only at the start of its bag.

    An empty bag gives zeros.
    """
    length = rows.shape[0]
    positions, spread = torch.arange(length, device=rows.device, dtype=torch.int32), bags[:, None].expand_as(rows)
    starts = positions.new_full([count], length).scatter_reduce(0, bags, positions, "amin")
    for_nan = torch.where(starts.gather(0, bags) == positions, torch.inf, -torch.inf)
    ranks = torch.where(rows.isnan(), for_nan[:, None], rows.detach())
    largest = ranks.new_full([count, rows.shape[1]], -torch.inf).scatter_reduce(0, spread, ranks, "amax")
    offers = torch.where(ranks == largest.gather(0, spread), positions[:, None], length)
    first = offers.new_full(largest.shape, length).scatter_reduce(0, spread, offers, "amin")
    return torch.where(first < length, rows.gather(0, first.clamp(max=length - 1).long()), 0)


def _embedding_bag(
    table: Tensor,
    tokens: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """The other three results serve only PyTorch's own backward pass."""
    if scale_by_frequency:
        raise UnsupportedError("with scale_grad_by_freq")
    if padding is not None and not -table.shape[0] <= padding < table.shape[0]:
        raise RuntimeError(f"padding_idx must be within the {table.shape[0]} embeddings, but is {padding}")
    bags = torch.searchsorted(offsets, torch.arange(tokens.shape[0], device=tokens.device), right=True) - 1
    count = offsets.shape[0] - has_last_offset
    # Tokens that do not count go to one more bag.
    bags = bags if padding is None else torch.where(tokens == padding % table.shape[0], count, bags)
    rows = torch.embedding(table, tokens, -1, False, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    if mode == _MAX:
        return _largest_in_bags(rows, bags, count + 1)[:count], bags, bags, bags
    pooled = rows.new_zeros(count + 1, rows.shape[1]).scatter_add(0, bags[:, None].expand_as(rows), rows)
    if mode == _MEAN:
        sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))
        pooled = pooled / sizes.clamp(min=1)[:, None]
    return pooled[:count], bags, bags, bags


def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = F.linear(second, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result: Tensor = (halfway * first.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _distances(first: Tensor, second: Tensor, order: float = 2.0, _: object = None) -> Tensor:
    """From the differences, which are fused away. A matrix product would lose the small ones."""
    differences = first.unsqueeze(-2) - second.unsqueeze(-3)
    if order == 0:
        return differences.abs().ceil().clamp(max=1).sum(-1)
    distances: Tensor = torch.linalg.vector_norm(differences, order, -1)
    if order != torch.inf:
        return distances
    # Unlike in a norm, each of several largest differences gets the whole gradient.
    sizes, largest = differences.abs(), distances.detach()
    is_largest = (sizes == largest.unsqueeze(-1)) & sizes.isfinite()
    return largest + torch.where(is_largest, sizes - sizes.detach(), 0).sum(-1)


def _random_relu(x: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, **_: object) -> Any:
    return NotImplemented if training else F.leaky_relu(x, (low + high) / 2)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        staying = -shift % x.shape[dim]
        x = torch.cat(x.split([staying, x.shape[dim] - staying], dim)[::-1], dim)
    return x


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return (torch.clone, torch.mean, torch.sum)[reduction](losses)


def _multi_margin(
    x: Tensor, target: Tensor, power: float = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = 1
) -> Any:
    rows = torch.atleast_2d(x)
    fits = rows.dim() == 2 and target.dim() < 2 and target.numel() == rows.shape[0]
    if not fits or power not in (1, 2) or (weight is not None and weight.shape != rows.shape[1:]):
        return NotImplemented
    labels = target.reshape(-1, 1)
    errors = torch.relu(margin - rows.gather(1, labels) + rows) ** power
    losses = errors.masked_fill(labels == torch.arange(rows.shape[1], device=x.device), 0).mean(1)
    return _reduced((losses if weight is None else losses * weight[labels[:, 0]]).reshape(target.shape), reduction)


def _multilabel_margin(x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    if x.dim() not in (1, 2) or target.shape != x.shape:
        return NotImplemented
    # The labels end at the first negative one.
    counts = (target < 0).cumsum(-1) == 0
    labels = torch.where(counts, target, 0)
    is_label = torch.zeros_like(x).scatter_add(-1, labels, counts.to(x.dtype)) > 0
    # A label's error is the sum of `margin + other` over the other classes for which that is positive. Those are the
    # first few in descending order, so a running sum spares comparing all pairs. As in PyTorch, a NaN adds nothing.
    margins = 1 - x.gather(-1, labels)
    negated = torch.where(is_label | x.isnan(), torch.inf, -x).sort().values
    above = torch.where(counts & ~margins.isnan(), torch.searchsorted(negated, margins), 0)
    sums = negated.cumsum(-1).gather(-1, (above - 1).clamp(min=0))
    errors = torch.where(above > 0, above * margins - sums, 0)
    return _reduced(errors.sum(-1) / x.shape[-1], reduction)


def gaussian_nll_loss(
    x: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """PyTorch's own reads the variances on the host."""
    variance = var if isinstance(var, Tensor) else torch.full_like(x, var)
    variance = variance.unsqueeze(-1) if variance.shape == x.shape[:-1] else variance
    assert_async(~(variance < 0).any(), "gaussian_nll_loss needs variances that are not negative")
    # The limit leaves the gradient as it is.
    variance = variance.detach().clamp(min=eps) + (variance - variance.detach())
    losses: Tensor = 0.5 * ((variance * (2 * torch.pi if full else 1)).log() + (x - target).square() / variance)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid reduction")
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """No gradient flows through the statistics, here and for a batch norm."""
    variance, mean = torch.var_mean(x.detach(), list(range(-len(shape), 0)), correction=0, keepdim=True)
    return torch.layer_norm(x, shape, weight, bias, eps), mean, torch.rsqrt(variance + eps)


def _native_batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """One overload leaves out the running statistics."""
    settings: tuple[Any, ...] = (None, None, *rest)
    mean, variance, training, momentum, eps = settings[-5:]
    y = torch.batch_norm(x, weight, bias, mean, variance, training, momentum, eps, False)
    if training:
        variance, mean = torch.var_mean(x.detach(), [0, *range(2, x.dim())], correction=0)
    elif x.is_cpu:
        return y, x.new_empty(0), x.new_empty(0)
    return y, mean.clone(), torch.rsqrt(variance + eps)


LAYERS: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "multi_margin_loss": _multi_margin,
    "multilabel_margin_loss": _multilabel_margin,
    "native_layer_norm": _native_layer_norm,
    "native_batch_norm": _native_batch_norm,
    "_native_batch_norm_legit": _native_batch_norm,
    "_batch_norm_with_update": lambda x, *rest: (
        *_native_batch_norm(x, *rest[:4], True, *rest[4:]),
        x.new_empty(0, dtype=torch.uint8),
    ),
    "bilinear": _bilinear,
    "cdist": _distances,
    "rrelu": _random_relu,
    "roll": _roll,
    # PyTorch's own takes no length that varies.
    "max_pool1d": lambda *args: torch.max_pool1d_with_indices(*args)[0],
    "addbmm": lambda addend, a, b, **factors: torch.addmm(
        addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors
    ),
}
