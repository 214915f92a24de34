"""Ops in terms of other PyTorch ops, where PyTorch's own decomposition is missing or hides something."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ampc._capture.layers import LAYERS
from ampc._capture.norms import NORMS
from ampc._capture.random import RANDOM_OPS
from ampc._capture.recurrent import RECURRENT
from ampc._capture.sampling import SAMPLERS
from ampc._errors import VALIDATION_MESSAGE
from ampc._torch_private.autograd import assert_async

aten = torch.ops.aten
_MASK_DTYPES = (torch.bool, torch.uint8)
# So many are quicker to compare than to sort and search.
_FEW_MEMBERS = 32


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"split sizes {list(sizes)} do not add up to the dimension's size, {x.shape[dim]}")
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _split(x: Tensor, size: Any, dim: int = 0) -> list[Tensor]:
    if isinstance(size, Sequence):
        return _split_with_sizes(x, size, dim)
    count = max((x.shape[dim] + size - 1) // size, 1) if size else 1
    return [aten.slice(x, dim, index * size, (index + 1) * size) for index in range(count)]


def _positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Turns masks into positions, which works if they are constant."""
    return [
        part
        for index in indices
        for part in (index.nonzero().unbind(1) if index is not None and index.dtype in _MASK_DTYPES else [index])
    ]


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in _MASK_DTYPES for index in indices)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool = False) -> Any:
    if not _has_mask(indices):
        return NotImplemented
    *skipped, mask = indices
    if mask is None or any(index is not None for index in skipped):
        return aten.index_put(x, _positions(indices), new, accumulate)
    trailing = x.dim() - len(skipped) - mask.dim()
    if new.shape[: max(new.dim() - trailing, 0)].numel() > 1:
        return aten.index_put(x, _positions(indices), new, accumulate)
    # Every chosen position gets the same values, so their number does not matter.
    new = new.reshape(new.shape[max(new.dim() - trailing, 0) :])
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * trailing), x + new if accumulate else new, x)


def _one_hot(x: Tensor, classes: int = -1) -> Any:
    if classes < 0:
        return NotImplemented
    assert_async(((x >= 0) & (x < classes)).all(), f"one_hot needs classes from 0 to {classes - 1}")
    return (x.unsqueeze(-1) == torch.arange(classes, device=x.device)).long()


def _repeated_positions(repeats: Tensor, *others: object, output_size: int | None = None) -> Any:
    """PyTorch turns the other overloads of `repeat_interleave` into this one, and an `index_select`.

    A position of the result belongs to the run that follows all those which have ended by then. So the repeats
    [2, 0, 1] end at [2, 2, 3], the counts of ends by position are [0, 0, 2], and their running sum is the result.
    """
    is_list = repeats.dim() == 1 and repeats.numel() > 0 and repeats.dtype in (torch.int64, torch.int32)
    if others or output_size is None or output_size < 0 or not is_list:
        return NotImplemented
    ends = repeats.cumsum(0)
    assert_async((repeats >= 0).all(), "repeat_interleave needs repeats that are not negative")
    # The limit on each keeps the sum from wrapping around.
    fits = (ends[-1] == output_size) & (repeats <= output_size).all()
    assert_async(fits, "repeat_interleave needs repeats whose sum is output_size")
    counts = ends.new_zeros(output_size + 1).scatter_add(0, ends.clamp(0, output_size), torch.ones_like(ends))
    return counts[:-1].cumsum(0).clamp(max=repeats.shape[0] - 1).to(repeats.dtype)


def _is_in(elements: Tensor | float, members: Tensor | float, assume_unique: bool = False, invert: bool = False) -> Any:
    """PyTorch's decomposition misses members that stand beside a NaN."""
    if not isinstance(elements, Tensor) or not isinstance(members, Tensor):
        is_equal = torch.as_tensor(elements == members)
        found = is_equal if isinstance(elements, Tensor) else is_equal.any()
    elif not members.numel():
        found = torch.zeros_like(elements, dtype=torch.bool)
    elif members.numel() <= _FEW_MEMBERS:
        found = (elements.unsqueeze(-1) == members.flatten()).any(-1)
    else:
        ordered = members.flatten().sort().values
        bounds = torch.where(ordered.isnan(), torch.inf, ordered) if ordered.is_floating_point() else ordered
        found = ordered[torch.searchsorted(bounds, elements).clamp(max=members.numel() - 1)] == elements
    return ~found if invert else found


def _validated(condition: Tensor) -> Tensor:
    """PyTorch uses this op only to check arguments, so the check moves into the step."""
    assert_async(condition.all(), VALIDATION_MESSAGE)
    return torch.ones((), dtype=torch.bool, device=condition.device)


def _fill_diagonal(x: Tensor, number: float, wrap: bool = False) -> Any:
    if x.dim() != 2 or wrap:
        return NotImplemented
    x.diagonal().fill_(number)
    return x


def _pad_circular(x: Tensor, amounts: Sequence[int]) -> Any:
    if min(amounts) < 0:
        return NotImplemented
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = -1 - index
        x = torch.cat([x.narrow(dim, x.shape[dim] - before, before), x, x.narrow(dim, 0, after)], dim)
    return x


def _filled(
    x: Tensor, size: Sequence[int], number: float, dtype: Any = None, device: Any = None, **_: object
) -> Tensor:
    """An op that takes only the shape and type of its tensor does not depend on it."""
    return torch.full(size, number, dtype=dtype or x.dtype, device=device or x.device)


_FILLS = {"empty": 0, "zeros": 0, "ones": 1}

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **RANDOM_OPS,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
}

# These apply only if an operand is not a constant.
TRACED_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **{f"{kind}_like": lambda x, n=n, **options: _filled(x, x.shape, n, **options) for kind, n in _FILLS.items()},
    **{f"new_{kind}": functools.partial(_filled, number=n) for kind, n in _FILLS.items()},
    "full_like": lambda x, number, **options: _filled(x, x.shape, number, **options),
    "new_full": _filled,
    # Dropout that is off returns the very tensor that it was given.
    "dropout": lambda x, rate, train: NotImplemented if train and rate else x,
    **LAYERS,
    **NORMS,
    **RECURRENT,
    **SAMPLERS,
    "_pad_circular": _pad_circular,
    "index": lambda x, indices: aten.index(x, _positions(indices)) if _has_mask(indices) else NotImplemented,
    "index_put": _index_put,
    "_index_put_impl_": lambda x, indices, new, accumulate=False, unsafe=False: x.index_put_(indices, new, accumulate),
    "_is_all_true": _validated,
    "isin": _is_in,
    "one_hot": _one_hot,
    "repeat_interleave": _repeated_positions,
    # Out of place, it takes its arguments in another order.
    "polygamma_": lambda x, order: x.copy_(torch.polygamma(order, x)) if x.is_floating_point() else NotImplemented,
    "fill_diagonal_": _fill_diagonal,
}
