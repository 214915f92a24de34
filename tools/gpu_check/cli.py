"""Checks a wheel of ampc on this host's GPU: parity tests, compute-sanitizer, a profile and the benchmark.

It installs nothing outside a scratch folder, goes on past a failure or a hang, and writes its report as it goes.
The exit status is 1 if a stage of this run failed. A missed speed target is reported, and is not a failure.
"""

import argparse
import hashlib
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gpu_check import parity, stages
from gpu_check.figures import BENCH_STAGES, FP8_STAGES, PEERS
from gpu_check.host import ROOT, Host
from gpu_check.report import Report, Result

Stage = Callable[[Host, float], Result]  # Takes a deadline, on the monotonic clock.

# The stages of a phase run side by side. Those that time things run alone.
PHASES = [("tests", "sanitizer"), ("profile",), *((name,) for name in (*BENCH_STAGES, *FP8_STAGES))]
STAGES = [name for phase in PHASES for name in phase]
# With the set-up and the report, a run of one phase stays under ten minutes.
PHASE_SECONDS = 560
SIMULATOR_PATIENCE = 3
SET_UP_SHARE = 0.3


def phases_of(chosen: Collection[str]) -> list[list[str]]:
    return [names for phase in PHASES if (names := [name for name in phase if name in chosen])]


def files_of(stage: str) -> list[str]:
    logs = stages.SANITIZER_TOOLS if stage == "sanitizer" else (stage,)
    return [*(f"{name}.log" for name in logs), *(["profile.mlir"] if stage == "profile" else [])]


def run_stage(host: Host, report: Report, name: str, stage: Stage, deadline: float) -> None:
    start = time.monotonic()
    print(f"{name}: started, with {deadline - start:.0f} s", flush=True)
    report.record(name, Result("unfinished"))
    try:
        result = stage(host, deadline)
    except Exception:
        result = Result("failed", problems=[f"the check itself failed\n{traceback.format_exc()}"])
    result.seconds = time.monotonic() - start
    report.record(name, result)
    print(f"{name}: {result.status} after {result.seconds:.0f} s", flush=True)


def run_stages(host: Host, report: Report, chosen: Mapping[str, Stage], seconds: float) -> None:
    """Each phase gets an equal share of the time that is left, so what one does not use goes to the later ones."""
    end = time.monotonic() + seconds
    run_stage(host, report, "setup", chosen["setup"], time.monotonic() + SET_UP_SHARE * seconds)
    if report.has_failed(["setup"]):
        return
    phases = phases_of(chosen)
    for index, names in enumerate(phases):
        if host.interrupted.is_set():
            return
        now = time.monotonic()
        deadline = now + (end - now) / (len(phases) - index)
        with ThreadPoolExecutor() as pool:
            for future in [pool.submit(run_stage, host, report, name, chosen[name], deadline) for name in names]:
                future.result()


def open_report(options: argparse.Namespace) -> Report:
    """Drops what an earlier run has left of the stages that this one replaces."""
    digest = hashlib.sha256(options.wheel.read_bytes()).hexdigest()
    options.out.mkdir(parents=True, exist_ok=True)
    report = Report(options.out, ("setup", *STAGES), options.simulator is not None, digest)
    if options.resume:
        report.resume()
    for stage in ("setup", *(options.only if options.resume else STAGES)):
        report.stages[stage] = Result("not run")
        for name in files_of(stage):
            (options.out / name).unlink(missing_ok=True)
    return report


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/check-gpu", description=__doc__)
    add = parser.add_argument
    add("--wheel", type=Path, metavar="FILE", help="default: the one in dist/")
    add("--out", type=Path, metavar="DIR", help="for the report and the logs (default: $OUT, or else gpu-report/)")
    names = f"of {', '.join(STAGES)}; bench stands for all that time a workload"
    add("--only", nargs="+", choices=[*STAGES, "bench"], metavar="STAGE", help=names)
    add("--resume", action="store_true", help="keep the other stages' results in the report that is there")
    add("-k", default="", dest="keyword", metavar="EXPRESSION", help="run only the tests that match, as in pytest")
    add("--peers", nargs="*", metavar="NAME", help=f"contenders of tools/dev bench (default: {' '.join(PEERS)})")
    add("--seconds", type=int, help=f"the time limit for all stages together (default: {PHASE_SECONDS} for each)")
    add(
        "--simulator",
        type=Path,
        metavar="DIR",
        help="use no GPU, but the simulator in DIR, such as build/test/simulator",
    )
    options = parser.parse_args(arguments)

    if options.wheel is None:
        wheels = list(ROOT.glob("dist/ampc-*.whl"))
        if len(wheels) != 1:
            parser.error(f"{ROOT / 'dist'} has {len(wheels)} wheels: run tools/dev wheel, or name one with --wheel")
        options.wheel = wheels[0]
    if not options.wheel.is_file():
        parser.error(f"--wheel must name a file, and {options.wheel} does not")
    if options.simulator and not (options.simulator / "libcuda.so.1").exists():
        parser.error(f"{options.simulator} has no libcuda.so.1; tools/dev build puts one in build/test/simulator")
    only = options.only or (["tests", "sanitizer", "profile", "bench-gpt", "fp8-bf16"] if options.simulator else STAGES)
    options.only = [name for name in STAGES if name in only or (name in BENCH_STAGES and "bench" in only)]
    if options.seconds is None:
        options.seconds = (
            PHASE_SECONDS * len(phases_of(options.only)) * (SIMULATOR_PATIENCE if options.simulator else 1)
        )
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if options.peers is None:
        options.peers = PEERS[:1] if options.simulator else PEERS
    options.simulator = options.simulator and options.simulator.resolve()
    options.out = (options.out or Path(os.environ.get("OUT") or ROOT / "gpu-report")).resolve()
    try:
        options.report = open_report(options)
    except OSError as error:
        parser.error(f"cannot write the report in {options.out}: {error.strerror}")
    except ValueError as error:
        parser.error(f"cannot resume the report in {options.out}: {error}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    available: dict[str, Stage] = {
        "setup": partial(stages.set_up, wheel=options.wheel),
        "tests": partial(parity.run_tests, keyword=options.keyword),
        "sanitizer": stages.sanitize,
        "profile": stages.profile,
        **{name: partial(stages.bench, workload=each, peers=options.peers) for name, each in BENCH_STAGES.items()},
        **{name: partial(stages.bench_fp8, stage=name) for name in FP8_STAGES},
    }
    report, chosen = options.report, {name: available[name] for name in ("setup", *options.only)}
    # A dump of a process that holds a model would take much of the time and the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory(prefix="ampc-", ignore_cleanup_errors=True) as scratch:
        host = Host(Path(scratch), options.out, options.simulator)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: host.interrupted.set())
        run_stages(host, report, chosen, options.seconds)
    print(*filter(None, [report.problems(details=1), report.overview()]), sep="\n\n")
    print(f"\nThe whole report is {options.out / 'report.md'}")
    return int(report.has_failed(chosen) or host.interrupted.is_set())


if __name__ == "__main__":
    sys.exit(main())
