"""Times sorts, searches and scatters against eager PyTorch. Run it as `python -m benchmarks.orders [NAME...]`."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ampc

_SIZE, _ROUNDS = 2**20, 5
Case = Callable[[Tensor, Tensor, Tensor], Tensor]
# Each takes a million trained floats, a million integers below a 64th of that, and the starts of bags of 16.
CASES: dict[str, Case] = {
    "sort": lambda x, *_: x.sort().values,
    "sort-rows": lambda x, *_: x.view(-1, 1024).sort().values,
    "sort-short": lambda x, *_: x.view(-1, 16).sort().values,
    "sort-integers": lambda x, i, _: x[i.argsort(stable=True)],
    "topk-10": lambda x, *_: x.topk(10).values,
    "topk-10000": lambda x, *_: x.topk(10_000).values,
    "topk-rows": lambda x, *_: x.view(-1, 1024).topk(8).values,
    "topk-short": lambda x, *_: x.view(-1, 16).topk(2).values,
    "scatter-amax": lambda x, i, _: x.new_zeros(_SIZE // 64).scatter_reduce(0, i, x, "amax"),
    "searchsorted": lambda x, i, starts: x * torch.searchsorted(starts, i * 64),
    "bag-mean": lambda x, i, starts: F.embedding_bag(i, x.view(-1, 16), starts, mode="mean"),
    "bag-max": lambda x, i, starts: F.embedding_bag(i, x.view(-1, 16), starts, mode="max"),
}


def step_seconds(case: Case) -> tuple[float, float]:
    """The CPU time of a whole step, eager and compiled, each as the median of rounds that alternate."""
    model = nn.ParameterList([torch.randn(_SIZE)])
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    batch = torch.randint(_SIZE // 64, (_SIZE,)), torch.arange(0, _SIZE, 16)

    def loss_fn(model: nn.ParameterList, *integers: Tensor) -> Tensor:
        return case(model[0], *integers).square().mean()

    def eager() -> None:
        loss_fn(model, *batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def seconds(run: Callable[[], object]) -> float:
        start = time.process_time()
        run()
        return time.process_time() - start

    compiled = functools.partial(ampc.compile_step(loss_fn, model, optimizer, fullgraph=True), *batch)
    rounds = [(seconds(eager), seconds(compiled)) for _ in range(1 + _ROUNDS)][1:]
    return statistics.median(x for x, _ in rounds), statistics.median(x for _, x in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - CASES.keys():
        parser.error(f"no case is named {min(unknown)}")
    torch.set_num_threads(options.threads)
    print("| a step, CPU time | eager, ms | ampc, ms | ampc / eager |\n|---|---:|---:|---:|")
    for name in options.names or CASES:
        eager, compiled = step_seconds(CASES[name])
        print(f"| {name} | {1e3 * eager:.1f} | {1e3 * compiled:.1f} | {compiled / eager:.2f} |", flush=True)


if __name__ == "__main__":
    main()
