"""Times the host's share of a step: all of a call but the compiled program. Run it as `python -m benchmarks.host`."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import ampc
from ampc._native.library import library
from benchmarks.others import build
from benchmarks.workloads import WORKLOADS, Workload

_WARM_UP, _CALLS = 10, 21


def host_seconds(workload: Workload) -> tuple[float, float]:
    """The median with the program running, which empties the CPU's caches, and then with it left out, as on a GPU."""
    optimizer = workload.make_optimizer(workload.model.parameters())
    step = ampc.compile_step(workload.loss_fn, workload.model, optimizer, max_grad_norm=workload.max_grad_norm)
    run, times = library().ampc_trainer_step, list[float]()

    def untimed(*arguments: Any) -> None:
        times[-1] += time.perf_counter()
        run(*arguments)
        times[-1] -= time.perf_counter()

    def median_with(program: Callable[..., None]) -> float:
        with mock.patch.object(library(), "ampc_trainer_step", program):
            for _ in range(_WARM_UP + _CALLS):
                times.append(-time.perf_counter())
                step(*workload.batch)
                times[-1] += time.perf_counter()
        return statistics.median(times[-_CALLS:])

    return median_with(untimed), median_with(lambda *_: None)


def main() -> None:
    def report(name: str, workload: Workload) -> None:
        print(f"| {name} |", " | ".join(f"{1e3 * seconds:.2f}" for seconds in host_seconds(workload)), "|", flush=True)

    print("| host's time, ms | beside the program | alone |\n|---|---:|---:|")
    for name in ("mlp", *WORKLOADS):
        report(name, build(name, "cpu", 0.1, "cpu"))
    # The host's work does not grow with the batch, and a CPU needs a short one.
    whole = build("gpt", "gpu", 0.1, "cpu")
    report("GPT-2 124M", dataclasses.replace(whole, batch=tuple(x[:1, :32].contiguous() for x in whole.batch)))


if __name__ == "__main__":
    main()
