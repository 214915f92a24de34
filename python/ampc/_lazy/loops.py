"""Finds the loops whose body is better compiled once than unrolled for each length.

A loop shows as a *product*, a matrix op with its line and its weights, that one tape holds several times. Once a
product is *rolled*, a tape ends where it would hold that product again.
"""

import math
from collections.abc import Hashable, Mapping

from ampc._lazy.effects import Refusal

NEXT_ITERATION = Refusal("a loop is long or changes its length, and so its body is compiled by itself")


class Loops:
    def __init__(self, rolls: bool = False, longest_unrolled: float = math.inf) -> None:
        self._rolls, self._longest_unrolled = rolls, longest_unrolled
        self._lengths: dict[Hashable, int] = {}
        self.rolled: set[Hashable] = set()

    @property
    def has_rolled(self) -> bool:
        return bool(self.rolled)

    def is_too_long(self, product: Hashable, length: int) -> bool:
        return self._rolls and length > self._lengths.get(product, self._longest_unrolled)

    def first_shortened(self, lengths: Mapping[Hashable, int]) -> Hashable | None:
        """Notes the products of a finished tape. Gives the first whose loop was longer in an earlier one."""
        loops = {product: length for product, length in lengths.items() if length > 1 and self._rolls}
        known = self._lengths
        return next((product for product, length in loops.items() if known.setdefault(product, length) > length), None)
