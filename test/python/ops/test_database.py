"""A seeded sample of PyTorch's databases of ops, modules and optimizers. `tools/dev conformance` runs all of them."""

import random

import database
import pytest
import torch
import torch.nn.functional as F

from ampc._capture import tracer
from ampc._capture.trusted import TRUSTED
from support import Weights, check_function, sgd_step

# The entry that reaches a trusted decomposition, where that has another name.
ENTRIES = {
    "_prelu_kernel": "nn.functional.prelu",
    "_safe_softmax": "torch.ops.aten._safe_softmax.default",
    "linalg_cross": "linalg.cross",
    "nll_loss_forward": "nn.functional.nll_loss",
    "nll_loss2d_forward": "nn.NLLLoss",
    "norm": "dist",
    "special_entr": "special.entr",
}
# The databases lack this op, and never vary the size that these are given.
UNLISTED = {"affine_grid_generator"}
OF_A_SIZE = {
    "linspace": lambda size: torch.linspace(-1, 2, size),
    "logspace": lambda size: torch.logspace(-1, 2, size),
    "hann_window": torch.hann_window,
    "tril_indices": lambda size: torch.tril_indices(size, size, 1),
    "triu_indices": lambda size: torch.triu_indices(size, size, 1),
}
# Each of these was once wrong.
MENDED = [
    *("atan2", "clamp", "copysign", "fmax", "grid_sampler_2d", "native_batch_norm", "remainder", "round", "xlogy"),
    *(
        "nn.functional.embedding_bag",
        "nn.functional.multilabel_margin_loss",
        "scatter_reduce.amax",
        "nn.MultiMarginLoss",
    ),
]
SAMPLE_SIZES = {
    "ops": 30,
    "writes": 12,
    "gradientless": 6,
    "integers": 10,
    "complex": 10,
    "modules": 10,
    "optimizers": 5,
}


def find(name):
    for suite in ("ops", "gradientless", "modules"):
        for spelling in (name, f"nn.functional.{name}"):
            if spelling in database.SUITES[suite][0]:
                return suite, spelling
    raise AssertionError(f"no database has {name}")


@pytest.fixture
def decomposed(monkeypatch):
    """The names of the ops for which the tracer has taken PyTorch's decomposition."""
    names, look_up = set(), tracer.decomposition_of
    monkeypatch.setattr(tracer, "decomposition_of", lambda op: names.add(op.overloadpacket.__name__) or look_up(op))
    return names


@pytest.mark.parametrize("name", sorted(TRUSTED - UNLISTED - OF_A_SIZE.keys()))
def test_each_trusted_decomposition(name, decomposed):
    suite, entry = find(ENTRIES.get(name, name))
    status, details = database.check(suite, entry, database.Settings(samples=8 if "nll" in name else 2))
    assert status == "whole", details
    assert name in decomposed


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 4, 5)])
def test_the_decomposition_of_affine_grid(shape, device):
    theta = torch.randn(2, len(shape) - 2, len(shape) - 1)
    check_function(lambda theta: [F.affine_grid(theta, shape, corners) for corners in (False, True)], [theta], device)


@pytest.mark.parametrize("name", OF_A_SIZE)
def test_decompositions_of_a_size(name):
    def loss_fn(model, x):
        return (model.w[0] * x).sum(), model.w[0] * OF_A_SIZE[name](x.shape[0])

    step = sgd_step(loss_fn, Weights(torch.ones(())), lr=0.0)
    for size in (12, 14, 5):
        torch.testing.assert_close(step(torch.ones(size)).extras, OF_A_SIZE[name](size).float())


@pytest.mark.parametrize("name", MENDED)
def test_mended_entries(name, device):
    status, details = database.check(*find(name), database.Settings(samples=2, device=device))
    assert status not in database.FAILURES, details
    assert not details


@pytest.mark.parametrize("suite", SAMPLE_SIZES)
def test_a_sample(suite):
    names, checked = sorted(database.SUITES[suite][0]), {}
    for name in random.Random(0).sample(names, len(names)):
        status, details = database.check(suite, name, database.Settings(samples=1))
        assert status not in database.FAILURES, (name, details)
        if status != "skipped":
            checked[name] = status
        if len(checked) == SAMPLE_SIZES[suite]:
            break
    assert len(checked) == SAMPLE_SIZES[suite]
    assert "whole" in checked.values()


def test_logsumexp_of_integers_that_are_far_apart():
    status, details = database.check("integers", "masked.logsumexp", database.Settings(samples=4))
    assert status == "whole", details


def test_a_norm_of_negative_order_at_a_zero(device):
    x = torch.tensor([[1.0, 0.0, -2.0], [1.0, 3.0, -2.0]])
    check_function(lambda x: torch.linalg.vector_norm(x, -0.5, 1), [x], device)


def test_a_wrong_gradient_at_a_kink_is_noticed(monkeypatch):
    monkeypatch.setitem(tracer.RULES, "relu", lambda x: x * (x >= 0))
    status, details = database.check("ops", "nn.functional.relu", database.Settings())
    assert status == "WRONG"
    assert "its own inputs" not in details[0]
