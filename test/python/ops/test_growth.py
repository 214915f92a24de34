"""Work and memory that must grow no faster than n log n, judged by the plan and never by time."""

import re

import pytest
import torch
import torch.nn.functional as F

from ampc._native.runtime import lower
from support import Weights, sgd_step


def bags(mode):
    return lambda x, i: F.embedding_bag(i, x.view(-1, 4), torch.arange(0, len(i), 4) + i[0] // len(i), mode=mode)


def scatter(how):
    return lambda x, i: x[::4].scatter_reduce(0, i, x, how, include_self=False)


# Each takes n floats, and n integers below n / 4.
OPS = {
    **{f"scatter_{how}": scatter(how) for how in ("amax", "amin", "prod")},
    **{f"bag_{mode}": bags(mode) for mode in ("sum", "mean", "max")},
    "index_reduce": lambda x, i: x.index_reduce(0, i, x * 2, "amax"),
    "index_put": lambda x, i: x.index_put((i,), x * 2),
    "searchsorted": lambda x, i: x * torch.searchsorted(i.sort().values, x),
    "bucketize": lambda x, i: x * torch.bucketize(x, i.cumsum(0)),
    "isin": lambda x, i: x * torch.isin(i, i[::2] + 1),
    "multilabel_margin": lambda x, i: F.multilabel_margin_loss(x, i),
    "repeat_interleave": lambda x, i: x.repeat_interleave(torch.ones_like(i), output_size=len(i)),
    "orders": lambda x, i: x.sort().values + x.topk(9).values.sum() + x.median() + x.kthvalue(5).values,
    "cummax": lambda x, i: x.cummax(0).values,
}


def costs(function, size):
    """For each target, the points that all kernels visit, and the bytes of the arena."""
    step = sgd_step(lambda model, i: function(model.w[0], i).sum(), Weights(torch.rand(size)), fullgraph=True)
    step(torch.randint(size // 4, (size,)))
    for target in "cpu", "sm_90":
        plan = lower(step.ir(), f"target={target} stop-after=amp-plan-memory")
        grids = re.findall(r"amp.launch \S+ \[(\d+), (\d+)\]", plan)
        yield sum(int(rows) * int(columns) for rows, columns in grids), int(re.search(r"arena_bytes = (\d+)", plan)[1])


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", OPS)
def test_no_op_takes_all_pairs(name):
    size = 2**14
    for points, arena_bytes in costs(OPS[name], size):
        # All pairs would be 4,096 points or more for each element.
        assert size <= points < 100 * size
        assert arena_bytes < 200 * size


def test_bags_and_searches_share_a_trace_among_sizes(device):
    def loss_fn(model, tokens, offsets):
        pooled = F.embedding_bag(tokens, model.w[0], offsets, mode="max")
        return pooled.sum(), (pooled, torch.searchsorted(offsets, tokens), torch.isin(tokens, offsets))

    model = Weights(torch.randn(50, 3, device=device))
    step = sgd_step(loss_fn, model, lr=0.0, fullgraph=True)
    for count in (3, 5, 9, 20):
        batch = torch.randint(50, (2 * count + 1,), device=device), torch.arange(count, device=device) * 2
        torch.testing.assert_close(step(*batch).extras, loss_fn(model, *batch)[1])
    assert len(step._loop.whole.plans.traces) == 2
