"""Times a training step under ampc and under tuned PyTorch, in alternating rounds."""

import argparse
import json
import math
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from benchmarks import floor
from benchmarks.chart import chart
from benchmarks.contenders import CONTENDERS, is_peer, usual_contenders
from benchmarks.others import EVERY_WORKLOAD, USUAL_WORKLOADS, build
from benchmarks.results import Result, best_peer, speed_over, summary
from benchmarks.rounds import BenchError, Timing, Worker, run_rounds, start, tuning_of

FORMAT_VERSION = 1
SHORTEST_TURN_MS = 250
# Rounds go on until each of ampc's ratios is known to within this share.
RESOLUTION = 0.05
FEWEST_ROUNDS, MOST_ROUNDS = 9, 41


def is_resolved(timings: Sequence[Timing]) -> bool:
    speeds = (speed_over(best_peer(timings), timing) for timing in timings if not is_peer(timing.contender))
    has_rounds = len(timings[0].rounds_ms) >= FEWEST_ROUNDS
    return has_rounds and all(speed is None or speed.is_within(RESOLUTION) for speed in speeds)


def time_contenders(workload: str, options: argparse.Namespace) -> list[Timing]:
    def launch(contender: str, cleanup: ExitStack, cache: str = "") -> Worker:
        command = [sys.executable, "-P", "-m", "benchmarks.worker", contender, workload, options.size]
        command += [str(options.dropout), options.device, str(options.batches)]
        return Worker(f"{contender} on {workload}", command, options.tunings.get(contender, {}), cleanup, cache)

    with ExitStack() as cleanup:
        entries = []
        for contender in tqdm(options.contenders, desc=f"{workload}: first steps", leave=False, disable=None):
            worker = launch(contender, cleanup)
            entries.append((worker, start(contender, worker)))
        timings = [timing for _, timing in entries]
        steps = options.steps or math.ceil(SHORTEST_TURN_MS / min(timing.median_ms for timing in timings))
        run_rounds(entries, options.rounds or MOST_ROUNDS, steps, lambda: not options.rounds and is_resolved(timings))
        for worker, timing in entries:
            timing.peak_mib = worker.measure_memory()
            if timing.contender not in ("eager", "autocast"):
                with ExitStack() as brief:
                    timing.warm_first_step_seconds = launch(timing.contender, brief, worker.cache).run(1)[0]
        return timings


def measure(workload: str, options: argparse.Namespace) -> Result:
    # The better of two, since a virtual machine may lose a core for seconds.
    peak = floor.peak_flops(options.device)
    timings = time_contenders(workload, options)
    flops = options.batches * floor.matrix_flops(build(workload, options.size, options.dropout, options.device))
    return Result(workload, timings, flops, max(peak, floor.peak_flops(options.device)))


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.MULTILINE)
    units = torch.backends.cpu.get_cpu_capability()
    units += " with bf16" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ""
    return f"{models[0]}, {units}, {torch.get_num_threads()} threads"


def run(options: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    options.tunings = {name: tuning_of(name) for name in options.contenders if options.device == "cpu"}
    setting = {name: getattr(options, name) for name in ("size", "batches", "device", "dropout", "rounds", "steps")}
    setting |= {"hardware": hardware(options.device), "torch": str(torch.__version__)}
    print(", ".join(f"{name} {value}" for name, value in setting.items() if value is not None), flush=True)
    results = []
    for workload in options.workloads:
        results.append(measure(workload, options))
        print(f"\n{results[-1].table()}", flush=True)
        if options.json:
            document = {
                "version": FORMAT_VERSION,
                **setting,
                "workloads": {result.workload: result.rows() for result in results},
                "floors": {result.workload: result.floor() for result in results},
            }
            options.json.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        if options.chart:
            options.chart.write_text(chart(results, setting["hardware"]), encoding="utf-8")
    if len(results) > 1:
        print(f"\n{summary(results)}")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=list(USUAL_WORKLOADS),
        help=f"of {', '.join(EVERY_WORKLOAD)} (default: the first nine)",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    parser.add_argument("--size", choices=("tiny", "cpu", "gpu"), help="default: cpu, or gpu on cuda")
    parser.add_argument("--dropout", type=float, default=0.1, help="default: 0.1")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        metavar="NAME",
        help=f"of {', '.join(CONTENDERS)} (default: all that suit the device)",
    )
    parser.add_argument("--rounds", type=int, help=f"default: until the ratios are known to 5%%, or {MOST_ROUNDS}")
    parser.add_argument("--steps", type=int, help="timed steps in a round (default: enough to fill 0.25 s)")
    parser.add_argument("--batches", type=int, default=1, help="makes the batch this many times as large")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the step times here, as SVG")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results, with every round, here")
    options = parser.parse_args(arguments)

    on_cuda = options.device == "cuda"
    options.size = options.size or ("gpu" if on_cuda else "cpu")
    options.contenders = options.contenders or usual_contenders(options.device)
    if unknown := [name for name in options.workloads if name not in EVERY_WORKLOAD]:
        parser.error(f"no workload is named {unknown[0]}; choose from {', '.join(EVERY_WORKLOAD)}")
    if any(count is not None and count < 1 for count in (options.rounds, options.steps, options.batches)):
        parser.error("--rounds, --steps and --batches must be at least 1")
    if not 0 <= options.dropout < 1:
        parser.error("--dropout must be at least 0 and below 1")
    for flag, path in (("--json", options.json), ("--chart", options.chart)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{flag} must name a file in a folder that exists, and {path} does not")
    if on_cuda and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no CUDA device")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        run(parse(arguments))
    except BenchError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
