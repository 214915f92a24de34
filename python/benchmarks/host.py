"""Times the host's share of a step: all of a call but the compiled program. Run it as `python -m benchmarks.host`."""

import dataclasses
import statistics
import time
from typing import Any
from unittest import mock

import ampc
from ampc._library import library
from benchmarks.others import build
from benchmarks.workloads import WORKLOADS, Workload

_WARM_UP, _CALLS = 3, 15


def host_seconds(workload: Workload) -> float:
    optimizer = workload.make_optimizer(workload.model.parameters())
    step = ampc.compile_step(workload.loss_fn, workload.model, optimizer, max_grad_norm=workload.max_grad_norm)
    run, times = library().ampc_trainer_step, list[float]()

    def untimed(*arguments: Any) -> None:
        times[-1] += time.perf_counter()
        run(*arguments)
        times[-1] -= time.perf_counter()

    with mock.patch.object(library(), "ampc_trainer_step", untimed):
        for _ in range(_WARM_UP + _CALLS):
            times.append(-time.perf_counter())
            step(*workload.batch)
            times[-1] += time.perf_counter()
    return statistics.median(times[_WARM_UP:])


def main() -> None:
    for name in ("mlp", *WORKLOADS):
        print(f"{name}: {1e3 * host_seconds(build(name, 'cpu', 0.1, 'cpu')):.2f} ms", flush=True)
    # The host's work does not grow with the batch, and a CPU needs a short one.
    whole = build("gpt", "gpu", 0.1, "cpu")
    whole = dataclasses.replace(whole, batch=tuple(tokens[:1, :32].contiguous() for tokens in whole.batch))
    print(f"GPT-2 124M: {1e3 * host_seconds(whole):.2f} ms")


if __name__ == "__main__":
    main()
