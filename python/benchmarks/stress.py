"""The checks of size and endurance that are too slow for the tests. It needs 12 GiB of memory."""

import argparse
import json
import os
import resource
import subprocess
import sys
import time

import torch
import transformers
from torch import Tensor, nn

import ampc
from benchmarks.memory import resident_mib


def huge_tensors() -> bool:
    """An input of over 2^31 elements goes through a kernel, a gather, a matrix product and their gradients."""
    rows, width = 2**21 + 64, 1024
    x = torch.zeros(rows, width, dtype=torch.bool)
    x[0, 1] = x[-1, -1] = x[-2, 5] = True
    model = nn.Linear(width, 8)

    def loss_fn(model: nn.Module, x: Tensor, picked: Tensor) -> Tensor:
        y: Tensor = model(x.float()) - model.get_parameter("bias")
        return y.sum() + y[picked].sum()

    before = model.weight.detach().clone()
    ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters(), lr=1))(x, torch.tensor([rows - 1]))
    expected = torch.zeros(width)
    expected[[1, -1, 5]] = torch.tensor([1.0, 2, 1])
    error = (before - model.weight - expected).abs().max().item()
    print(f"{x.numel():,} elements: the update is off by {error:.1e}")
    return error < 1e-5


def long_run() -> bool:
    """With dropout, a schedule, three batch sizes, and a NaN in every hundredth batch."""
    model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    step = ampc.compile_step(
        lambda m, x: m(x).square().mean(), model, optimizer, dtype=torch.float16, scheduler=scheduler
    )
    sizes = {}
    for index in range(1, 20_001):
        step(torch.randn(8 + index % 3, 32) * (1 if index % 100 else torch.nan))
        if index in (2_000, 20_000):
            sizes[index] = resident_mib()
    print(f"resident memory: {sizes[2_000]:.1f} MiB after 2,000 steps, {sizes[20_000]:.1f} MiB after 20,000")
    return sizes[20_000] - sizes[2_000] < 4


def first_step_of(layers: int) -> dict[str, float]:
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=64, n_head=2, vocab_size=512, n_positions=32, use_cache=False
    )
    model = transformers.GPT2LMHeadModel(config)
    step = ampc.compile_step(lambda m, x: m(input_ids=x, labels=x).loss, model, torch.optim.AdamW(model.parameters()))
    before, start = resident_mib(), time.process_time()
    step(torch.randint(512, (2, 32)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": time.process_time() - start, "mib": peak - before}


def compile_growth() -> bool:
    found = {}
    for layers in (4, 40):
        command = [sys.executable, "-m", "benchmarks.stress", "--layers", str(layers)]
        cold = os.environ | {"AMPC_CACHE_DIR": "", "OMP_NUM_THREADS": "1"}
        found[layers] = json.loads(subprocess.run(command, env=cold, capture_output=True, check=True).stdout)
        print(f"GPT of {layers} layers: first step {found[layers]['seconds']:.1f} s, {found[layers]['mib']:.0f} MiB")
    return all(found[40][figure] < 12 * found[4][figure] for figure in found[4])


CHECKS = {"long-run": long_run, "compile-growth": compile_growth, "huge-tensors": huge_tensors}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev stress", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    parser.add_argument("--layers", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.layers:
        print(json.dumps(first_step_of(options.layers)))
    elif failed := [name for name in options.only if not CHECKS[name]()]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
