"""In evaluation `nn.TransformerEncoder` zeroes its padding, on a fast path that any function mode turns off."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _takes_fast_path(encoder: nn.TransformerEncoder, src: Tensor, padding: Tensor) -> bool:
    layer = encoder.layers[0]
    if layer.training or not getattr(encoder, "use_nested_tensor", False) or src.is_nested or src.dim() != 3:
        return False
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *layer.parameters()))
    if is_tracked or not torch.backends.mha.get_fastpath_enabled():
        return False
    is_padding = padding.bool()
    return not getattr(encoder, "mask_check", True) or not (is_padding[:, :-1] & ~is_padding[:, 1:]).any()


def zeroing_padding(forward: Callable[..., Tensor], is_recording: Callable[[], object]) -> Callable[..., Tensor]:
    @functools.wraps(forward)
    def call(
        encoder: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        if padding is not None and mask is None and is_recording() and _takes_fast_path(encoder, src, padding):
            norm: Any = encoder.norm or nn.Identity()
            encoder = copy.copy(encoder)
            vars(encoder)["norm"] = lambda x: norm(x.masked_fill(padding.bool()[..., None], 0))
        return forward(encoder, src, mask, padding, is_causal)

    return call
