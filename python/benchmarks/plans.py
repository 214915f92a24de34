"""Counts the launches and the bytes of each workload's step on CUDA, from its plan: `python -m benchmarks.plans`.

It needs no GPU, and times nothing.
"""

from dataclasses import dataclass

import ampc
from ampc._native import runtime
from ampc._step.standalone import exported_module
from benchmarks.others import build
from benchmarks.results import markdown
from benchmarks.workloads import WORKLOADS

TARGET = "sm_90"


@dataclass(frozen=True)
class Counts:
    commands: int
    # Those of the commands that are cuDNN's fused attention, in either direction.
    attention_calls: int
    # In bytes.
    moved: int
    arena: int

    @staticmethod
    def of(source: str, options: str) -> "Counts":
        plan = runtime.explain(source, options)
        commands = plan["commands"]
        arena = next(part["bytes"] for part in plan["memory"] if part["part"].startswith("activations"))
        attention_calls = sum("attention" in command["kind"] for command in commands)
        return Counts(len(commands), attention_calls, sum(command["bytes"] for command in commands), arena)


def source_of(name: str, size: str) -> str:
    workload = build(name, size, 0.1, "cpu")
    optimizer = workload.make_optimizer(workload.model.parameters())
    step = ampc.compile_step(workload.loss_fn, workload.model, optimizer, max_grad_norm=workload.max_grad_norm)
    return exported_module(step._loop, tuple(workload.batch))[0]


def main() -> None:
    rows: list[tuple[str, ...]] = [("", "commands", "unfused", "GB moved", "unfused", "arena, GB", "unfused")]
    for name in WORKLOADS:
        source = source_of(name, "gpu")
        plans = [Counts.of(source, f"target={TARGET} weight-copies=false fusion={each}") for each in ("true", "false")]
        sizes = [*(plan.moved for plan in plans), *(plan.arena for plan in plans)]
        rows.append((f"`{name}`", *(str(plan.commands) for plan in plans), *(f"{size / 1e9:.1f}" for size in sizes)))
    print(markdown(rows))


if __name__ == "__main__":
    main()
