"""`lgamma` and its relatives, against float64, and the distributions that need them."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

from support import DTYPES, Weights, assert_as_fp32, check_function, compiled_gradients, sgd_step

NEAR = torch.logspace(-7, -1, 25)
POSITIVE = torch.cat(
    [torch.linspace(0.01, 12, 1200), 1 - NEAR, 1 + NEAR, 2 - NEAR, 2 + NEAR, torch.logspace(-3, 7, 99)]
)
NEGATIVE = torch.cat(
    [torch.linspace(-9.995, -0.005, 1000), -3 + NEAR[-10:], -3 - NEAR[-10:], -0.5 - torch.arange(99.0) ** 2]
)


def values_and_slopes(function, x, device):
    def loss_fn(model):
        y = function(model.w[0])
        return y.sum(), y

    result, gradients = compiled_gradients(loss_fn, Weights(x.to(device)), [], opt_level="O0", fullgraph=True)
    return result.extras.cpu().double(), gradients["w.0"].cpu().double()


def exact(order, x):
    """PyTorch's trigamma has a short series, even in float64."""
    if order == 1:
        shifted = x.double()[:, None] + torch.arange(10_000 if x.min() < 0 else 100)
        return shifted[:, :-1].pow(-2).sum(1) + shifted[:, -1].polygamma(1)
    return x.double().lgamma() if order < 0 else x.double().polygamma(order)


@pytest.mark.parametrize("order", [-1, 0, 1, 2])
def test_values_and_gradients_fill_an_f32(order, device):
    """Order -1 is `lgamma`. Only its zeros at 1 and 2 keep their relative accuracy."""
    function = torch.lgamma if order < 0 else functools.partial(torch.polygamma, order)
    found = values_and_slopes(function, torch.cat([POSITIVE, NEGATIVE]), device)
    for degree, values in enumerate(found, order):
        positive, negative = values.split([len(POSITIVE), len(NEGATIVE)])
        torch.testing.assert_close(positive, exact(degree, POSITIVE), rtol=1e-6, atol=5e-7 if degree == 0 else 0)
        torch.testing.assert_close(negative, exact(degree, NEGATIVE), rtol=3e-6, atol=1e-5)


def test_poles_and_extremes(device):
    x = torch.tensor([0.0, -0.0, -1, -2, -3e9, -3e38, 1e-30, -1e-30, 1e30, 3e38, math.inf, -math.inf, math.nan])

    def relatives(x):
        return x.lgamma(), x.digamma(), x[:4].polygamma(2), x[:4].polygamma(3), x[:2].polygamma(1)

    step = sgd_step(lambda m, x: (m.w[0].sum(), relatives(x)), Weights(torch.ones(1, device=device)), fullgraph=True)
    found = [y.cpu() for y in step(x.to(device)).extras]
    torch.testing.assert_close(found, list(relatives(x)), equal_nan=True, atol=0, rtol=1e-6)


@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_the_gradient_at_a_pole_skips_the_update(function):
    step = sgd_step(lambda m, x: function(m.w[0] + x).sum(), Weights(torch.ones(1)), fullgraph=True)
    assert [step(torch.tensor([x])).skipped for x in (-1.0, -3.0, -2.5)] == [True, True, False]


def test_other_names_and_forms(device):
    def function(x, counts):
        special, y = torch.special, x.abs() + 2
        named = special.gammaln(y), special.psi(y), special.multigammaln(y, 3), special.polygamma(5, y), y.mvlgamma(1)
        return *named, y.clone().lgamma_(), y.clone().polygamma_(1), y.clone().mvlgamma_(2), (counts + 1).lgamma()

    check_function(function, [torch.randn(3, 5), torch.arange(9)], device)


FAMILIES = {
    "Beta": lambda a, b: distributions.Beta(a, b),
    "Gamma": lambda a, b: distributions.Gamma(a, b),
    "Dirichlet": lambda a, b: distributions.Dirichlet(a + b),
    "StudentT": lambda a, b: distributions.StudentT(a, b, b),
    "Poisson": lambda a, b: distributions.Poisson(a * b),
    "NegativeBinomial": lambda a, b: distributions.NegativeBinomial(a, logits=b - 1),
}


def likelihood(name, a, b, x):
    p = FAMILIES[name](a, b)
    has_divergence = name not in ("StudentT", "NegativeBinomial")
    return [p.log_prob(x), *([distributions.kl_divergence(p, FAMILIES[name](b, b + 1))] if has_divergence else [])]


@pytest.mark.parametrize("name", FAMILIES)
def test_distributions(name, device):
    a, b = torch.rand(2, 4, 3) * 4 + 0.1
    x = FAMILIES[name](a, b).sample().to(device)
    check_function(lambda a, b: likelihood(name, a, b, x), [a, b], device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_in_16_bits(dtype, device):
    def loss_fn(model, x, share):
        a, b = (F.softplus(model(x)) * 30 + 0.01).chunk(2, 1)
        log_prob, divergence = likelihood("Beta", a, b, share)
        return (divergence - log_prob).mean()

    batch = torch.randn(32, 8).to(device), torch.rand(32, 3).to(device)
    assert_as_fp32(loss_fn, nn.Linear(8, 6).to(device), batch, dtype=dtype, fullgraph=True)
