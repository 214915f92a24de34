"""A program has no complex type. It takes and gives a complex64 tensor as f32 pairs, in one more dimension."""

import torch
from torch import Tensor


def as_pairs(tensor: Tensor) -> Tensor:
    """Any other tensor stays as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def from_pairs(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A program's output or gradient, as a complex tensor if it stands for one of a complex `dtype`."""
    return torch.view_as_complex(tensor.contiguous()) if dtype.is_complex and not tensor.is_complex() else tensor
