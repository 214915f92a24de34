"""Measures what a new batch shape costs: `python -m benchmarks.shapes text`."""

import argparse
import random
import statistics
import time

import torch
from torch import Tensor

import ampc
from benchmarks.memory import resident_mib
from benchmarks.workloads import WORKLOADS, Workload


def batch_of(workload: Workload, rows: int, length: int) -> list[Tensor]:
    """A sequence workload's batch, with its values repeated to another number of rows and another length."""
    old_rows, old_length = workload.batch[0].shape[:2]
    batch = []
    for tensor in workload.batch:
        tensor = tensor[torch.arange(rows) % old_rows]
        for dim in range(1, tensor.dim() - tensor.is_floating_point()):
            tensor = tensor.index_select(dim, torch.arange(length) % old_length)
        batch.append(tensor)
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["text", "parser"])
    parser.add_argument("--size", choices=["tiny", "cpu"], default="cpu")
    parser.add_argument("--lengths", type=int, default=200, help="how many, from 8 upwards")
    parser.add_argument("--vary-rows", action="store_true", help="also draw each batch's size, down to half")
    options = parser.parse_args()
    torch.manual_seed(0)
    generator = random.Random(0)
    workload = WORKLOADS[options.workload](options.size, 0.1)
    optimizer = workload.make_optimizer(workload.model.parameters())
    step = ampc.compile_step(workload.loss_fn, workload.model, optimizer, max_grad_norm=workload.max_grad_norm)

    # The largest batch comes first, so that the arena does not grow.
    *lengths, longest = range(8, 8 + options.lengths)
    generator.shuffle(lengths)
    most_rows = len(workload.batch[0])
    shapes = [(most_rows, longest)]
    shapes += [(generator.randint(most_rows // 2, most_rows) if options.vary_rows else most_rows, n) for n in lengths]
    costs, built, memory = [], [], []
    for shape in shapes:
        batch, marks = batch_of(workload, *shape), [time.perf_counter()]
        for _ in range(2):
            float(step(*batch).loss)
            marks.append(time.perf_counter())
        costs.append((marks[1] - marks[0]) - (marks[2] - marks[1]))
        built.append(next(reversed(step._loop.whole.plans.plans.values())).program.kernel_counts.built)
        memory.append(resident_mib())

    later = sorted(costs[2:])
    print(f"first shape {costs[0]:.2f} s, {built[0]} kernels built; second {costs[1]:.2f} s, {built[1]} built")
    print(f"{len(later)} later shapes: median {statistics.median(later):.2f} s, most {later[-1]:.2f} s")
    print(f"  {sum(cost > 0.5 for cost in later)} took over 0.5 s; {sum(map(bool, built[2:]))} built a kernel")
    print(f"traces: {len(step._loop.whole.plans.traces)}")
    print("resident MiB after each quarter:", *(f"{memory[len(memory) * n // 4 - 1]:.0f}" for n in (1, 2, 3, 4)))


if __name__ == "__main__":
    main()
