"""Autograd is whole across a compiled piece, whichever of its values Python keeps."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from ampc import amp

STEPS = [
    lambda layer, a, b: layer(a),
    lambda layer, a, b: layer(a * b).tanh(),
    lambda layer, a, b: a.t(),
    lambda layer, a, b: a.flip(0) + b[:1],
    lambda layer, a, b: layer(a).mul_(0.5).add_(b),
    lambda layer, a, b: a.detach() * b,
    lambda layer, a, b: (lambda y: (y[0].copy_(b[1]), y.view(4, 4))[1])(layer(a)),
]


class RandomNetwork(nn.Module):
    """It returns some of its values, on which later ones depend directly, through views and through writes."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
        self.plan = [
            (draw.randrange(len(STEPS)), n - draw.randrange(min(n, 2)) - 1, draw.randrange(n)) for n in range(1, 8)
        ]
        self.kept = [*sorted(draw.sample(range(7), 4)), 7]

    def forward(self, x):
        values = [self.layers[0](x)]
        for layer, (step, first, second) in zip(self.layers[1:], self.plan, strict=True):
            values.append(STEPS[step](layer, values[first], values[second]))
        return [values[index] for index in self.kept]


def loss_of(outputs):
    return sum(y.square().mean() / index for index, y in enumerate(outputs[::-2], 1))


def plain(model, outputs):
    loss_of(outputs).backward()


def retained(model, outputs):
    for y in outputs:
        y.retain_grad()
    loss_of(outputs).backward()
    return [y.grad for y in outputs]


def hooked_and_dropped(model, outputs):
    loss = loss_of(outputs)
    while outputs:
        outputs.pop().register_hook(lambda gradient: None if gradient is None else gradient.clamp(-0.02, 0.03))
    loss.backward()


def asked(model, outputs):
    return torch.autograd.grad(loss_of(outputs), [*outputs, *model.parameters()], allow_unused=True)


def penalised(model, outputs):
    first = torch.autograd.grad(loss_of(outputs), outputs[:2], create_graph=True, materialize_grads=True)
    outputs[0].retain_grad()
    (loss_of(outputs) + sum(gradient.square().sum() for gradient in first)).backward()
    return outputs[0].grad


@pytest.mark.parametrize("seed", range(6))
def test_any_use_of_the_graph_agrees_with_eager(seed):
    model, x = RandomNetwork(seed), torch.randn(4, 4)
    twin = copy.deepcopy(model)
    amp.initialize(model, opt_level="O0")
    for use in (plain, retained, hooked_and_dropped, asked, penalised):
        found, expected = (
            (side.zero_grad(), use(side, side(x)), [p.grad for p in side.parameters()]) for side in (model, twin)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6, msg=lambda text: f"{use.__name__}: {text}")  # noqa: B023


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return hidden, hidden @ self.first.weight, self.second(x).sigmoid()


def separate_losses(model, x):
    for y, layer in zip(model(x)[1:], (model.first, model.second), strict=True):
        y.square().sum().backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()
    return [parameter.grad for parameter in model.parameters()]


def storageless_zero(model, x):
    model(x)[1].sgn().sum().backward()
    return model.first.weight.grad


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))[1]).tangent


def jacobian(model, x):
    return torch.autograd.functional.jacobian(lambda x: model(x)[1], x, vectorize=True)


def per_sample(model, x):
    return torch.func.vmap(torch.func.grad(lambda row: model(row)[1].sum()))(x)


@pytest.mark.parametrize("use", [separate_losses, storageless_zero, forward_mode, jacobian, per_sample])
def test_other_kinds_of_derivatives(use, device):
    model, x = Heads().to(device), torch.randn(3, 4).to(device)
    twin = copy.deepcopy(model)
    torch.testing.assert_close(use(amp.initialize(model, opt_level="O0"), x), use(twin, x))


@pytest.mark.parametrize("use", [None, plain, retained])
def test_a_piece_goes_with_its_outputs(use):
    model, x = amp.initialize(Heads(), opt_level="O0"), torch.randn(3, 4)
    model(x)
    gc.disable()
    try:
        outputs = list(model(x))
        piece = weakref.ref(outputs[0].grad_fn.piece)
        if use:
            use(model, outputs)
            assert not vars(piece())
        del outputs
        assert piece() is None
    finally:
        gc.enable()


def test_a_profiler_that_watches_tensors_changes_nothing():
    model, x = Heads(), torch.randn(3, 4)
    expected = separate_losses(copy.deepcopy(model), x)
    with torch.autograd.profiler.profile(record_shapes=True):
        found = separate_losses(amp.initialize(model, opt_level="O0"), x)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_buffer_may_be_written_once_its_clone_is_used(through_data):
    class Contrast(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ self.queue.clone()

    model, x = Contrast(4, 4), torch.randn(3, 4)
    model.register_buffer("queue", torch.randn(4, 4))
    twin = copy.deepcopy(model)
    for side in (amp.initialize(model, opt_level="O0"), twin):
        y = side(x)
        (side.queue.data if through_data else side.queue)[:2] = 1
        y.square().mean().backward()
    torch.testing.assert_close(model.weight.grad, twin.weight.grad)
