"""Tensors that reach a step in more than one way."""

import copy

import pytest
import torch
from eager_loop import assert_loops_agree
from torch import nn

import ampc
from support import Weights, assert_identical, assert_same_weights, eager_step, mlp, sgd_step


def two_layers(device):
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)


def energy(model, x):
    return model(x).square().mean()


def test_parameters_in_the_batch_are_trained(device):
    def loss_fn(model, x, penalized):
        return energy(model, x) + penalized.square().sum()

    model, x, other = two_layers(device), torch.randn(6, 8).to(device), torch.randn(8, 8).to(device)
    twin = copy.deepcopy(model)
    step, twin_optimizer = sgd_step(loss_fn, model, opt_level="O0"), torch.optim.SGD(twin.parameters(), lr=0.1)
    assert step.check(x, model[0].weight)
    for choose in (lambda m: m[0].weight, lambda _: other, lambda m: m[2].weight, lambda m: m[0].weight.detach()):
        step(x, choose(model))
        eager_step(loss_fn, twin, twin_optimizer, (x, choose(twin)))
        assert_same_weights(model, twin)


def test_a_detached_parameter_is_read_before_the_update(device):
    model = Weights(*torch.randn(2, 64, 64).to(device))
    first, second = (weight.detach() for weight in model.w)
    expected = [first - second.t(), second - first.t()]
    sgd_step(lambda m, a: (m.w[0] * second.t() + m.w[1] * a.t()).sum(), model, lr=1.0, opt_level="O0")(first)
    torch.testing.assert_close([first, second], expected)


def enqueue(model, x, queue):
    y = model(x)
    model.queue = torch.cat([y.detach(), queue[:-6]])
    return y.square().mean()


def test_a_written_buffer_in_the_batch(device):
    model, x = two_layers(device), torch.randn(6, 8).to(device)
    model.register_buffer("queue", torch.randn(64, 8).to(device))
    twin, step = copy.deepcopy(model), sgd_step(enqueue, model, opt_level="O0")
    assert step.check(x, model.queue)
    step(x, model.queue)
    eager_step(enqueue, twin, torch.optim.SGD(twin.parameters(), lr=0.1), (x, twin.queue))
    assert_same_weights(model, twin)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("write", [enqueue, lambda m, x, view: (m.queue.add_(m(x).detach().mean()), m(view).mean())[1]])
def test_views_of_a_written_buffer(write, is_registered, device):
    def make_loop(make_step):
        model, x = two_layers(device), torch.randn(6, 8).to(device)
        model.register_buffer("queue", torch.randn(64, 8).to(device))
        view = model.queue[:]
        if is_registered:
            model.register_buffer("alias", view)
        step = make_step(write, model)
        return [step(x, view).loss for _ in range(3)], view, model.state_dict()

    assert_loops_agree(make_loop)


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.t])
def test_a_frozen_alias_follows_its_weight(view, device):
    model, x = two_layers(device), torch.randn(6, 8).to(device)
    model[2].weight = nn.Parameter(view(model[0].weight.data), requires_grad=False)
    step = sgd_step(energy, model, lr=1.0)
    for _ in range(10):
        expected = energy(model, x)
        torch.testing.assert_close(step(x).loss, expected, rtol=0.03, atol=0)
    assert_identical(model[2].weight, view(model[0].weight))


@pytest.mark.parametrize("start", [0, 4, 8])
def test_trained_parameters_may_interleave_and_overlap(start, recwarn):
    def make_loop(make_step):
        model, memory = two_layers("cpu"), torch.randn(8, 16)
        model[0].weight.data, model[2].weight.data = memory[:, :8], memory[:, start : start + 8]
        step = make_step(energy, model)
        return [step(torch.randn(6, 8)).loss for _ in range(3)], memory

    assert_loops_agree(make_loop)
    warned = [str(each.message) for each in recwarn if each.category is ampc.FallbackWarning]
    assert ["0.weight and 2.weight share memory" in text for text in warned] == [True] * (start < 8)


def test_weights_keep_their_layout(device):
    def make_loop(make_step):
        model = nn.Conv2d(3, 4, 3).to(device, memory_format=torch.channels_last)
        view, step = model.weight.detach()[1], make_step(energy, model)
        return [step(torch.randn(2, 3, 5, 5).to(device)).loss for _ in range(3)], view, model.weight.stride()

    assert_loops_agree(make_loop)


def assigns(model, x):
    model[0].count = model[0].count + 1
    return energy(model, x + model[2].count)


def writes(model, x):
    model[0].count += 1
    return energy(model, x + model[2].count)


@pytest.mark.parametrize("loss_fn", [assigns, writes])
def test_a_buffer_with_two_names(loss_fn, device):
    def make_loop(make_step):
        model, x, count = two_layers(device), torch.randn(6, 8).to(device), torch.zeros((), device=device)
        for layer in model[::2]:
            layer.register_buffer("count", count)
        step = make_step(loss_fn, model, fullgraph=True)
        return [step(x).loss for _ in range(3)], count, model.state_dict()

    assert_loops_agree(make_loop)


def scale_in_place(model, x, _):
    x.mul_(0.5)[:, 0] = 1
    return model(x).square().mean()


def carry_in_the_batch(model, x, other):
    y = model(x + other)
    other[:, :5] = y.detach()
    return y.square().mean()


def write_through_an_alias(model, x, other):
    other.add_(1)
    return model(x * other).square().mean()


def write_a_copy(model, x, _):
    x.contiguous().mul_(2)
    x.reshape(-1).add_(1)
    return model(x).square().mean()


@pytest.mark.parametrize("loss_fn", [scale_in_place, carry_in_the_batch, write_through_an_alias, write_a_copy])
@pytest.mark.parametrize(
    "take",
    [
        lambda memory: (memory[:7], memory[7:]),
        lambda memory: (memory[:7].t(), memory[7:].t()),
        lambda memory: (memory[::2], memory[1::2]),
        lambda memory: (memory[:7], memory[3:10]),
        lambda memory: (memory[:7],) * 2,
    ],
)
@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
def test_writes_to_the_batch(loss_fn, take, device):
    def make_loop(make_step):
        model, memory = mlp(device), torch.randn(14, 7).to(device)
        step = make_step(loss_fn, model)
        return [step(*take(memory)).loss for _ in range(3)], memory, model.state_dict()

    assert_loops_agree(make_loop)
