"""Loss scaling, skipped steps, clipping, accumulation and 16-bit weights."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import ampc
from support import (
    DTYPES,
    Weights,
    assert_as_fp32,
    assert_identical,
    assert_same_weights,
    classify,
    dot,
    eager_step,
    make_batch,
    mlp,
    relative_error,
    sgd_step,
    spoiled,
    training_state,
)


def scaled_classify(model, x, labels, factor):
    return classify(model, x, labels) * factor


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({"dtype": torch.bfloat16}, 1),
        ({"dtype": torch.float16}, 65536),
        ({"loss_scale": "dynamic"}, 65536),
        ({"loss_scale": 128, "dtype": torch.float16}, 128),
        ({"loss_scale": ampc.LossScale(max=1024)}, 1024),
    ],
)
def test_first_scale(options, scale, device):
    assert assert_as_fp32(classify, mlp(device), make_batch(device), **options).scale == scale


@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize("factor", [1e-6, 3e-8, 2e5, 1e7])
def test_gradients_outside_f16(factor, is_tensor, device):
    given = torch.tensor(factor, device=device) if is_tensor else factor
    result = assert_as_fp32(scaled_classify, mlp(device), (*make_batch(device), given), dtype=torch.float16)
    assert factor < 1e7 or result.scale < 1


def test_scale_backs_off_and_grows_within_its_limits(device):
    rule = ampc.LossScale(init=64, growth_factor=4, backoff_factor=0.25, growth_interval=2, min=8, max=256)
    step = sgd_step(scaled_classify, mlp(device), dtype=torch.float16, loss_scale=rule)
    batch = make_batch(device)
    results = [step(*batch, torch.tensor(factor, device=device)) for factor in [1.0] + [1e9] * 3 + [0.0] * 9]
    assert [result.skipped for result in results] == [False] + [True] * 3 + [False] * 9
    assert [result.scale for result in results] == [64, 64, 16, 8, 8, 8, 32, 32, 128, 128, 256, 256, 256]


@pytest.mark.parametrize(("rule", "ceiling"), [({}, 2**24), ({"growth_factor": 3, "max": 1e6}, 1e6)])
def test_the_scale_stops_at_its_ceiling(rule, ceiling, device):
    rule = ampc.LossScale(growth_interval=1, **rule)
    step = sgd_step(scaled_classify, mlp(device), dtype=torch.float16, loss_scale=rule)
    assert [step(*make_batch(device), 0.0).scale for _ in range(20)][-3:] == [ceiling] * 3


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_skip_changes_nothing(opt_level, dtype, value, device):
    model, batch = mlp(device, norm=True), make_batch(device)
    optimizer = torch.optim.AdamW(model.parameters(), amsgrad=True)
    step = ampc.compile_step(classify, model, optimizer, opt_level=opt_level, dtype=dtype, loss_scale=8)
    assert not step(*batch).skipped
    before = training_state(model, optimizer)
    assert step(*spoiled(batch, value)).skipped
    assert_identical(training_state(model, optimizer), before)
    assert not step(*batch).skipped
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5), 0.025),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda count: 1 / (3 + count)), 0.02),
    ],
)
def test_schedule_follows_applied_updates(schedule, rate, device):
    model, batch = mlp(device), make_batch(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = ampc.compile_step(classify, model, optimizer, scheduler=schedule(optimizer))
    for is_good in (False, True, False, True, False):
        step(*(batch if is_good else spoiled(batch)))
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize("scale", [65536, 0.125, "dynamic"])
@pytest.mark.parametrize(("gradient", "update"), [(0.5, 0.5), (4.0, 1.0)])
def test_clipping_is_in_unscaled_units(gradient, update, scale, device):
    model = Weights(torch.zeros(1, device=device))
    result = sgd_step(dot, model, lr=1, loss_scale=scale, max_grad_norm=1)(torch.tensor([gradient], device=device))
    assert result.grad_norm == gradient
    assert model.w[0].item() == pytest.approx(-update)


def test_accumulation_over_batches_of_different_sizes(device):
    model = mlp(device, norm=True)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.Adam(m.parameters(), lr=0.01) for m in (model, twin))
    step = ampc.compile_step(classify, model, optimizer, opt_level="O0", accumulate=3, max_grad_norm=0.2)
    for window in range(4):
        batches = [make_batch(device, rows) for rows in (9, 4, 9)]
        if window == 1:
            batches[1] = spoiled(batches[1])
        results = [step(*batch) for batch in batches]
        assert [result.skipped for result in results] == [False, False, window == 1]
        assert math.isnan(results[0].grad_norm)
        if window != 1:
            norm = eager_step(classify, twin, twin_optimizer, *batches, max_grad_norm=0.2)
            assert results[2].grad_norm == pytest.approx(norm, rel=1e-4)
        assert_same_weights(model, twin)


@pytest.mark.parametrize(("count", "gradient", "dtype"), [(512, 1, torch.bfloat16), (300, 400, torch.float16)])
def test_long_accumulation_keeps_its_digits(count, gradient, dtype, device):
    model = nn.Linear(1, 1, bias=False).to(device)
    nn.init.zeros_(model.weight)
    step = sgd_step(lambda model, x: model(x).sum(), model, lr=1, accumulate=count, dtype=dtype, loss_scale=1)
    for _ in range(count):
        step(torch.full((1, 1), float(gradient), device=device))
    assert model.weight.item() == pytest.approx(-gradient, rel=1e-6)


@pytest.mark.parametrize(("start", "rate", "dtype"), [(1, 0.001, torch.bfloat16), (16, 0.002, torch.float16)])
def test_o3_keeps_small_updates_on_average(start, rate, dtype, device):
    model = nn.Linear(2000, 1, bias=False).to(device)
    nn.init.constant_(model.weight, start)
    step = sgd_step(lambda model, x: model(x).sum(), model, lr=rate, opt_level="O3", dtype=dtype, loss_scale=1)
    for _ in range(100):
        step(torch.ones(1, 2000, device=device))
    assert model.weight.mean().item() == pytest.approx(start - 100 * rate, abs=3 * rate)
    assert_identical(model.weight.to(dtype).float(), model.weight)


@pytest.mark.parametrize(("kind", "eps"), [(torch.optim.Adam, 1e-8), (torch.optim.RMSprop, 1e-12)])
def test_o3_epsilon_with_zero_gradient(kind, eps, device):
    model = mlp(device).half().float()
    before = copy.deepcopy(model.state_dict())
    step = ampc.compile_step(
        scaled_classify, model, kind(model.parameters(), eps=eps), opt_level="O3", dtype=torch.float16
    )
    assert not any(step(*make_batch(device), 0.0).skipped for _ in range(3))
    assert_identical(model.state_dict(), before)


class Wide(nn.Module):
    """Its product is beyond f16."""

    def __init__(self, leaves_autocast):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(1024, 3))
        self.head = nn.Linear(3, 2)
        self.leaves_autocast = leaves_autocast
        nn.init.constant_(self.block[0].weight, 8)

    def forward(self, x):
        if not self.leaves_autocast:
            return self.head(self.block(x) / 1e5)
        with torch.autocast(x.device.type, enabled=False):
            x = self.block(x) / 1e5
        return self.head(x)


@pytest.mark.parametrize(("leaves_autocast", "precision"), [(True, None), (False, {"bl*": torch.float32})])
def test_pinned_regions(leaves_autocast, precision, device):
    def loss_fn(model, x):
        return model(x).square().mean()

    model, x = Wide(leaves_autocast).to(device), torch.full((4, 1024), 10.0, device=device)
    assert_as_fp32(loss_fn, model, [x], dtype=torch.float16, precision=precision)
    step = sgd_step(loss_fn, model, precision=precision)
    step(x)
    assert "bf16" not in "".join(line for line in step.ir("amp-differentiate").splitlines() if "x1024x" in line)
    assert ["{pinned}" in line for line in step.ir().splitlines() if "amp.matmul" in line] == [True, False]


@pytest.mark.parametrize("opt_level", ["O2", "O3"])
def test_changed_weights_reach_the_next_step(opt_level, device):
    def loss_fn(model, x, labels):
        logits = model(x)
        return F.cross_entropy(logits, labels), logits

    model, (x, labels) = mlp(device), make_batch(device)
    step, other = (sgd_step(loss_fn, model, lr=lr, opt_level=opt_level) for lr in (0.01, 3.0))

    def through_data():
        model[4].weight.data.mul_(-2)
        step.refresh()

    changes = [
        lambda: model[4].weight.detach().mul_(5),
        lambda: model.load_state_dict(mlp(device).state_dict()),
        lambda: setattr(model[4].weight, "data", torch.randn(13, 5).to(device).t()),
        lambda: other(x, labels),
        through_data,
    ]
    step(x, labels)
    for change in changes:
        stale = model(x)
        change()
        expected = model(x)
        assert relative_error(stale, expected) > 0.1
        assert relative_error(step(x, labels).extras, expected) < 0.02
