"""One contender on one workload, in a process of its own. It runs steps when its parent asks.

Each line of input is a number of steps. The reply is a line of JSON: the seconds they took, and the last loss. The
line "memory" asks for the peak of one more step, and is the last.
"""

import dataclasses
import json
import os
import sys
import time
from typing import Any

import torch
import transformers

from benchmarks import memory
from benchmarks.contenders import CONTENDERS, Step, forget_programs
from benchmarks.others import build


class Runner:
    def __init__(self, contender: str, name: str, size: str, dropout: str, device: str, batches: str = "1") -> None:
        self._contender, self._on_cuda = contender, device == "cuda"
        workload = build(name, size, float(dropout), device, int(batches))
        self._optimizers: list[torch.optim.Optimizer] = []

        def make_optimizer(*arguments: Any, **options: Any) -> torch.optim.Optimizer:
            self._optimizers.append(workload.make_optimizer(*arguments, **options))
            return self._optimizers[-1]

        self._workload = dataclasses.replace(workload, make_optimizer=make_optimizer)
        self._step: Step | None = None

    def run(self, steps: int) -> dict[str, float]:
        start = time.perf_counter()
        # Timed, in case a contender compiles when it is made.
        self._step = self._step or CONTENDERS[self._contender](self._workload)
        for _ in range(steps):
            loss = self._step()
        if self._on_cuda:
            torch.cuda.synchronize()
        return {"loss": float(loss), "seconds": time.perf_counter() - start}

    def measure_memory(self) -> dict[str, float]:
        """A step's peak, less what stays when all but the model, the batch and the optimizer is dropped."""
        self._workload.model.zero_grad()
        memory.release_free_memory()
        (torch.cuda.reset_peak_memory_stats if self._on_cuda else memory.forget_peak)()
        reply = self.run(1)
        peak = torch.cuda.max_memory_allocated() / 2**20 if self._on_cuda else memory.peak_resident_mib()
        self._step = None
        self._workload.model.zero_grad()
        forget_programs()
        memory.release_free_memory()
        return reply | {
            "mib": peak - (torch.cuda.memory_allocated() / 2**20 if self._on_cuda else memory.resident_mib())
        }


def serve(*arguments: str) -> None:
    # Whatever a library prints goes to standard error, away from the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    transformers.logging.set_verbosity_error()
    runner = Runner(*arguments)
    for request in sys.stdin:
        reply = runner.measure_memory() if request.strip() == "memory" else runner.run(int(request))
        torch.cuda.empty_cache()  # The contenders share one device.
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
