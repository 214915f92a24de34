"""`grid_sample`. PyTorch's decomposition has the wrong slope on the border pixels, where an identity warp starts."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
# The parameter of PyTorch's cubic kernel.
_SHARPNESS = -0.75


def _padded(position: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Brings a position into the image. As `hardtanh`, it has no slope on the border."""
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION and size > 1:
        mirror, period = (0, 2 * (size - 1)) if align_corners else (-0.5, 2 * size)
        distance = (position - mirror).abs()
        phase = distance - (distance.detach() / period).trunc() * period
        position = torch.minimum(phase, period - phase) + mirror
    return F.hardtanh(position, 0, size - 1)


def _cubic_weight(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * _SHARPNESS


def _taps(position: Tensor, mode: int, padded: Callable[[Tensor], Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The pixels that a position reads along one axis, each with its weight."""
    position = position if mode == _CUBIC else padded(position)
    if mode == _NEAREST:
        return [(position.detach().round(), 1 + 0 * position.sign())]
    first = position.detach().floor()
    beyond = position - first
    if mode == _LINEAR:
        return [(first, 1 - beyond), (first + 1, beyond)]
    distances = {-1: 1 + beyond, 0: beyond, 1: 1 - beyond, 2: 2 - beyond}
    return [(padded(first + step), _cubic_weight(distance, step in (0, 1))) for step, distance in distances.items()]


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    sizes = x.shape[2:]
    fits = grid.dim() == x.dim() and grid.shape[0] == x.shape[0] and grid.shape[-1] == len(sizes)
    if not fits or len(sizes) not in ((2,) if mode == _CUBIC else (2, 3)) or not x.numel():
        return NotImplemented
    axes = []
    # The grid names the last axis first.
    for size, share in zip(sizes, grid.flatten(1, -2).unsqueeze(1).unbind(-1)[::-1], strict=True):
        position = (share + 1) * ((size - 1) / 2) if align_corners else (share + 1) * (size / 2) - 0.5
        padded = functools.partial(_padded, size=size, padding=padding, align_corners=align_corners)
        axes.append(_taps(position, mode, padded))

    pixels, terms = x.flatten(2), []
    for corner in itertools.product(*axes):
        taps = list(zip(corner, sizes, strict=True))
        inside = functools.reduce(torch.logical_and, ((at >= 0) & (at < size) for (at, _), size in taps))
        offset = torch.zeros_like(inside, dtype=torch.long)
        for (at, _), size in taps:
            offset = offset * size + torch.where(inside, at, 0).long()
        read = pixels.gather(2, offset.expand(-1, x.shape[1], -1))
        terms.append(torch.where(inside, read, 0) * math.prod(weight for _, weight in corner))
    return functools.reduce(torch.add, terms).view(*x.shape[:2], *grid.shape[1:-1])


SAMPLERS: dict[str, Callable[..., Any]] = dict.fromkeys(
    ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), _grid_sample
)
