"""Times each command of GPT's step, and the device's own limits. Its argument is where to write the step's IR."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from gpu_check.jobs import Job, save
from gpu_check.jobs.training import finite_loss, gpt_step

REPEATS = 5


def seconds_of(work: Callable[[], object], device: str, calls: int) -> float:
    """The median time of one call, from runs of several."""

    def run() -> float:
        synchronize = torch.get_device_module(device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize()
        return (time.perf_counter() - start) / calls

    run()
    return statistics.median(run() for _ in range(REPEATS))


def measure_limits(device: str, side: int) -> dict[str, float]:
    """Random data, since a card multiplies zeros faster. On a card the copy is 1 GiB, far more than any cache."""
    source = torch.rand(4 * side * side, device=device)
    copy = torch.empty_like(source)
    left, right = torch.randn(2, side, side, device=device, dtype=torch.bfloat16)
    return {
        "copy_bytes_per_second": 2 * source.nbytes / seconds_of(lambda: copy.copy_(source), device, 20),
        "matmul_flops_per_second": 2 * side**3 / seconds_of(lambda: left @ right, device, 20),
    }


def main(job: Job) -> None:
    on_card = job.device == "cuda"
    data: dict[str, Any] = measure_limits(job.device, 8192 if on_card else 64)
    save(job.result, data)

    step, batch = gpt_step(job, torch.bfloat16)
    start = time.perf_counter()
    data["first_loss"] = finite_loss(step(*batch))
    data["first_step_seconds"] = time.perf_counter() - start
    data["step_seconds"] = seconds_of(lambda: step(*batch), job.device, 4 if on_card else 1)
    data["peak_bytes"] = torch.cuda.max_memory_allocated() if on_card else None
    save(job.result, data)

    data["commands"] = [asdict(command) for command in step.profile(quiet=True).commands]
    data["last_loss"] = finite_loss(step(*batch))
    save(job.result, data)
    Path(job.arguments[0]).write_text(step.ir("amp-plan-memory"), encoding="utf-8")

    # The first opens the sizes. By the last, cuDNN's kernels should come from the driver's cache.
    for fewer in (1, 3, 5):
        start = time.perf_counter()
        finite_loss(step(*(tokens[:, :-fewer] for tokens in batch)))
        data["new_length_seconds"] = time.perf_counter() - start
    save(job.result, data)


if __name__ == "__main__":
    main(Job.from_command_line())
