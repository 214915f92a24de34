"""Softmax and cross-entropy over rows too long for a GPU's registers, which take a running maximum."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Weights, compiled_gradients, eager_gradients, relative_error, sgd_step


def hard_rows(classes):
    rows = torch.randn(9, classes) * 3
    rows[1] = torch.linspace(-300, 300, classes)
    rows[2] = rows[1].flip(0)
    # Most threads meet nothing finite, and the rest do only late.
    rows[3, :-5] = -math.inf
    rows[4, 1:] = -math.inf
    rows[5, 5:] = torch.finfo(torch.float32).min
    rows[6] = torch.finfo(torch.float32).min
    rows[7] += 1e4
    return rows, torch.tensor([7, classes - 2, 0, classes - 1, 0, 3, 9, classes // 2, -100])


@pytest.mark.parametrize("classes", [8200, 12288, 15001])
def test_cross_entropy_against_fp64(classes, device):
    def loss_fn(model, labels):
        losses = F.cross_entropy(model.w[0], labels, reduction="none")
        return losses.sum(), (losses, model.w[0].softmax(1))

    rows, labels = hard_rows(classes)
    model, batch = Weights(rows.to(device)), (labels.to(device),)
    result, found = compiled_gradients(loss_fn, model, batch, opt_level="O0")
    (_, extras), expected = eager_gradients(loss_fn, model.double(), batch)
    for ours, exact in zip(result.extras, extras, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=1e-30)
    torch.testing.assert_close(found["w.0"].double(), expected["w.0"], rtol=2e-5, atol=1e-9)


@pytest.mark.parametrize("place", [0, 5000, 8202])
def test_what_is_not_finite_spoils_only_its_own_row(place, device):
    def loss_fn(model, x, labels):
        return model.w[0].sum(), F.cross_entropy(x * model.w[0].detach(), labels, reduction="none")

    x = torch.randn(6, 8203, device=device)
    x[0, place], x[1, place], x[2], x[3, 1], x[4, place] = math.nan, math.inf, -math.inf, -math.inf, math.nan
    labels = torch.tensor([1, 1, 1, 1, -100, 1], device=device)
    found = sgd_step(loss_fn, Weights(torch.ones((), device=device)), opt_level="O0")(x, labels).extras
    torch.testing.assert_close(found, F.cross_entropy(x, labels, reduction="none"), equal_nan=True)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("classes", [67, 8203])
def test_a_head_whose_classes_are_padded(classes, bias, device):
    def loss_fn(model, x, labels):
        return F.cross_entropy(model(x), labels)

    model = nn.Linear(8, classes, bias=bias, device=device)
    labels = torch.randint(classes, (40,), device=device)
    labels[:3] = torch.tensor([-100, 0, classes - 1])
    batch = torch.randn(40, 8, device=device) * 3, labels
    result, found = compiled_gradients(loss_fn, model, batch, dtype=torch.float16)
    loss, expected = eager_gradients(loss_fn, model, batch)
    assert float(result.loss) == pytest.approx(float(loss.detach()), rel=1e-3)
    for name, gradient in expected.items():
        assert relative_error(found[name], gradient) < 2e-3, name


def test_lengths_that_vary(device):
    def loss_fn(model, x):
        return model.w[0].sum(), (x * model.w[0].detach()).softmax(1)

    step = sgd_step(loss_fn, Weights(torch.ones((), device=device)), lr=0.0, opt_level="O0")
    for length in (8200, 9000, 13001, 12288, 16384):
        x = torch.randn(2, length, device=device) * 5
        torch.testing.assert_close(step(x).extras, x.double().softmax(1).float(), rtol=1e-5, atol=0)
