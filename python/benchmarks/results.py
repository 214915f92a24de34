"""The ratios that follow from a run, and their tables."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.contenders import is_peer
from benchmarks.ratios import Ratio, paired_ratio
from benchmarks.rounds import Timing


def markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    lines.insert(1, ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: Ratio | float | None, digits: int = 2) -> str:
    if isinstance(value, Ratio):
        return str(value)
    return "-" if value is None else f"{value:.{digits}f}"


def _ratio(above: Timing | None, below: Timing | None, figure: str) -> float | None:
    one, other = getattr(above, figure, None), getattr(below, figure, None)
    return one / other if one and other and one > 0 and other > 0 else None


def best_peer(timings: Sequence[Timing], prefix: str = "") -> Timing | None:
    """The fastest peer whose name starts so."""
    peers = [timing for timing in timings if is_peer(timing.contender) and timing.contender.startswith(prefix)]
    return min(peers, key=lambda timing: timing.median_ms, default=None)


def speed_over(peer: Timing | None, timing: Timing | None) -> Ratio | None:
    return paired_ratio(peer.rounds_ms, timing.rounds_ms) if peer and timing else None


@dataclass(frozen=True)
class Result:
    workload: str
    timings: list[Timing]
    matrix_flops: int
    peak_flops: float

    @property
    def floor_ms(self) -> float:
        return 1000 * self.matrix_flops / self.peak_flops

    def best(self, prefix: str = "") -> Timing | None:
        return best_peer(self.timings, prefix)

    def find(self, contender: str) -> Timing | None:
        return next((timing for timing in self.timings if timing.contender == contender), None)

    def speed_of(self, timing: Timing | None) -> Ratio | None:
        return speed_over(self.best(), timing)

    def floor(self) -> dict[str, float]:
        return {"matrix_flops": self.matrix_flops, "peak_flops": self.peak_flops, "ms": self.floor_ms}

    def rows(self) -> list[dict[str, Any]]:
        speeds = ((timing, self.speed_of(timing)) for timing in self.timings)
        return [
            {
                **asdict(timing),
                "median_ms": timing.median_ms,
                "speed_over_best_peer": speed and speed.median,
                "speed_interval": speed and speed.interval,
            }
            for timing, speed in speeds
        ]

    def table(self) -> str:
        headings = "median, ms", "range, ms", "speed / best peer", "time / floor", "memory, MiB", "cold, s", "warm, s"
        digits = 1 if self.floor_ms >= 1 else 3
        rows = [
            (
                timing.contender,
                _number(timing.median_ms, digits),
                f"{_number(min(timing.rounds_ms), digits)} to {_number(max(timing.rounds_ms), digits)}",
                _number(self.speed_of(timing)),
                _number(timing.median_ms / self.floor_ms),
                _number(timing.peak_mib, 0),
                _number(timing.first_step_seconds, 1),
                _number(timing.warm_first_step_seconds, 1),
                _number(timing.first_loss, 3),
                _number(timing.last_loss, 3),
            )
            for timing in self.timings
        ]
        floor = f"{self.matrix_flops / 1e9:.3g} GFLOP at {self.peak_flops / 1e9:.0f} GFLOP/s: {self.floor_ms:.3g} ms"
        return f"{markdown([(self.workload, *headings, 'first loss', 'last loss'), *rows])}\n\nThe floor is {floor}."

    def ratios(self) -> dict[str, Ratio | float | None]:
        ampc, backend, compiled = self.find("ampc"), self.find("ampc-backend"), self.best("compile")
        return {
            "speed / best peer": self.speed_of(ampc),
            "as a back end, speed / best peer": self.speed_of(backend),
            "as amp, speed / best peer": self.speed_of(self.find("ampc-amp")),
            "time / floor": ampc.median_ms / self.floor_ms if ampc else None,
            "memory / eager fp32": _ratio(ampc, self.find("eager"), "peak_mib"),
            "memory / best peer": _ratio(ampc, self.best(), "peak_mib"),
            "as a back end, memory / best peer": _ratio(backend, self.best(), "peak_mib"),
            "cold first step / torch.compile": _ratio(ampc, compiled, "first_step_seconds"),
            "warm first step / torch.compile": _ratio(ampc, compiled, "warm_first_step_seconds"),
        }


def summary(results: Sequence[Result]) -> str:
    rows = [("ampc", *(result.workload for result in results), "geometric mean")]
    for name in results[0].ratios():
        ratios = [result.ratios()[name] for result in results]
        medians = [ratio.median if isinstance(ratio, Ratio) else ratio for ratio in ratios]
        mean = None if None in medians else statistics.geometric_mean(filter(None, medians))
        rows.append((name, *map(_number, (*ratios, mean))))
    return markdown(rows)
