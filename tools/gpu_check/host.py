"""The scratch installation of the wheel, and the processes that run against it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_check.jobs import load

ROOT = Path(__file__).resolve().parents[2]
CACHE_VARIABLES = ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TMPDIR")


@dataclass(frozen=True)
class Run:
    """How a process ended: with no problem, or with one in words."""

    problem: str | None
    output: str
    data: Any = None

    def explain(self, what: str) -> list[str]:
        return [f"{what} {self.problem}\n{self.output[-3000:]}"] if self.problem else []


@dataclass
class Host:
    scratch: Path
    out: Path
    simulator: Path | None
    # Once it is set, every process is ended as if its time were up.
    interrupted: threading.Event = field(default_factory=threading.Event)

    @property
    def site(self) -> Path:
        return self.scratch / "site"

    def install(self, wheel: Path) -> None:
        """Unpacks the wheel, which needs no pip. Beside it goes the checkout's Python code, except ampc."""
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self.site)
        for program in self.site.glob("ampc/bin/*"):
            program.chmod(0o755)
        for package in (ROOT / "python/benchmarks", ROOT / "python/examples", ROOT / "tools/gpu_check"):
            shutil.copytree(package, self.site / package.name)
        if self.simulator:
            shutil.copy(ROOT / "test/python/simulator.py", self.site)

    def python(self, module: str, simulate: bool = False) -> list[str]:
        wrapper = ["gpu_check.jobs.simulated", str(self.simulator)] if simulate and self.simulator else []
        return [sys.executable, "-P", "-m", *wrapper, module]

    def run_job(
        self,
        name: str,
        command: Sequence[str],
        deadline: float,
        size: str = "gpu",
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] = {},
    ) -> Run:
        """Runs a program of `jobs`. What it has saved is returned even if it fails."""
        result = self.scratch / f"{name}.json"
        setting = ["cpu", "tiny"] if self.simulator else ["cuda", size]
        run = self.run(name, [*command, str(result), *setting, *arguments], deadline, environment)
        return Run(run.problem, run.output, load(result))

    def run(self, name: str, command: Sequence[str], deadline: float, environment: Mapping[str, str] = {}) -> Run:
        """Runs a command until the deadline. Its output is added to NAME.log as it comes."""
        with (self.out / f"{name}.log").open("a+", encoding="utf-8", errors="replace") as log:
            start = log.tell()
            process = subprocess.Popen(
                command,
                cwd=self.scratch,
                env=self._environment() | dict(environment),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            while process.poll() is None and not self.is_over(deadline):
                time.sleep(0.05)
            problem = self._problem(process.returncode)
            # Python prints its stack on SIGABRT, which shows where it hung.
            for number in (signal.SIGKILL,) if process.returncode is not None else (signal.SIGABRT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(2)
            log.seek(start)
            return Run(problem, log.read())

    def is_over(self, deadline: float) -> bool:
        return time.monotonic() >= deadline or self.interrupted.is_set()

    def _problem(self, status: int | None) -> str | None:
        if status is None:
            return "was interrupted" if self.interrupted.is_set() else "ran out of time"
        if status < 0:
            return f"was ended by a signal: {signal.strsignal(-status)}"
        return f"exited with status {status}" if status else None

    def _environment(self) -> dict[str, str]:
        environment = dict(os.environ) | dict.fromkeys(CACHE_VARIABLES, str(self.scratch))
        for name, folder in (("PYTHONPATH", self.site), ("PATH", self.site / "ampc/bin")):
            inherited = environment.get(name, os.defpath if name == "PATH" else "")
            environment[name] = os.pathsep.join(filter(None, [str(folder), inherited]))
        return environment | dict.fromkeys(("PYTHONUNBUFFERED", "PYTHONFAULTHANDLER", "HF_HUB_OFFLINE"), "1")
