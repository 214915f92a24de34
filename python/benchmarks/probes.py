"""Measures what probing costs: `python -m benchmarks.probes`.

Each step runs in a new process with no disk cache, once as it is and once with `repair=False`, which probes nothing.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import time
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import ampc
from ampc._native.runtime import lower
from ampc._overflows.policy import OverflowPolicy
from benchmarks.others import EVERY_WORKLOAD, USUAL_WORKLOADS, build

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
# A run of 1,000 steps has probes before its steps 0, 8 and 128.
_RUN, _LATER_PROBES, _STEPS_TIMED = 1000, 2, 9


@dataclass(frozen=True)
class Timing:
    first: float
    steady: float
    # The first one compiles.
    probes: list[float]
    arena_ratio: float
    narrow_share: float


def _arena_ratio(step: ampc.Step, dtype: str) -> float:
    """The largest of the probes' arenas, against the step's."""
    ((source, options, _),) = step._latest_modules()

    def arena(probes: str) -> int:
        planned = lower(source, f"{options} probes={probes} stop-after=amp-plan-memory")
        return int(re.findall(r"amp\.arena_bytes = (\d+)", planned)[0])

    return max(map(arena, ("rounding", "gradients") if dtype == "f16" else ("rounding",))) / arena("none")


def measure(name: str, dtype: str, device: str, repair: bool) -> Timing:
    workload = build(name, "cpu" if device == "cpu" else "gpu", 0.1, device)
    model, batch = workload.model, workload.batch
    optimizer, probes, probe = workload.make_optimizer(model.parameters()), [], OverflowPolicy.probe

    def timed_probe(*arguments: Any) -> Any:
        start = time.perf_counter()
        report = probe(*arguments)
        probes.append(time.perf_counter() - start)
        return report

    # A low scale keeps back-offs, and their replays, out of the times.
    scale = ampc.LossScale(init=1024) if dtype == "f16" else None
    step = ampc.compile_step(workload.loss_fn, model, optimizer, dtype=_DTYPES[dtype], loss_scale=scale, repair=repair)
    seconds = []
    with mock.patch.object(OverflowPolicy, "probe", timed_probe):
        for _ in range(_STEPS_TIMED if repair else 1):
            start = time.perf_counter()
            float(step(*batch).loss)
            seconds.append(time.perf_counter() - start)
    if not repair:
        return Timing(seconds[0], 0, [], 0, 0)
    share = step.explain(quiet=True).narrow_share
    return Timing(seconds[0], statistics.median(seconds[1:-1]), probes, _arena_ratio(step, dtype), share)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.probes", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(EVERY_WORKLOAD))
    parser.add_argument("--dtypes", nargs="*", choices=list(_DTYPES), default=list(_DTYPES))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.workloads) - EVERY_WORKLOAD.keys():
        parser.error(f"no workload is named {min(unknown)}")
    os.environ["AMPC_CACHE_DIR"] = ""
    print(
        "| | first step | a later probe, in steps | share of 1,000 steps | arena | 16-bit FLOPs |\n|---|" + "---:|" * 5
    )
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in options.workloads or USUAL_WORKLOADS:
            for dtype in options.dtypes:
                probed, plain = (pool.apply(measure, (name, dtype, options.device, on)) for on in (True, False))
                first, later = probed.probes[0], probed.probes[-1]
                share = (first + _LATER_PROBES * later) / (plain.first + _RUN * probed.steady)
                print(
                    f"| `{name}`, {dtype} | {probed.first / plain.first:.2f} | {later / probed.steady:.2f} "
                    f"| {share:.2%} | {probed.arena_ratio:.2f} | {probed.narrow_share:.1%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
