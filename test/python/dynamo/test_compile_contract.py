"""The back end keeps PyTorch's contract: eager's types, all of autograd, and whatever Dynamo leaves to Python."""

import collections
import copy

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as dual
import torch.nn.functional as F
from dynamo.test_torch_compile import Function, allows_fallback, assert_as_eager, gradients, runs, sine  # noqa: F401
from ops.test_recurrent import LAYERS
from torch import nn
from torch.jit._script import script
from torch.utils.checkpoint import checkpoint

import ampc
from ampc._region.watch import PROCESS, Progress
from support import DTYPES, assert_identical, mlp, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")
BF16 = torch.bfloat16


def compiled(function, **keywords):
    return torch.compile(function, backend="ampc", **keywords)


def compiled_share(function, *arguments):
    return ampc.explain(function, *arguments, quiet=True).compiled_share


def assert_as_autocast(model, *batch, dtype=BF16, share=1):
    """The result has autocast's type, and the gradients are fp32's within its rounding."""
    reference, ours = copy.deepcopy(model).float(), compiled(model)
    exact = gradients(reference, sine(reference, *(x.float() for x in batch)))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        found, expected = ours(*batch), copy.deepcopy(model)(*batch)
        assert compiled_share(ours, *batch) >= share
    assert found.dtype == expected.dtype
    assert relative_error(gradients(model, found.float().sin().sum()), exact) < 0.03


# Types


@torch.library.custom_op("ampc_test::only_16_bits", mutates_args=())
def only_16_bits(x: torch.Tensor) -> torch.Tensor:
    assert x.element_size() == 2
    return x * 2


only_16_bits.register_fake(torch.empty_like)
only_16_bits.register_autograd(lambda ctx, gradient: gradient * 2)


@torch.compiler.disable
def in_python(function, *arguments):
    return function(*arguments)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return only_16_bits(x)

    @staticmethod
    def backward(ctx, gradient):
        return only_16_bits(gradient)


ROWS = torch.tensor([2, 0, 2, 1, 5, 7, 8, 3, 4])
NEEDS_16_BITS = {
    "a custom op": lambda model, y: model.second(only_16_bits(y)),
    "a custom function": lambda model, y: model.second(Doubling.apply(y)),
    "after a break": lambda model, y: model.second(in_python(only_16_bits, y)),
    "index_add_": lambda model, y: torch.zeros_like(in_python(torch.sin, y)).index_add_(0, ROWS, model.second(y)),
    "lerp": lambda model, y: torch.lerp(in_python(torch.sin, y), model.second(y), 0.3),
    "attention": lambda model, y: F.scaled_dot_product_attention(in_python(torch.sin, y), y.float(), model.second(y)),
    "bits": lambda model, y: model.second(y) * (y.detach().view(torch.int16) != 1),
}


@allows_fallback
@pytest.mark.parametrize("name", NEEDS_16_BITS)
def test_pytorch_sees_autocasts_types(name):
    model, x = Function(NEEDS_16_BITS[name]), torch.randn(9, 7)
    twin, ours = copy.deepcopy(model), compiled(model)
    with torch.autocast("cpu", BF16):
        found, expected = ours(x), twin(x)
        assert compiled_share(ours, x) == 1
    assert found.dtype == expected.dtype
    assert relative_error(gradients(model, found.sin().sum()), gradients(twin, expected.sin().sum())) < 0.03


@pytest.mark.parametrize("name", ["lstm_deep", "gru"])
@pytest.mark.parametrize("is_packed", [False, True])
@allows_fallback
def test_recurrent_layers_give_autocasts_types(name, is_packed, runs):  # noqa: F811
    layer, x = LAYERS[name](), torch.randn(4, 4, 5)

    def types(x):
        output, states = layer(nn.utils.rnn.pack_padded_sequence(x, [4, 3, 3, 1]) if is_packed else x)
        return [(output.data if is_packed else output).cos(), *(state.cos() for state in states)]

    with torch.autocast("cpu", BF16):
        found = compiled(types)(x)
        try:
            expected = types(x)
        except RuntimeError:  # On some processors oneDNN has no LSTM in bf16.
            with torch.autocast("cpu", enabled=False):
                expected = [y.to(BF16) for y in types(x)]
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
    assert runs


def convolutions(frozen):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.ConvTranspose2d(4, 4, 3))
    if frozen:
        model[0].to(BF16).requires_grad_(False)
    return model, torch.randn(2, 3, 8, 8).to(torch.float32 if frozen else BF16)


@pytest.mark.parametrize("frozen", [False, True], ids=["bf16 images", "a frozen bf16 layer"])
def test_operands_of_mixed_types(frozen):
    assert_as_autocast(*convolutions(frozen))
    model, x = convolutions(frozen)
    twin = copy.deepcopy(model).float()
    step = ampc.compile_step(sine, model, torch.optim.SGD(model[2].parameters(), lr=1.0))
    step(x)
    expected = gradients(twin, sine(twin, x.float()))["2.weight"]
    assert relative_error(twin[2].weight - model[2].weight, expected) < 0.03
    assert step.explain(quiet=True).compiled_share == 1


CASTS = {
    "half": lambda x: x.half(),
    "to": lambda x: x.to(BF16),
    "type_as": lambda x: x.type_as(x.new_zeros(1, dtype=torch.float16)),
    "copy_": lambda x: torch.empty_like(x, dtype=BF16).copy_(x),
    "of integers": lambda x: (x * 1e3).long().to(BF16) * 2.0**-10,
    "beyond the range": lambda x: (x * 1e5).half().isinf(),
}


@pytest.mark.parametrize("name", CASTS)
@pytest.mark.parametrize("autocasts", [False, True])
def test_an_explicit_cast_rounds(name, autocasts, device, runs):  # noqa: F811
    def error(x):
        return x - CASTS[name](x).float()

    x = torch.randn(64).to(device).requires_grad_()
    with torch.autocast(device.type, BF16, enabled=autocasts):
        found, expected = compiled(error)(x), error(x)
    assert_identical(found, expected)
    assert_identical(torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), x))
    assert len(runs) == 1


def test_a_cast_within_attention_does_not_hide_it():
    def attend(query, key, value, cast):
        weights = (query @ key.mT * 0.3).softmax(-1, dtype=torch.float32)
        return (weights.to(value.dtype) if cast else weights) @ value

    operands = torch.randn(3, 2, 2, 16, 8).to(BF16).unbind()
    with torch.autocast("cpu", BF16):
        reports = [ampc.explain(compiled(attend), *operands, cast, quiet=True) for cast in (False, True)]
    assert len(reports[1].commands) == len(reports[0].commands)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_16_bit_model_with_no_autocast(dtype):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, norm_first=True)
    model, x = nn.Sequential(layer, nn.RMSNorm(16), nn.Linear(16, 4)).to(dtype), torch.randn(2, 6, 16).to(dtype)
    assert_as_autocast(model, x, dtype=None)
    assert ampc.explain(compiled(model), x, quiet=True).narrow_share == 1


def test_options_alone_leave_the_outputs_f32():
    model, x = mlp("cpu"), torch.randn(9, 7)
    found = compiled(model, options={"dtype": BF16})(x)
    assert found.dtype == torch.float32
    assert 1e-4 < relative_error(found, model(x)) < 0.01


@allows_fallback
def test_an_op_in_pytorch_sees_a_new_weight_within_the_models_own_autocast():
    def function(model, y):
        with torch.autocast("cpu", BF16):
            return F.bilinear(y, y, model.table).float() + F.prelu(y.i0(), model.slope).sum()

    model, x = Function(function), torch.rand(9, 7)
    model.table, model.slope = nn.Parameter(torch.randn(2, 8, 8)), nn.Parameter(torch.ones(1))
    ours = compiled(model)
    for _ in range(2):
        assert relative_error(ours(x), model(x)) < 0.02
        model.table.data.neg_()


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_mode_is_accepted(mode):
    assert compiled_share(compiled(mlp("cpu"), mode=mode), torch.randn(9, 7)) == 1


# Autograd

FEATURES = {
    "plain": lambda model, y: (h := y.tanh(), model.second(h)),
    "a view": lambda model, y: (h := y.tanh().t(), model.second(h.t())),
    "through a view": lambda model, y: (h := y.tanh(), model.second(h[2:])),
    "written first": lambda model, y: (y, model.second(y.mul_(2).relu_())),
    "one of a tuple": lambda model, y: (h := y.max(0)[0], model.second(h) + y),
    "a chunk": lambda model, y: (h := y.tanh().chunk(3)[1], model.second(h) + y[:3]),
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_gradient_through_another_output(name, runs):  # noqa: F811
    model, x = Function(FEATURES[name]), torch.randn(9, 7)

    def observe(call):
        features, logits = call(x)
        features.retain_grad()
        features.register_hook(lambda gradient: gradient * 3)
        (direct,) = torch.autograd.grad(logits.sum(), features, retain_graph=True)
        found = gradients(model, logits.sin().sum() + features.square().sum())
        return direct, features.grad, found

    torch.testing.assert_close(observe(compiled(model)), observe(model))
    assert len(runs) == 2


@pytest.mark.filterwarnings("ignore::ampc.OverflowWarning")
def test_a_stored_repair_finds_its_op_in_a_graph_that_returns_an_inner_value():
    def function(model, y):
        hidden = y.half().tanh()
        return hidden, model.second(hidden)

    # The key under which release eca2239 stored the repairs of this graph.
    PROCESS.load({"79b3e749eff5c473": Progress({"second#0": "widen"})})
    try:
        ours = compiled(Function(function), options={"dtype": torch.float16})
        with torch.autocast("cpu", torch.float16):
            report = ampc.explain(ours, torch.randn(9, 7), quiet=True)
    finally:
        PROCESS.forget_loaded()
    assert [(op.module, op.operand_type) for op in report.matrix_ops] == [("first", "f16"), ("second", "f32")]


def penalty(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return slope.square().sum() + y.sum()


class Recurrent(nn.Module):
    def __init__(self, is_packed, dropout=0.0):
        super().__init__()
        self.layers, self.is_packed = nn.GRU(7, 4, 2, dropout=dropout, bidirectional=True), is_packed

    def forward(self, x):
        x = x.view(3, 3, 7)
        output = self.layers(nn.utils.rnn.pack_padded_sequence(x, [3, 2, 1]) if self.is_packed else x)[0]
        return output.data if self.is_packed else output


def attention(model, y, rate=0.0):
    return F.scaled_dot_product_attention(y, model.second(y), y, dropout_p=rate)


TWICE = {
    "batch norm": lambda: mlp("cpu", norm=True),
    "spectral norm": lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(7, 5)), nn.Tanh()),
    "two pieces": lambda: Function(lambda model, y: model.second(in_python(torch.sin, y) * y).relu_()),
    "a checkpoint": lambda: Function(lambda model, y: checkpoint(model.second, y.tanh(), use_reentrant=False).cos()),
    "attention": lambda: Function(attention),
    "padded": lambda: Recurrent(False),
    "packed": lambda: Recurrent(True),
}


@allows_fallback
@pytest.mark.parametrize("name", TWICE)
def test_a_second_derivative(name, runs):  # noqa: F811
    batch = [torch.randn(9, 7)]
    assert_as_eager(TWICE[name](), penalty, batch, batch)
    assert runs


RANDOM = {
    "dropout": lambda: mlp("cpu", dropout=0.5),
    "noise": lambda: Function(lambda model, y: model.second(F.dropout(y.t(), 0.3).t() * torch.randn_like(y))),
    "attention": lambda: Function(lambda model, y: attention(model, y, 0.4)),
    "padded": lambda: Recurrent(False, 0.5),
    "packed": lambda: Recurrent(True, 0.5),
}


@allows_fallback
@pytest.mark.parametrize("name", RANDOM)
def test_a_gradient_with_a_graph_has_the_random_numbers_of_its_forward_pass(name):
    x = torch.randn(9, 7, requires_grad=True)
    loss = sine(compiled(RANDOM[name]()), x)
    (by_ampc,), (by_pytorch,) = (
        torch.autograd.grad(loss, x, retain_graph=True, create_graph=creates) for creates in (False, True)
    )
    assert by_pytorch.requires_grad
    assert relative_error(by_pytorch, by_ampc) < 1e-5


def test_a_second_derivative_under_autocast(device):
    model, x = mlp(device), torch.randn(9, 7).to(device)
    with torch.autocast(device.type, BF16):
        loss = penalty(compiled(model), x)
    assert relative_error(gradients(model, loss), gradients(model, penalty(model, x))) < 0.03


def test_a_changed_input_stops_only_a_second_derivative():
    x = torch.randn(9, requires_grad=True)
    shift = torch.ones(9)
    y = compiled(lambda x, shift: x * 2 + shift)(x, shift)
    shift.add_(1)
    assert_identical(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], torch.full((9,), 2.0))
    with pytest.raises(ampc.Error, match="changed in place"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize("is_trained", [False, True])
def test_forward_mode(is_trained):
    model, x = mlp("cpu").requires_grad_(is_trained), torch.randn(9, 7)
    ours = compiled(model)
    ours(x)
    with dual.dual_level():
        found, expected = (dual.unpack_dual(call(dual.make_dual(x, x.cos()))).tangent for call in (ours, model))
    torch.testing.assert_close(found, expected)


def test_a_batch_of_gradients():
    model, x = mlp("cpu"), torch.randn(3, 7)
    found, expected = (torch.autograd.functional.jacobian(call, x, vectorize=True) for call in (compiled(model), model))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "head",
    [torch.sgn, lambda y: F.embedding(ROWS[:3], y, sparse=True), lambda y: torch.complex(y, y).conj().imag],
    ids=["zero", "sparse", "negated"],
)
def test_a_gradient_whose_elements_are_not_in_its_memory(head, device):
    model, x = mlp(device), torch.randn(9, 7).to(device)
    ours = compiled(model)
    gradients(model, ours(x).sum())
    found = gradients(model, head(ours(x)).sum())
    y = model(x)
    (arriving,) = torch.autograd.grad(head(y).sum(), y)
    expected = gradients(model, (y * arriving.to_dense().clone()).sum())
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_batch_norm_within_a_checkpoint_counts_a_batch_once(is_reentrant):
    model, x = mlp("cpu", norm=True), torch.randn(9, 7, requires_grad=True)
    twin, ours = copy.deepcopy(model), compiled(lambda x: checkpoint(model, x, use_reentrant=is_reentrant))
    for _ in range(2):
        assert relative_error(gradients(model, sine(ours, x)), gradients(twin, sine(twin, x))) < 1e-4
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputation_has_the_types_of_its_first_pass(is_reentrant):
    model, x = mlp("cpu"), torch.randn(9, 7, requires_grad=True)
    ours = compiled(model, options={"dtype": BF16})

    def loss(call):
        narrow = call(x)
        with torch.autocast("cpu", enabled=False):
            wide = call(x * 2)
        return (narrow.sin() + wide.cos() + call(x * 3).square()).sum()

    found = gradients(model, loss(lambda x: checkpoint(ours, x, use_reentrant=is_reentrant)))
    assert relative_error(found, gradients(model, loss(ours))) < 1e-6


# What Dynamo spells oddly, or leaves to Python

FOUR, HALF = np.int64(4), np.float64(0.5)
SPELLINGS = {
    "data": lambda model, y: model.second((y - y.data.max()).exp()) * y.data,
    "a size": lambda model, y: model.second(y.view(-1, FOUR).cumsum(1).view(9, -1)),
    "padding": lambda model, y: model.second(F.pad(y[:, :4], (FOUR, 0))),
    "a product of sizes": lambda model, y: model.second(y.sin().view(-1, np.prod(y.shape[1:]))),
    "a factor": lambda model, y: model.second(y * HALF / np.sqrt(y.shape[-1])),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_numpys_numbers_and_data_stay_in_one_piece(name, runs):  # noqa: F811
    assert_as_eager(Function(SPELLINGS[name]), sine, [torch.randn(9, 7)])
    assert len(runs) == 1


def test_a_write_through_data_between_two_passes(runs):  # noqa: F811
    def clipped(model, y):
        model.second.weight.data.clamp_(-0.2, 0.2)
        return model.second(y.tanh())

    assert_as_eager(Function(clipped), lambda model, x: sine(model, x) + sine(model, x * 2), [torch.randn(9, 7)])
    assert runs


class Windows(nn.Module):
    def __init__(self):
        super().__init__()
        window = np.array([5, 3])
        self.layers = nn.Sequential(nn.Conv2d(2, 4, window, padding=window // 2), nn.Conv2d(4, 2, 3, window // 2))

    def forward(self, x):
        y = self.layers(x)
        return y.view(y.shape[0], -1) / y.shape[2]


def test_a_convolution_with_numpys_integers(runs):  # noqa: F811
    assert_as_eager(Windows(), sine, *([torch.randn(2, 2, length, 9)] for length in (9, 11, 12)))
    assert len(runs) == 3


def test_a_numpy_integer_that_changes():
    model, x = Function(lambda model, y: model.second(y).sum(0).repeat(model.count)), torch.randn(9, 7)
    ours = compiled(model)
    for model.count in np.array([2, 3, 5]):
        torch.testing.assert_close(ours(x), model(x))


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels, self.gain = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(2)), 2.0
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        found = [self.norm(x)]
        for level in self.levels:
            found.append(F.relu(level(F.interpolate(found[-1], scale_factor=0.5))) * self.gain)
        return found


class Section:
    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


class Detector(nn.Module):
    """A graph break within a `with` block makes Dynamo give up on the whole of `forward`."""

    def __init__(self):
        super().__init__()
        self.stem, self.pyramid = nn.Conv2d(3, 4, 1, bias=False), script(Pyramid())
        self.tower = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Tanh(), nn.Conv2d(8, 2, 1))
        self.tower[2].register_forward_hook(lambda module, inputs, output: output * 2)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))
        self.head.register_forward_pre_hook(torch.compiler.disable(lambda module, inputs: inputs[0] + 1))

    def forward(self, x):
        with Section():
            levels = self.pyramid(self.stem(x))
        return self.head(sum(self.tower(level).mean((2, 3)) for level in levels))


def assert_scripted_as_eager(build, *batches):
    """A deep copy of a scripted module has no leaves, so the model is built twice."""
    model, twin = build(), build()
    twin.load_state_dict(model.state_dict())
    for x in batches:
        assert relative_error(gradients(model, sine(compiled(model), x)), gradients(twin, sine(twin, x))) < 1e-4
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    return model


@allows_fallback
def test_scripted_modules_and_those_after_them():
    x = torch.randn(2, 3, 8, 8)
    model = assert_scripted_as_eager(Detector, x, torch.randn(2, 3, 12, 8))
    ours = compiled(model)
    assert compiled_share(ours, x) == 1
    model.eval().pyramid.gain = -3.0
    model.pyramid.norm.weight = nn.Parameter(torch.randn(4))
    torch.testing.assert_close(ours(x), model(x))
    with torch.autocast("cpu", BF16):
        assert [y.dtype for y in compiled(lambda x: model.pyramid(x))(model.stem(x))] == [BF16] * 3
    assert vars(nn.Module)["_compiled_call_impl"] is None
    assert "forward" not in vars(model.head)


class Branching(nn.Linear):
    def forward(self, x):
        return F.linear(x if bool(x.sum() > 0) else x.cos(), self.weight)


def test_a_scripted_module_that_branches_on_data_runs_in_pytorch():
    x = torch.rand(9, 7)
    with pytest.warns(ampc.FallbackWarning) as caught:
        assert_scripted_as_eager(lambda: nn.Sequential(script(Branching(7, 3)), nn.Linear(3, 2)), x, -x)
    assert any("a TorchScript module runs in PyTorch" in str(warning.message) for warning in caught)


@allows_fallback
def test_a_disabled_function_keeps_its_modules_in_pytorch():
    model = Function(lambda model, y: in_python(model.second, y))
    assert compiled_share(compiled(model), torch.randn(9, 7)) == pytest.approx(7 / 15)


@allows_fallback
def test_a_function_that_makes_dynamo_crash_runs_in_python():
    model = Function(lambda model, y: model.second(y[torch.tensor((model.rows,))[0]]))
    model.rows, x = collections.deque([3, 1]), torch.randn(9, 7)
    assert_as_eager(model, sine, [x])
    assert compiled_share(compiled(model), x) == 1


def test_a_function_that_pads_its_examples_runs_in_python():
    model = mlp("cpu")

    def collate(examples):
        return model(nn.utils.rnn.pad_sequence(examples))

    examples = [torch.randn(1 + index % 20, 7) for index in range(70)]
    with pytest.warns(ampc.FallbackWarning, match="this function runs in Python, since it reads many tensors"):
        torch.testing.assert_close(compiled(collate)(examples), collate(examples))
    assert compiled_share(compiled(collate), examples[3:]) == 1


def test_many_weights_and_buffers_are_no_ragged_batch(runs):  # noqa: F811
    model = nn.Sequential(*(nn.Sequential(nn.Linear(n, n + 1), nn.BatchNorm1d(n + 1)) for n in range(2, 36))).eval()
    with torch.no_grad():
        compiled(model)(torch.randn(3, 2))
    assert len(runs) == 1


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.LSTMCell(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        state, frames = None, []
        for frame in range(x.shape[1]):
            state = self.cell(x[:, frame], state)
            frames.append(self.out(state[0]))
        return torch.cat(frames, 1)


def test_a_decoders_body_is_compiled_once_for_all_lengths(runs):  # noqa: F811
    model = nn.Sequential(nn.Linear(3, 4), Decoder())
    with pytest.warns(ampc.FallbackWarning, match=r"test_compile_contract.py:\d+: the loop around this line"):
        assert_as_eager(model, sine, *([torch.randn(3, length, 3)] for length in range(2, 7)))
    known = {passes.program.source for passes in runs}
    assert_as_eager(model, sine, *([torch.randn(3, length, 3)] for length in range(7, 13)))
    assert {passes.program.source for passes in runs} == known
    assert compiled_share(compiled(model), torch.randn(3, 14, 3)) == 1
    graphs = []
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(torch.randn(3, 2, 3))
    assert len(graphs) == 1
