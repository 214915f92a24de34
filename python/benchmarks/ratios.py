"""The ratio of two contenders' times, from rounds in which both ran."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Ratio:
    median: float
    # Where the true median lies, with `CONFIDENCE`. Fewer than six rounds give no interval.
    interval: tuple[float, float] | None

    def is_within(self, share: float) -> bool:
        return self.interval is not None and all(abs(end / self.median - 1) <= share for end in self.interval)

    def __str__(self) -> str:
        return f"{self.median:.2f}" + (" ({:.2f} to {:.2f})".format(*self.interval) if self.interval else "")


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """Each round gives a ratio, from which the machine's drift cancels. The interval is the sign test's."""
    ratios = sorted(one / other for one, other in zip(above, below, strict=True))
    count = len(ratios)
    tails = itertools.accumulate(math.comb(count, fewer) / 2**count for fewer in range(count))
    rank = sum(tail <= (1 - CONFIDENCE) / 2 for tail in tails)
    return Ratio(statistics.median(ratios), (ratios[rank - 1], ratios[-rank]) if rank else None)
