"""Which side gets the gradient at a tie, where PyTorch's releases differ."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch


class Ties(NamedTuple):
    # Whether an element that equals a bound of `clamp` keeps its gradient, if the bound is a number.
    passes_at_number: bool
    # Whether the two sides share it, if the bound is a tensor.
    clamp_shares: bool
    fmax_shares: bool


def _measure() -> Ties:
    x, zero = torch.zeros((), device="cpu", requires_grad=True), torch.zeros((), device="cpu")

    def slope(y: torch.Tensor) -> float:
        # Calling the node leaves autograd's engine unstarted, whose threads would forbid a later fork.
        found = y.grad_fn(torch.ones_like(y))  # type: ignore[misc, operator]
        return float((found[0] if isinstance(found, tuple) else found).detach())

    return Ties(slope(x.clamp(0, 1)) == 1, slope(x.clamp(zero)) == 0.5, slope(x.fmax(zero)) == 0.5)


@functools.cache
def ties() -> Ties:
    """Asks the installed PyTorch, on a new thread, where none of the capture's modes is on."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_measure).result()
