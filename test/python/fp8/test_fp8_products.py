"""The arithmetic of FP8 products, against PyTorch's casts and torchao's emulation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import float8

import ampc
from support import (
    DTYPES,
    Weights,
    assert_identical,
    call,
    compiled_gradients,
    eager_gradients,
    relative_error,
    sgd_step,
    training_state,
)

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PLAIN = {"precision": {"*": E4M3}, "repair": False}
WIDTH = 64
pytestmark = pytest.mark.filterwarnings("ignore::ampc.OverflowWarning")


class Layer(nn.Module):
    """Its input is a parameter too, so that both gradients can be read."""

    def __init__(self, x, weight):
        super().__init__()
        self.x, self.linear = nn.Parameter(x), nn.Linear(*weight.shape[::-1], bias=False)
        self.linear.weight = nn.Parameter(weight)

    def forward(self, gradient):
        y = self.linear(self.x)
        return (y * gradient).sum(), y


def every_value(dtype, format):
    """Rows of the type's numbers within the format's range. Each ends in the largest, so that its scale is one."""
    largest = torch.finfo(format).max
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    values = values[values.abs() <= largest]
    return F.pad(F.pad(values, (0, -len(values) % (WIDTH - 1))).view(-1, WIDTH - 1), (0, 1), value=largest)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_16_bit_value_rounds_as_in_pytorch(dtype, device):
    x, gradient = (every_value(dtype, format).to(device) for format in (E4M3, E5M2))
    identity, options = torch.eye(WIDTH, device=device), PLAIN | {"dtype": dtype, "loss_scale": 1}
    result = compiled_gradients(call, Layer(x, identity), [torch.zeros_like(x)], **options)[0]
    assert_identical(result.extras.float(), x.to(E4M3).float())
    found = compiled_gradients(call, Layer(torch.zeros_like(gradient), identity), [gradient], **options)[1]
    assert_identical(found["x"], gradient.to(E5M2).float())


def in_torchao(model, has_row_scales):
    def cast(dtype, by_rows):
        granularity = float8.ScalingGranularity["AXISWISE" if by_rows else "TENSORWISE"]
        return float8.CastConfig(scaling_granularity=granularity, target_dtype=dtype)

    config = float8.Float8LinearConfig(
        cast_config_input=cast(E4M3, True),
        cast_config_weight=cast(E4M3, True),
        cast_config_grad_output=cast(E5M2, True),
        cast_config_input_for_grad_weight=cast(E4M3, has_row_scales),
        cast_config_weight_for_grad_input=cast(E4M3, has_row_scales),
        cast_config_grad_output_for_grad_weight=cast(E5M2, has_row_scales),
        round_scales_to_power_of_2=True,
        emulate=True,
    )
    return float8.convert_to_float8_training(copy.deepcopy(model), config=config)


def uneven(rows, columns, device):
    """Numbers that bf16 holds, whose rows and columns differ in size."""
    sizes = torch.randn(rows, 1).exp() * torch.randn(columns).exp()
    return (sizes * torch.randn(rows, columns)).bfloat16().float().to(device)


@pytest.mark.parametrize("repairs", [{}, {"linear#0": "row-scales"}], ids=["tensor", "rows"])
@pytest.mark.parametrize("sizes", [(48, 64, 32), (37, 45, 19), (1, 130, 17)], ids=str)
def test_a_layer_matches_torchao(sizes, repairs, device):
    rows, depth, columns = sizes
    model = Layer(uneven(rows, depth, device), uneven(columns, depth, device) / 64)
    gradient = uneven(rows, columns, device) / 2**20
    (_, y), expected = eager_gradients(call, in_torchao(model, bool(repairs)), [gradient])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    step = ampc.compile_step(call, model, optimizer, **PLAIN)
    step.load_state_dict(step.state_dict() | {"repairs": repairs})
    # Only the result's own rounding to bf16 is left, where FP8's is ten times as much.
    assert relative_error(step(gradient).extras, y) < 3e-3
    for name, parameter in model.named_parameters():
        assert relative_error(optimizer.state[parameter]["momentum_buffer"], expected[name]) < 3e-3
    assert relative_error(y, model(gradient)[1]) > 0.01


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_operands_of_any_size_have_finite_scales(size, device):
    model = Layer(torch.randn(32, 48, device=device) * size, torch.randn(16, 48, device=device))
    model.x.detach()[3] = 0
    batch = [torch.randn(32, 16, device=device) / max(size, 1)]
    (_, y), expected = eager_gradients(call, model, batch)
    result, found = compiled_gradients(call, model, batch, **PLAIN)
    for ours, theirs in [(result.extras, y), *((found[name], expected[name]) for name in expected)]:
        assert (ours - theirs).double().norm() <= 0.1 * theirs.double().norm()


class Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, gradient):
        ctx.save_for_backward(gradient)
        return y.clone()

    @staticmethod
    def backward(ctx, _):
        return ctx.saved_tensors[0], None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", ["input", "gradient"])
def test_a_value_that_is_not_finite_skips_the_step_though_the_conversion_saturates(place, value, dtype, device):
    def loss_fn(model, x, gradient):
        # Of saturated numbers, the loss and the gradients would be finite.
        return Replaced.apply(x @ model.w[0], gradient).tanh().mean()

    model = Weights(torch.randn(32, 16, device=device) / 32)
    optimizer = torch.optim.Adam(model.parameters())
    step = ampc.compile_step(loss_fn, model, optimizer, dtype=dtype, loss_scale=1, fp8=1)
    batch = {"input": torch.randn(24, 32, device=device), "gradient": torch.randn(24, 16, device=device)}
    assert not step(*batch.values()).skipped
    assert step.explain(quiet=True).fp8_share == 1
    before = training_state(model, optimizer)
    batch[place][5, 7] = value
    assert step(*batch.values()).skipped
    assert_identical(training_state(model, optimizer), before)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_network_stays_near_fp32_at_each_level(level, dtype, device):
    def loss_fn(model, x, goal):
        return F.mse_loss(model(x), goal)

    model = nn.Sequential(nn.Linear(40, 72), nn.GELU(), nn.LayerNorm(72), nn.Linear(72, 24)).to(device)
    batch = torch.randn(3, 20, 40, device=device), torch.randn(3, 20, 24, device=device)
    loss, expected = eager_gradients(loss_fn, model, batch)
    result, found = compiled_gradients(loss_fn, model, batch, opt_level=level, dtype=dtype, fp8=16)
    assert relative_error(result.loss, loss) < 0.01
    assert 0.02 < relative_error(found, expected) < 0.12


def test_the_card_and_the_cpu_round_alike(request):
    def gradients():
        return compiled_gradients(call, copy.deepcopy(model), batch, **PLAIN)[1]

    model, batch = Layer(uneven(50, 70, "cpu") ** 3, uneven(30, 70, "cpu")), [uneven(50, 30, "cpu") ** 3]
    on_the_cpu = gradients()
    request.getfixturevalue("card")
    assert relative_error(gradients(), on_the_cpu) < 1e-4


@pytest.mark.parametrize(("capability", "share"), [(80, 0), (86, 0), (89, 1), (90, 1)])
def test_an_older_card_says_so_and_trains_in_16_bits(capability, share, card, recwarn):
    card["capability"] = capability
    model, gradient = Layer(torch.randn(32, 48), torch.randn(16, 48)), torch.randn(32, 16)
    step = sgd_step(call, model, lr=0.0, fp8=16)
    assert relative_error(step(gradient).extras, model(gradient)[1]) < (0.05 if share else 0.005)
    assert step.explain(quiet=True).fp8_share == share
    assert any("FP8 needs sm_89 or later" in str(each.message) for each in recwarn) == (not share)
