"""The generator's statistics, and that kernels draw what the library's own copy of it draws."""

import math

import pytest
import torch
import torch.nn.functional as F

from ampc._native.runtime import random_uniform
from support import Weights, sgd_step

GROUP = 8


def excess(codes, chances):
    """By how many standard deviations the chi-squared of the codes' counts passes its mean."""
    expected = chances.double() * codes.numel()
    common = expected > 10
    terms = ((codes.flatten().bincount(minlength=len(chances)) - expected) ** 2 / expected)[common]
    return float(terms.sum() - len(terms)) / math.sqrt(2 * len(terms))


def pattern_excess(flags, chance):
    """Whether each row of flags is as independent coins would give it."""
    places = torch.arange(flags.shape[1])
    ones = ((torch.arange(2 ** len(places))[:, None] >> places) & 1).sum(1)
    return excess((flags.long() << places).sum(1), chance**ones * (1 - chance) ** (len(places) - ones))


@pytest.fixture(scope="module")
def numbers():
    return random_uniform(1, 0, 0, (2**22,))


@pytest.mark.parametrize("rate", [2**-14, 0.001, 0.1, 0.5, 0.9])
def test_the_rate_holds_at_each_place_of_a_group(numbers, rate):
    dropped = (numbers < rate).view(-1, GROUP).double()
    deviation = math.sqrt(rate * (1 - rate) / len(dropped))
    assert (dropped.mean(0) - rate).abs().max() < 4 * deviation
    assert abs(dropped.mean() - rate) < 4 * deviation / math.sqrt(GROUP)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_neighbours_are_dropped_independently(numbers, rate):
    dropped = numbers < rate
    others = [random_uniform(*key, numbers.shape) < rate for key in ((2, 0, 0), (1, 1, 0), (1, 0, 1))]
    neighbours = {
        "a group": dropped.view(-1, GROUP),
        "across groups": dropped[4:-4].view(-1, GROUP),
        "one place of eight groups": dropped.view(-1, 8, GROUP).mT.reshape(-1, 8),
        "a column": dropped.view(-1, 8, 1024).mT.reshape(-1, 8),
        "seeds, steps and streams": torch.stack([dropped, *others], 1).view(-1, 8),
    }
    for name, flags in neighbours.items():
        assert pattern_excess(flags, rate) < 4, name


def test_each_of_24_bits_is_independent_within_a_group(numbers):
    integers = (numbers * 2**24).int().view(-1, GROUP)
    for bit in range(24):
        assert pattern_excess((integers >> bit) & 1, 0.5) < 4, bit
    # No element's low bits repeat the high bits of the next.
    assert excess((integers[:, 0] & 63) * 64 + (integers[:, 1] >> 18), torch.full((2**12,), 2.0**-12)) < 4


@pytest.mark.parametrize("shape", [(5,), (3, 67), (6, 20), (4, 128)])
def test_kernels_draw_the_same_numbers(shape, device):
    def loss_fn(model):
        x = model.w[0]
        rows = F.dropout(x, 0.3).softmax(-1) + F.dropout(x.transpose(0, -1), 0.6).transpose(0, -1)
        return (rows * torch.rand_like(x)).sum() + F.dropout(x, 1e-9).sum() + F.dropout(x, 1 - 1e-9).sum()

    report = sgd_step(loss_fn, Weights(torch.randn(shape, device=device)), opt_level="O0").check()
    assert report.gradient_error < 1e-5
