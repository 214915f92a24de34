"""Guesses how an integer that Python passes to PyTorch follows from the sizes of tensors.

Python reads sizes as plain integers, so the guess rests on the values seen so far. Each new shape checks it again.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ampc._capture.symbols import Dim

# The values that a size or a number had in each of the remembered calls.
History = tuple[int, ...]
_MOST_PAIRED = 24


class Formula(NamedTuple):
    """`product(dims) * factor // divisor + sum(added) + offset`. A `Dim` here is a slot and one of its dimensions."""

    dims: tuple[Dim, ...]
    factor: int = 1
    divisor: int = 1
    added: tuple[Dim, ...] = ()
    offset: int = 0

    def __call__(self, values: Mapping[int, Any]) -> Any:
        first, *others = (values[slot].shape[dim] for slot, dim in self.dims)
        for size in others:
            first = first * size
        first = first if self.factor == 1 else first * self.factor
        first = first if self.divisor == 1 else first // self.divisor
        for slot, dim in self.added:
            first = first + values[slot].shape[dim]
        return first + self.offset if self.offset else first


def _shifted(dims: tuple[Dim, ...], sizes: Sequence[int], number: History) -> Iterable[Formula]:
    for sign in (1, -1):
        offsets = {value - sign * size for size, value in zip(sizes, number, strict=True)}
        if len(offsets) == 1:
            yield Formula(dims, sign, offset=offsets.pop())


def _scaled(dims: tuple[Dim, ...], sizes: Sequence[int], number: History) -> Iterable[Formula]:
    pairs = list(zip(sizes, number, strict=True))
    size, value = max(pairs)
    if size and value:
        if all(each * (value // size) == wanted for each, wanted in pairs):
            yield Formula(dims, factor=value // size)
        if (divisor := size // value) > 1 and all(each // divisor == wanted for each, wanted in pairs):
            yield Formula(dims, divisor=divisor)


def _candidates(number: History, sizes: Mapping[History, Dim]) -> Iterable[Formula]:
    """The simplest come first."""
    if number in sizes:
        yield Formula((sizes[number],))
    for history, dim in sizes.items():
        yield from _scaled((dim,), history, number)
    pairs = list(itertools.combinations_with_replacement(list(sizes.items())[:_MOST_PAIRED], 2))
    for (first, first_dim), (second, second_dim) in pairs:
        yield from _scaled((first_dim, second_dim), [a * b for a, b in zip(first, second, strict=True)], number)
    for history, dim in sizes.items():
        yield from _shifted((dim,), history, number)
    for (first, first_dim), (second, second_dim) in pairs:
        for formula in _shifted((first_dim,), first, tuple(n - b for n, b in zip(number, second, strict=True))):
            yield formula._replace(added=(second_dim,))


def formula_for(number: History, sizes: Mapping[History, Dim]) -> Formula | None:
    """`sizes` has one dimension for each way in which sizes have varied."""
    return next(iter(_candidates(number, sizes)), None)
