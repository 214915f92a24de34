"""What follows from the measurements: each command's rate, and the verdict on each target."""

import statistics
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

PEERS = ("autocast", "compile-graphs", "compile")
# The benchmark's, named here since this process does not import PyTorch. The transformers come first.
WORKLOADS = ("gpt", "gpt2", "bert", "lora", "resnet", "text", "acoustic", "detector", "parser")
BENCH_STAGES = {f"bench-{workload}": workload for workload in WORKLOADS}
SPEEDUP_TARGET, MEAN_SPEEDUP_TARGET = 1.15, 1.3
# Each has FP8's rival, and the least ratio to it. A card has room for only two of these steps at once.
FP8_STAGES = {"fp8-bf16": ("ampc", 1.2), "fp8-torchao": ("torchao-fp8", 1.0)}
FP8_WORKLOAD, FP8_CONTENDER = "llama1b", "ampc-fp8"
BANDWIDTH_TARGET = 0.85
# Twice an H100's cache, and long enough that the gap between two events adds little.
LARGE_BYTES = 100_000_000


@dataclass(frozen=True)
class Group:
    """The commands of a step that do the same work. The figures are those of one of them."""

    kind: str
    name: str
    bytes: int
    flops: int
    source: str
    count: int
    seconds: float

    @property
    def total_seconds(self) -> float:
        return self.count * self.seconds

    def rate(self, work: int) -> float:
        return work / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Target:
    name: str
    figure: str
    # None if the run does not settle it.
    met: bool | None


@dataclass(frozen=True)
class Speedup:
    ratio: float
    best_peer: str
    missing_peers: list[str]
    # Whether the stage passed, with every peer. One that is missing could only lower the ratio.
    is_final: bool

    @staticmethod
    def of(bench: dict[str, Any], passed: bool) -> "Speedup | None":
        peers = {timing["contender"]: timing["median_ms"] for timing in bench.get("timings", ())}
        ours = peers.pop("ampc", None)
        if ours is None or not peers:
            return None
        best, missing = min(peers, key=peers.__getitem__), [peer for peer in PEERS if peer not in peers]
        return Speedup(peers[best] / ours, best, missing, passed and not missing)


def group_commands(commands: list[dict[str, Any]]) -> list[Group]:
    """The costliest first."""
    alike = defaultdict(list)
    for command in commands:
        alike[command["kind"], command["name"], command["bytes"], command["flops"]].append(command)
    groups = [
        Group(*key, same[0]["source"], len(same), statistics.fmean(command["seconds"] for command in same))
        for key, same in alike.items()
    ]
    return sorted(groups, key=lambda group: -group.total_seconds)


def _verdict(ratio: float, target: float, is_final: bool) -> bool | None:
    return False if ratio < target else is_final or None


def speed_target(workload: str, speedup: Speedup | None) -> Target:
    name = f"`{workload}` at least {SPEEDUP_TARGET} times as fast as the best peer"
    if speedup is None:
        return Target(name, "not measured", None)
    figure = f"{speedup.ratio:.3f} times as fast as {speedup.best_peer}"
    if speedup.missing_peers:
        figure += f", with no time for {', '.join(speedup.missing_peers)}"
    return Target(name, figure, _verdict(speedup.ratio, SPEEDUP_TARGET, speedup.is_final))


def mean_speed_target(speedups: Collection[Speedup | None]) -> Target:
    name = f"At least {MEAN_SPEEDUP_TARGET} times as fast in geometric mean"
    measured = [speedup for speedup in speedups if speedup]
    if not measured:
        return Target(name, "not measured", None)
    mean = statistics.geometric_mean(speedup.ratio for speedup in measured)
    verdict = _verdict(mean, MEAN_SPEEDUP_TARGET, all(speedup.is_final for speedup in measured))
    figure = f"{mean:.3f}, over {len(measured)} of {len(speedups)} workloads"
    return Target(name, figure, verdict if len(measured) == len(speedups) else None)


def fp8_target(stage: str, bench: dict[str, Any], passed: bool) -> Target:
    rival, least = FP8_STAGES[stage]
    name = f"`{FP8_WORKLOAD}` in FP8 at least {least} times as fast as `{rival}`"
    medians = {timing["contender"]: timing["median_ms"] for timing in bench.get("timings", ())}
    if not {rival, FP8_CONTENDER} <= medians.keys():
        return Target(name, "not measured", None)
    ratio = medians[rival] / medians[FP8_CONTENDER]
    return Target(name, f"{ratio:.3f} times as fast", _verdict(ratio, least, passed))


def bandwidth_target(profile: dict[str, Any]) -> Target:
    name = (
        f"Generated kernels that move {LARGE_BYTES // 10**6} MB or more reach {BANDWIDTH_TARGET:.0%} of a copy's rate"
    )
    shares = [
        group.rate(group.bytes) / profile["copy_bytes_per_second"]
        for group in group_commands(profile.get("commands", []))
        if group.kind == "kernel" and group.bytes >= LARGE_BYTES
    ]
    if not shares:
        return Target(name, "not measured", None)
    fast = sum(share >= BANDWIDTH_TARGET for share in shares)
    return Target(name, f"{fast} of {len(shares)} do; the slowest reaches {min(shares):.1%}", fast == len(shares))
