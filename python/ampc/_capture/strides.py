"""The strides that a trace gives its inputs. They decide only which of its results are views."""

import math
from collections.abc import Sequence

from torch import Tensor


def dimension_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions as they lie in memory, outermost first. Those of size one keep their places."""
    order = list(range(len(shape)))
    telling = [dim for dim in order if shape[dim] > 1]
    if all(strides[dim] for dim in telling):
        for place, dim in zip(telling, sorted(telling, key=lambda dim: -strides[dim]), strict=True):
            order[place] = dim
    return tuple(order)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    order = range(len(shape)) if order is None else order
    return [math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]


def strides_like(tensor: Tensor, shape: Sequence[int]) -> list[int]:
    """For `shape`, which is the tensor's own but may have symbols."""
    return dense_strides(shape, dimension_order(tensor.shape, tensor.stride()))
