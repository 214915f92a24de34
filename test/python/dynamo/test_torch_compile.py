"""`torch.compile(model, backend="ampc")`."""

import copy
import inspect
import random
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from ops.test_recurrent import LAYERS, packed, whole
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import deform_conv2d

import ampc
from ampc._region import executor
from benchmarks.shapes import batch_of
from benchmarks.workloads import WORKLOADS
from support import DTYPES, assert_identical, classify, make_batch, mlp, relative_error

compiles_all = pytest.mark.filterwarnings("error::ampc.FallbackWarning")
allows_fallback = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The compiled forward passes so far."""
    torch.compiler.reset()
    seen, forward = [], executor.Passes.forward
    monkeypatch.setattr(executor.Passes, "forward", lambda self, *rest: seen.append(self) or forward(self, *rest))
    return seen


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(7, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self, self.first(x))


def gradients(model, loss):
    (loss[0] if isinstance(loss, tuple) else loss).backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def assert_as_eager(model, loss_fn, *batches, **options):
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="ampc", options=options)
    for batch in batches:
        found, expected = gradients(model, loss_fn(compiled, *batch)), gradients(twin, loss_fn(twin, *batch))
        assert relative_error(found, expected) < 1e-4
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def sine(model, x):
    return model(x).sin().sum()


@compiles_all
@pytest.mark.parametrize("name", ["gpt", "acoustic", "parser", "text"])
def test_workloads_over_changing_shapes(name, device, runs):
    workload = WORKLOADS[name]("tiny", 0.0)
    workload.model.loss_type = "ForCausalLM"  # Without it transformers logs, which breaks the graph.
    batches = [[x.to(device) for x in batch_of(workload, *shape)] for shape in [(2, 12), (3, 15), (4, 13)]]
    assert_as_eager(workload.model.to(device), workload.loss_fn, *batches)
    # GPT-2 returns the logits that its loss is made of, so a piece ends there.
    assert len(runs) == (6 if name == "gpt" else 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_type_comes_from_autocast(dtype, device):
    model, batch = mlp(device), make_batch(device)
    expected, compiled = gradients(model, classify(model, *batch)), torch.compile(model, backend="ampc")
    with torch.autocast(device.type, dtype):
        logits = compiled(batch[0])
    assert logits.dtype == dtype
    error = relative_error(gradients(model, F.cross_entropy(logits.float(), batch[1])), expected)
    assert torch.finfo(dtype).eps / 20 < error < torch.finfo(dtype).eps
    assert relative_error(gradients(model, classify(compiled, *batch)), expected) < 1e-5


def test_a_region_with_autocast_off_stays_f32(device):
    def pinned(model, _):
        with torch.autocast(device.type, enabled=False):
            return model.second(x[:, :1].expand(9, 8))

    x = torch.randn(9, 7).to(device)
    model = Function(pinned).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        found = torch.compile(model, backend="ampc")(x)
    assert relative_error(found, model(x)) < 1e-6


def test_a_grad_scaler_loop_is_unchanged(device):
    model, batches = mlp(device), [make_batch(device) for _ in range(12)]
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="ampc")
    optimizer, reference = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, twin))
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**24)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = classify(compiled, *batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        before = scaler.get_scale()
        scaler.update()
        if scaler.get_scale() == before:
            reference.zero_grad()
            classify(twin, *batch).backward()
            reference.step()
    assert 2.0**16 < scaler.get_scale() < 2.0**24
    assert relative_error(model.state_dict(), twin.state_dict()) < 1e-3


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def deformed(model, y):
    image = y.view(1, 1, 9, 8)
    return model.second(deform_conv2d(image, image.repeat(1, 2, 1, 1).sin(), model.second.bias[:1].view(1, 1, 1, 1)))


@pytest.mark.parametrize(
    ("function", "subject"),
    [
        (deformed, "deform_conv2d"),
        (lambda model, y: model.second(Reverse.apply(y)), "a custom autograd function"),
        (lambda model, y: model.second(y.i0()), "i0"),
        (lambda model, y: model.second(y[y[:, 0].nonzero()[:, 0]]), "nonzero"),
    ],
)
def test_unknown_ops_run_in_pytorch_and_are_named(function, subject, device, runs):
    batch = [torch.randn(9, 7).to(device)]
    with pytest.warns(ampc.FallbackWarning) as caught:
        assert_as_eager(Function(function).to(device), sine, batch, batch)
    (message,) = (str(warning.message) for warning in caught if warning.category is ampc.FallbackWarning)
    assert subject in message
    assert "test_torch_compile.py:" in message
    assert len(runs) >= 4


def write_through_a_view(model, y):
    y[:, :2].mul_(3)
    return model.second(y).add_(y).relu_()


@allows_fallback
@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view,
        lambda model, y: model.second(y) if y.sum() > 0 else model.second(-y).cos(),
        lambda model, y: model.second(y) * y.abs().max().item(),
        lambda model, y: model.second(y.relu_()[y[:, 0] > 0]),
        lambda model, y: checkpoint(lambda z: model.second(z).tanh(), y, use_reentrant=False),
        lambda model, y: model.second(y).t(),
        lambda model, y: model.second(y.detach()),
    ],
)
def test_breaks_writes_and_views(function, device, runs):
    batches = [[torch.randn(9, 7).to(device)] for _ in range(3)]
    assert_as_eager(Function(function).to(device), sine, *batches)
    assert runs


def test_batch_norm_keeps_its_statistics_through_two_calls(device):
    batch = [torch.randn(9, 7).to(device)]
    assert_as_eager(mlp(device, norm=True), lambda model, x: sine(model, x) + sine(model, x * 2), batch, batch)


def test_an_unused_output_adds_no_nan(device):
    model = Function(lambda model, y: (y.tanh(), model.second(y * 0 - 1).sqrt().log())).to(device)
    assert_as_eager(model, lambda model, x: model(x)[0].sum(), [torch.randn(9, 7).to(device)])


@allows_fallback
@pytest.mark.parametrize("name", ["lstm_deep", "gru"])
def test_recurrent_layers(name, device, runs):
    x = torch.randn(4, 4, 5).to(device)
    assert_as_eager(nn.Sequential(LAYERS[name]()).to(device), lambda model, x: model(x)[0].sin().sum(), [x])
    assert len(runs) == 1
    for loss_fn, batch in ((whole, [x]), (packed, [x, torch.tensor([2, 4, 1, 3])])):
        model, before = LAYERS[name]().to(device), len(runs)
        found = gradients(model, torch.compile(loss_fn, backend="ampc")(model, *batch))
        assert relative_error(found, gradients(model, loss_fn(model, *batch))) < 1e-4
        assert len(runs) > before
    assert nn.modules.rnn._VF is torch._VF


def test_dropout_follows_the_seed_and_its_gradient_the_mask(device):
    compiled, x = torch.compile(nn.Dropout(0.5), backend="ampc"), torch.ones(400, device=device, requires_grad=True)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(compiled(x))
    assert_identical(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert_identical(torch.autograd.grad(draws[0].sum(), x)[0], draws[0].detach())


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    model = mlp("cpu")
    loss = sine(torch.compile(model, backend="ampc"), torch.randn(9, 7))
    with torch.no_grad():
        model[-1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_index_out_of_range_names_its_line(device):
    table = nn.Embedding(5, 4).to(device)
    with pytest.raises(ampc.Error, match=r"test_torch_compile.py:\d+.*outside \[0, 5\)"):
        torch.compile(lambda tokens: table(tokens) * 2, backend="ampc")(torch.tensor([1, 5], device=device))


def test_bad_options():
    with warnings.catch_warnings(), pytest.raises(Exception, match="the letter O"):
        torch.compile(mlp("cpu"), backend="ampc", options={"opt_level": "02"})(torch.randn(9, 7))


@compiles_all
def test_a_cache_that_starts_empty(runs):
    model = Function(lambda model, y: model.second(torch.cat([torch.tensor([]), y])))
    assert_as_eager(model, sine, [torch.randn(9, 7)])
    assert len(runs) == 1


@pytest.mark.skipif("name" not in inspect.signature(torch.compile).parameters, reason="needs torch.compile(name=)")
def test_a_named_model(runs):
    model, x = mlp("cpu"), torch.randn(9, 7)
    assert relative_error(torch.compile(model, backend="ampc", name="encoder")(x), model(x)) < 1e-5
    assert len(runs) == 1


def centered(model, y):
    with torch.no_grad():
        mean, row = y.mean(0), y[0]
    return model.second(y - mean) * row


@compiles_all
def test_ops_with_no_gradient_on_trained_values(device, runs):
    batch = [torch.randn(9, 7).to(device)]
    assert_as_eager(Function(centered).to(device), sine, batch, batch)
    assert len(runs) == 2


@allows_fallback
def test_spectral_norm(device):
    model, batch = mlp(device), [torch.randn(9, 7).to(device)]
    nn.utils.parametrizations.spectral_norm(model[0])
    assert_as_eager(model, sine, batch, batch)


class Through(torch.autograd.Function):
    """Its forward pass runs no op."""

    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -3


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


@torch.compiler.allow_in_graph
class Allowed(Reverse):
    pass


class Breaking(Reverse):
    @staticmethod
    def forward(ctx, x):
        return x * 2 if x.abs().sum() > 0 else x * 3


@torch.library.custom_op("ampc_test::reverse", mutates_args=())
def reverse_op(x: torch.Tensor) -> torch.Tensor:
    return x * 2


reverse_op.register_fake(torch.empty_like)
reverse_op.register_autograd(lambda ctx, gradient: -gradient)
opaque = torch.compiler.allow_in_graph
CUSTOM_GRADIENTS = {
    "traced": Reverse.apply,
    "traced, with no op": Through.apply,
    "with a break": Breaking.apply,
    "allowed in the graph": Allowed.apply,
    "an op": reverse_op,
    "hidden": opaque(lambda y: Reverse.apply(y.sin()).cos()),
    "hidden, with no op": opaque(lambda y: Through.apply(y)),
    "hidden, in place": opaque(lambda y: InPlace.apply(y.sin()[1:])),
    "hidden, only when training": opaque(lambda y: Reverse.apply(y) if y.requires_grad else y * 2),
    "a hidden hook": opaque(lambda y: (z := y.sin(), z.requires_grad and z.register_hook(torch.neg))[0]),
}


@pytest.mark.parametrize("name", CUSTOM_GRADIENTS)
def test_a_custom_gradient_is_kept(name, runs):
    function, batch = CUSTOM_GRADIENTS[name], [torch.randn(9, 7)]
    with pytest.warns(ampc.FallbackWarning):
        assert_as_eager(Function(lambda model, y: model.second(function(y))), sine, batch, batch)
    assert len(runs) >= 4


@compiles_all
def test_an_opaque_function_with_no_custom_gradient_is_compiled(runs):
    function = opaque(lambda y: centered(types.SimpleNamespace(second=torch.sin), y))
    assert_as_eager(Function(lambda model, y: model.second(function(y))), sine, [torch.randn(9, 7)])
    assert len(runs) == 1


@allows_fallback
@pytest.mark.parametrize("options", [{"scale_grad_by_freq": True}, {"max_norm": 1.0}, {"padding_idx": 1}], ids=str)
def test_the_options_of_an_embedding(options, device):
    model = nn.Sequential(nn.Embedding(6, 7, **options), nn.Linear(7, 3)).to(device)
    assert_as_eager(model, sine, *([torch.tensor(rows, device=device)] for rows in ([1, 1, 1, 4], [2, 4, 4, 1])))


@allows_fallback
@pytest.mark.parametrize("gradients_on", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_write_that_leaves_no_trace_is_seen(dtype, gradients_on, device):
    def function(model, y):
        with torch.autocast(device.type, dtype):
            y = model.second(y)
            torch._dynamo.graph_break()
            return model.second(y).float()

    model, x = Function(function).to(device), torch.randn(9, 7).to(device)
    compiled = torch.compile(model, backend="ampc", options={"dtype": dtype})
    with torch.set_grad_enabled(gradients_on):
        for _ in range(3):
            assert relative_error(compiled(x), model.second(model.second(model.first(x)))) < 0.02
            for parameter in model.parameters():
                parameter.data.mul_(-1.5)


@allows_fallback
def test_python_runs_in_every_call():
    def function(model, y):
        model.calls += 1
        return model.second(y).clamp(max=model.limit) if model.draws.random() < 0.5 else y * model.limit

    model, x = Function(function), torch.randn(9, 7)
    model.calls, model.draws = 0, random.Random(1)
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="ampc")
    for index in range(6):
        model.limit = twin.limit = 0.1 * (index + 1)
        assert relative_error(gradients(model, sine(compiled, x)), gradients(twin, sine(twin, x))) < 1e-4
    assert model.calls == 6
