"""Sorts, scans and scatters. `x` is 4 by 37, and `i` has its shape and holds numbers below 4."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ampc
from ampc._region.region import Region
from support import DTYPES, Weights, assert_as_fp32, check_function, classify, make_batch, mlp, sgd_step


def whole(x):
    """Full of ties, with the gradient of `x`."""
    return x.round().detach() + (x - x.detach())


REDUCTIONS = "sum", "mean", "prod", "amax", "amin"
OPS = {
    "sort": lambda x, i: (*x.sort(), *x.sort(0, descending=True), x.flatten().argsort()),
    "sort_ties": lambda x, i: (*(i + (x - x.detach())).sort(stable=True), *i.sort(stable=True, descending=True)),
    "topk": lambda x, i: (*x.topk(5), *x.topk(2, 0, largest=False), *x.topk(1)),
    "kthvalue": lambda x, i: (*x.kthvalue(3), *x.median(0, keepdim=True), x.median()),
    "cumsum": lambda x, i: (x.cumsum(1), x.cumsum(0), i.cumsum(1), (x > 0).cumsum(-1)),
    "cumprod": lambda x, i: (x.tanh().cumprod(1), (x * (i > 0)).cumprod(0), x.prod(0), x[0, :5].prod()),
    "cummax": lambda x, i: (*x.cummax(1), *x.cummin(0), *i.cummax(1)),
    "logcumsumexp": lambda x, i: (x * 5).logcumsumexp(1),
    "search": lambda x, i: (torch.bucketize(x, x[0].sort().values), torch.searchsorted(x.sort().values, x, right=True)),
    "search_ties": lambda x, i: [
        *(torch.searchsorted(i.sort().values, i - 1, side=side) for side in ("left", "right")),
        *(torch.bucketize(i, x[0, :size].round().sort().values, right=True) for size in (1, 2, 3, 8)),
        torch.searchsorted(x, x.flip(0), sorter=x.argsort(), out_int32=True),
        torch.searchsorted(x[0].sort().values, 0.25),
    ],
    "isin": lambda x, i: (torch.isin(x.flip(1)[:2], x[1:]), torch.isin(i, i[0, :2], invert=True), torch.isin(2, i)),
    "scatter_short": lambda x, i: x.scatter_add(0, i[:, :9], x[:, 3:12] * 2),
    "scatter_integers": lambda x, i: (i.scatter_add(0, i, i - 2), i.scatter(1, x.argsort(), i + 2**40)),
    **{
        f"scatter_{how}": lambda x, i, how=how: [
            x[:, 2:9].scatter_reduce(0, i[:, :7], x[:, 10:17], how, include_self=own) for own in (True, False)
        ]
        for how in REDUCTIONS
    },
    **{
        f"scatter_{how}_ties": lambda x, i, how=how: [
            whole(x).scatter_reduce(0, i, whole(x).flip(1), how, include_self=own) for own in (True, False)
        ]
        for how in ("amax", "amin")
    },
    "scatter_prod_zeros": lambda x, i: [
        whole(x).scatter_reduce(0, i, whole(x).flip(1), "prod", include_self=own) for own in (True, False)
    ],
    "scatter_reduce_short": lambda x, i: x.scatter_reduce(1, i[:3, :9], x[:3, :9] * 2, "amax", include_self=False),
    "scatter_reduce_integers": lambda x, i: [
        *((i - 2).scatter_reduce(0, i, i.flip(1) - 3, how, include_self=False) for how in REDUCTIONS),
        (i + 2**40).int().scatter_reduce(1, i, -i.int(), "amin", include_self=False),
        i.scatter_add(1, i, i + 2**40),
        (i > 1).scatter_reduce(0, i, i == 1, "amax"),
    ],
    "index_reduce": lambda x, i: [
        x[:, :6].index_reduce(1, i[0], x.tanh(), how, include_self=own)
        for how in REDUCTIONS[1:]
        for own in (True, False)
    ],
    "index_add": lambda x, i: (x.index_add(0, i[0], x.T[:, :1] * x[0]), x.index_fill(1, i[0], 2.0)),
    "masked_scatter": lambda x, i: x.masked_scatter(i > 1, x.T * 3),
    "take": lambda x, i: (
        x.take(i * 30),
        x.take_along_dim(i, 1),
        x.roll(3, 1),
        x.roll((-1, 37), (0, 1)),
        x.roll(5),
        x.flip(0, 1),
    ),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", OPS)
def test_ops(name, device):
    check_function(OPS[name], [torch.randn(4, 37), torch.randint(4, (4, 37))], device)


def test_long_rows(device):
    check_function(lambda x: (*x.sort(), *x.topk(70), x.cumsum(1) / 50), [torch.randn(2, 1500)], device)


def with_edges(*shape):
    """Small whole numbers, among which are NaNs, infinities and both zeros."""
    choices = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, *range(-3, 4), *range(-3, 4)])
    return choices[torch.randint(len(choices), shape)]


def check_edges(function, floats, others, device):
    """As a region, which gives gradients that are not finite, where a step would skip its update."""
    sides = []
    for run in Region(function, function, "O0"), function:
        inputs = [x.to(device, copy=True).requires_grad_() for x in floats]
        results = run(*inputs, *(x.to(device) for x in others))
        seeds = [torch.arange(1.0, results[0].numel() + 1, device=device).view_as(results[0])]
        sides.append((results, torch.autograd.grad(results[:1], inputs, seeds)))
    torch.testing.assert_close(*sides, equal_nan=True)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("how", ["amax", "amin", "prod"])
def test_scatters_at_edges(how, include_self, device):
    def scatter(x, new, i):
        return (x.scatter_reduce(0, i, new, how, include_self=include_self),)

    check_edges(scatter, [with_edges(20, 19), with_edges(30, 19)], [torch.randint(20, (30, 19))], device)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_at_edges(mode, device):
    def pool(table, tokens, offsets):
        return tuple(F.embedding_bag(tokens, table, offsets, mode=mode, padding_idx=padding) for padding in (3, None))

    tokens = torch.cat([torch.tensor([3, 3, 3]), torch.randint(12, (37,))])
    check_edges(pool, [with_edges(12, 19)], [tokens, torch.tensor([0, 0, 2, 6, 6, 7, 9, 30, 40])], device)


@pytest.mark.parametrize("length", [5, 48, 49, 700])
@pytest.mark.parametrize("descending", [False, True])
def test_sorts_at_edges(length, descending, device):
    def order(x, wide):
        tops = (x.topk(count, 0, largest=descending).values for count in (1, length // 16 + 1, length // 2))
        options = {"stable": True, "descending": descending}
        return *x.sort(dim=0, **options), *wide.sort(**options), *tops

    limits = torch.iinfo(torch.int64)
    wide = torch.cat([torch.randint(-(2**62), 2**62, (length // 2,)), torch.tensor([limits.max, limits.min])])
    check_edges(order, [with_edges(length, 3)], [wide.repeat(2)[:length]], device)


def test_the_top_of_rows_that_keep_improving_on_several_threads():
    rows = torch.stack([torch.arange(5000.0), -torch.arange(5000.0), torch.randperm(5000).float()])
    check_function(lambda x: (*x.topk(7), *x.topk(300, largest=False), *x.sort()), [rows], torch.device("cpu"))


def test_searches_at_edges(device):
    def search(x):
        bounds = x.sort().values
        found = (torch.searchsorted(bounds, x, right=right) for right in (False, True))
        return x, *found, torch.isin(x, x[:2].flatten()), torch.isin(x, x[0, :5])

    check_edges(search, [with_edges(6, 23)], [], device)


def test_multilabel_margins_at_edges(device):
    def loss(x, labels):
        return (F.multilabel_margin_loss(x, labels, reduction="none"),)

    labels = torch.rand(40, 6).argsort().masked_fill(torch.rand(40, 6) < 0.3, -1)
    check_edges(loss, [with_edges(40, 6)], [labels], device)


@pytest.mark.parametrize("how", ["amax", "prod", "topk"])
def test_second_derivatives(how, device):
    def slope(x, i):
        y = x.topk(5).values if how == "topk" else x.scatter_reduce(0, i, x.flip(1) * 2, how)
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)

    check_function(slope, [torch.rand(4, 37) + 0.2, torch.randint(4, (4, 37))], device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_in_a_checkpoint_between_products(dtype, device):
    def block(hidden, labels):
        rows = labels[:, None].expand_as(hidden)
        pooled = hidden.new_zeros(5, 13).scatter_reduce(0, rows, hidden.sort().values, "prod", include_self=False)
        return pooled.gather(0, rows) + hidden.topk(12).values.mean()

    def loss_fn(model, x, labels):
        return classify(model[2:], checkpoint(block, model[0](x), labels, use_reentrant=False), labels)

    assert_as_fp32(loss_fn, mlp(device), make_batch(device), dtype=dtype, fullgraph=True, loss_scale=8.0)


def test_the_last_write_to_a_position_stays(device):
    if device.type == "cuda":
        pytest.skip("PyTorch leaves the order open on CUDA")

    def write(x, i):
        floats = x.scatter(0, i, x * 2), x.index_put((i[0], i[1]), x[2]), x.index_put((i[0],), x[0, 0])
        return *floats, i.scatter(1, i, i.cumsum(1)), x.index_fill(0, i[0], x[1, 1])

    check_function(write, [torch.randn(4, 37), torch.randint(4, (4, 37))], device)


@pytest.mark.parametrize("index", [-1, 2])
@pytest.mark.parametrize("how", ["sum", "prod", "amax", "amin"])
def test_scattering_out_of_range(how, index, device):
    def loss_fn(model, indices):
        x = model.w[0].detach()
        return model.w[0].sum(), x.scatter_reduce(0, indices, x, how)

    step = sgd_step(loss_fn, Weights(torch.ones(2, device=device)))
    with pytest.raises(ampc.Error, match="an index"):
        _ = step(torch.tensor([0, index], device=device)), step.state_dict()
