"""report.json and report.md, which are rewritten whenever a stage starts or ends."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from gpu_check.figures import (
    BENCH_STAGES,
    FP8_STAGES,
    Speedup,
    Target,
    bandwidth_target,
    fp8_target,
    group_commands,
    mean_speed_target,
    speed_target,
)
from gpu_check.jobs import load, save

FORMAT_VERSION = 2
SIMULATED = (
    "**Nothing in this report comes from a GPU.** The simulator stood in for the card, at size tiny, and the peers "
    "ran on the CPU. The times say nothing about any card, and there is no verdict on the targets."
)
MAX_DETAILS = 12


@dataclass
class Result:
    status: Literal["passed", "failed", "not run", "unfinished"]
    summary: str = ""
    # Each is a line that says what went wrong, and then the evidence.
    problems: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0

    @staticmethod
    def of(summary: str, problems: list[str], data: dict[str, Any] | None = None) -> "Result":
        return Result("failed" if problems else "passed", summary, problems, data or {})


class Report:
    def __init__(self, folder: Path, stages: Iterable[str], simulated: bool, wheel_sha256: str = "") -> None:
        self.folder, self.simulated, self.wheel_sha256 = folder, simulated, wheel_sha256
        self.stages = {name: Result("not run") for name in stages}
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        self._lock = threading.Lock()

    def resume(self) -> None:
        """Takes over the results in the folder, if it has any. Raises ValueError if they are of another check."""
        earlier = load(self.folder / "report.json")
        if not earlier:
            return
        identity = {"version": FORMAT_VERSION, "simulated": self.simulated, "wheel_sha256": self.wheel_sha256}
        for key, value in identity.items():
            if earlier.get(key) != value:
                raise ValueError(f"its {key} is {earlier.get(key)}, and this run's is {value}")
        self.started = earlier["started"]
        self.stages |= {name: Result(**result) for name, result in earlier["stages"].items()}

    def has_failed(self, stages: Iterable[str]) -> bool:
        return any(self.stages[name].status in ("failed", "unfinished") for name in stages)

    def record(self, stage: str, result: Result) -> None:
        with self._lock:
            self.stages[stage] = result
            document = {
                "version": FORMAT_VERSION,
                "simulated": self.simulated,
                "wheel_sha256": self.wheel_sha256,
                "started": self.started,
                "targets": [asdict(target) for target in self.targets()],
                "stages": {name: asdict(result) for name, result in self.stages.items()},
            }
            save(self.folder / "report.json", document)
            (self.folder / "report.md").write_text(self.markdown(), encoding="utf-8")

    def targets(self) -> list[Target]:
        if self.simulated:
            return []
        speedups = {name: Speedup.of(bench.data, bench.status == "passed") for name, bench in self._benches().items()}
        return [
            *(speed_target(name, speedup) for name, speedup in speedups.items()),
            mean_speed_target(speedups.values()),
            *(fp8_target(name, self.stages[name].data, self.stages[name].status == "passed") for name in FP8_STAGES),
            bandwidth_target(self.stages["profile"].data),
        ]

    def _benches(self) -> dict[str, Result]:
        return {workload: self.stages[stage] for stage, workload in BENCH_STAGES.items()}

    def overview(self) -> str:
        parts = ["# GPU check", *([SIMULATED] if self.simulated else [])]
        rows = [(name, one.status, f"{one.seconds:.0f}", one.summary) for name, one in self.stages.items()]
        parts.append(_table(("stage", "result", "seconds", "summary"), rows))
        if targets := self.targets():
            verdicts = {True: "met", False: "**missed**", None: "no verdict"}
            judged = [(target.name, target.figure, verdicts[target.met]) for target in targets]
            parts.append(_table(("target, for an H100", "in this run", "verdict"), judged))
        return "\n\n".join(parts)

    def problems(self, details: int) -> str:
        """Each stage's first few problems come with their evidence. report.json has all of it."""
        parts = []
        for name, result in self.stages.items():
            for index, problem in enumerate(result.problems):
                headline, _, evidence = problem.partition("\n")
                parts.append(f"- {name}: {headline}")
                if evidence.strip() and index < details:
                    parts.append("\n" + "".join(f"      {line}\n" for line in evidence.strip().splitlines()))
        return "\n".join(parts)

    def markdown(self) -> str:
        facts = {"started": self.started, **self.stages["setup"].data}
        sections = {
            "Problems": self.problems(MAX_DETAILS),
            "Host": _table(("", ""), list(facts.items())),
            "Benchmark": _benchmark(self._benches() | {name: self.stages[name] for name in FP8_STAGES}),
            "Profile": _profile(self.stages["profile"].data),
        }
        parts = [self.overview(), *(f"## {title}\n\n{text}" for title, text in sections.items() if text)]
        return "\n\n".join(parts) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def _benchmark(benches: dict[str, Result]) -> str:
    rows = [
        (
            f"`{workload}`",
            timing["contender"],
            f"{timing['median_ms']:.2f}",
            f"{min(timing['rounds_ms']):.2f} to {max(timing['rounds_ms']):.2f}",
            f"{timing['first_step_seconds']:.1f}",
            f"{timing['first_loss']:.3f}",
        )
        for workload, bench in benches.items()
        for timing in bench.data.get("timings", ())
    ]
    header = "workload", "contender", "median, ms", "range, ms", "first step, s", "first loss"
    return _table(header, rows) if rows else ""


def _profile(data: dict[str, Any]) -> str:
    if not data:
        return ""
    copy, matmul = data["copy_bytes_per_second"], data["matmul_flops_per_second"]
    facts = [f"A copy reads and writes {copy / 1e9:.0f} GB/s, and a bf16 product runs at {matmul / 1e12:.1f} TFLOP/s."]
    if "step_seconds" in data:
        facts.append(
            f"A step takes {1e3 * data['step_seconds']:.2f} ms; the first took {data['first_step_seconds']:.1f} s."
        )
    if "new_length_seconds" in data:
        facts.append(f"The first step at a third new length took {data['new_length_seconds']:.2f} s.")
    if data.get("peak_bytes"):
        facts.append(f"At most {data['peak_bytes'] / 2**30:.1f} GiB were in use.")
    if "commands" not in data:
        return "\n".join(facts)

    groups = group_commands(data["commands"])
    total = sum(group.total_seconds for group in groups)
    facts.append(
        f"Timed one by one its commands take {1e3 * total:.2f} ms. Each time includes the gap between two events, "
        f"and the shortest is {1e6 * min(group.seconds for group in groups):.1f} µs."
    )
    if not any(group.kind == "attention" for group in groups):
        facts.append("**Attention did not go to cuDNN.** profile.log may say why.")
    if not any(group.name == "amp.linear" for group in groups):
        facts.append("**No product has a cuBLASLt epilogue.** profile.log may say why.")

    moving, multiplying = [], []
    for group in groups:
        common = (f"`{group.name}`", group.count, f"{1e6 * group.seconds:.1f}", f"{group.total_seconds / total:.1%}")
        source = group.source.rpartition("/")[2]
        if group.flops:
            rate = group.rate(group.flops)
            work = (f"{group.flops / 1e9:.3f}", f"{rate / 1e12:.1f}", f"{rate / matmul:.0%}")
            multiplying.append((*common, *work, source))
        else:
            rate = group.rate(group.bytes)
            moving.append((*common, f"{group.bytes / 1e6:.3f}", f"{rate / 1e9:.0f}", f"{rate / copy:.0%}", source))
    header = ("calls", "µs each", "of the step")
    return "\n\n".join(
        [
            "\n".join(facts),
            _table(("kernel or copy", *header, "MB", "GB/s", "of the copy's rate", "source"), moving),
            _table(("library call", *header, "GFLOP", "TFLOP/s", "of the product's rate", "source"), multiplying),
        ]
    )
