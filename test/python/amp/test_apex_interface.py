"""The rest of Apex that its callers use."""

import copy

import pytest
import torch

import ampc
from ampc import amp
from ampc._model import optim
from ampc.optimizers import FusedAdam
from support import assert_same_weights, classify, make_batch, mlp, relative_error


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_casts_can_be_disabled(device):
    model, (x, _) = mlp(device), make_batch(device)
    expected = model(x)
    amp.initialize(model)
    with amp.disable_casts():
        assert relative_error(model(x), expected) < 1e-6
    # As in Apex, a loop whose own autocast is off still gets 16 bits.
    with torch.autocast(device.type, enabled=False):
        assert relative_error(model(x), expected) > 1e-5


def test_the_private_state_shows_and_sets_the_scale():
    assert not hasattr(amp._amp_state, "opt_properties")
    model = mlp("cpu")
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level="O3", loss_scale="dynamic")
    (scaler,), properties = amp._amp_state.loss_scalers, amp._amp_state.opt_properties
    assert (properties.opt_level, properties.loss_scale, scaler.loss_scale()) == ("O3", "dynamic", 65536)
    scaler._loss_scale = 32
    loss = classify(model, *make_batch("cpu"))
    with amp.scale_loss(loss, optimizer, model=model, delay_overflow_check=True) as scaled:
        scaled.backward()
    assert (float(scaled.detach() / loss.detach()), scaler._unskipped) == (32, 1)


@pytest.mark.parametrize("wraps", [False, True])
def test_the_old_interface_finds_its_models(wraps):
    model, batch = mlp("cpu"), make_batch("cpu")
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    classify(twin, *batch).backward()
    handle = amp.init(loss_scale=128)
    optimizer = handle.wrap_optimizer(optimizer) if wraps else optimizer
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        loss = classify(model, *batch) * factor
        with optimizer.scale_loss(loss) if wraps else handle.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    assert 1e-5 < relative_error(gradients(model), gradients(twin)) < 2e-3
    handle._deactivate()
    assert not handle.is_active()
    assert torch.equal(model(batch[0]), copy.deepcopy(model)(batch[0]))


def apex_update(weight, gradient, moments, count, corrects, decouples):
    gradient = gradient if decouples else gradient + 0.1 * weight
    moments[:] = 0.9 * moments[0] + 0.1 * gradient, 0.999 * moments[1] + 0.001 * gradient**2
    first, second = (1 - 0.9**count, 1 - 0.999**count) if corrects else (1, 1)
    return weight - 0.01 * (moments[0] / first / ((moments[1] / second).sqrt() + 1e-8) + decouples * 0.1 * weight)


@pytest.mark.parametrize("corrects", [True, False])
@pytest.mark.parametrize("decouples", [True, False])
def test_fused_adam_follows_apex_from_its_checkpoint(corrects, decouples):
    weight = torch.nn.Parameter(torch.randn(5))
    optimizer = FusedAdam([weight], 0.01, bias_correction=corrects, adam_w_mode=decouples, weight_decay=0.1)
    expected, moments = weight.detach().double(), [torch.randn(5), torch.rand(5)]
    group = {"lr": 0.01, "bias_correction": corrects, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
    state = {0: {"exp_avg": moments[0].clone(), "exp_avg_sq": moments[1].clone()}}
    optimizer.load_state_dict({"state": state, "param_groups": [group | {"step": 7, "params": [0]}]})
    for count in (8, 9, 10):
        weight.grad = torch.randn(5)
        optimizer.step()
        expected = apex_update(expected, weight.grad.double(), moments, count, corrects, decouples)
    torch.testing.assert_close(weight.detach(), expected.float())
    assert type(copy.deepcopy(optimizer)) is type(optimizer)
    assert optim.is_built_in(optimizer) == corrects


def train_on_ranks(rank, device, wraps):
    torch.manual_seed(0)
    model = mlp(device)
    twin, batches = copy.deepcopy(model), [make_batch(device) for _ in range(2)]
    model, optimizer = amp.initialize(
        model, torch.optim.SGD(model.parameters(), 0.1), opt_level="O0", loss_scale="dynamic"
    )
    wrapper = ampc.parallel.DistributedDataParallel(model, delay_allreduce=True) if wraps else model
    # On one rank a gradient overflows. Then on the other the loss is NaN, which excuses the scale on both.
    for factors in ((1e38, 1), (1, torch.nan), (1, 1)):
        optimizer.zero_grad()
        with amp.scale_loss(classify(wrapper, *batches[rank]) * factors[rank], optimizer) as scaled:
            scaled.backward()
            for parameter in () if wraps else model.parameters():
                torch.distributed.all_reduce(parameter.grad.div_(2))
        optimizer.step()
    (sum(classify(twin, *batch) for batch in batches) / 2).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_same_weights(model, twin)
    scale = amp.state_dict()["loss_scaler0"]["loss_scale"]
    amp._amp_state.handle._deactivate()
    return scale


@pytest.mark.parametrize("wraps", [True, False], ids=["wrapper", "own all-reduce"])
def test_ranks_agree_on_the_scale_unasked(on_both, wraps):
    assert list(on_both(train_on_ranks, wraps)) == [32768, 32768]


def test_ranks_that_share_only_gradients_follow_only_those():
    class Horovod(torch.optim.SGD):
        def synchronize(self):
            pass

    model = mlp("cpu")
    model, optimizer = amp.initialize(model, Horovod(model.parameters()), verbosity=0)
    with amp.scale_loss(classify(model, *make_batch("cpu")) * torch.nan, optimizer) as scaled:
        scaled.backward()
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 32768
