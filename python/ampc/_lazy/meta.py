"""All that is known of a tensor before it has data."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ampc._native.pairs import from_pairs
from ampc._torch_private.tensors import has_lazy_sign, with_lazy_sign

_MOST_KEPT = 2**16


@dataclass(frozen=True, eq=False)
class Meta:
    """Equal ones are nearly always one object, so they hash and compare by identity, which is quick."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    has_lazy_sign: bool

    def with_gradient(self) -> "Meta":
        return _shared(self.shape, self.strides, self.dtype, self.device, True, self.has_lazy_sign)

    def resized(self, shape: torch.Size, strides: tuple[int, ...]) -> "Meta":
        return _shared(shape, strides, self.dtype, self.device, self.requires_grad, self.has_lazy_sign)

    def empty(self, device: torch.device | str | None = None) -> Tensor:
        new = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device or self.device)
        return with_lazy_sign(new, self.has_lazy_sign)

    def blank(self) -> Tensor:
        """Zeros that take no memory, for a call that reads only the shape and the type."""
        return with_lazy_sign(torch.zeros((), dtype=self.dtype, device=self.device), self.has_lazy_sign).expand(
            self.shape
        )

    def lay_out(self, tensor: Tensor) -> Tensor:
        """The same elements with this type and these strides, on which the recorded views rely."""
        tensor = from_pairs(tensor, self.dtype)
        if tensor.stride() == self.strides or 0 in self.strides or tensor.shape != self.shape:
            return tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)
        return self.empty().copy_(tensor)


_shared = functools.lru_cache(_MOST_KEPT)(Meta)


def meta_of(tensor: Tensor) -> Meta:
    return _shared(
        tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, has_lazy_sign(tensor)
    )


def dense_meta(shape: tuple[int, ...], like: Meta, requires_grad: bool) -> Meta:
    strides = torch.empty(shape, device="meta").stride()
    return _shared(torch.Size(shape), strides, like.dtype, like.device, requires_grad, False)
