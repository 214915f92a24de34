"""The value and gradient of views, in-place writes, reductions, indexing and constants."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import Weights, check_function, compiled_gradients, eager_gradients, mlp, sgd_step

VIEWS = {
    "reshape": lambda x: (x.view(15, 7), x.flatten(1), x.unflatten(0, (3, 1)).squeeze(), x[None, :, None]),
    "permute": lambda x: (x.permute(2, 0, 1), x.mT, x[0].t(), x.movedim(0, -1).reshape(7, 15)),
    "expand": lambda x: (x[:, :1].expand(2, 3, 4, 7), x.repeat(2, 1, 3, 1), x.repeat_interleave(2, 1)),
    "slice": lambda x: (x[1], x[-1, 1:], x[..., 2:-1], x[:, :99], x.narrow(2, 1, 3), x[1, 2, 3]),
    "stepped": lambda x: (x[..., ::2], x[..., 1::2], x[:, 1::3], x[..., 3:6:2], x[..., 4::3], x[::5]),
    "split": lambda x: (*x.split(3, -1), *x.split([1, 4], 1), *x.chunk(2), *x.unbind(0)),
    "join": lambda x: (torch.cat([x, x[:, :2] * 2], 1), torch.stack([x, -x], -1), torch.cat([x[..., :0], x], -1)),
    "pad": lambda x: (F.pad(x, (1, 2, 0, 3), value=1.5), F.pad(x, (-1, 2, 1, -2))),
    "pad_all_cut": lambda x: (F.pad(x, (7, -7)), F.pad(x, (-7, 2, 1, 0), value=2.0), F.pad(x, (-3, -3, -5, 1))),
    "pad_modes": lambda x: [F.pad(x, (2, 1), mode=mode) for mode in ("reflect", "replicate", "circular")],
    "triangles": lambda x: (x.tril(), x.triu(1), x.tril(-2), x.diagonal(1, 1, 2), x[0].diagonal(-2)),
    "flip_roll": lambda x: (x.flip(0, 2), x.roll(2, -1), x.diff()),
    "detach": lambda x: (x * x.detach(), x * x.data, x + (x.round() - x).detach()),
    "like": lambda x: (x + torch.ones_like(x), x * x.new_full((7,), 2.0), torch.zeros_like(x, dtype=torch.long)),
}
REDUCTIONS = {
    "sum": lambda x: (x.sum(), x.sum(0), x.sum((0, 2), keepdim=True), x.sum(-1), (x > 0).sum(1)),
    "mean": lambda x: (x.mean(), x.mean(1), x.mean((-1, 0))),
    "variance": lambda x: (x.var(), x.var(1, unbiased=False), x.std(-1, keepdim=True), *torch.var_mean(x, (0, 1))),
    "amax_ties": lambda x: (x.round().amax(1), (x - x.frac().detach()).amin((0, 2)), (x - x.frac().detach()).max()),
    "max_ties": lambda x: (*(x - x.frac().detach()).max(-1), *x.min(0, keepdim=True), x.argmax(), x.argmin(1)),
    "any_all": lambda x: ((x > 1).any(), (x > 1).any(1), (x > -1).all(-1), (x > -9).all()),
    "norm": lambda x: (x.norm(), x.norm(dim=1), x.norm(1, -1), x.norm(3, 0), x.norm(torch.inf, 2), F.normalize(x)),
    "norm_of_zero": lambda x: ((x * 0).norm(dim=-1), F.cosine_similarity(x, x.flip(0), -1)),
    "logsumexp": lambda x: ((x * 50).logsumexp(-1), x.logsumexp((0, 1))),
    "cumsum": lambda x: (x.cumsum(1), x.cumsum(-1), (x > 0).cumsum(0)),
    "scalar": lambda x: (x.sum().sum(), x.sum().max(), x.sum().softmax(0), x.mean().argmax()),
}
# Each sweeps rows that are made of pieces, which `size` keeps from being whole vectors.
PIECES = {
    "chunks": lambda x, bias, size: [part.exp() * (1 + n) for n, part in enumerate((x + bias).chunk(3, -1))],
    "softmax": lambda x, bias, size: (x.view(5, 3, 2, size).transpose(1, 2).flatten(1) + bias).softmax(-1),
    "join": lambda x, bias, size: (torch.cat([x[:, -64:], x[:, :-64] * 2], 1) * bias[:size].repeat(6)).softmax(-1),
    "pad": lambda x, bias, size: (F.pad(x[:, 96:], (64, 32)) * bias[:size].repeat(6)).softmax(-1),
    "slice": lambda x, bias, size: F.layer_norm(x * bias[:size].repeat(6), [6 * size])[:, :64].tanh(),
    "repeats": lambda x, bias, size: F.layer_norm(x * bias[:size].repeat(6) + bias[: 2 * size].repeat(3), [6 * size]),
}
# `i` is 4 by 2, with repeated positions below 3.
INDEXING = {
    "index_select": lambda x, i: (x.index_select(1, i.flatten()), x.index_select(-1, i[0].int())),
    "gather": lambda x, i: (x.gather(2, i.expand(3, 4, 2)), x.take_along_dim(i[None, :1, :].expand(3, 5, 2), 2)),
    "index": lambda x, i: (x[i], x[:, i], x[..., i - 3], x[:, [4, 0, -1]], x[:, torch.arange(1, 4)]),
    "several_indices": lambda x, i: (x[i, i + 1], x[:, i, i[0]], x[i, :, -i], x[torch.arange(3), i[:3, 0]]),
    "constant_mask": lambda x, i: x[:, torch.arange(5, device=x.device) % 2 == 0],
    "integer_source": lambda x, i: (i[i[:, 0]], (x > 0)[i]),
    "embedding": lambda x, i: (F.embedding(i, x[0]), F.embedding(i, x[1], padding_idx=1)),
    "embedding_frequency": lambda x, i: [F.embedding(i, x[0], pad, scale_grad_by_freq=True) for pad in (None, 1)],
    "one_hot": lambda x, i: F.one_hot(i, 5),
    "scatter_add": lambda x, i: (x[0, :4].scatter_add(1, i, x[1, :4, :2]), x.index_add(1, i[:, 0], x[:, :4] * 2)),
    "scatter": lambda x, i: (x[0, :4].scatter(1, i, 2.0), x[0, :4].scatter(1, i[:, :1], x[1, :4, :1])),
    "index_put": lambda x, i: (x.index_put((i[:, 0],), x[0], accumulate=True), x.index_fill(1, i[0], 3.0)),
}

# PyTorch gives `p` a gradient of zero through each, which is not None to an optimizer.
ZERO_GRADIENTS = {
    "rounding": lambda p, x: p.floor(),
    "sign": lambda p, x: p.sign(),
    "quotient": lambda p, x: x.div(p, rounding_mode="floor"),
    "sign_of_other": lambda p, x: x.copysign(p),
    "zeroth_power": lambda p, x: p**0,
    "constant_where": lambda p, x: torch.where(torch.ones(4, dtype=torch.bool, device=x.device), x, p),
    "all_masked": lambda p, x: p.masked_fill(torch.arange(4, device=x.device) >= 0, 1.0),
    "overwritten": lambda p, x: p.clone().copy_(x),
    "overwritten_view": lambda p, x: (y := p.clone(), y[:].zero_())[0],
    "unused_addend": lambda p, x: torch.addmm(p, x[:, None], x[None], beta=0),
    "unused_in_decomposition": lambda p, x: torch.addr(p, x, x, beta=0),
    "cut_off": lambda p, x: F.pad(p, (4, -4)),
    "empty_slice": lambda p, x: p[:0].exp().sum(),
    "empty_piece": lambda p, x: torch.cat([x, p[4:]]),
    "empty_product": lambda p, x: (x[:0, None] * p).sum(0),
    "draw": lambda p, x: torch.bernoulli(p.sigmoid()),
    "mean_of_draw": lambda p, x: torch.normal(p, 1.0),
}
NO_GRADIENTS = {
    "detached": lambda p, x: p[:0].detach().sum() + p.detach().round(),
    "shape": lambda p, x: torch.ones_like(p) + p[:0].new_ones(4) + torch.rand_like(p),
    "integers": lambda p, x: (p > 0) * x + p.long(),
    "statistics": lambda p, x: torch.native_layer_norm(p, (4,), None, None, 1e-5)[1],
}


def write_to_views(x):
    y = x * 1
    row = y[1]
    y[:, 1:3] *= 2
    y.permute(2, 0, 1)[0].add_(x[..., 1])
    y[..., 1::2] = x[..., :3] ** 2
    y.view(-1)[-1] = 4.0
    F.dropout(y.float().contiguous(), training=False).add_(1)
    y[-1, ::3].zero_()
    y.narrow(1, 3, 2).neg_()
    return y, row


def write_to_diagonals(x):
    y, constant = x * 1, torch.zeros(5, 7, device=x.device)
    y[0, :, :3].diagonal().fill_(-9)
    y.mT.diagonal(1, 2, 0).mul_(x[0, 0, 0])
    y[1].t().diagonal(-3)[1:] = x[2, 0, :3]
    y[2].fill_diagonal_(4)
    constant.diagonal(1).copy_(x[0, :, 0])
    return y, constant, x.diagonal_scatter(x[:, :3, 0].t()[:, :2].repeat(3, 1)[:7], -1)


def write_to_a_constant(x):
    y = torch.zeros(4, 7, device=x.device)
    early = y[2:]
    y[0] = 1.0
    for row in range(1, 4):
        y[row] = x[row - 1].sum(0) + y[row - 1].clone()
    return y, early * 2


def write_through_masks(x):
    y = x.clone()
    y[x > 1] = 0.5
    y[x[..., 0] < 0] = x[0, 0]
    y[:, [3, 1]] = x[:, :2] * 3
    return y.masked_fill_(x < -1, 2.0)


def write_without_gradients(x):
    y, z = x * 2, x * 3
    with torch.no_grad():
        scale = x.abs().mean()
        y.clamp_(-1, 1)
    z.detach()[0].add_(1)
    fresh = (x * 4).detach()
    fresh[1:] += x[:2]
    return y * scale, z, fresh


def other_in_place_forms(x):
    y = torch.empty_like(x)
    torch.mul(x.detach(), 2, out=y)
    z = F.relu(x - 0.5, inplace=True).clone().unsqueeze_(0).transpose_(1, 2)
    counts = (x > 0).long()
    counts += 2
    counts &= 6
    return y * x, z, counts, x.clone().copy_(x[0]), x.clone().fill_(2) * x


def constants(x):
    positions = torch.arange(7, device=x.device)
    table = torch.tensor([[0.1, -2.0, 1e-20, 3.0, 4.0, 5.0, 6.5]], dtype=torch.float64, device=x.device)
    assert positions.sum() == 21
    band = torch.ones(5, 7, dtype=torch.bool, device=x.device).tril(1)
    return (
        x * (positions + 3),
        x * table.sin().float(),
        x.masked_fill(band, 0),
        x.masked_fill(positions % 3 == 0, -torch.inf).softmax(-1),
        x + band.float().flip(0),
        x * torch.linspace(0, 1, 5, device=x.device)[:, None],
        positions * 2,
    )


PROGRAMS = [
    write_to_views,
    write_to_diagonals,
    write_to_a_constant,
    write_through_masks,
    write_without_gradients,
    other_in_place_forms,
    constants,
]


@pytest.mark.parametrize("name", VIEWS)
def test_views(name, device):
    check_function(VIEWS[name], [torch.randn(3, 5, 7)], device)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name, device):
    check_function(REDUCTIONS[name], [torch.randn(3, 5, 7)], device)


@pytest.mark.parametrize("shape", [(1, 1), (1, 4099), (4099, 1), (257, 67), (5, 20011)])
def test_reductions_of_awkward_sizes(shape, device):
    check_function(lambda x: (x.mean(), x.mean(0), x.mean(1), x.amax(0), x.amin(1)), [torch.randn(shape)], device)


@pytest.mark.parametrize("name", INDEXING)
def test_indexing(name, device):
    check_function(INDEXING[name], [torch.randn(3, 5, 7), torch.tensor([[0, 2], [1, 1], [2, 0], [1, 2]])], device)


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs(program, device):
    check_function(program, [torch.randn(3, 5, 7)], device)


@pytest.mark.parametrize("size", [19, 67, 71])
@pytest.mark.parametrize("name", PIECES)
def test_rows_of_odd_pieces(name, size, device):
    inputs = [torch.randn(5, 6 * size), torch.randn(6 * size)]
    check_function(lambda x, bias: PIECES[name](x, bias, size), inputs, device)


@pytest.mark.parametrize("name", ZERO_GRADIENTS | NO_GRADIENTS)
def test_a_zero_gradient_is_not_none(name, device):
    def loss_fn(model, x):
        y = (ZERO_GRADIENTS | NO_GRADIENTS)[name](model.w[1], x)
        return (model.w[0] * y).sum(), y.requires_grad

    model, batch = Weights(torch.ones(4), torch.randn(4)).to(device), [torch.randn(4).to(device)]
    (_, requires_grad), expected = eager_gradients(loss_fn, model, batch)
    result, found = compiled_gradients(loss_fn, model, batch)
    assert result.extras == requires_grad == (name in ZERO_GRADIENTS)
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found.get("w.1"), expected.get("w.1"), rtol=0, atol=0)


def test_an_empty_batch_gives_zero_gradients(device):
    model = mlp(device)
    _, found = compiled_gradients(lambda model, x: model(x).sum(), model, [torch.ones(0, 7, device=device)])
    torch.testing.assert_close(found, {name: torch.zeros_like(p) for name, p in model.named_parameters()})


@pytest.mark.parametrize("whole", [int, math.trunc, math.floor, math.ceil, round])
def test_rounding_a_negative_quotient_of_a_size(whole, device):
    def loss_fn(model, x):
        return (model.w[0] * x).sum(), model.w[0] * whole((x.shape[0] - 9) / 2)

    step = sgd_step(loss_fn, Weights(torch.ones((), device=device)), lr=0.0)
    for size in (12, 14, 4, 6, 5, 8, 10):
        assert step(torch.ones(size, device=device)).extras == whole((size - 9) / 2)
