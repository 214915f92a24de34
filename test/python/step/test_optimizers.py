"""Updates against torch.optim."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import ampc
from ampc._capture import cache
from support import assert_same_weights, classify, eager_step, make_batch, mlp, spoiled, through_a_file

OPTIMIZERS = {
    "sgd": lambda p: SGD(p, lr=0.1),
    "momentum": lambda p: SGD(p, lr=0.1, momentum=0.9, weight_decay=0.05),
    "nesterov": lambda p: SGD(p, lr=0.1, momentum=0.8, nesterov=True, maximize=True),
    "dampening": lambda p: SGD(p, lr=0.1, momentum=0.9, dampening=0.5),
    "adam": lambda p: Adam(p, lr=0.01, weight_decay=0.05),
    "amsgrad": lambda p: Adam(p, lr=0.01, betas=(0.5, 0.6), eps=1e-3, amsgrad=True, maximize=True),
    "decoupled": lambda p: Adam(p, lr=0.01, weight_decay=0.3, decoupled_weight_decay=True),
    "adamw": lambda p: AdamW(p, lr=torch.tensor(0.01), weight_decay=0.3),
    "fused": lambda p: AdamW(p, lr=0.01, weight_decay=0, fused=True),
    "rmsprop": lambda p: RMSprop(p, lr=0.01, eps=1e-3, weight_decay=0.05),
    "centered": lambda p: RMSprop(p, lr=0.01, alpha=0.9, eps=1e-3, momentum=0.8, centered=True, maximize=True),
}


class Pair:
    """A compiled step and an eager twin."""

    def __init__(self, model, make_optimizer, loss_fn=classify, **options):
        self.models = model, copy.deepcopy(model)
        self.optimizers = [make_optimizer(model) for model in self.models]
        self.loss_fn, self.limit = loss_fn, options.get("max_grad_norm")
        self.step = ampc.compile_step(loss_fn, model, self.optimizers[0], opt_level="O0", **options)

    def train(self, count):
        for _ in range(count):
            batch = make_batch(next(self.models[0].parameters()).device)
            norm = eager_step(self.loss_fn, self.models[1], self.optimizers[1], batch, max_grad_norm=self.limit)
            assert self.step(*batch).grad_norm == pytest.approx(norm, rel=1e-4)
        assert_same_weights(*self.models)


@pytest.fixture
def compilations(monkeypatch):
    sources, compile_program = [], cache.Program
    monkeypatch.setattr(cache, "Program", lambda *args: sources.append(args[0]) or compile_program(*args))
    return sources


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_and_state_match(name, device):
    pair = Pair(mlp(device), lambda model: OPTIMIZERS[name](model.parameters()), max_grad_norm=0.5)
    pair.train(6)
    found, expected = (optimizer.state_dict()["state"] for optimizer in pair.optimizers)
    for index, moments in expected.items():
        shared = {key: found[index][key] for key in moments}
        torch.testing.assert_close(shared, moments, rtol=1e-4, atol=1e-6, check_device=False)


@pytest.mark.parametrize("name", ["dampening", "adam", "amsgrad", "centered"])
def test_state_moves_between_ampc_and_pytorch(name, device):
    pair = Pair(mlp(device), lambda model: OPTIMIZERS[name](model.parameters()))
    pair.train(2)
    states = [through_a_file(optimizer.state_dict()) for optimizer in pair.optimizers]
    pair.train(2)
    for optimizer, state in zip(pair.optimizers, reversed(states), strict=True):
        optimizer.load_state_dict(state)
    pair.train(2)


def test_groups_and_changed_numbers_need_one_program(device, compilations):
    def make_optimizer(model):
        return AdamW([{"params": model[0].parameters(), "weight_decay": 0}, {"params": model[4].parameters()}], lr=0.01)

    pair = Pair(mlp(device), make_optimizer)
    pair.train(2)
    for optimizer in pair.optimizers:
        optimizer.param_groups[0].update(lr=0.05, betas=(0.7, 0.9))
        optimizer.param_groups[1].update(lr=0.002, eps=0.01, weight_decay=0.5)
    pair.train(2)
    assert len(compilations) == 1


def test_structural_changes(device, compilations):
    pair = Pair(mlp(device), lambda model: SGD(model[0].parameters(), lr=0.1))
    for model in pair.models:
        model[4].requires_grad_(False)
    pair.train(1)
    for optimizer in pair.optimizers:
        optimizer.param_groups[0].update(momentum=0.9, weight_decay=0.1)
    pair.train(2)
    for model, optimizer in zip(pair.models, pair.optimizers, strict=True):
        optimizer.add_param_group({"params": model[4].requires_grad_(True).parameters(), "momentum": 0.5})
    pair.train(2)
    assert len(compilations) == 3


def test_frozen_unused_and_tied_parameters(device):
    model = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 5)).to(device)
    model[2].weight = model[0].weight
    model[4].bias.requires_grad = False
    model.unused = nn.Parameter(torch.ones(3, device=device))
    pair = Pair(model, lambda model: AdamW(model.parameters(), lr=0.01, weight_decay=0.5))
    pair.train(3)
    assert pair.optimizers[0].state_dict()["state"].keys() == pair.optimizers[1].state_dict()["state"].keys()
    assert all(parameter.grad is None for parameter in model.parameters())
    for twin in pair.models:
        twin[4].bias.requires_grad = True
        twin[0].bias.requires_grad = False
    pair.train(3)


def test_parameter_outside_the_model(device):
    model, batch = mlp(device), make_batch(device)
    temperature = torch.ones((), device=device, requires_grad=True)

    def loss_fn(model, x, labels):
        return classify(lambda x: model(x) * temperature, x, labels)

    (gradient,) = torch.autograd.grad(loss_fn(model, *batch), temperature)
    before = copy.deepcopy(model)
    ampc.compile_step(loss_fn, model, SGD([temperature], lr=0.5), opt_level="O0")(*batch)
    torch.testing.assert_close(temperature, 1 - 0.5 * gradient)
    assert_same_weights(model, before)


@pytest.mark.filterwarnings("error")
def test_scheduler_of_rate_and_momentum(device, compilations):
    models = mlp(device), mlp(device)
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [Adam(model.parameters()) for model in models]
    schedulers = [lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10) for optimizer in optimizers]
    step = ampc.compile_step(classify, models[0], optimizers[0], opt_level="O0", scheduler=schedulers[0], accumulate=2)
    for window in range(6):
        batches = [make_batch(device), make_batch(device)]
        step(*(spoiled(batches[0]) if window == 2 else batches[0]))
        step(*batches[1])
        if window != 2:
            eager_step(classify, models[1], optimizers[1], *batches)
            schedulers[1].step()
    assert_same_weights(*models)
    assert len(compilations) == 1
