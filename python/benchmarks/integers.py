"""Times bf16 steps with integer products against the same steps with f32 ones: `python -m benchmarks.integers`.

On a CPU that has AVX-512, both are the same. Set `ONEDNN_MAX_CPU_ISA=AVX2` to compare them there.
"""

import argparse
import os
from functools import partial
from unittest import mock

import ampc
from benchmarks.costs import Run, print_ratio
from benchmarks.others import EVERY_WORKLOAD, USUAL_WORKLOADS, build


def warm_step(name: str, in_integers: bool) -> Run:
    workload = build(name, "cpu", 0.1, "cpu")
    optimizer = workload.make_optimizer(workload.model.parameters())
    step = ampc.compile_step(workload.loss_fn, workload.model, optimizer, repair=False)
    with mock.patch.dict(os.environ, AMPC_INTEGER_PRODUCTS=str(int(in_integers))):
        step(*workload.batch)
    return partial(step, *workload.batch)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.integers", description=__doc__)
    parser.add_argument("--pairs", type=int, default=12)
    parser.add_argument("--workloads", nargs="*", choices=list(EVERY_WORKLOAD), default=list(USUAL_WORKLOADS))
    options = parser.parse_args()
    print("| | step with f32 products, ms | speed with integers | quartiles |\n|---|---:|---:|---:|")
    for name in options.workloads:
        print_ratio(f"`{name}`", warm_step(name, False), warm_step(name, True), options.pairs)


if __name__ == "__main__":
    main()
