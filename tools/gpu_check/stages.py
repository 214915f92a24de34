"""What each stage runs, and what counts as its failure."""

import importlib.util
import json
import math
import os
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_check.figures import FP8_CONTENDER, FP8_STAGES, FP8_WORKLOAD
from gpu_check.host import ROOT, Host, Run
from gpu_check.report import Result

# The names that --amp-lower-to-nvvm gives.
OUR_KERNELS = "^amp[0-9]+_"
SANITIZER_TOOLS = ("memcheck", "racecheck")
# Their losses are means over thousands of tokens, which dropout and rounding hardly move.
_LANGUAGE_MODELS = ("gpt", "gpt2", "lora", FP8_WORKLOAD)


def set_up(host: Host, deadline: float, wheel: Path) -> Result:
    host.install(wheel)
    commit = host.site / "ampc/COMMIT"
    facts = {
        "wheel": wheel.name,
        "commit": commit.read_text(encoding="utf-8").strip() if commit.exists() else "unknown",
    }
    if not host.simulator and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        facts["driver"] = host.run("setup", query, deadline).output.partition("\n")[0]
    run = host.run_job("setup", host.python("gpu_check.jobs.environment"), deadline)
    if not run.problem:
        (host.out / "setup.log").unlink()  # It has nothing that the report lacks.
    summary = "the wheel is the ampc in use"
    if any(_differs(path, host.site / path.relative_to(ROOT / "python")) for path in ROOT.glob("python/ampc/**/*.py")):
        summary += ", but **its Python code is not the checkout's**"
    return Result.of("" if run.problem else summary, run.explain("the set-up"), facts | run.data)


def _differs(path: Path, other: Path) -> bool:
    return not other.exists() or path.read_bytes() != other.read_bytes()


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit / "bin")


def sanitize(host: Host, deadline: float) -> Result:
    training = host.python("gpu_check.jobs.training", simulate=True)
    if host.simulator:
        run = host.run_job("memcheck", training, deadline)
        summary = "compute-sanitizer needs a card; its program ran under the simulator's own checks"
        return Result("failed" if run.problem else "not run", summary, run.explain("the training run"))
    sanitizer = find_sanitizer()
    if sanitizer is None:
        return Result("not run", "compute-sanitizer is not on the PATH or in the CUDA toolkit's folder")

    def watch(tool: str) -> Run:
        command = [sanitizer, "--tool", tool, "--kernel-name", f"regex={OUR_KERNELS}", "--error-exitcode", "9"]
        command += ["--launch-timeout", "0", "--print-limit", "20", "--show-backtrace", "device"]
        if tool == "memcheck":
            # NVIDIA's libraries probe with calls that fail, and ampc checks each of its own.
            command += ["--report-api-errors", "no", "--padding", "256"]
        # Or an access past one tensor's end would land in the same block of PyTorch's pool, unnoticed.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return host.run_job(tool, [*command, *training], deadline, size="tiny", environment=uncached)

    with ThreadPoolExecutor() as pool:
        return _judge_sanitizer(dict(zip(SANITIZER_TOOLS, pool.map(watch, SANITIZER_TOOLS), strict=True)))


def _judge_sanitizer(runs: dict[str, Run]) -> Result:
    if all("Device not supported" in run.output for run in runs.values()):
        return Result("not run", "compute-sanitizer does not support this device")
    summaries, problems = [], []
    for tool, run in runs.items():
        # Racecheck's warnings need not change the exit status, so the count is read too.
        count = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+ \w+)", run.output)
        summaries.append(f"{tool}: {count[1] if count else 'no summary'}")
        if run.problem or not run.data or not count or not count[1].startswith("0 "):
            # The first finding is the cause; the end of the output has only its effects.
            problems.append(f"{tool} {run.problem or 'did not give a clean result'}\n{run.output[:3000]}")
    return Result.of("; ".join(summaries), problems)


def profile(host: Host, deadline: float) -> Result:
    # ampc takes a slower path, silently, when a library refuses a call. These put the library's reason in the log.
    reasons = {"CUDNN_LOGLEVEL_DBG": "2", "CUDNN_LOGDEST_DBG": "stderr", "CUBLASLT_LOG_LEVEL": "1"}
    reasons |= {"CUDNN_FRONTEND_LOG_INFO": "1", "CUDNN_FRONTEND_LOG_FILE": "stderr"}
    command = host.python("gpu_check.jobs.profile", simulate=True)
    run = host.run_job("profile", command, deadline, arguments=[str(host.out / "profile.mlir")], environment=reasons)
    summary = f"{len(run.data['commands'])} commands in a step" if "commands" in run.data else ""
    return Result.of(summary, run.explain("the profile"), run.data)


def bench(host: Host, deadline: float, workload: str, peers: Sequence[str]) -> Result:
    if workload == "lora" and importlib.util.find_spec("peft") is None:
        return Result("not run", "peft is not installed")
    return _time(host, deadline, f"bench-{workload}", workload, ("ampc", *peers))


def bench_fp8(host: Host, deadline: float, stage: str) -> Result:
    rival = FP8_STAGES[stage][0]
    if "torchao" in rival and importlib.util.find_spec("torchao") is None:
        return Result("not run", "torchao is not installed")
    return _time(host, deadline, stage, FP8_WORKLOAD, (FP8_CONTENDER, rival))


def _time(host: Host, deadline: float, stage: str, workload: str, contenders: Sequence[str]) -> Result:
    workers = {name: host.python("benchmarks.worker", simulate=name.startswith("ampc")) for name in contenders}
    command, arguments = host.python("gpu_check.jobs.bench"), [workload, json.dumps(workers)]
    run = host.run_job(stage, command, deadline, arguments=arguments)
    problems = run.explain("the benchmark")
    if errors := run.data.get("errors"):
        problems.append("; ".join(errors) + f"\n{run.output[-3000:]}")
    timings = run.data.get("timings", [])
    losses = {timing["contender"]: timing["first_loss"] for timing in timings}
    # Dropout masks differ, and that alone moves the loss of a small batch by a few per cent.
    tolerance = 0.01 if workload in _LANGUAGE_MODELS and not host.simulator else 0.1
    if losses and not math.isclose(min(losses.values()), max(losses.values()), rel_tol=tolerance):
        problems.append(f"the contenders disagree on the first loss, so their times cannot be compared\n{losses}")
    return Result.of(f"timed {', '.join(losses) or 'nothing'}", problems, {"timings": timings})
