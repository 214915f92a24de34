"""The stage that runs pytest's tests for one device, in several processes. See jobs/share_tests.py."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_check.host import ROOT, Host, Run
from gpu_check.jobs import load
from gpu_check.report import Result

# Each takes a CUDA context, and they all take turns on the card.
MAX_PROCESSES = 12


def run_tests(host: Host, deadline: float, keyword: str, tests: Path = ROOT / "test/python") -> Result:
    folder = host.scratch / "tests"
    folder.mkdir()
    command = [*host.python("pytest"), str(tests), "-k", keyword, "-q", "--tb=short", "--capture=sys"]
    # The checkout's settings would put its own ampc first on the path.
    command += ["-o", "pythonpath=", "-p", "gpu_check.jobs.share_tests", "-p", "no:cacheprovider"]
    command += ["-p", "no:faulthandler", f"--share-folder={folder}"]
    command += [f"--share-seconds={max(1, (deadline - time.monotonic()) / 2)}"]
    command += (
        ["--share-device=simulated", f"--simulator={host.simulator}"] if host.simulator else ["--share-device=cuda"]
    )
    environment = {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def claimed() -> int:
        return len(list(folder.glob("*.trace")))

    def work(_: int) -> Run:
        """Replaces a process that has died, as long as there are tests left and that gets any further."""
        while True:
            before = claimed()
            run = host.run("tests", command, deadline, environment)
            if claimed() in (before, len(load(folder / "list.json").get("tests", ()))) or host.is_over(deadline):
                return run

    processes = min(MAX_PROCESSES, max(1, len(os.sched_getaffinity(0)) * 3 // 4))
    with ThreadPoolExecutor(processes) as pool:
        runs = list(pool.map(work, range(processes)))
    return _gather(folder, runs[0])


def _outcome(folder: Path, index: int) -> dict[str, str]:
    trace = folder / f"{index}.trace"
    if not trace.exists():
        return {"outcome": "not reached", "message": ""}
    stack = trace.read_text(encoding="utf-8", errors="replace")[:3000]
    return load(folder / f"{index}.json") or {"outcome": "did not finish", "message": stack}


def _gather(folder: Path, run: Run) -> Result:
    listing = load(folder / "list.json")
    if not listing:
        return Result.of("", [f"pytest {run.problem} before it ran a test\n{run.output[-3000:]}"])
    outcomes = {name: _outcome(folder, index) for index, name in enumerate(listing["tests"])}
    counts = Counter(test["outcome"] for test in outcomes.values())
    problems = [f"{name} could not be collected\n{text}" for name, text in listing["errors"].items()]
    problems += [
        f"{name} {test['outcome']}\n{test['message']}"
        for name, test in outcomes.items()
        if test["outcome"] in ("failed", "did not finish")
    ]
    if "not reached" in counts:
        problems.insert(0, f"pytest {run.problem or 'stopped'} with {counts['not reached']} tests left")
    if not problems and "passed" not in counts:
        problems.append("no test was chosen, or all were skipped")
    return Result.of(", ".join(f"{count} {outcome}" for outcome, count in counts.items()), problems, outcomes)
