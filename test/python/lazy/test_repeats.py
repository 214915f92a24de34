"""A loss function is left out only while that cannot be told from running it."""

import itertools
import math
import random
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import nn

from ampc._step.loop import Loop
from support import sgd_step

GAIN = 1.0
KNOBS = SimpleNamespace(gain=1.0)
COUNTER = itertools.count()
LOG = []


def bend(x, slope=0.5):
    return F.leaky_relu(x, slope)


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 6, bias=False) for _ in range(2)])
        self.norm, self.head, self.width = nn.BatchNorm1d(6), nn.Linear(6, 4), 6

    def forward(self, x):
        for layer in self.layers:
            x = x + bend(layer(x))
        return self.head(self.norm(x)) / math.sqrt(self.width) + self.shift


@pytest.fixture
def recordings(monkeypatch):
    """Has an element for each run of a loss function by a step."""
    runs, record = [], Loop.record
    monkeypatch.setattr(Loop, "record", lambda *arguments: runs.append(None) or record(*arguments))
    return runs


def set_cell(run):
    run.loss_fn.__closure__[0].cell_contents = 3.0


def hook_all_modules(run):
    hook = nn.modules.module.register_module_forward_hook(lambda module, _, y: y * 0.9)
    run.undo.append(hook.remove)


CHANGES = {
    "nothing": lambda run: None,
    "global": lambda run: run.patch.setitem(globals(), "GAIN", 2.0),
    "closure": set_cell,
    "default": lambda run: run.patch.setattr(bend, "__defaults__", (0.1,)),
    "helper": lambda run: run.patch.setitem(globals(), "bend", torch.tanh),
    "attribute": lambda run: setattr(run.model, "width", 2),
    "attribute of a layer": lambda run: setattr(run.model.norm, "momentum", 0.5),
    "attribute of the class": lambda run: run.patch.setattr(Net, "shift", 1.0),
    "attribute that hides one": lambda run: setattr(run.model, "shift", 1.0),
    "mode": lambda run: run.model.eval(),
    "layer": lambda run: run.model.layers.append(nn.Tanh()),
    "hook": lambda run: run.model.head.register_forward_hook(lambda *arguments: arguments[-1] * 2),
    "global hook": hook_all_modules,
    "patched forward": lambda run: run.patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T * 2),
    "patched op": lambda run: run.patch.setattr(F, "linear", lambda x, weight, bias: x @ weight.T * 2),
    "frozen weight": lambda run: run.model.head.weight.requires_grad_(False),
    "rate": lambda run: run.optimizer.param_groups[0].update(lr=0.3),
    "rows": lambda run: setattr(run, "rows", 7),
    "number in the batch": lambda run: setattr(run, "power", 4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_proof(change, recordings, device):
    def loop(make_step):
        weight = 1.0

        def loss_fn(model, x, power):
            y = model(x)
            return weight * GAIN * y.pow(power).mean(), {"mean": y.mean()}

        model, results = Net().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = make_step(loss_fn, model, optimizer)
        with pytest.MonkeyPatch.context() as patch:
            run = SimpleNamespace(model=model, optimizer=optimizer, loss_fn=loss_fn, patch=patch)
            run.rows, run.power, run.undo = 5, 2, []
            for number in range(7):
                if number == 5:
                    assert len(recordings) in (0, 3)
                    CHANGES[change](run)
                result = step(torch.randn(run.rows, 6).to(device), run.power)
                results.append((result.loss, result.extras))
            for undo in run.undo:
                undo()
        return results, model.state_dict()

    assert_loops_agree(loop)
    assert len(recordings) == (3 if change in ("nothing", "rate") else 5)


def stores(model, y):
    model.width = 6
    return y


def reads_a_gradient(model, y):
    return y if model.head.weight.grad is None else -y


def handles_an_error(model, y):
    try:
        return y * model.absent
    except AttributeError:
        return y


UNPROVEN = {
    "store": stores,
    "append": lambda model, y: LOG.append(None) or y,
    "counter": lambda model, y: y * (next(COUNTER) >= 0),
    "iterator": lambda model, y: [y for _ in zip(COUNTER, range(1))][0],  # noqa: B905, RUF015
    "draw": lambda model, y: y * (random.random() < 2),
    "print": lambda model, y: print(end="") or y,
    "object": lambda model, y: y * KNOBS.gain,
    "method of a module": lambda model, y: y * model.train().width,
    "seed": lambda model, y: y * (torch.initial_seed() >= 0),
    "permutation": lambda model, y: y[torch.randperm(5)],
    "value": lambda model, y: y * bool(model.norm.running_var.sum() > 0),
    "gradient": reads_a_gradient,
    "handler": handles_an_error,
}


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("use", UNPROVEN)
def test_python_that_may_matter_always_runs(use, recordings):
    function = UNPROVEN[use]

    def loop(make_step):
        model = Net()
        step = make_step(lambda model, x: function(model, model(x)).square().mean(), model)
        return [step(torch.ones(5, 6).tril()).loss for _ in range(5)], model.state_dict()

    assert_loops_agree(loop)
    assert len(recordings) == 5


def test_aliases_in_a_later_batch(recordings):
    def loop(make_step):
        model = nn.Linear(6, 6)
        step = make_step(lambda model, x, y: F.mse_loss(model(x), y) * (1 + (x is y)), model)
        losses = [step(torch.randn(5, 6), torch.randn(5, 6)).loss for _ in range(5)]
        return losses, step(x := torch.randn(5, 6), x).loss, model.state_dict()

    assert_loops_agree(loop)
    assert len(recordings) == 4


def test_a_debugger_sees_the_python(recordings):
    def loop(make_step):
        step, seen = make_step(lambda model, x: model(x).square().mean(), Net()), []
        losses = [step(torch.randn(5, 6)).loss for _ in range(5)]
        before = sys.gettrace()
        sys.settrace(lambda frame, *_: seen.append(frame.f_code))
        try:
            step(torch.randn(5, 6))
        finally:
            sys.settrace(before)
        return losses, seen.count(Net.forward.__code__)

    assert assert_loops_agree(loop)[1] == 1
    assert len(recordings) == 4


def test_a_proof_keeps_no_activation():
    def loss_fn(model, x):
        features = []
        features.append(model(x))
        return features[0].square().mean()

    step = sgd_step(loss_fn, Net())
    modules = {step(torch.randn(5, 6)) and step.ir() for _ in range(4)}
    assert len(modules) == 1


@pytest.mark.parametrize("change", ["closure", "class attribute", "forward", "helper of a layer", "dunder"])
def test_a_change_behind_super(change, monkeypatch):
    def loop(make_step):
        config = {"gain": 1.0}

        class Base(nn.Conv1d):
            gain = 1.0

            def __getitem__(self, _):
                return config["gain"]

        class Model(Base):
            gain = 2.0

            def forward(self, x):
                return super().forward(x) * super().gain

        if change == "closure":
            Base.forward = lambda self, x: nn.Conv1d.forward(self, x) * config["gain"]
        loss_fn = (
            (lambda m, x: m(x).square().mean() * m[0]) if change == "dunder" else lambda m, x: m(x).square().mean()
        )
        step, x = make_step(loss_fn, Model(2, 2, 1)), torch.randn(3, 2, 4) / 4
        losses = [step(x).loss for _ in range(5)]
        with monkeypatch.context() as patch:
            config["gain"] = 3.0
            if change == "class attribute":
                Base.gain = 3.0
            elif change == "forward":
                Base.forward = lambda self, x: x * self.bias[0]
            elif change == "helper of a layer":
                patch.setattr(nn.Conv1d, "_conv_forward", lambda self, x, weight, bias: F.conv1d(x, weight * 2, bias))
            return losses, step(x).loss

    assert_loops_agree(loop)


def test_a_list_within_a_parameter_list():
    def loop(make_step):
        model, x = nn.Linear(4, 4), torch.randn(3, 4)
        model.gains = nn.ParameterList([[1.0]])
        step = make_step(lambda model, x: model(x * model.gains[0][0]).square().mean(), model)
        losses = [step(x).loss for _ in range(5)]
        model.gains[0][0] = 3.0
        return losses, step(x).loss

    assert_loops_agree(loop)
