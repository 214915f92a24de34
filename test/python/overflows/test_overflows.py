"""Telling the causes of a NaN apart, finding its op, and repairing it."""

import copy
import ctypes
import inspect
import math
import warnings
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from ampc import Cause
from ampc._native import runtime
from ampc._overflows.policy import OverflowPolicy
from support import (
    DTYPES,
    Weights,
    assert_as_fp32,
    assert_identical,
    classify,
    make_batch,
    mlp,
    sgd_step,
    spoiled,
    through_a_file,
    training_state,
)

F16 = {"dtype": torch.float16}
pytestmark = pytest.mark.filterwarnings("ignore::ampc.OverflowWarning")


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(index for index, line in enumerate(lines) if words in line)}"


class Steep(nn.Module):
    """With inputs of 10, the result of `up` is beyond f16, and so is the operand of `down`."""

    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.drop, self.last = nn.Dropout(0.25), nn.Linear(8, 2)
        self.up.weight.detach().uniform_(1000, 2000)

    def forward(self, x):
        hidden = self.up(x + self.first(x) / 10)
        return self.last(F.layer_norm(self.down(self.drop(hidden)), (8,)))


def squared(model, x):
    return model(x).square().mean()


def steep_step(device, model=None, **options):
    model = model or Steep().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    options = {"loss_scale": ampc.LossScale(init=1024, growth_interval=4), **F16, **options}
    return ampc.compile_step(squared, model, optimizer, **options), model, optimizer


def inputs(size, device):
    return size + torch.rand(6, 8).to(device)


def failing_replays(real=OverflowPolicy.handle):
    """Staging makes the trainer forget the batch, which a replay needs."""

    def handle(policy, trainer, *arguments):
        runtime.library().ampc_trainer_stage(trainer.handle, None, ctypes.c_size_t(0), None)
        return real(policy, trainer, *arguments)

    return mock.patch.object(OverflowPolicy, "handle", handle)


def test_a_forward_overflow_widens_just_what_does_not_fit(device):
    step, model, optimizer = steep_step(device)
    assert not step(inputs(0, device)).skipped
    before = training_state(model, optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert step(inputs(10, device)).skipped
        events = step.overflows
        assert_identical(training_state(model, optimizer), before)
        results = [step(inputs(10, device)) for _ in range(4)]
    # The skip costs the scale nothing, and does not restart its count.
    assert [(result.skipped, result.scale) for result in results] == [(False, 1024)] * 3 + [(False, 2048)]
    assert [(event.step, event.cause, event.module, event.source, event.remedy) for event in events] == [
        (1, Cause.FORWARD, "up", line_of(Steep, "self.up("), "widened its result to f32"),
        (1, Cause.FORWARD, "down", line_of(Steep, "self.down("), "widened the op to f32"),
    ]
    assert 1e5 < events[0].magnitude < 2e5
    assert [warning.category for warning in caught] == [ampc.OverflowWarning]
    assert "the matmul in up" in str(caught[0].message)
    types = [(op.operand_type, op.result_type) for op in step.explain(quiet=True).matrix_ops]
    assert types == [("f16", "f16"), ("f16", "f32"), ("f32", "f32"), ("f16", "f16")]
    assert len(step.overflows) == 2
    assert step.check(inputs(10, device))


@pytest.mark.parametrize("opt_level", ["O1", "O3"])
def test_other_levels_repair_too(opt_level, device):
    step, *_ = steep_step(device, opt_level=opt_level)
    assert [step(inputs(10, device)).skipped for _ in range(2)] == [True, False]
    assert step.overflows[-1].module == "down"


def test_repairs_can_be_turned_off(device, caplog):
    step, *_ = steep_step(device, repair=False)
    with pytest.warns(ampc.OverflowWarning) as caught:
        results = [step(inputs(10, device)) for _ in range(51)]
    assert {(result.skipped, result.scale) for result in results} == {(True, 1024)}
    assert {(event.cause, event.module) for event in step.overflows} == {(Cause.FORWARD, "up")}
    (first,), (stalled,) = caplog.messages, (str(warning.message) for warning in caught)
    assert "repair=False" in first
    assert "training has stalled" in stalled
    assert "the matmul in up" in stalled


def test_repairs_serve_every_shape_and_are_saved(device):
    step, model, optimizer = steep_step(device)
    batches = [10 + torch.rand(rows, 8).to(device) for rows in (6, 6, 5, 9, 6, 6)]
    assert [step(x).skipped for x in batches[:4]] == [True, False, False, False]
    saved = through_a_file([model.state_dict(), optimizer.state_dict(), step.state_dict()])
    resumed, twin, twin_optimizer = steep_step(device)
    resumed(inputs(0, device))
    for part, state in zip((twin, twin_optimizer, resumed), saved, strict=True):
        part.load_state_dict(state)
    for x in batches[4:]:
        assert (step(x).skipped, resumed(x).skipped) == (False, False)
    torch.testing.assert_close(training_state(twin, twin_optimizer), training_state(model, optimizer))
    resumed(batches[0] * torch.nan)
    assert [event.step for event in resumed.overflows] == [6]


def test_a_checkpoint_of_version_1_loads(device):
    controls = {"amp:seed": 5, "amp:counter": 7, "amp:scale": 512.0, "amp:growth_tracker": 3}
    saved = {"format": "ampc.step", "version": 1, "accumulate": 1, "scheduler_is_due": False}
    step, *_ = steep_step(device)
    step.load_state_dict(saved | {"controls": {name: torch.tensor(value) for name, value in controls.items()}})
    assert [step(inputs(0, device)).scale for _ in range(2)] == [512, 1024]


@pytest.mark.parametrize("repairs", [["up#0"], {"up#0": "narrow"}, {"up#0 opt-level=O0": "widen"}])
def test_damaged_repairs_are_refused(repairs):
    step, *_ = steep_step("cpu")
    with pytest.raises(ampc.Error, match=r"cannot load this state.*repair"):
        step.load_state_dict(step.state_dict() | {"repairs": repairs})


def test_any_module_name_can_be_repaired(device):
    name = 'é "a", b={c}/#\''
    step, *_ = steep_step(device, nn.Sequential(OrderedDict({name: Steep()})).to(device))
    assert [step(inputs(10, device)).skipped for _ in range(2)] == [True, False]
    assert step.overflows[0].module == f"{name}.up"
    step.load_state_dict(through_a_file(step.state_dict()))
    assert not step(inputs(10, device)).skipped


def test_a_gradient_overflow_backs_the_scale_off_quietly(device, caplog):
    model, x = nn.Linear(4, 3).to(device), torch.ones(2, 4, device=device) / 8
    step = sgd_step(lambda model, x: model(x).sum() * 3, model, **F16)
    with warnings.catch_warnings(action="error"):
        results = [step(x) for _ in range(3)]
        events = step.overflows
    assert not caplog.messages
    assert [(result.skipped, result.scale) for result in results] == [(True, 65536), (True, 32768), (False, 16384)]
    assert [(event.cause, event.op, event.in_gradient, event.magnitude) for event in events] == [
        (Cause.GRADIENT, "matmul", True, 3 * 65536),
        (Cause.GRADIENT, "matmul", True, 3 * 32768),
    ]


@pytest.mark.parametrize("loss_scale", [None, ampc.LossScale(init=4, min=0.3), 8])
def test_at_the_floor_the_backward_op_is_widened(loss_scale, device):
    def loss_fn(model, x, factor):
        return model[0](x).square().mean() * factor + model[1](x).square().mean()

    model = nn.ModuleList([nn.Linear(7, 3), nn.Linear(7, 3)]).to(device)
    batch = make_batch(device)[0], torch.tensor(1e13, device=device)
    assert_as_fp32(loss_fn, model, batch, loss_scale=loss_scale, **F16)
    step = sgd_step(loss_fn, model, lr=0.0, loss_scale=loss_scale, **F16)
    while step(*batch).skipped:
        pass
    *lowered, last = (event for event in step.overflows if event.module == "0")
    assert all("backed the loss scale off" in event.remedy for event in lowered)
    assert (last.cause, last.module, last.remedy) == (Cause.GRADIENT, "0", "widened the op to f32")
    # So low a loss scale makes the other op need one of its own.
    assert {op: kind for op, kind in step.state_dict()["repairs"].items() if kind != "scale"} == {"0#0": "widen"}


def boxes(model, x, sizes):
    hidden = model(x).masked_fill(x[:, :5] > 1, -torch.inf).softmax(-1)
    target = sizes.log()
    return (hidden - target).square().mean()


def lengths(model, x, sizes):
    offsets = model(x) * sizes
    return offsets.square().sum(-1).sqrt().mean()


def hidden_branch(model, x, sizes):
    ratio = model(x) / sizes
    return torch.where(sizes > 0, ratio, 0).square().mean()


def blind_row(model, x, sizes):
    scores = model(x) + torch.zeros_like(sizes).masked_fill(sizes == 0, -torch.inf)
    return (scores.softmax(-1) * x[:, :5]).mean()


def steep_exp(model, x, sizes):
    return (model(x) + 200 * (1 - sizes)).exp().mean()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("loss_fn", "op", "in_gradient", "words"),
    [
        (boxes, "log", False, ".log()"),
        (lengths, "sqrt", True, ".sqrt()"),
        (hidden_branch, "div", True, "/ sizes"),
        (blind_row, "softmax", False, ".softmax("),
        (steep_exp, "exp", False, ".exp()"),
    ],
)
def test_what_fails_in_fp32_too_is_named_and_leaves_the_scale(loss_fn, op, in_gradient, words, dtype, device):
    step = sgd_step(loss_fn, mlp(device), dtype=dtype, loss_scale=ampc.LossScale(init=64, growth_interval=2))
    x, good = make_batch(device)[0], torch.ones(9, 1, device=device)
    bad = good.index_fill(0, torch.tensor(4, device=device), 0)
    results = [step(x, sizes) for sizes in (good, bad, good, good)]
    assert [(each.skipped, each.scale) for each in results] == [(False, 64), (True, 64), (False, 64), (False, 128)]
    (event,) = step.overflows
    assert (event.step, event.cause, event.op, event.in_gradient) == (1, Cause.FP32, op, in_gradient)
    assert event.source == line_of(loss_fn, words)
    assert not math.isfinite(event.magnitude)
    assert step.state_dict()["repairs"] == {}


def test_a_bad_input_or_weight_is_named(device, caplog):
    model, (x, labels) = mlp(device), make_batch(device)
    step = sgd_step(lambda model, _, batch: classify(model, batch["image"], batch["y"]), model, **F16)
    step(x, {"y": labels, "image": spoiled([x], torch.inf)[0]})
    assert (step.overflows[0].name, step.overflows[0].magnitude) == ("batch[1]['image']", torch.inf)
    assert "non-finite in fp32 too: batch[1]['image']" in caplog.text
    model[4].bias.detach()[2] = torch.nan
    step(x, {"y": labels, "image": x})
    assert (step.overflows[1].op, step.overflows[1].name, step.overflows[1].module) == ("parameter", "4.bias", "4")


@pytest.mark.parametrize(("loss_fn", "value"), [(boxes, torch.nan), (boxes, 0), (lengths, 0)])
def test_200_bad_batches_cost_few_replays_and_no_scale(loss_fn, value, device, caplog):
    step, x = sgd_step(loss_fn, mlp(device), **F16), make_batch(device)[0]
    bad = torch.full((9, 1), float(value), device=device)
    with pytest.warns(ampc.OverflowWarning) as caught:
        assert all(step(x, bad).skipped for _ in range(200))
    result = step(x, torch.ones(9, 1, device=device))
    assert (result.skipped, result.scale) == (False, 65536)
    assert [(event.step, event.cause) for event in step.overflows] == [(index, Cause.FP32) for index in range(200)]
    assert sum(event.replayed for event in step.overflows) < 20
    assert (len(caplog.messages), ["stalled" in str(warning.message) for warning in caught]) == (1, [True])


def test_bad_data_does_not_delay_a_repair(device):
    step, *_ = steep_step(device)
    for _ in range(20):
        step(inputs(torch.nan, device))
    assert [step(inputs(10, device)).skipped for _ in range(2)] == [True, False]


@pytest.mark.parametrize("applies_between", [False, True])
def test_one_run_of_failures_does_not_explain_the_next(applies_between, device):
    step, x = sgd_step(lengths, mlp(device), lr=0.0, **F16), make_batch(device)[0]

    def scales(size, count):
        return [step(x, torch.full((9, 1), float(size), device=device)).scale for _ in range(count)]

    scales(1e9, 12)
    if applies_between:
        scales(1, 1)
    assert scales(0, 20) == [16] * 20
    scales(1, 1)
    assert scales(1e9, 3) == [16, 8, 4]


def test_a_masked_nan_is_not_called_an_overflow(device):
    model = nn.ModuleList([nn.Linear(7, 7).requires_grad_(False), nn.Linear(7, 1)]).to(device)
    step = sgd_step(lambda model, x: model[1](torch.where(x.isnan().any(1, True), 0, model[0](x))).mean(), model, **F16)
    x = spoiled(make_batch(device))[0]
    assert [step(x).skipped for _ in range(2)] == [True, False]
    assert [(event.cause, event.module) for event in step.overflows] == [(Cause.FP32, "0")]


def test_a_batch_that_no_repair_would_save_widens_nothing(device):
    step, *_ = steep_step(device, nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device))
    step(inputs(1e12, device))
    assert "whose square the gradient norm cannot hold" in str(step.overflows[0])
    assert step.state_dict()["repairs"] == {}


def test_o3_refuses_a_weight_beyond_f16(device):
    step, model, _ = steep_step(device, opt_level="O3")
    model.up.bias.detach()[0] = 1e5
    with pytest.raises(ampc.Error, match=r"up\.bias is beyond float16"):
        step(inputs(0, device))
    assert model.up.bias[0] == 1e5


def test_a_frozen_packed_layer_is_checked_but_not_its_padding(device):
    def loss_fn(model, x, sizes):
        packed = nn.utils.rnn.pack_padded_sequence(x, sizes, enforce_sorted=False)
        return model[1](model[0](packed)[1][0]).square().mean()

    model = nn.ModuleList([nn.GRU(4, 8).requires_grad_(False), nn.Linear(8, 2)]).to(device)
    step, x = sgd_step(loss_fn, model, loss_scale=64, **F16), torch.randn(3, 2, 4).to(device)
    x[2, 1] = torch.nan
    assert not step(x, torch.tensor([3, 2])).skipped
    x[0, 0, 0] = 1e5
    assert [step(x, torch.tensor([3, 2])).skipped for _ in range(2)] == [True, False]
    assert [(event.cause, event.magnitude) for event in step.overflows] == [(Cause.FORWARD, 1e5)]


def test_the_replay_has_the_same_random_numbers(device):
    def loss_fn(model, x):
        kept = F.dropout(torch.ones_like(x), 0.5)
        return model(x).mean() * (kept.sum() - 2).abs().log()

    step = sgd_step(loss_fn, nn.Linear(2, 2).to(device))
    skipped = [index for index in range(12) if step(torch.ones(1, 2, device=device)).skipped]
    assert 2 < len(skipped) < 10
    assert [(event.step, event.op) for event in step.overflows] == [(index, "log") for index in skipped]


def test_a_diagnosis_changes_nothing(device):
    def run(model):
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(model.parameters())
        step = ampc.compile_step(classify, model, optimizer, accumulate=2, **F16)
        for index in range(8):
            step(*(spoiled(batch) if index == 2 else batch))
        return training_state(model, optimizer), step.state_dict()["controls"]

    model, batch = mlp(device, dropout=0.3, norm=True), make_batch(device)
    diagnosed = run(copy.deepcopy(model))
    with failing_replays():
        assert_identical(run(model), diagnosed)


def test_the_batch_may_be_overwritten_before_the_diagnosis(device):
    step, x = steep_step(device)[0], inputs(10, device)
    step(x)
    x.zero_()
    assert step.overflows[0].module == "up"


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize(("size", "cause", "scale"), [(0, Cause.FP32, 1024), (1e6, Cause.GRADIENT, 512)])
def test_one_bad_micro_batch_is_found_in_its_window(size, cause, scale, position, device):
    step = sgd_step(lengths, mlp(device), accumulate=3, loss_scale=ampc.LossScale(init=1024), **F16)
    sizes = [torch.full((9, 1), float(size if index == position else 1), device=device) for index in range(6)]
    results = [step(make_batch(device)[0], each) for each in sizes]
    assert [result.skipped for result in results] == [False, False, True, False, False, False]
    assert results[-1].scale == scale
    assert [(event.step, event.cause) for event in step.overflows] == [(position, cause)]


def test_a_repair_within_a_window(device):
    step, *_ = steep_step(device, accumulate=3)
    results = [step(inputs(10, device)) for _ in range(6)]
    assert [result.skipped for result in results] == [False, False, True, False, False, False]
    assert (results[-1].scale, len(step.overflows)) == (1024, 2)


def test_widening_the_only_op_keeps_the_scale(device):
    model, x = nn.Linear(4, 2).to(device), torch.full((3, 4), 1e6, device=device)
    step = sgd_step(lambda model, x: model(x).mean(), model, lr=0.0, **F16)
    assert [(result.skipped, result.scale) for result in (step(x), step(x))] == [(True, 65536), (False, 65536)]


def test_an_underflow_that_ends_in_nan_is_repaired(device):
    def loss_fn(model, x):
        return (F.layer_norm(model(x), (5,), eps=0) - 1).pow(3).mean()

    model, x = nn.Linear(7, 5, bias=False).to(device), make_batch(device)[0] * 1e-9
    assert_as_fp32(loss_fn, model, [x], **F16)


def test_where_the_evidence_does_not_decide_it_says_so(device):
    step = sgd_step(classify, mlp(device), **F16)
    with failing_replays():
        step(*spoiled(make_batch(device)))
        assert step.overflows[0].cause == Cause.UNDECIDED
    assert "the replay failed: the latest step's batch is not at hand" in step.overflows[0].remedy

    # Any rounding of the first op's operands spoils the equality, and six ops lie between.
    def loss_fn(model, x):
        rounded = x
        for weight in model.w:
            rounded = rounded @ weight
        return (rounded * torch.where(rounded == x, 1, torch.nan)).sum()

    step = sgd_step(loss_fn, Weights(*[torch.eye(7, device=device)] * 7), **F16)
    step(make_batch(device)[0])
    (event,) = step.overflows
    assert (event.cause, event.remedy) == (Cause.UNDECIDED, "skipped the update, and left the loss scale alone")
    assert "in 16 bits but not in fp32" in str(event)


@pytest.mark.parametrize("kind", ["attention", "lstm", "relu"])
def test_whole_layers_are_repaired(kind, device):
    model = {
        "attention": lambda: nn.MultiheadAttention(8, 1, batch_first=True),
        "lstm": lambda: nn.LSTM(8, 8),
        "relu": lambda: nn.RNN(8, 8, nonlinearity="relu"),
    }[kind]().to(device)
    x = torch.randn(2, 3, 8).to(device)
    x[0, 0, 0] = 3e5

    def loss_fn(model, x):
        return model(*([x / 1e5, x / 1e5, x] if kind == "attention" else [x]))[0].square().mean().sqrt()

    assert_as_fp32(loss_fn, model, [x], **F16)
