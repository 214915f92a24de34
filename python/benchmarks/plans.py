"""Counts the launches and the bytes of each workload's step on CUDA, from its plan: `python -m benchmarks.plans`.

It needs no GPU, and times nothing.
"""

import ampc
from ampc import _runtime
from ampc._standalone import exported_module
from benchmarks.others import build
from benchmarks.results import markdown
from benchmarks.workloads import WORKLOADS


def source_of(name: str, size: str) -> str:
    workload = build(name, size, 0.1, "cpu")
    optimizer = workload.make_optimizer(workload.model.parameters())
    step = ampc.compile_step(workload.loss_fn, workload.model, optimizer, max_grad_norm=workload.max_grad_norm)
    return exported_module(step._loop, tuple(workload.batch))[0]


def main() -> None:
    rows: list[tuple[str, ...]] = [("", "commands", "unfused", "GB moved", "unfused", "arena, GB", "unfused")]
    for name in WORKLOADS:
        source = source_of(name, "gpu")
        plans = [
            _runtime.explain(source, f"target=sm_90 weight-copies=false fusion={fuses}") for fuses in ("true", "false")
        ]
        counts = [str(len(plan["commands"])) for plan in plans]
        moved = [sum(command["bytes"] for command in plan["commands"]) for plan in plans]
        arena = [
            next(part["bytes"] for part in plan["memory"] if part["part"].startswith("activations")) for plan in plans
        ]
        rows.append((f"`{name}`", *counts, *(f"{count / 1e9:.1f}" for count in moved + arena)))
    print(markdown(rows))


if __name__ == "__main__":
    main()
