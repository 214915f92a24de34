"""A large constant is an argument of the program, and no part of its text."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from command_line import trained, weights_in
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampc._capture.ir import constants
from ampc._native.runtime import lower
from ampc._region.region import Region
from support import Weights, assert_as_fp32, assert_same_weights, check_function, eager_step, sgd_step

# A square of f32 with this side is above 1 MiB.
SIDE = 520


def waves(device="cpu"):
    return torch.arange(SIDE * SIDE, device=device).view(SIDE, SIDE).sin()


def mix(model, x):
    """It makes one constant twice, and reads it within a checkpoint too."""
    hidden = checkpoint(lambda x: model(x) @ waves(x.device), x, use_reentrant=False)
    return (hidden.tanh() @ waves(x.device)).square().mean() / SIDE


def in_pieces(model, x):
    loss = mix(model, x)
    return loss * (1 if loss > 0 else 2)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("loss_fn", [mix, in_pieces])
def test_steps(loss_fn, device):
    model = nn.Linear(3, SIDE, device=device)
    twin, step = copy.deepcopy(model), sgd_step(loss_fn, model, opt_level="O0")
    for rows in (4, 4, 6, 7):
        x = torch.randn(rows, 3, device=device)
        step(x)
        eager_step(loss_fn, twin, torch.optim.SGD(twin.parameters(), 0.1), (x,))
    assert_same_weights(model, twin)
    assert len(step.ir()) < 20_000
    assert loss_fn is in_pieces or step.ir().count("amp.range") == 1


@pytest.mark.parametrize("way", ["region", "dynamo"])
def test_regions(way):
    def function(x):
        return (x @ waves()).tanh()

    compiled = torch.compile(function, backend="ampc", options={"opt_level": "O0"})
    compiled = Region(function, function, "O0") if way == "region" else compiled
    x = (torch.randn(2, SIDE) / SIDE).requires_grad_()
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x), function(x))
    found, expected = (torch.autograd.grad(run(x).sum(), x) for run in (compiled, function))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_an_export_and_a_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Linear(3, SIDE), torch.randn(8, 3)
    np.save("x.npy", x.numpy())
    step = sgd_step(mix, model, opt_level="O0")
    assert step.check(x[:4])
    step.export("exported", x[:4])
    assert (tmp_path / "exported/model.mlir").stat().st_size < 20_000
    state = trained("exported", "x.npy", "--no-shuffle")
    for batch in x.split(4):
        eager_step(mix, model, torch.optim.SGD(model.parameters(), 0.1), (batch,))
    torch.testing.assert_close(weights_in(state, model), dict(model.state_dict()), rtol=1e-3, atol=1e-4)


@pytest.fixture
def _all_are_large(monkeypatch):
    monkeypatch.setattr(constants, "_MOST_BYTES_IN_TEXT", 0)


def distances(x):
    return torch.arange(x.shape[-2], device=x.device) - torch.arange(x.shape[-2], device=x.device)[:, None]


def slopes(x, fill, is_hidden):
    return (distances(x) / torch.arange(2, 4, device=x.device).view(2, 1, 1)).masked_fill(is_hidden, fill)


MASKS = {
    "causal": (lambda x: slopes(x, -torch.inf, distances(x) > 0), "causal"),
    "lowest": (lambda x: slopes(x, torch.finfo(torch.float32).min, distances(x) > 0), "causal"),
    "window": (lambda x: slopes(x, -torch.inf, distances(x).abs() > 2), "lookback = 2"),
    "strided": (lambda x: (distances(x) <= 0) & (distances(x) % 3 == 0), "causal"),
}


@pytest.mark.usefixtures("_all_are_large")
@pytest.mark.parametrize("name", MASKS)
def test_attention_still_skips_what_a_mask_hides(name, device):
    make, bound = MASKS[name]

    def loss_fn(model, x):
        q = model(x)
        return F.scaled_dot_product_attention(q, q, q, make(x)).square().mean()

    model, x = nn.Linear(16, 16, device=device), torch.randn(1, 2, 11, 16, device=device)
    assert_as_fp32(loss_fn, model, (x,))
    step = sgd_step(loss_fn, model)
    step(x)
    assert "amp.range" in step.ir()
    plan = lower(step.ir(), "target=sm_90 stop-after=amp-lower-attention")
    assert bound in re.search(r"amp.flash_attention .*", plan)[0]


@pytest.mark.usefixtures("_all_are_large")
def test_every_type(device):
    def function(x):
        i = torch.arange(12, device=device).view(3, 4) * 7 % 4
        edges = (torch.arange(4.0, device=device) - 1).log()
        return x.gather(1, i), x.masked_fill(i.cumsum(0) > 2, 0), x * i.int(), torch.where(edges > 0, edges, x)

    check_function(function, [torch.randn(3, 4)], device)


@pytest.mark.parametrize(
    "make",
    [lambda x: x * 1e9, lambda x: x * 1e-9, lambda x: (x * 5000).round().clamp(-9, 9) + 5000, lambda x: x],
    ids=["huge", "tiny", "positions", "ordinary"],
)
def test_precision_is_chosen_as_for_a_small_constant(make, monkeypatch):
    def reasons():
        def loss_fn(model):
            return (make(torch.arange(64.0).view(8, 8).mul(1e-2).tan().sub(0.3)) @ model.w[0]).cos().mean()

        step = sgd_step(loss_fn, Weights(torch.eye(8)), dtype=torch.float16, loss_scale=1.0)
        step()
        return re.findall(r"amp.(?:width|reason) = [^,}]*", step.ir("amp-choose-precision"))

    expected = reasons()
    monkeypatch.setattr(constants, "_MOST_BYTES_IN_TEXT", 0)
    assert reasons() == expected != []
