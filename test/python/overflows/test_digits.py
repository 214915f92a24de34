"""Errors of 16 bits that give no NaN: choices, cancellation, tiny contractions and logits, against eager fp32."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from ampc import amp
from support import DTYPES, Weights, compiled_gradients, eager_gradients, relative_error, sgd_step

both_types = pytest.mark.parametrize("dtype", DTYPES)


class Call(nn.Module):
    def __init__(self, function, model):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *batch):
        return self.function(self.model, *batch)


def as_region(way, function, model, dtype):
    """The function, compiled apart from any loss."""
    torch.compiler.reset()
    module = Call(function, model)
    if way == "backend":
        return torch.compile(module, backend="ampc", options={"dtype": dtype})
    if way == "forward":
        return ampc.compile_forward(model, function, dtype=dtype)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.0)
    return amp.initialize(module, optimizer, cast_model_type=None if dtype == torch.float16 else dtype, verbosity=0)[0]


def first_step(loss_fn, model, batch, dtype=torch.bfloat16):
    """The extras, and the matrix ops. Only the analyses may widen one."""
    step = sgd_step(loss_fn, model, lr=0.0, dtype=dtype, repair=False, loss_scale=1)
    return step(*batch).extras, step.explain(quiet=True).matrix_ops


def reasons_for_f32(ops):
    return {op.module: op.reason for op in ops if op.operand_type == "f32"}


def share_that_differs(found, expected):
    return float((found != expected).float().mean())


def one_layer_each(functions, device="cpu", dtype=torch.bfloat16):
    """Runs each function on the result of a layer of the same name, all in one step."""

    def loss_fn(model, x, other):
        results = {name: function(model[name](x), other) for name, function in functions.items()}
        return sum((result.float() - 0.3).square().mean() for result in results.values()), results

    model = nn.ModuleDict({name: nn.Linear(24, 12) for name in functions}).to(device)
    batch = torch.randn(400, 24).to(device), torch.randn(400, 12).to(device)
    return *first_step(loss_fn, model, batch, dtype), loss_fn(model, *batch)[1]


CHOICES = {
    "argmax": lambda y, other: other.gather(1, y.argmax(1, keepdim=True)),
    "smallest": lambda y, other: F.one_hot(y.min(1).indices, 12),
    "topk": lambda y, other: other.gather(1, y.softmax(1).topk(3).indices),
    "order": lambda y, other: other.gather(1, y.argsort(1)),
    "threshold": lambda y, other: torch.where(y.sigmoid() > 0.6, other, 0),
    "mask": lambda y, other: other * (y < other),
    "kth": lambda y, other: y.masked_fill(y < y.topk(4).values[:, -1:], -torch.inf).softmax(1),
    "jump": lambda y, other: F.threshold(y, 0.4, 0.0),
    "index": lambda y, other: other[0][(y.tanh() * 5.9 + 6).long()],
    "rounding": lambda y, other: (y * 20).round(),
    "bucket": lambda y, other: torch.bucketize(y, torch.linspace(-1, 1, 50, device=y.device)),
    "sign": lambda y, other: y + (y.sign() - y).detach(),
}


@both_types
def test_a_choice_is_made_as_in_fp32(dtype, device):
    found, ops, expected = one_layer_each(CHOICES, device, dtype)
    assert [op.module for op in ops if "decides a discrete choice" in op.reason] == list(CHOICES)
    for name in CHOICES:
        assert ((found[name] - expected[name]).abs() > 1e-4).float().mean() < 0.002, name


CONTINUOUS = {
    "relu": lambda y, other: y.relu() + F.leaky_relu(y) + F.relu6(y),
    "prelu": lambda y, other: F.prelu(y, other[0]),
    "curved": lambda y, other: F.elu(y) + F.softplus(y, 2) + F.mish(y) + F.logsigmoid(y) + F.selu(y),
    "hard": lambda y, other: F.hardswish(y) + F.hardtanh(y, -0.5, 2) + F.hardsigmoid(y) + F.softshrink(y),
    "clamp": lambda y, other: y.clamp(-0.3, 0.7) + y.clamp(min=other) + torch.fmax(y, other),
    "spelled": lambda y, other: torch.where(y > 0.5, y, 0.2 * y + 0.4),
    "masked": lambda y, other: y * (y > 0),
    "symlog": lambda y, other: y.sign() * y.abs().log1p(),
    "huber": lambda y, other: F.smooth_l1_loss(y, other) + F.huber_loss(y, other, delta=0.3),
    "largest": lambda y, other: y.max(1).values + y.amin(1) + y.median(1).values,
    "pool": lambda y, other: F.max_pool1d(y, 2) + F.adaptive_max_pool1d(y, 6),
    "softmax": lambda y, other: (y - y.max(1, keepdim=True).values).exp().sum(1) + y.logsumexp(1),
    "ranked": lambda y, other: y.topk(3).values + y.gather(1, y.argsort(1))[:, :3],
    "finite": lambda y, other: y.nan_to_num() + torch.where(y.isfinite(), other, 0),
    "logarithms": lambda y, other: torch.logaddexp(y, other) + (2 + y.abs()).log2(),
    "scattered": lambda y, other: other.scatter_reduce(1, other.argsort(1) // 2, y, "amax"),
    "gated": lambda y, other: y[:, :4] - y[:, 4:8] * y[:, 8:],
    "error": lambda y, other: F.mse_loss(y, other) + (y * y).mean() - y.mean() ** 2,
}


def test_continuous_functions_and_plain_differences_keep_16_bits():
    assert reasons_for_f32(one_layer_each(CONTINUOUS)[1]) == {}


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.norm, self.router = nn.RMSNorm(16), nn.Linear(16, 6)
        self.experts, self.gate, self.up = nn.Linear(16, 6 * 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.skip, self.head = nn.Linear(16, 16), nn.Linear(16, 40)

    def route(self, x):
        for layer in self.trunk:
            x = x + layer(x).relu()
        x = self.norm(x)
        scores = self.router(x)
        return x, scores, *scores.softmax(-1).topk(2)

    def forward(self, x):
        x, _, weights, chosen = self.route(x)
        outputs = self.experts(x).unflatten(1, (6, 16)).gather(1, chosen[..., None].expand(-1, -1, 16))
        x = self.norm(x + (outputs * weights[..., None]).sum(1))
        return self.head(self.skip(x) - self.gate(x) * self.up(x))


def with_accuracy(model, x, labels):
    logits = model(x)
    return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean(), logits.topk(5).indices


def test_a_router_is_widened_but_not_the_trunk_or_a_head_with_an_accuracy():
    def loss_fn(*arguments):
        loss, *metrics = with_accuracy(*arguments)
        return loss, metrics

    _, ops = first_step(loss_fn, Mixture(), [torch.randn(40, 16), torch.randint(40, (40,))])
    assert list(reasons_for_f32(ops)) == ["router"]


@pytest.mark.parametrize("way", ["backend", "amp"])
@pytest.mark.parametrize(
    ("function", "wide"),
    [
        (with_accuracy, ["router"]),
        (lambda model, x, _: (model(x).argmax(1), model.skip(x)), ["router"]),
        (lambda model, x, _: model.route(x), ["router"]),
        (lambda model, x, _: model.router(x).argmax(1), ["router"]),
        (lambda model, x, _: (scores := model.router(x), scores.argmax(1)), []),
    ],
    ids=["loss_within", "next_token", "routing_leaves", "index_leaves", "prediction_leaves"],
)
def test_a_region_tells_routing_from_predictions(function, wide, way):
    run, batch = as_region(way, function, Mixture(), torch.bfloat16), (torch.randn(40, 16), torch.randint(40, (40,)))
    ops = ampc.explain(lambda: run(*batch), quiet=True).matrix_ops
    assert [name.rpartition(".")[2] for name in reasons_for_f32(ops)] == wide


def test_a_router_is_widened_in_a_step_that_runs_in_pieces():
    def loss_fn(model, x):
        x, _, weights, chosen = model.route(x)
        rows, places = torch.where(chosen == 1)
        return (model.up(x[rows]) * weights[rows, places, None]).square().mean()

    with pytest.warns(ampc.FallbackWarning):
        _, ops = first_step(loss_fn, Mixture(), [torch.randn(40, 16)])
    assert list(reasons_for_f32(ops)) == ["router"]


DISTANCES = {
    "sums": lambda a, b: (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * (a @ b.T),
    "addmm": lambda a, b: torch.addmm((b * b).sum(1) + (a * a).sum(1, keepdim=True), a, b.t(), alpha=-2),
    "norms": lambda a, b: -2 * a @ b.T + a.norm(dim=1, keepdim=True) ** 2 + b.norm(dim=1).square(),
    "einsum": lambda a, b: torch.einsum("nd,nd->n", a, a)[:, None] - 2 * F.linear(a, b) + b.pow(2).sum(-1),
    "gram": lambda a, b: (gram := a @ a.T).diagonal()[:, None] + gram.diagonal() - 2 * gram,
    "cdist": lambda a, b: torch.cdist(a, b).square(),
}


def assert_each_as_fp32(functions, first, second, dtype, reason):
    """Each function has its own pair of parameters."""

    def loss_fn(model):
        results = {name: function(*model[name].w) for name, function in functions.items()}
        return sum((result / result.detach().abs().mean()).square().mean() for result in results.values()), results

    model = nn.ModuleDict({name: Weights(first, second) for name in functions})
    (_, expected), right = eager_gradients(loss_fn, model, [])
    result, gradients = compiled_gradients(loss_fn, model, [], dtype=dtype, repair=False)
    for name in functions:
        assert relative_error(result.extras[name], expected[name]) < 0.003, name
    for name in right:
        assert relative_error(gradients[name], right[name]) < 0.01, name
    assert all(reason in op.reason for op in first_step(loss_fn, model, [], dtype)[1])


@both_types
def test_distances_far_from_the_origin(dtype, device):
    a, b = (torch.randn(rows, 10).to(device) + 17 for rows in (20, 30))
    assert_each_as_fp32(DISTANCES, a, b, dtype, "squared distance")


def blur(x):
    return F.conv2d(x, x.new_full((x.shape[1], 1, 3, 3), 1 / 9), groups=x.shape[1])


def separable_blur(x):
    taps = x.new_full((1, 1, 1, 5), 0.2)
    return F.conv2d(F.conv2d(F.pad(x, (2, 2, 2, 2), "reflect"), taps), taps.mT)


def stacked(a, b):
    mean_a, mean_b, joint = blur(torch.cat([a, b, a * b])).chunk(3)
    return joint - mean_a * mean_b


def attended(a, b):
    weights, values = b[0, 0].softmax(-1), a[0, 0]
    return weights @ values**2 - (weights @ values) ** 2


def covariance_matrix(a, b):
    x = a.reshape(-1, 6)
    mean = x.mean(0, keepdim=True)
    return x.T @ x / len(x) - mean.T @ mean


MOMENTS = {
    "variance": lambda a, b: blur(a.square()) - blur(a).pow(2),
    "covariance": lambda a, b: -blur(b) * blur(a) + 1e-3 + blur(a * b),
    "separable": lambda a, b: separable_blur(a * a) - separable_blur(a) ** 2,
    "stacked": stacked,
    "attended": attended,
    "matrix": covariance_matrix,
}


@both_types
def test_variances_of_a_bright_image(dtype, device):
    a = 3 + 0.1 * torch.randn(2, 1, 12, 12).to(device)
    assert_each_as_fp32(MOMENTS, a, a + 0.05 * torch.randn_like(a), dtype, "variance or covariance")


@both_types
def test_times_and_points_keep_their_digits(dtype, device):
    def loss_fn(model, times, points, image):
        results = model["time"](times[:, None]), model["point"](points), model["cloud"](points.T)
        return sum(x.square().mean() for x in (*results, model["stem"](image), model["depthwise"](image[0]))), results

    layers = {"time": nn.Linear(1, 8), "point": nn.Linear(3, 8), "cloud": nn.Conv1d(3, 8, 1)}
    model = nn.ModuleDict(layers | {"stem": nn.Conv2d(3, 8, 3), "depthwise": nn.Conv1d(8, 8, 3, groups=8)}).to(device)
    batch = [x.to(device) for x in (torch.arange(4000.0) / 4000, 30 + torch.rand(50, 3), torch.randn(3, 8, 8))]
    found, ops = first_step(loss_fn, model, batch, dtype)
    torch.testing.assert_close(found, loss_fn(model, *batch)[1], rtol=1e-5, atol=1e-5)
    assert len(found[0].unique(dim=0)) == 4000
    assert {name: "sums only" in reason for name, reason in reasons_for_f32(ops).items()} == dict.fromkeys(layers, True)


@contextlib.contextmanager
def float32_autocast(device):
    """Only CUDA's `torch.autocast` accepts float32. This sets what that sets."""
    before = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    torch.set_autocast_dtype(device.type, torch.float32)
    torch.set_autocast_enabled(device.type, True)
    try:
        yield
    finally:
        torch.set_autocast_dtype(device.type, before[0])
        torch.set_autocast_enabled(device.type, before[1])


def pinned_by_type(model, x, pins=True):
    with float32_autocast(x.device) if pins else contextlib.nullcontext():
        exact = model[0](x)
    return exact, model[1](x)


def summing_layers(device):
    model = nn.ModuleList(nn.Linear(8, 2, bias=False) for _ in range(2)).to(device)
    for layer in model:
        nn.init.ones_(layer.weight)
    return model, torch.full((2, 8), 4097.0, device=device)


@both_types
def test_autocast_to_float32_is_a_pin(dtype, device):
    def loss_fn(model, x, pins):
        results = pinned_by_type(model, x, pins)
        return sum(results).mean(), results

    model, x = summing_layers(device)
    step = sgd_step(loss_fn, model, lr=0.0, dtype=dtype, loss_scale=1, repair=False, keep_gradients=True)
    for pins in (True, False, True):
        assert [y[0, 0].item() for y in step(x, pins).extras] == [8 * (4096 + pins), 8 * 4096]
        assert [layer.weight.grad[0, 0].item() for layer in model] == [(4096 + pins) / 2, 4096 / 2]


@pytest.mark.parametrize("way", ["amp", "forward"])
def test_autocast_to_float32_is_a_pin_in_a_region(way):
    model, x = summing_layers("cpu")
    assert [y[0, 0].item() for y in as_region(way, pinned_by_type, model, torch.bfloat16)(x)] == [8 * 4097, 8 * 4096]


def test_autocast_to_float32_overrides_the_options_of_the_back_end():
    model, x = summing_layers("cpu")
    run = as_region("backend", lambda model, x: model[0](x), model, torch.bfloat16)
    with float32_autocast(x.device):
        assert run(x)[0, 0].item() == 8 * 4097
    assert run(x)[0, 0].item() == 8 * 4096


class OffsetHead(nn.Module):
    """Its logits lie near -80, from three large features, as GPT-2's do. The weight is also the embedding."""

    def __init__(self, classes=211, bias=True):
        super().__init__()
        self.head = nn.Linear(24, classes, bias=bias)
        self.head.weight.data[:, :3] = -0.3 + 0.002 * torch.randn(classes, 3)
        self.shift = nn.Parameter(F.pad(torch.tensor([130.0, 80, 55]), (0, 21)))

    def forward(self, tokens):
        return self.head(F.embedding(tokens, self.head.weight) * 8 + self.shift)


def log_probabilities(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


LOSSES = {
    "cross_entropy": lambda z, labels: F.cross_entropy(z.mT, labels, reduction="none"),
    "shifted": lambda z, labels: -log_probabilities(z[:, :-1] / 0.8, labels[:, 1:]),
    "z_loss": lambda z, labels: (total := z.logsumexp(-1)) - z.gather(-1, labels[..., None])[..., 0] + 1e-4 * total**2,
    "soft_cap": lambda z, labels: -log_probabilities(200 * (z / 200).tanh(), labels),
}


@both_types
@pytest.mark.parametrize("name", LOSSES)
def test_logits_with_a_common_offset(name, dtype, device):
    def loss_fn(model, tokens, labels):
        losses = LOSSES[name](model(tokens), labels)
        return losses.mean(), losses

    model, batch = OffsetHead(bias=name != "shifted").to(device), torch.randint(211, (2, 4, 20)).to(device)
    (_, expected), right = eager_gradients(loss_fn, model, batch)
    result, gradients = compiled_gradients(loss_fn, model, batch, dtype=dtype, repair=False)
    assert (result.extras - expected).abs().mean() < (0.005 if dtype == torch.bfloat16 else 0.001)
    assert relative_error(gradients, right) < 0.01


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_returned_logits_of_a_frozen_head_keep_their_offset(level, device):
    def loss_fn(model, tokens, labels):
        logits = model(tokens)
        return F.cross_entropy(logits.mT, labels), logits

    model, batch = OffsetHead().to(device), torch.randint(211, (2, 4, 20)).to(device)
    model.head.requires_grad_(False)
    step = sgd_step(loss_fn, model, lr=0.0, opt_level=level, repair=False)
    assert (step(*batch).extras - model(batch[0])).abs().mean() < 0.005
    (op,) = step.explain(quiet=True).matrix_ops
    assert (op.operand_type, op.result_type, "centered" in op.reason) == ("bf16", "bf16", True)


@pytest.mark.parametrize("way", ["backend", "amp"])
def test_logits_that_leave_for_a_loss_in_pytorch(way, device):
    model, (tokens, labels) = OffsetHead().to(device), torch.randint(211, (2, 4, 20)).to(device)
    reference = copy.deepcopy(model)
    found, expected = as_region(way, lambda model, x: model(x), model, torch.bfloat16)(tokens), reference(tokens)
    assert (found - expected).abs().mean() < 0.005
    for logits in (found, expected):
        LOSSES["z_loss"](logits, labels).mean().backward()
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (model, reference)]
    assert relative_error(*gradients) < 0.01


def test_logits_of_an_einsum_keep_their_digits(device):
    def run(model):
        return torch.einsum("btd,vd->btv", F.embedding(tokens, model.head.weight) * 8 + model.shift, model.head.weight)

    torch.compiler.reset()
    model, tokens = OffsetHead(4100, bias=False).to(device), torch.randint(211, (4, 20)).to(device)
    reference = copy.deepcopy(model)
    with torch.autocast(tokens.device.type, torch.bfloat16):
        found = torch.compile(run, backend="ampc")(model)
    expected = run(reference)
    assert (found - expected).abs().mean() < 0.005
    for logits in (found, expected):
        logits.log_softmax(-1)[..., 7].mean().backward()
    assert relative_error(model.head.weight.grad, reference.head.weight.grad) < 0.01


def beside_their_loss(logits, labels):
    return logits, F.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:])


def banned_in_place(logits, labels):
    logits[..., 100] = -200
    logits /= 1.25
    return (logits,)


def beside_an_op_that_mixes_no_types(logits, labels):
    return logits.flatten(0, 1), logits.scatter(-1, labels[..., None], logits[..., :1].tanh() * 90).float().std() / 1e3


RETURNS = {
    "plain": lambda logits, labels: (logits,),
    "float": lambda logits, labels: (logits.float(),),
    "last": lambda logits, labels: ((logits / 0.9)[:, -1],),
    "where": lambda logits, labels: (torch.where(labels[..., None] > 100, logits, -80.0),),
    "joined": lambda logits, labels: (torch.cat([logits[:, :5], logits[:, 9:]], 1),),
    "padded": lambda logits, labels: (F.pad(logits, (0, 3), value=-80.0),),
    "picked": lambda logits, labels: (logits[labels[:, 0] % 4, labels[:, 1] % 20],),
    "soft_cap": lambda logits, labels: (200 * (logits / 200).tanh(),),
    **{each.__name__: each for each in (beside_their_loss, banned_in_place, beside_an_op_that_mixes_no_types)},
}


@both_types
@pytest.mark.parametrize("name", RETURNS)
def test_logits_that_the_back_end_returns_under_autocast_are_float32(name, dtype, device):
    def run(model):
        return RETURNS[name](model(tokens), labels)

    torch.compiler.reset()
    model, (tokens, labels) = OffsetHead(4100).to(device), torch.randint(211, (2, 4, 20)).to(device)
    reference = copy.deepcopy(model)
    with torch.autocast(tokens.device.type, dtype):
        found = torch.compile(run, backend="ampc")(model)
    expected = run(reference)
    for each, right in zip(found, expected, strict=True):
        assert each.dtype == torch.float32
        assert (each - right).abs().mean() < 0.005
    for logits, *others in (found, expected):
        sum(others, -logits.log_softmax(-1)[..., 7].mean()).backward()
    assert relative_error(model.head.weight.grad, reference.head.weight.grad) < 0.01


@pytest.mark.parametrize(
    ("inputs", "outputs", "cast"),
    [(1024, 4096, None), (16, 1500, None), (24, 5000, torch.float16), (24, 5000, torch.bfloat16)],
    ids=["feed-forward", "projector", "cast", "cast to the same type"],
)
def test_other_results_of_the_back_end_keep_the_type_that_pytorch_gives(inputs, outputs, cast):
    torch.compiler.reset()
    layer = nn.Linear(inputs, outputs)
    with torch.autocast("cpu", torch.bfloat16):
        found = torch.compile(lambda x: layer(x).to(cast) if cast else layer(x), backend="ampc")(torch.randn(8, inputs))
    assert found.dtype == (cast or torch.bfloat16)
