"""The six reference workloads, at the tolerances of docs/benchmarks.md."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from benchmarks.workloads import WORKLOADS
from support import DTYPES, compiled_gradients, cpu_autocast_gradients, eager_gradients, relative_error, sgd_step

# Batch norm over a tiny batch amplifies rounding enough to hide a fault, so those models run with it frozen too.
CASES = [*WORKLOADS, "resnet frozen", "acoustic frozen", "detector frozen"]


def build(case, device, dropout=0.0):
    name, _, frozen = case.partition(" ")
    workload = WORKLOADS[name]("tiny", dropout)
    for module in workload.model.modules():
        if frozen and isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    return workload.loss_fn, workload.model.to(device), [x.to(device) for x in workload.batch]


def autocast_error(loss_fn, model, batch, dtype, expected):
    """None where autocast cannot run. oneDNN's 16-bit LSTM needs instructions that many CPUs lack."""
    for uses_onednn in (True, False) if dtype == torch.bfloat16 else (True,):
        with contextlib.suppress(RuntimeError), torch.backends.mkldnn.flags(uses_onednn, allow_tf32=None):
            return relative_error(cpu_autocast_gradients(loss_fn, model, batch, dtype), expected)
    return None


def away_from_kinks(loss_fn, model, batch):
    """A loss function and a batch with which rounding cannot change the choice of a ReLU or a max pool.

    Otherwise it does in one ResNet of three, as between eager fp32 and fp64, and that moves a gradient by 1%. The
    batch gains an offset for each input of such a layer, which leaves the elements of a 3 by 3 window at least 0.001
    from zero and from each other.
    """
    offsets, pending = [], []

    def shift(_, inputs):
        (x,) = inputs
        if not pending:
            rows, columns = (torch.arange(size, device=x.device) % 3 for size in x.shape[-2:])
            offsets.append(((x * 100).floor() + (3 * rows[:, None] + columns + 1) / 10) / 100 - x)
            return x + offsets[-1]
        return x + pending.pop(0)

    def shifted_loss(model, batch, offsets):
        pending[:] = offsets
        return loss_fn(model, *batch)

    for module in model.modules():
        if isinstance(module, nn.ReLU | nn.LeakyReLU | nn.MaxPool2d):
            module.register_forward_pre_hook(shift)
    with torch.no_grad():
        loss_fn(copy.deepcopy(model), *batch)
    return shifted_loss, (batch, offsets)


def worst_parameter_error(case, device):
    loss_fn, model, batch = build(case, device)
    loss_fn, batch = away_from_kinks(loss_fn, model, batch)
    loss, expected = eager_gradients(loss_fn, model, batch)
    result, found = compiled_gradients(loss_fn, model, batch, opt_level="O0")
    torch.testing.assert_close(result.loss, loss, rtol=1e-5, atol=0)
    assert relative_error(found, expected) < 0.03
    whole = torch.nn.utils.get_total_norm(expected.values())
    # The true gradient of a bias before a norm or a softmax is zero, and both sides hold only rounding.
    return max(
        float((found[name] - gradient).norm() / (gradient.norm() if gradient.norm() > 1e-6 * whole else whole / 10))
        for name, gradient in expected.items()
    )


@pytest.mark.parametrize("case", CASES)
def test_each_gradient_at_o0(case, device):
    for _ in range(3 if case.startswith(("resnet", "detector")) else 1):
        assert worst_parameter_error(case, device) < 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_the_whole_gradient_in_16_bits(case, dtype, device):
    loss_fn, model, batch = build(case, device)
    _, expected = eager_gradients(loss_fn, model, batch)
    peer = autocast_error(loss_fn, model, batch, dtype, expected)
    _, found = compiled_gradients(loss_fn, model, batch, dtype=dtype)
    assert 1e-5 < relative_error(found, expected) <= (2e-3 if peer is None else 1.5 * peer)


@pytest.mark.parametrize("name", ["text", "acoustic", "parser"])
def test_dropout_against_the_same_masks(name, device):
    loss_fn, model, batch = build(name, device, dropout=0.2)
    report = sgd_step(loss_fn, model, opt_level="O0").check(*batch)
    assert report, report
    assert report.tolerance == 1e-4, report
