"""Each refusal names its cause and the user's line, and changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from support import assert_identical, classify, make_batch, mlp, sgd_step, training_state

SCRIPT = torch.jit.CompilationUnit("def swish(x):\n  print(x.dim())\n  return x * torch.sigmoid(x)\n")

# What `fullgraph=True` refuses. Each is given the model and its output.
CAPTURES = [
    (lambda m, y: torch.linalg.svdvals(y).sum(), r"does not support aten.linalg_svdvals"),
    (lambda m, y: y.erfinv().sum(), r"does not support aten.erfinv"),
    (lambda m, y: y.double().sum(), "float64"),
    (lambda m, y: (y * 1j).sqrt().abs().sum(), "complex"),
    (lambda m, y: y.sum() if y.mean() > 0 else y.mean(), "data-dependent branch"),
    (lambda m, y: y.sum() / y.max().item(), "data-dependent branch"),
    (lambda m, y: y.sum() * y.detach().numpy().sum(), "numpy needs the values"),
    (lambda m, y: y.sum() * torch.tensor([y[0, 0], 1.0]).sum(), "data-dependent branch"),
    (lambda m, y: y[y > 0].sum(), "data-dependent shape"),
    (lambda m, y: y.masked_select(y > 0).sum(), "data-dependent shape"),
    (lambda m, y: SCRIPT.swish(y).sum(), "TorchScript"),
    (lambda m, y: y.register_hook(print), "register_hook"),
    (lambda m, y: torch.autograd.grad(y, y, y[None], is_grads_batched=True), "torch.autograd.grad"),
    (lambda m, y: m[4].bias.data.zero_(), "a write to a parameter"),
    (lambda m, y: y.sum().backward(), "a backward pass within"),
]


def assert_refused(loss_fn, message, device, batch=None, error=ampc.Error):
    model, batch = mlp(device, dropout=0.5, norm=True), batch or make_batch(device)
    optimizer = torch.optim.Adam(model.parameters())
    step = ampc.compile_step(loss_fn, model, optimizer, fullgraph=True)
    before = training_state(model, optimizer), torch.get_rng_state()
    with pytest.raises(error, match=message):
        step(*batch)
    assert_identical((training_state(model, optimizer), torch.get_rng_state()), before)
    assert not torch.is_autocast_enabled(device.type)
    classify(model, *make_batch(device)).backward()


@pytest.mark.parametrize(("function", "message"), CAPTURES)
def test_capture(function, message, device):
    line = f"test_errors.py:{function.__code__.co_firstlineno}: "
    assert_refused(lambda model, x, labels: function(model, model(x)), f"{line}.*{message}", device)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, x, labels: m(x), r"one float.*\(9, 5\)"),
        (lambda m, x, labels: {"loss": m(x).sum()}, "gave a dict"),
        (lambda m, x, labels: m(x).sum().detach(), "does not depend on any parameter"),
    ],
)
def test_results(loss_fn, message, device):
    assert_refused(loss_fn, message, device)


def test_batches(device):
    x, labels = make_batch(device)
    assert_refused(classify, "grad_fn", device, (x.clone().requires_grad_() * 2, labels))
    assert_refused(classify, "meta", device, (x.to("meta"), labels), error=RuntimeError)
    assert_refused(classify, "dense", device, (x.to_sparse(), labels))
    assert_refused(classify, "9.*6|6.*7", device, (x[:, :6], labels), error=RuntimeError)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda y, i: F.cross_entropy(y, i), 5),
        (lambda y, i: F.embedding(i, y).sum(), -1),
        (lambda y, i: y[i, i].sum(), 7),
        (lambda y, i: (y * F.one_hot(i, 5)).sum(), 2**40),
    ],
)
def test_index_out_of_range(function, bad, device):
    model, (x, labels) = mlp(device, norm=True), make_batch(device)
    optimizer = torch.optim.Adam(model.parameters())
    step = ampc.compile_step(lambda model, x, labels: function(model(x), labels), model, optimizer)
    step(x, labels)
    before = training_state(model, optimizer)
    with pytest.raises(ampc.Error, match=f"test_errors.py:{function.__code__.co_firstlineno}"):
        # On a GPU, the error comes with the next use of the step.
        _ = step(x, labels.index_fill(0, labels[:1], bad)), step.state_dict()
    assert_identical(training_state(model, optimizer), before)
    assert not step(x, labels).skipped


def test_optimizers_and_schedulers():
    class Inherits(torch.optim.AdamW):
        pass

    model = mlp("cpu")
    optimizer, hooked = Inherits(model.parameters()), torch.optim.SGD(model.parameters())
    hooked.register_step_post_hook(print)
    patched = torch.optim.SGD(model.parameters())
    patched.step = lambda: None
    assert not ampc.compile_step(classify, model, optimizer)(*make_batch("cpu")).skipped
    for refused, scheduler, message in [
        (torch.optim.LBFGS(model.parameters()), None, r"test_errors.py:\d+: LBFGS evaluates the loss"),
        (patched, None, "the step of this SGD has been patched"),
        (hooked, None, "hook"),
        (optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "needs a metric"),
        (optimizer, torch.optim.lr_scheduler.StepLR(hooked, 1), "this step's optimizer"),
    ]:
        with pytest.raises(ampc.Error, match=message):
            ampc.compile_step(classify, model, refused, scheduler=scheduler, fullgraph=True)
    with pytest.raises(ampc.Error, match=r"LBFGS .* cannot accumulate"):
        ampc.compile_step(classify, model, torch.optim.LBFGS(model.parameters()), accumulate=2)


@pytest.mark.parametrize(
    "options",
    [
        {"opt_level": "02"},
        {"dtype": torch.float32},
        {"loss_scale": "128"},
        {"loss_scale": 0},
        {"loss_scale": float("inf")},
        {"max_grad_norm": float("nan")},
        {"fullgraph": "yes"},
        {"accumulate": 0},
        {"accumulate": 2.5},
        {"precision": {"head": torch.float32}},
        {"precision": {"0": torch.float16}},
    ],
)
def test_arguments(options):
    with pytest.raises(ampc.Error, match=next(iter(options))):
        sgd_step(classify, mlp("cpu"), **options)


@pytest.mark.parametrize("options", [{"init": 2.0**30}, {"backoff_factor": 1}, {"growth_interval": 0}, {"min": 1e9}])
def test_loss_scale_arguments(options):
    with pytest.raises(ampc.Error, match=next(iter(options))):
        ampc.LossScale(**options)


def test_models():
    hooked, overlapping = mlp("cpu"), nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))
    hooked[0].bias.register_hook(print)
    overlapping[1].weight.data = overlapping[0].weight.data
    for model, message in [
        (mlp("meta"), "on meta"),
        (mlp("cpu").requires_grad_(False), "no parameter"),
        (hooked, "0.bias has a gradient hook"),
        (overlapping, "share memory"),
    ]:
        with pytest.raises(ampc.Error, match=message):
            sgd_step(classify, model, fullgraph=True)(*make_batch("cpu"))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model, y: setattr(model, "carry", model.carry + y.detach()), "assigns to carry"),
        (lambda model, y: model.carry.add_(y.detach()), "writes to a tensor from outside the batch"),
        (lambda model, y: model.carry if y.sum() > 0 else None, "data-dependent branch"),
    ],
)
def test_an_export_needs_no_python(use, message, tmp_path):
    def loss_fn(model, x):
        y = model(x).mean(0)
        use(model, y)
        return y.sum()

    model = mlp("cpu")
    model.carry = carry = torch.zeros(5)
    with pytest.raises(ampc.Error, match=rf"test_errors.py:\d+: .*{message}.*must be one program"):
        sgd_step(loss_fn, model).export(tmp_path, make_batch("cpu")[0])
    assert model.carry is carry
    assert not carry.any()
    assert not list(tmp_path.iterdir())


def test_a_fault_in_a_package_names_the_users_line_too(device):
    package = {}
    exec(compile("def look_up(model, tokens):\n return model(tokens)", "/site-packages/models.py", "exec"), package)

    def loss_fn(model, tokens):
        return package["look_up"](model, tokens).sum()

    step, line = sgd_step(loss_fn, nn.Embedding(3, 4).to(device)), loss_fn.__code__.co_firstlineno + 1
    with pytest.raises(ampc.Error, match=rf"models.py:2:.*reached from .*test_errors.py:{line}\)"):
        _ = step(torch.tensor([3], device=device)), step.state_dict()


@pytest.mark.parametrize(("value", "cause"), [(-1.0, "the loss is not finite"), (0.0, "the gradients are not finite")])
def test_a_long_run_of_skips_warns_once(value, cause):
    step = sgd_step(lambda model, x: (model.weight.abs() * x).sqrt().sum(), nn.Linear(1, 1))

    def skip_twice(count):
        for x in ([value] * count + [1.0]) * 2:
            step(torch.tensor(x))

    skip_twice(49)
    with pytest.warns(UserWarning, match=f"all skipped: {cause}") as caught:
        skip_twice(60)
    assert [warning.filename for warning in caught] == [__file__]
