"""Seeded random graphs of views, reductions and arithmetic, which reach fusions that no one would write by hand."""

import random

import pytest
import torch
import torch.nn.functional as F

from ampc._settings import Settings
from support import DTYPES, Weights, check_function, compiled_gradients, relative_error, sgd_step

SIZES = [1, 2, 3, 4, 5, 8, 12, 17, 40]
MOST_ELEMENTS = 4000


def any_dim(rng, x):
    return rng.randrange(x.dim())


def reshape(rng, x, _):
    shape, rest = [], x.numel()
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, min(rest, 64) + 1) if rest % n == 0]))
        rest //= shape[-1]
    return x.reshape(*shape, rest)


def permute(rng, x, _):
    return x.permute(rng.sample(range(x.dim()), x.dim()))


def narrow(rng, x, _):
    dim = any_dim(rng, x)
    start = rng.randrange(x.shape[dim])
    return x.narrow(dim, start, rng.randint(1, x.shape[dim] - start))


def repeat(rng, x, _):
    x = x.unsqueeze(dim := rng.randint(0, x.dim()))
    return x.expand(*x.shape[:dim], rng.choice([2, 3]), *x.shape[dim + 1 :]).flatten(0, max(0, x.dim() - 4))


def join(rng, x, _):
    dim = any_dim(rng, x)
    return torch.cat([x.narrow(dim, x.shape[dim] - 1, 1).cos(), x, x * 0.5][rng.randrange(2) :], dim)


def pick(rng, x, _):
    dim = any_dim(rng, x)
    return x.index_select(dim, torch.tensor([rng.randrange(x.shape[dim]) for _ in range(5)], device=x.device))


def reduce(rng, x, _):
    dims = rng.sample(range(x.dim()), rng.randint(1, x.dim()))
    reduced = x.mean(dims, keepdim=True) if rng.random() < 0.7 else x.logsumexp(dims, keepdim=True)
    return rng.choice([reduced, x - reduced * 0.5])


def normalize(rng, x, _):
    return x.softmax(any_dim(rng, x))


def combine(rng, x, values):
    other = rng.choice([value for value in values if value.numel() == x.numel()]).reshape(x.shape)
    return rng.choice([torch.add, torch.mul])(x, other).tanh()


def multiply(rng, x, _):
    matrices = x if x.dim() > 1 else x[None]
    return (matrices @ matrices.mT / matrices.shape[-1]).tanh()


MOVES = [reshape, reshape, permute, permute, narrow, repeat, join, pick, reduce, reduce, normalize, combine, multiply]


def rescale(rng, x, _):
    factor, offset = rng.choice([-3, 0.01, 0.5, 7]), rng.choice([0, -2, 0.3])
    return rng.choice([x * factor + offset, offset - x / factor])


def squash(rng, x, _):
    return rng.choice([torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.erf, F.softsign])(x)


def limit(rng, x, _):
    return rng.choice([x.relu(), x.abs(), x.clamp(-0.7, 0.4), x.clamp(max=0.1), F.leaky_relu(x), x.square()])


def steepen(rng, x, _):
    positive = x.abs() + rng.choice([0.25, 2])
    return rng.choice([positive.log(), positive.sqrt(), positive.rsqrt(), 1 / positive, x.tanh().exp(), positive**1.5])


def place(rng, x, _):
    positions = torch.arange(x.shape[-1], device=x.device)
    hidden = positions % 3 == 1
    return rng.choice([x + positions / 9, x * (positions // 2 - 1), x.masked_fill(hidden, -1e9).softmax(-1)])


def accumulate(rng, x, _):
    dim = any_dim(rng, x)
    return rng.choice(
        [x.cumsum(dim), x.sum(dim, keepdim=True), x.log_softmax(dim), F.layer_norm(x, x.shape[-1:], eps=0.1)]
    )


BOUNDING_MOVES = [*MOVES[1::2], multiply, *[rescale, squash, limit, steepen, place, accumulate] * 2]


def random_graph(seed, *inputs, moves=MOVES):
    rng, values = random.Random(seed), list(inputs)
    for _ in range(14):
        value = rng.choice(moves)(rng, rng.choice(values[-3:]), values)
        if value.numel() <= MOST_ELEMENTS:
            values.append(value)
    return [values[-1], *rng.sample(values, 2)]


def random_inputs(seed):
    rng = random.Random(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
    return [torch.randn(shape), torch.randn(shape[::-1])]


@pytest.mark.parametrize("seed", range(40))
def test_values_and_gradients(seed, device):
    check_function(lambda *inputs: random_graph(seed, *inputs), random_inputs(seed), device)


def bounding_loss(seed):
    def loss_fn(model):
        values = random_graph(seed, *model.w, moves=BOUNDING_MOVES)
        return sum(value.sin().sum() for value in [*values, *model.w])

    return loss_fn


@pytest.mark.parametrize("seed", range(24))
def test_ranges_gradients_and_fusion(seed, device, monkeypatch):
    inputs, loss_fn = [x.to(device) for x in random_inputs(seed)], bounding_loss(seed)
    check_function(lambda *inputs: random_graph(seed, *inputs, moves=BOUNDING_MOVES), inputs, device)

    model, dtype = Weights(*inputs), DTYPES[seed % 2]
    options = {"dtype": dtype, "loss_scale": 1, "repair": False}
    _, fused = compiled_gradients(loss_fn, model, [], **options)
    with monkeypatch.context() as patch:
        usual = Settings.pipeline_options
        patch.setattr(Settings, "pipeline_options", lambda *arguments: f"{usual(*arguments)} fusion=false")
        _, unfused = compiled_gradients(loss_fn, model, [], **options)
    # A sum in another order may round to the next 16-bit number.
    assert relative_error(fused, unfused) < torch.finfo(dtype).eps

    step = sgd_step(loss_fn, model, lr=0.0)
    step()
    for size in (1, 1e-30, 1e-3, 1e4, 1e20):
        for weight, x in zip(model.w, inputs, strict=True):
            weight.detach().copy_(x * size)
        values = [value for value in step._measure(every_op=True) if not value["is_gradient"]]
        bounds = [tuple(map(float, value["predicted"])) for value in values]
        assert any(high - low < torch.inf for low, high in bounds)
        for value, (low, high) in zip(values, bounds, strict=True):
            assert value["least"] == "nan" or low <= float(value["least"]) <= float(value["greatest"]) <= high, value
