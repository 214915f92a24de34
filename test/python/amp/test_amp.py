"""Apex's interface, against plain fp32 loops."""

import contextlib
import copy
import functools
import pickle
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, AdamW, RAdam, RMSprop, SparseAdam, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import ampc
from ampc import amp
from ampc.amp import _fused
from support import (
    Weights,
    assert_identical,
    assert_same_weights,
    classify,
    dot,
    eager_step,
    make_batch,
    mlp,
    relative_error,
    spoiled,
    training_state,
)

# Many of these models are bare weights, which show the update plainly.
pytestmark = pytest.mark.filterwarnings("ignore:.*nothing was compiled")
OPTIMIZERS = {
    "sgd": lambda p: SGD(p, lr=0.1, momentum=0.9, dampening=0.3),
    "adamw": lambda p: AdamW(p, lr=0.01, eps=1e-4),
    "rmsprop": lambda p: RMSprop(p, lr=0.01, eps=1e-4),
    "radam": lambda p: RAdam(p, lr=0.01),
    "adagrad": lambda p: Adagrad(p, lr=0.01, eps=1e-4),
}
FUSED = ("sgd", "adamw", "rmsprop")


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def amp_step(loss_fn, model, optimizer, *batch):
    optimizer.zero_grad()
    backward(loss_fn(model, *batch), optimizer)
    optimizer.step()


def scale(loss_id=0):
    return amp.state_dict()[f"loss_scaler{loss_id}"]["loss_scale"]


def weights(device, **options):
    """One weight of zero, which plain SGD moves by its gradient."""
    model = Weights(torch.zeros(1, device=device))
    return amp.initialize(model, SGD(model.parameters(), lr=1.0), **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_match_and_only_known_optimizers_are_fused(name, device):
    model = mlp(device, norm=True)
    twin, optimizer = copy.deepcopy(model), OPTIMIZERS[name](model.parameters())
    reference = OPTIMIZERS[name](twin.parameters())
    assert amp.initialize(model, optimizer, opt_level="O0", loss_scale="dynamic") == (model, optimizer)
    with mock.patch.object(_fused, "Program", wraps=_fused.Program) as compiled:
        for _ in range(4):
            batch = make_batch(device)
            amp_step(classify, model, optimizer, *batch)
            eager_step(classify, twin, reference, batch)
    assert_same_weights(model, twin)
    assert compiled.call_count == (name in FUSED)


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"opt_level": "O0"}, 0, 1e-5),
        ({"opt_level": "O1"}, 1e-5, 2e-3),
        ({"opt_level": "O2", "keep_batchnorm_fp32": "True", "loss_scale": "128.0"}, 1e-5, 2e-3),
        ({"opt_level": "O3", "master_weights": "False"}, 1e-5, 2e-3),
        ({"opt_level": "O1", "patch_torch_functions": False}, 0, 1e-5),
        ({"opt_level": "O2", "cast_model_type": torch.bfloat16}, 2e-3, 2e-2),
        ({"opt_level": "O2", "cast_model_type": "torch.float32"}, 0, 1e-5),
        ({"opt_level": "O2", "enabled": False}, 0, 1e-9),
    ],
    ids=str,
)
def test_the_keywords_choose_the_precision(options, least, most, device):
    model, batch = mlp(device), make_batch(device)
    twin, optimizer = copy.deepcopy(model), SGD(model.parameters())
    amp.initialize(model, optimizer, **options)
    backward(classify(model, *batch), optimizer)
    classify(twin, *batch).backward()
    found, expected = ({name: p.grad for name, p in side.named_parameters()} for side in (model, twin))
    assert least <= relative_error(found, expected) < most
    assert {x.dtype for x in (model(batch[0]), *model.state_dict().values())} == {torch.float32}
    assert model.state_dict().keys() == twin.state_dict().keys()


@pytest.mark.parametrize("name", ["sgd", "adamw", "radam"])
@pytest.mark.parametrize("fault", ["overflow", "bad data"])
def test_a_skipped_step_changes_only_the_scale(name, fault, device, capsys):
    model, batch = mlp(device, norm=True), make_batch(device)
    model, optimizer = amp.initialize(model, OPTIMIZERS[name](model.parameters()), max_loss_scale=1024)
    amp_step(classify, model, optimizer, *batch)
    before = training_state(model, optimizer)
    if fault == "overflow":
        backward(classify(model, *batch) * 1e6, optimizer)
    else:
        backward(classify(model, *spoiled(batch, torch.inf)), optimizer)
    nn.utils.clip_grad_value_(amp.master_params(optimizer), 1.0)
    optimizer.step()
    assert_identical(training_state(model, optimizer), before)
    assert scale() == (512 if fault == "overflow" else 1024)
    amp_step(classify, model, optimizer, *batch)
    assert int(model[1].num_batches_tracked) == 2
    assert not torch.equal(model[0].weight, before["model"]["0.weight"])
    (line,) = capsys.readouterr().out.splitlines()
    assert ("is now 512" if fault == "overflow" else "the loss is not finite") in line


@pytest.mark.parametrize("through_data", [False, True])
def test_a_skip_keeps_statistics_that_the_user_has_loaded(through_data, device):
    model, batch = mlp(device, norm=True), make_batch(device)
    model, optimizer = amp.initialize(model, SGD(model.parameters()), verbosity=0)
    model(batch[0])
    mean = model[1].running_mean.data if through_data else model[1].running_mean
    mean.fill_(7)
    amp_step(classify, model, optimizer, *spoiled(batch))
    assert mean.tolist() == [7] * 13
    backward(classify(model, *batch) * torch.inf, optimizer)
    mean.fill_(8)
    optimizer.step()
    assert mean.tolist() == [8] * 13


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_bad_batch_that_the_loop_drops_costs_no_good_one(set_to_none, device):
    model, optimizer = weights(device)
    backward(dot(model, torch.nan), optimizer)
    optimizer.zero_grad(set_to_none)
    backward(dot(model, 0.5), optimizer)
    optimizer.step()
    assert model.w[0].item() == -0.5


@pytest.mark.parametrize("delays", [(False, False, False), (True, True, False), (True, False, True), (True,) * 3])
def test_accumulation_and_clipping_see_unscaled_gradients(delays, device):
    model, optimizer = weights(device)
    for gradient, delay in zip((0.125, 0.25, 0.5), delays, strict=True):
        backward(dot(model, gradient), optimizer, delay_unscale=delay)
    assert nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0) == 0.875
    optimizer.step()
    assert model.w[0].item() == -0.875


@pytest.mark.parametrize("delay", [False, True])
def test_one_overflow_in_a_window_halves_the_scale_once(delay, device):
    model, optimizer = weights(device, verbosity=0)
    for gradient in (1.0, 1e35, 1.0, 1.0):
        backward(dot(model, gradient), optimizer, delay_unscale=delay)
    optimizer.step()
    assert (model.w[0].item(), scale()) == (0, 32768)


def test_losses_of_different_size_have_their_own_scales(device):
    model = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(2)).to(device)
    optimizers = [SGD(layer.parameters(), lr=0.0) for layer in model]
    amp.initialize(list(model), optimizers, num_losses=2, verbosity=0)
    x = torch.randn(4, 8).to(device)
    amp.load_state_dict({f"loss_scaler{i}": {"loss_scale": 2.0**24, "unskipped": 0} for i in range(2)})
    for _ in range(20):
        for loss_id, size in enumerate((1e3, 1e-10)):
            optimizers[loss_id].zero_grad()
            backward(model[loss_id](x).sum() * size, optimizers[loss_id], loss_id=loss_id)
            optimizers[loss_id].step()
    assert (scale(0), scale(1)) == (64, 2**24)
    for layer, size in zip(model, (1e3, 1e-10), strict=True):
        assert relative_error(layer.weight.grad, x.sum(0).expand(8, 8) * size) < 2e-3


def test_two_losses_sum_into_a_weight_that_two_optimizers_share(device):
    model = Weights(torch.zeros(1, device=device))
    optimizers = [SGD(model.parameters(), lr=1.0), Adagrad(model.parameters())]
    amp.initialize(model, optimizers, num_losses=2)
    amp.load_state_dict({f"loss_scaler{i}": {"loss_scale": 4.0**i, "unskipped": 0} for i in range(2)})
    backward(dot(model, 1.0), optimizers, loss_id=1, delay_unscale=True)
    backward(dot(model, 2.0), optimizers, loss_id=0)
    assert model.w[0].grad.item() == 3


def test_the_scale_grows_to_its_ceiling_and_falls_to_its_floor(device):
    model, optimizer = weights(device, min_loss_scale="4", max_loss_scale=16, verbosity=0)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4.0, "unskipped": 1, "growth_interval": 2}})
    scales = []
    for gradient in (0, 0, 0, 0, 0, 1e38, 1e38, 1e38):
        optimizer.zero_grad()
        backward(dot(model, gradient), optimizer)
        optimizer.step()
        scales.append(scale())
    assert scales == [8, 8, 16, 16, 16, 8, 4, 4]


def test_checkpoints_of_apex_and_grad_scaler_load():
    model, optimizer = weights("cpu", num_losses=2)
    apex = {"loss_scaler0": {"loss_scale": 512.0, "unskipped": 1999}, "loss_scaler1": {"loss_scale": 2, "unskipped": 5}}
    amp.load_state_dict(apex)
    assert amp.state_dict() == apex
    backward(dot(model, 1.0), optimizer)
    assert scale() == 1024

    amp.load_state_dict(torch.amp.GradScaler("cpu", init_scale=8.0, growth_factor=4.0).state_dict())
    expected = {"loss_scale": 8.0, "unskipped": 0, "growth_factor": 4.0}
    assert amp.state_dict() == {"loss_scaler0": expected, "loss_scaler1": expected}
    with pytest.warns(UserWarning, match="has 0 loss scalers, but num_losses is 2"):
        amp.load_state_dict(torch.amp.GradScaler("cpu", enabled=False).state_dict())
    for broken in ({"loss_scale": 0.0, "unskipped": 0}, {"loss_scale": 1.0}, {**expected, "growth_factor": 0}, 3):
        with pytest.raises(ampc.Error, match=r"test_amp\.py:\d+: "):
            amp.load_state_dict({"loss_scaler0": apex["loss_scaler0"], "loss_scaler1": broken})
    with pytest.raises(ampc.Error, match=r"does not come from amp\.state_dict"):
        amp.load_state_dict(optimizer.state_dict())
    assert scale() == 8


@pytest.mark.parametrize(
    "saved",
    [
        {"loss_scaler0": {"loss_scale": 32.0, "unskipped": 1999}},
        {"scale": 32.0, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000, "_growth_tracker": 1999},
    ],
)
def test_a_compiled_step_loads_them_too(saved, device):
    model = mlp(device)
    step = ampc.compile_step(classify, model, SGD(model.parameters()), dtype=torch.float16)
    step.load_state_dict(saved)
    assert [step(*make_batch(device)).scale for _ in range(2)] == [32, 64]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheduler_comes_first", [False, True])
def test_schedulers_and_optimizer_checkpoints(scheduler_comes_first, device):
    model = Weights(torch.zeros(1, device=device))
    optimizer = SGD(model.parameters(), lr=1.0, momentum=0.5)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5) if scheduler_comes_first else None
    amp.initialize(model, optimizer)
    scheduler = scheduler or lr_scheduler.StepLR(optimizer, 1, 0.5)
    with mock.patch.object(_fused, "Program", wraps=_fused.Program) as compiled:
        for _ in range(3):
            amp_step(dot, model, optimizer, 1.0)
            scheduler.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert (model.w[0].item(), compiled.call_count) == (-(1 + 1.5 / 2 + 1.75 / 4), 1)


def test_parameters_that_come_and_go(device):
    model = Weights(*torch.zeros(4, 1, device=device))
    twin, optimizer = copy.deepcopy(model), AdamW(model.parameters(), lr=0.1)
    reference = AdamW(twin.parameters(), lr=0.1)
    amp.initialize(model, optimizer)

    def loss_fn(model, used):
        return sum((weight - 1).square().sum() for index, weight in enumerate(model.w) if used >> index & 1)

    for used in [*range(1, 16), 1, 15]:
        amp_step(loss_fn, model, optimizer, used)
        eager_step(loss_fn, twin, reference, (used,))
    assert_same_weights(model, twin)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("kind", [SGD, SparseAdam])
def test_sparse_gradients(kind, device):
    model = nn.Embedding(5, 3, sparse=True).to(device)
    twin, optimizer = copy.deepcopy(model), kind(model.parameters(), lr=0.1)
    amp.initialize(model, optimizer)
    batches = [torch.tensor([1, 1, 3], device=device), torch.tensor([3, 4, 4], device=device)]
    for rows in batches:
        backward(model(rows).square().sum(), optimizer)
        twin(rows).square().sum().backward()
    optimizer.step()
    kind(twin.parameters(), lr=0.1).step()
    assert_same_weights(model, twin)


@pytest.mark.parametrize("kind", [SGD, LBFGS])
def test_a_closure_that_overflows_leaves_all_as_it_was(kind, device):
    model = Weights(torch.tensor([1.0, 2.0], device=device))
    twin, optimizer = copy.deepcopy(model), kind(model.parameters(), lr=0.1)
    reference = kind(twin.parameters(), lr=0.1)
    amp.initialize(model, optimizer, verbosity=0)

    def closure(model, optimizer, factors):
        optimizer.zero_grad()
        loss = (model.w[0] ** 4).sum() * next(factors, 1.0)
        with contextlib.nullcontext(loss) if model is twin else amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        return loss

    overflowing = iter([1e35] if kind is SGD else [1.0, 1.0, 1e35])
    optimizer.step(lambda: closure(model, optimizer, overflowing))
    assert_identical(model.state_dict(), twin.state_dict())
    assert optimizer.step(closure=lambda: closure(model, optimizer, iter(()))) == 17
    reference.step(lambda: closure(twin, reference, iter(())))
    assert_same_weights(model, twin)


def test_step_hooks_run_only_for_applied_steps(device):
    model, optimizer = weights(device, verbosity=0)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(model.w[0].item()))
    for gradient in (torch.inf, 1.0):
        amp_step(dot, model, optimizer, gradient)
    assert calls == [-1]


def test_copies_of_the_model_are_plain_and_independent():
    model, (x, _) = mlp("cpu"), make_batch("cpu")
    expected = model(x)
    assert amp.initialize(model, cast_model_outputs=torch.float16) is model
    assert model(x.half()).dtype == torch.float16
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    nn.init.zeros_(model[0].weight)
    assert all(torch.equal(each(x), expected) for each in copies)


def test_cast_functions():
    ops = types.SimpleNamespace(seen=[])
    ops.half = ops.float = ops.promote = lambda x, pair: ops.seen.append((x.dtype, pair[0].dtype, pair[1].dtype)) or x
    for name in ("half", "float", "promote"):
        getattr(amp, f"register_{name}_function")(ops, name)
    wide, narrow, whole = torch.ones(2), torch.ones(2).half(), torch.ones(2).long()
    assert ops.half(wide, (wide, whole)) is wide
    weights("cpu")
    results = [function(narrow, pair=(wide, whole)) for function in (ops.half, ops.float, ops.promote)]
    ops.promote(narrow, (narrow, whole))
    types_seen = [torch.float32, torch.float16, torch.float32, torch.float32, torch.float16]
    assert ops.seen == [(dtype, dtype, torch.int64) for dtype in types_seen]
    assert {result.dtype for result in results} == {torch.float32}


@pytest.mark.parametrize("decorator", [amp.float_function, amp.half_function])
def test_a_float_function_pins_its_part_of_a_compiled_model(decorator, device):
    product = decorator(lambda x, weight: x @ weight)

    class Model(Weights):
        def forward(self, x):
            return product(x, self.w[0]).tanh()

    model, x = Model(torch.randn(8, 8).to(device) / 3), torch.randn(4, 8).to(device)
    expected = model(x)
    error = relative_error(amp.initialize(model)(x), expected)
    assert error < 1e-6 if decorator is amp.float_function else 1e-5 < error < 2e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_level": "02"}, r"\(the letter O\), not '02'"),
        ({"loss_scale": "big"}, "loss_scale must be 'dynamic' or a number, not 'big'"),
        ({"loss_scale": "-1"}, "loss_scale must be a positive number"),
        ({"keep_batchnorm_fp32": "yes"}, "keep_batchnorm_fp32 must be True, False or None"),
        ({"cast_model_type": torch.int8}, "cast_model_type must be"),
        ({"num_losses": 0}, "num_losses must be an integer of at least 1"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, "more than max_loss_scale"),
        ({"optimizers": "sgd"}, "optimizers must be a torch Optimizer or a list of them, not a str"),
    ],
    ids=str,
)
def test_bad_keywords_change_nothing(options, message):
    model = mlp("cpu")
    with pytest.raises(ampc.Error, match=rf"test_amp\.py:\d+: .*{message}"):
        amp.initialize(model, **options)
    assert vars(model).keys() == vars(mlp("cpu")).keys()


def test_slips_in_the_loop_are_errors():
    model = Weights(torch.zeros(1))
    with pytest.raises(ampc.Error, match=r"call amp\.initialize before amp\.scale_loss"):
        backward(dot(model, 1.0), SGD(model.parameters()))
    with pytest.raises(ampc.Error, match=r"0\.weight is torch\.float16"):
        amp.initialize(mlp("cpu").half())
    model, optimizer = weights("cpu")
    with pytest.raises(ampc.Error, match="this SGD was not passed"):
        backward(dot(model, 1.0), SGD(model.parameters()))
    with pytest.raises(ampc.Error, match="num_losses, which is 1, not 1"):
        backward(dot(model, 1.0), optimizer, loss_id=1)
    with amp.scale_loss(dot(model, 1.0), optimizer) as scaled:
        scaled.backward()
        for slip in (optimizer.step, lambda: amp.master_params(optimizer)):
            with pytest.raises(ampc.Error, match=r"test_amp\.py:\d+: .* is within amp\.scale_loss"):
                slip()
    optimizer.step()
    assert model.w[0].item() == -1


@pytest.mark.parametrize("bad", [0, 1])
def test_each_optimizer_decides_for_its_own_statistics(bad, device):
    models, batch = [mlp(device, norm=True) for _ in range(2)], make_batch(device)
    models, optimizers = amp.initialize(models, [SGD(m.parameters()) for m in models], loss_scale=1, verbosity=0)
    for index, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
        backward(classify(model, *batch) * (torch.inf if index == bad else 1), optimizer)
    for optimizer in optimizers:
        optimizer.step()
    assert [int(model[1].num_batches_tracked) for model in models] == [int(index != bad) for index in range(2)]


def test_a_dropped_batch_leaves_no_nan_in_the_statistics(device):
    model, batch = mlp(device, norm=True), make_batch(device)
    model, optimizer = amp.initialize(model, SGD(model.parameters()), loss_scale=1, verbosity=0)
    backward(classify(model, *spoiled(batch)), optimizer)
    amp_step(classify, model, optimizer, *batch)
    assert model[1].running_mean.isfinite().all()


def wrapping_subclass(parameters, calls):
    class Wrapped(SGD):
        @functools.wraps(SGD.step)
        def step(self, closure=None):
            calls.append(1)
            return super().step(closure)

    return Wrapped(parameters, lr=1.0)


def patch_instance(optimizer, calls, _):
    inner = optimizer.step
    optimizer.step = functools.wraps(inner)(lambda *args, **options: calls.append(1) or inner(*args, **options))


def patch_class(optimizer, calls, undo):
    inner = SGD.step
    patch = functools.wraps(inner)(lambda *args, **options: calls.append(1) or inner(*args, **options))
    undo.enter_context(mock.patch.object(SGD, "step", patch))


def hook_by(register):
    return lambda optimizer, calls, undo: undo.enter_context(register(optimizer, lambda *_: calls.append(1)))


ATTACHMENTS = {
    "instance patch": patch_instance,
    "class patch": patch_class,
    "pre-hook": hook_by(SGD.register_step_pre_hook),
    "post-hook": hook_by(SGD.register_step_post_hook),
    "global pre-hook": hook_by(lambda _, hook: register_optimizer_step_pre_hook(hook)),
    "global post-hook": hook_by(lambda _, hook: register_optimizer_step_post_hook(hook)),
}


@pytest.mark.parametrize("when", ["before initialize", "after a fused update"])
@pytest.mark.parametrize("name", ATTACHMENTS)
def test_code_attached_to_step_runs(name, when):
    model, calls = Weights(torch.zeros(1)), []
    optimizer = SGD(model.parameters(), lr=1.0, momentum=0.5)
    with contextlib.ExitStack() as undo:
        if when == "before initialize":
            ATTACHMENTS[name](optimizer, calls, undo)
        amp.initialize(model, optimizer)
        amp_step(dot, model, optimizer, 1.0)
        if when == "after a fused update":
            ATTACHMENTS[name](optimizer, calls, undo)
        amp_step(dot, model, optimizer, 1.0)
        optimizer.step(lambda: None)
    assert (len(calls), model.w[0].item()) == (3 if when == "before initialize" else 2, -(1 + 1.5 + 1.75))


def test_the_step_of_a_subclass_runs_unless_it_is_skipped():
    model, calls = Weights(torch.zeros(1)), []
    model, optimizer = amp.initialize(model, wrapping_subclass(model.parameters(), calls), verbosity=0)
    for gradient in (1.0, torch.inf, 1.0):
        amp_step(dot, model, optimizer, gradient)
    assert (len(calls), model.w[0].item()) == (2, -2)


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("name", ["sgd", "radam"])
def test_a_micro_batch_with_no_labels_skips_nothing(name, delay, device, capsys):
    model, batches = mlp(device, norm=True), [make_batch(device) for _ in range(3)]
    batches[1][1].fill_(-100)
    twin, optimizer = copy.deepcopy(model), OPTIMIZERS[name](model.parameters())
    amp.initialize(model, optimizer, opt_level="O0", loss_scale="dynamic")
    for batch in batches:
        backward(classify(model, *batch) / 3, optimizer, delay_unscale=delay)
    optimizer.step()
    eager_step(classify, twin, OPTIMIZERS[name](twin.parameters()), *batches)
    assert_same_weights(model, twin)
    scaler = amp.state_dict()["loss_scaler0"]
    assert (scaler["loss_scale"], scaler["unskipped"]) == (65536, 1 if delay else 3)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_nan_loss_does_not_excuse_the_overflow_of_another_micro_batch(order, delay, device):
    model, optimizer = weights(device, verbosity=0)
    for loss in [dot(model, 1.0) + torch.nan, dot(model, 1e35)][::order]:
        backward(loss, optimizer, delay_unscale=delay)
    optimizer.step()
    assert (model.w[0].item(), scale()) == (0, 32768)


@pytest.mark.parametrize("name", FUSED)
def test_a_skip_holds_after_the_loop_has_zeroed_the_bad_gradients(name, device):
    model = Weights(torch.ones(3, device=device), torch.ones((), device=device))
    model, optimizer = amp.initialize(model, OPTIMIZERS[name](model.parameters()), verbosity=0)
    amp_step(lambda model: dot(model, 1.0) + model.w[1], model, optimizer)
    before = training_state(model, optimizer)
    backward(dot(model, 1e35) + model.w[1], optimizer)
    for parameter in amp.master_params(optimizer):
        parameter.grad.zero_()
    optimizer.step()
    assert_identical(training_state(model, optimizer), before)


@pytest.mark.parametrize("write", ["data", "numpy", "new data"])
def test_a_write_that_leaves_no_trace_is_seen(write):
    model, batch = mlp("cpu"), make_batch("cpu")
    twin, optimizer = copy.deepcopy(model), SGD(model.parameters(), lr=0.1)
    reference = SGD(twin.parameters(), lr=0.1)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=128)
    for _ in range(3):
        amp_step(classify, model, optimizer, *batch)
        eager_step(classify, twin, reference, batch)
        for parameter in (*model.parameters(), *twin.parameters()):
            if write == "new data":
                parameter.data = -parameter.data
            elif write == "numpy":
                parameter.detach().numpy()[:] *= -1
            else:
                parameter.data.neg_()
    assert relative_error(model.state_dict(), twin.state_dict()) < 1e-3


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("wrap", [lambda function: function, torch.compiler.allow_in_graph], ids=["traced", "hidden"])
def test_a_custom_gradient_is_kept(wrap):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    reverse = wrap(lambda x: Reverse.apply(x))

    class Model(Weights):
        def forward(self):
            return (reverse(self.w[0] * 2) * 3).sum()

    model = Model(torch.zeros(1))
    model, optimizer = amp.initialize(model, SGD(model.parameters(), lr=1.0), loss_scale=1)
    amp_step(lambda model: model(), model, optimizer)
    assert model.w[0].item() == 6
