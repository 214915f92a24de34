"""Contenders in processes of their own, which take turns."""

import ctypes.util
import json
import math
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

# Before each turn, this refills the caches and outlasts the last contender's spinning threads.
WARM_UP_MS = 250
# A longer step refills the caches by itself, so its contender only waits.
LONGEST_WARM_UP_MS = 1000
CACHE_VARIABLES = (
    "AMPC_CACHE_DIR",
    "XDG_CACHE_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TMPDIR",
)


class BenchError(Exception):
    """Why there is no result, worded for the user."""


def tuning_of(contender: str) -> dict[str, str]:
    """The environment without which PyTorch runs far below its best on a CPU."""
    if contender == "ampc":
        return {}
    compiler = shutil.which("clang++-22")
    allocator, openmp = map(ctypes.util.find_library, ("tcmalloc_minimal", "omp"))
    if not (compiler and allocator and openmp):
        raise BenchError("the peers need clang++-22 with its OpenMP library, and tcmalloc: install them")
    # Clang's kernels bring a second pool of threads. Preloaded, its OpenMP runtime serves the rest of PyTorch too.
    return {"CXX": compiler, "LD_PRELOAD": f"{allocator} {openmp}" if contender.startswith("compile") else allocator}


class Worker:
    """A contender's process. Its compilation caches start empty, unless it is given those of another."""

    def __init__(
        self, label: str, command: list[str], tuning: dict[str, str], cleanup: ExitStack, cache: str = ""
    ) -> None:
        self.label, self._step_ms = label, math.inf
        self.cache = cache or cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        environment = {**os.environ, **dict.fromkeys(CACHE_VARIABLES, self.cache), **tuning}
        paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # Leaving the context closes the worker's input, which ends it.
        self.process = cleanup.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, bufsize=0)
        )

    def run(self, steps: int) -> tuple[float, float]:
        """The seconds that one of the steps took on average, and the last loss."""
        reply = self._ask(str(steps))
        self._step_ms = 1000 * reply["seconds"] / steps
        return reply["seconds"] / steps, reply["loss"]

    def warm_up(self) -> None:
        if self._step_ms > LONGEST_WARM_UP_MS:
            time.sleep(WARM_UP_MS / 1000)
        else:
            self.run(math.ceil(WARM_UP_MS / self._step_ms))

    def measure_memory(self) -> float:
        """In MiB. No step can follow."""
        return self._ask("memory")["mib"]

    def _ask(self, request: str) -> dict[str, float]:
        assert self.process.stdin
        assert self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{request}\n".encode())
        line = self.process.stdout.readline()
        if not line:
            self._give_up("failed; its error is above")
        reply: dict[str, float] = json.loads(line)
        if not math.isfinite(reply["loss"]):
            self._give_up(f"reached a loss of {reply['loss']}, so its time means nothing")
        return reply

    def _give_up(self, reason: str) -> NoReturn:
        self.process.communicate()  # Closes its input, and waits until it has left the device.
        raise BenchError(f"{self.label} {reason}")


@dataclass
class Timing:
    contender: str
    first_step_seconds: float
    first_loss: float
    last_loss: float = math.nan
    rounds_ms: list[float] = field(default_factory=list)  # one step's time in each round
    warm_first_step_seconds: float | None = None
    peak_mib: float | None = None

    @property
    def median_ms(self) -> float:
        return statistics.median(self.rounds_ms)


def start(contender: str, worker: Worker) -> Timing:
    """Its one round is a first guess."""
    timing = Timing(contender, *worker.run(1))
    seconds = math.inf
    for _ in range(2):  # Some compile again on the second step; none should do so in a round.
        seconds, timing.last_loss = worker.run(1)
    timing.rounds_ms.append(1000 * seconds)
    return timing


def run_rounds(
    entries: list[tuple[Worker, Timing]], rounds: int, steps: int, is_enough: Callable[[], bool] = lambda: False
) -> None:
    """Replaces each timing's rounds. It stops early once `is_enough`."""
    for _, timing in entries:
        timing.rounds_ms.clear()
    for index in tqdm(range(rounds), desc="rounds", leave=False, disable=None):
        first = index % len(entries)
        for worker, timing in entries[first:] + entries[:first]:
            worker.warm_up()
            seconds, timing.last_loss = worker.run(steps)
            timing.rounds_ms.append(1000 * seconds)
        if is_enough():
            break
