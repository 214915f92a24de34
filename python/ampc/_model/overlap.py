"""Finds tensors that share memory."""

import bisect
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


def _span(tensor: Tensor) -> tuple[int, int]:
    """The address of the first byte, and the one after the last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def _share_a_byte(first: Tensor, second: Tensor) -> bool:
    """Tensors whose spans meet may yet be interleaved, as two columns of one matrix are."""
    if first.is_contiguous() and second.is_contiguous():
        return True
    addresses = (*_span(first), *_span(second))
    marks = torch.zeros(max(addresses) - min(addresses), dtype=torch.bool, device="cpu")

    def bytes_of(tensor: Tensor) -> Tensor:
        width = tensor.element_size()
        strides = [stride * width for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, width), (*strides, 1), tensor.data_ptr() - min(addresses))

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())


def storage_of(tensor: Tensor) -> int:
    """An address that a dense tensor has in common with its views."""
    return tensor.untyped_storage().data_ptr()


def share_memory(first: Tensor, second: Tensor) -> bool:
    if not first.numel() or not second.numel():
        return False
    (start, end), (other_start, other_end) = _span(first), _span(second)
    return start < other_end and other_start < end and _share_a_byte(first, second)


def overlapping_pairs(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    open_spans: list[tuple[int, str]] = []
    spans = [(_span(tensor), name) for name, tensor in tensors.items() if tensor.numel() and not tensor.is_meta]
    for (start, end), name in sorted(spans):
        open_spans = [(until, other) for until, other in open_spans if until > start]
        yield from ((other, name) for _, other in open_spans if _share_a_byte(tensors[other], tensors[name]))
        open_spans.append((end, name))


class Extents:
    """The memory of some dense tensors that do not overlap."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._spans = sorted((*_span(tensor), name) for name, tensor in tensors.items())
        self._ends = [end for _, end, _ in self._spans]

    def touched_by(self, tensor: Tensor) -> list[str]:
        start, end = _span(tensor)
        index, names = bisect.bisect_right(self._ends, start), []
        while index < len(self._spans) and self._spans[index][0] < end:
            names.append(self._spans[index][2])
            index += 1
        return names
