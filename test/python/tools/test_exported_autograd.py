"""A gradient reversal, a straight-through estimator and a gradient penalty, in a step and in `amp-run`."""

import copy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint

import ampc
from support import eager_step, make_batch, mlp, relative_error, spoiled

AMP_RUN = Path(__file__).parents[3] / "build/bin/amp-run"
LEVELS = [({"opt_level": "O0"}, 1e-4), ({"dtype": torch.float16, "loss_scale": ampc.LossScale(init=1024)}, 0.03)]


class Reverse(torch.autograd.Function):
    """Its clipping would show a loss scale."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return (-ctx.factor * gradient).clamp(-0.01, 0.01), None


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1) * (ctx.saved_tensors[0].abs() < 1)


def reversal(model, x, labels):
    return F.cross_entropy(checkpoint(model[2:], Reverse.apply(model[:2](x), 0.7), use_reentrant=False), labels)


def straight_through(model, x, labels):
    return F.cross_entropy(F.linear(model[:3](x), Sign.apply(model[4].weight), model[4].bias), labels)


def penalty(model, x, labels):
    loss = F.cross_entropy(model(x), labels)
    for point in x.lerp(x.flip(0), 0.3).requires_grad_(), x.requires_grad_():
        (slope,) = torch.autograd.grad(model(point).sum(), point, create_graph=True)
        loss = loss + (slope.norm(dim=1) - 1).square().mean() / 2
    return loss


def start(loss_fn, device, options):
    model = mlp(device)
    # No rounding may flip a weight's sign.
    model[4].weight.detach().add_(model[4].weight.detach().sign() / 2)
    twin, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    own, theirs = (torch.optim.SGD(each.parameters(), 0.05, 0.5) for each in (model, twin))

    def error_of(weights):
        return max(relative_error(weights[name] - x, twin.state_dict()[name] - x) for name, x in before.items())

    return ampc.compile_step(loss_fn, model, own, fullgraph=True, **options), model, own, twin, theirs, error_of


@pytest.mark.filterwarnings("ignore::ampc.OverflowWarning")
@pytest.mark.parametrize(("options", "tolerance"), LEVELS)
@pytest.mark.parametrize("loss_fn", [reversal, straight_through, penalty])
def test_ten_steps_with_a_skip_and_a_changing_rate(loss_fn, options, tolerance, device):
    step, model, own, twin, theirs, error_of = start(loss_fn, device, options)
    for index in range(10):
        x, labels = make_batch(device)
        own.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.05 * 0.9**index
        assert step(*(spoiled((x, labels)) if index == 4 else (x.clone(), labels))).skipped == (index == 4)
        if index != 4:
            eager_step(loss_fn, twin, theirs, (x, labels))
    assert error_of(model.state_dict()) < tolerance


@pytest.mark.parametrize(("options", "tolerance"), LEVELS)
@pytest.mark.parametrize("loss_fn", [reversal, straight_through, penalty])
def test_the_export_trains(loss_fn, options, tolerance, tmp_path):
    step, _, _, twin, theirs, error_of = start(loss_fn, "cpu", options)
    step.export(tmp_path / "exported", *make_batch("cpu", 8))
    x, labels = make_batch("cpu", 80)
    np.save(tmp_path / "x.npy", x.numpy())
    np.save(tmp_path / "labels.npy", labels.numpy())
    arguments = "exported", "x.npy", "labels.npy", "--no-shuffle", "--checkpoint", "run.safetensors"
    subprocess.run([AMP_RUN, *arguments], cwd=tmp_path, check=True)
    for batch in zip(x.split(8), labels.split(8), strict=True):
        eager_step(loss_fn, twin, theirs, batch)
    assert error_of(load_file(tmp_path / "run.safetensors")) < tolerance
