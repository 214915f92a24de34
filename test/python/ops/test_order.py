"""Sorts, scans and scatters. `x` is 4 by 37, and `i` has its shape and holds numbers below 4."""

import pytest
import torch

import ampc
from support import Weights, check_function, sgd_step


def whole(x):
    """Full of ties, with the gradient of `x`."""
    return x.round().detach() + (x - x.detach())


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
    "scatter_short": lambda x, i: x.scatter_add(0, i[:, :9], x[:, 3:12] * 2),
    "scatter_integers": lambda x, i: (i.scatter_add(0, i, i - 2), i.scatter(1, x.argsort(), i + 2**40)),
    **{
        f"scatter_{how}": lambda x, i, how=how: [
            x[:, 2:9].scatter_reduce(0, i[:, :7], x[:, 10:17], how, include_self=own) for own in (True, False)
        ]
        for how in ("sum", "mean", "amax", "amin")
    },
    **{
        f"scatter_{how}_ties": lambda x, i, how=how: [
            whole(x).scatter_reduce(0, i, whole(x).flip(1), how, include_self=own) for own in (True, False)
        ]
        for how in ("amax", "amin")
    },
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


@pytest.mark.parametrize("name", OPS)
def test_ops(name, device):
    check_function(OPS[name], [torch.randn(4, 37), torch.randint(4, (4, 37))], device)


def test_long_rows(device):
    check_function(lambda x: (*x.sort(), *x.topk(70), x.cumsum(1) / 50), [torch.randn(2, 1500)], device)


def test_the_last_write_to_a_position_stays(device):
    if device.type == "cuda":
        pytest.skip("PyTorch leaves the order open on CUDA")

    def write(x, i):
        floats = x.scatter(0, i, x * 2), x.index_put((i[0], i[1]), x[2]), x.index_put((i[0],), x[0, 0])
        return *floats, i.scatter(1, i, i.cumsum(1)), x.index_fill(0, i[0], x[1, 1])

    check_function(write, [torch.randn(4, 37), torch.randint(4, (4, 37))], device)


@pytest.mark.parametrize("index", [-1, 2])
@pytest.mark.parametrize("how", ["sum", "amax", "amin"])
def test_scattering_out_of_range(how, index, device):
    def loss_fn(model, indices):
        x = model.w[0].detach()
        return model.w[0].sum(), x.scatter_reduce(0, indices, x, how)

    step = sgd_step(loss_fn, Weights(torch.ones(2, device=device)))
    with pytest.raises(ampc.Error, match="an index"):
        _ = step(torch.tensor([0, index], device=device)), step.state_dict()
