"""Times pairs of steps that should be equally fast: `python -m benchmarks.costs`.

The pairs are each workload in f16 with and without its overflow checks, and an MLP of width 1001 and of 1008.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import nn

import ampc
from ampc._settings import Settings
from benchmarks.workloads import WORKLOADS

Run = Callable[[], ampc.StepResult]


def workload_step(name: str, device: str, checks: bool) -> Run:
    torch.manual_seed(0)
    workload = WORKLOADS[name]("cpu" if device == "cpu" else "gpu", 0.1)
    model, usual = workload.model.to(device), Settings.pipeline_options
    with mock.patch.object(Settings, "pipeline_options", lambda *given: f"{usual(*given)} checks={int(checks)}"):
        optimizer = workload.make_optimizer(model.parameters())
        step = ampc.compile_step(workload.loss_fn, model, optimizer, dtype=torch.float16, loss_scale=16)
    return partial(step, *(x.to(device) for x in workload.batch))


def mlp_step(width: int, device: str) -> Run:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(4))).to(device)
    step = ampc.compile_step(lambda model, x: model(x).square().mean(), model, torch.optim.AdamW(model.parameters()))
    return partial(step, torch.randn(512 if device == "cpu" else 16384, width, device=device))


def seconds(run: Run) -> float:
    start = time.perf_counter()
    result = run()
    float(result.loss)
    elapsed = time.perf_counter() - start
    if result.skipped:
        raise SystemExit("a step was skipped, so its time would hold a diagnosis")
    return elapsed


def print_ratio(name: str, first: Run, second: Run, pairs: int) -> None:
    """The median over pairs of steps, which take turns to go first."""
    timed = []
    for turn in range(pairs + 2):
        times = {run: seconds(run) for run in ((first, second) if turn % 2 else (second, first))}
        timed.append((times[first], times[second]))
    low, middle, high = statistics.quantiles(one / other for one, other in timed[2:])
    step = statistics.median(one for one, _ in timed[2:])
    print(f"| {name} | {1e3 * step:.1f} | {middle:.3f} | {low:.3f} to {high:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--workloads", nargs="*", choices=list(WORKLOADS), default=list(WORKLOADS))
    options = parser.parse_args()
    print("| | step, ms | ratio | quartiles |\n|---|---:|---:|---:|")
    for name in options.workloads:
        checked, unchecked = (workload_step(name, options.device, checks) for checks in (True, False))
        print_ratio(f"`{name}` with checks, against without", checked, unchecked, options.pairs)
    odd, even = (mlp_step(width, options.device) for width in (1001, 1008))
    print_ratio("Width 1001, against 1008", odd, even, options.pairs)


if __name__ == "__main__":
    main()
