"""Shapes that reach each of the GPU's schedules, with odd sizes and long rows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from support import (
    DTYPES,
    Weights,
    assert_same_weights,
    check_function,
    compiled_gradients,
    cpu_autocast_gradients,
    eager_gradients,
    eager_step,
    relative_error,
    sgd_step,
)


def check_against_autocast(loss_fn, model, batch, dtype):
    loss, expected = eager_gradients(loss_fn, model, batch)
    autocast = cpu_autocast_gradients(loss_fn, model, batch, dtype)
    result, found = compiled_gradients(loss_fn, model, batch, dtype=dtype)
    assert float(result.loss) == pytest.approx(loss.item(), rel=1e-2)
    for name in expected:
        assert relative_error(found[name], expected[name]) <= 2 * relative_error(autocast[name], expected[name]) + 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [67, 1031, 50257])
def test_cross_entropy_over_a_padded_product(classes, dtype, device):
    model = nn.Linear(8, classes).to(device)
    # The last labels lie in the tail that follows the whole vectors.
    batch = torch.randn(3, 8).to(device), torch.tensor([0, classes - 1, classes // 8 * 8], device=device)
    check_against_autocast(lambda model, x, labels: F.cross_entropy(model(x), labels), model, batch, dtype)


@pytest.mark.parametrize(
    ("rows", "columns", "stride"),
    [(70, 5, 8), (35, 131, 132), (35, 131, 131), (3, 4099, 4100), (2, 50003, 50004), (2, 50003, 50003)],
)
def test_rows_with_tails(rows, columns, stride, device):
    def reduce(x):
        x = x[:, :columns]
        return x.logsumexp(1), x.amax(1), (x * x).mean(0), (x - x.mean(1, keepdim=True)).square().mean(0)

    check_function(reduce, [torch.randn(rows, stride)], device)


@pytest.mark.parametrize("shape", [(1500, 12), (1100, 200), (3, 9001)])
def test_column_sums(shape, device):
    check_function(lambda x: x.mean(0), [torch.randn(shape)], device)


@pytest.mark.parametrize("shape", [(64, 96), (36, 100), (67, 131), (3, 40, 72), (2, 33, 9)])
def test_transposes(shape, device):
    def transpose(x, y, flags):
        joined = torch.cat([y, x.mT], -1)
        return x.mT + y, (x.mT * y).sum(-2), joined, torch.where(flags.mT, y, 0)

    x = torch.randn(shape)
    check_function(transpose, [x, torch.randn(x.mT.shape), x > 0], device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(72, 136), (37, 56)])
def test_transposes_of_16_bits(shape, dtype, device):
    def loss_fn(model, x, y):
        hidden = F.linear(x, model.w[0])
        return F.linear((hidden.T * y).tanh(), model.w[1]).square().mean()

    rows, columns = shape
    model = Weights(torch.randn(rows, 8) / 3, torch.randn(8, columns) / 8).to(device)
    batch = torch.randn(columns, 8).to(device), torch.randn(shape).to(device)
    check_against_autocast(loss_fn, model, batch, dtype)


@pytest.mark.parametrize("frequent", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(("rows", "width"), [(5, 1), (300, 259), (4500, 3)])
def test_an_embeddings_gradient_adds_in_order(rows, width, frequent, device):
    tokens = torch.randint(50, (rows,)).masked_fill(torch.rand(rows) < frequent, 7)
    updates = torch.randn(rows, width) * 10 ** torch.randn(rows, 1)
    expected = torch.zeros(50, width)
    for token, update in zip(tokens, updates, strict=True):
        expected[token] += update

    model, batch = nn.Embedding(50, width).to(device), (tokens.to(device), updates.to(device))
    _, found = compiled_gradients(lambda model, tokens, x: (model(tokens) * x).sum(), model, batch, opt_level="O0")
    assert torch.equal(found["weight"].cpu(), expected)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh])
def test_functions_built_on_exp2(function, device):
    x = torch.cat([torch.linspace(-87, 88.7, 5001), torch.linspace(-1, 1, 5001), torch.logspace(-30, 0, 100)])
    step = sgd_step(lambda model, x: (model.w[0].sum(), function(x)), Weights(torch.ones(1)).to(device))
    torch.testing.assert_close(step(x.to(device)).extras.cpu().double(), function(x.double()), rtol=5e-7, atol=0)


def many_parameters(device, sizes):
    def loss_fn(model, x):
        return sum((w * x[: len(w)]).square().sum() for w in model.w)

    model = Weights(*(torch.randn(size) for size in sizes)).to(device)
    return loss_fn, model, torch.randn(max(sizes)).to(device)


def test_an_update_of_many_sizes(device):
    loss_fn, model, x = many_parameters(device, [1, 2, 7, 7, 64, 1023, 4097, 20001, *range(30, 40)])
    twin = copy.deepcopy(model)
    step = ampc.compile_step(
        loss_fn, model, torch.optim.AdamW(model.parameters(), lr=0.01), opt_level="O0", max_grad_norm=1.0
    )
    optimizer = torch.optim.AdamW(twin.parameters(), lr=0.01)
    for _ in range(3):
        norm = eager_step(loss_fn, twin, optimizer, (x,), max_grad_norm=1.0)
        assert step(x).grad_norm == pytest.approx(norm, rel=1e-4)
        assert_same_weights(model, twin)
        # A batch's table must follow a parameter to new memory.
        model.w[4].data = model.w[4].data.clone()


def test_launches_do_not_grow_with_the_parameters(card):
    def count_launches(sizes):
        loss_fn, model, x = many_parameters("cpu", sizes)
        step = ampc.compile_step(loss_fn, model, torch.optim.AdamW(model.parameters()), max_grad_norm=1.0)
        step(x)
        before = card["kernelsRun"]
        step(x)
        return card["kernelsRun"] - before

    assert count_launches(range(100, 130)) == count_launches(range(100, 104)) > 0
