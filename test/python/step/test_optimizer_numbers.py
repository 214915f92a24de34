"""Python's numbers in a traced optimizer: their range, their digits, and the errors that they raise."""

import copy
import inspect
import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from own_optimizers import Rule
from safetensors.torch import load_file

import ampc
from support import Weights, assert_identical, dot, through_a_file, training_state

AMP_RUN = Path(__file__).parents[3] / "build/bin/amp-run"


class Loops:
    """A compiled step and the eager loop, over one weight whose gradient is the batch."""

    def __init__(self, update, device="cpu", accumulate=1, **settings):
        self.model, self.twin = (Weights(torch.ones(3, device=device)) for _ in range(2))
        self.optimizer, self.reference = (Rule(x.parameters(), update, **settings) for x in (self.model, self.twin))
        self.step = ampc.compile_step(dot, self.model, self.optimizer, fullgraph=True, accumulate=accumulate)
        self.batch = torch.tensor([1.0, -2, 3], device=device)

    def eager(self, count=1):
        for _ in range(count):
            self.twin.w[0].grad = self.batch.clone()
            self.reference.step()

    def train(self, count):
        for _ in range(count):
            assert not self.step(self.batch).skipped
            self.eager()
            torch.testing.assert_close(self.model.w[0], self.twin.w[0])
            assert self.optimizer.state_dict() == self.reference.state_dict()


def vanishes(_, group, p, state):
    """It ends among the subnormal numbers, where a product with 0.75 stays above zero."""
    weight = state.get("weight", 1e-30)
    state["weight"] = weight * (group["decay"] if weight > 1e-300 else 1e-7 if weight > 1e-318 else 0.75)
    p.sub_(p.grad * group["lr"] * (state["weight"] / (state["weight"] + state["weight"])))


def saturates(_, group, p, state):
    count = state["count"] = state.get("count", 0) + 1
    state["growth"] = math.exp(15 * count)
    p.sub_(p.grad, alpha=group["lr"] * state["growth"] / (1 + state["growth"]) * group["decay"] / 1e-55)


@pytest.mark.parametrize("update", [vanishes, saturates])
def test_floats_have_pythons_range_through_a_skip_and_a_checkpoint(update, device):
    loops = Loops(update, device, decay=1e-55)
    loops.train(4)
    assert loops.step(loops.batch * math.nan).skipped
    loops.train(3)
    resumed = Loops(update, device, decay=1.0)
    for name in ("model", "optimizer", "step", "twin", "reference"):
        getattr(resumed, name).load_state_dict(through_a_file(getattr(loops, name).state_dict()))
    resumed.train(38)


def amp_run(folder, *options):
    command = [AMP_RUN, ".", "batch.npy", "--no-shuffle", "--checkpoint", "out.safetensors", *map(str, options)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("update", "key"), [(vanishes, "weight"), (saturates, "growth")])
def test_an_export_has_that_range_and_resumes(update, key, tmp_path):
    loops = Loops(update, decay=1e-55)
    loops.train(2)
    loops.step.export(tmp_path, loops.batch)
    np.save(tmp_path / "batch.npy", loops.batch.numpy())
    assert amp_run(tmp_path, "--steps", 5).returncode == 0
    assert amp_run(tmp_path, "--steps", 12, "--resume").returncode == 0
    loops.eager(12)
    state = load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(state["w.0"], loops.twin.w[0].detach())
    assert state[f"w.0:{key}.float"].view(torch.float64).item() == loops.reference.state[loops.twin.w[0]][key]
    if update is saturates:
        ended = amp_run(tmp_path, "--steps", 50, "--resume")
        assert ended.returncode == 1
        assert f"{__file__}:{line_of(saturates) + 2}: the optimizer's step raises OverflowError" in ended.stderr
        assert load_file(tmp_path / "out.safetensors")["w.0"].isfinite().all()


def line_of(function):
    return inspect.getsourcelines(function)[1]


FAILURES = [
    (lambda x: 1 / (x - 1), 1.0, ZeroDivisionError),
    (lambda x: 7 % int(x), 0.5, ZeroDivisionError),
    (lambda x: x**-1.5, 0.0, ZeroDivisionError),
    (lambda x: 10.0**x * 1e-9, 400.0, OverflowError),
    (lambda x: math.exp(x), 710.0, OverflowError),
    (lambda x: math.floor(x), math.inf, OverflowError),
    (lambda x: math.sqrt(x), -1e-320, ValueError),
    (lambda x: math.log(x), 0.0, ValueError),
    (lambda x: math.log1p(x), -1.0, ValueError),
    (lambda x: math.cos(x), -math.inf, ValueError),
    (lambda x: math.pow(x, 0.3), -1.0, ValueError),
    (lambda x: x * x, 1e30, RuntimeError),
]


def test_what_python_raises_withholds_the_update(device):
    def update(_, group, p, state):
        state["count"] += 1
        for index, (function, _, _) in enumerate(FAILURES):
            p.sub_(p.grad, alpha=function(state[f"x{index}"]) / 100)

    loops = Loops(update, device)
    states = loops.optimizer.state[loops.model.w[0]], loops.reference.state[loops.twin.w[0]]
    for state in states:
        state.update(count=0, **{f"x{index}": 2.5 for index in range(len(FAILURES))})
    for index, (function, argument, error) in enumerate(FAILURES):
        loops.train(1)
        states[0][f"x{index}"] = argument
        with pytest.raises(error):
            torch.ones(1).sub_(1, alpha=function(argument) / 100)
        before = training_state(loops.model, loops.optimizer)
        line = line_of(update) + 3 if error is RuntimeError else line_of(function)
        with pytest.raises(ampc.Error, match=f"numbers.py:{line}: the optimizer's step raises {error.__name__}"):
            loops.step(loops.batch), loops.step.flush()
        assert_identical(training_state(loops.model, loops.optimizer), before)
        states[0][f"x{index}"] = 2.5
    loops.train(1)


@pytest.mark.parametrize("write", [lambda p, x: p.copy_(torch.where(p > 0, x, p)), lambda p, x: p.clamp_(min=x)])
def test_a_number_that_pytorch_cannot_convert_is_not_written(write):
    loops = Loops(lambda _, group, p, state: write(p, group["lr"] * 1e50))
    for run in (loops.eager, lambda: loops.step(loops.batch)):
        with pytest.raises(RuntimeError, match="without overflow"):
            run()
    assert_identical(loops.model.state_dict(), loops.twin.state_dict())


def test_an_error_counts_only_on_its_path_and_for_a_finite_gradient(device):
    def update(_, group, p, state):
        total = p.grad.sum().item()
        share = 1 / total if total != 0 else 0.5
        if total > 2:
            share *= math.log(group["lr"] - 1)
        p.sub_(p.grad, alpha=share * int(total))

    model = Weights(*(torch.ones(2, device=device) for _ in range(3)))
    twin = copy.deepcopy(model)
    reference, optimizer = Rule(twin.parameters(), update), Rule(model.parameters(), update)
    step = ampc.compile_step(
        lambda m, x: (torch.stack(list(m.w)) * x).sum(), model, optimizer, fullgraph=True, accumulate=2
    )

    def window(*totals):
        batch = torch.tensor([[total - 1.0, 1] for total in totals], device=device)
        step(batch)
        for p, gradient in zip(twin.w, batch, strict=True):
            p.grad = gradient
        result = step(batch)
        step.flush()
        return result

    for totals in [(0, 1, 2), (2, 0, 0), (0, 0, 0), (1, 1, -4)]:
        assert not window(*totals).skipped
        reference.step()
        assert window(math.nan, 3, 0).skipped
    for totals in [(3, 1, 1), (0, 3, 0), (1, 0, 3)]:
        with pytest.raises(ampc.Error, match=f":{line_of(update) + 4}: .*math domain error"):
            window(*totals)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
def test_an_integer_that_keeps_growing_ends_on_the_host():
    def update(_, group, p, state):
        state["period"] = state.get("period", 1) * 1000
        p.sub_(p.grad, alpha=state["period"] % 7 / 10)

    loops = Loops(update)
    loops.step = ampc.compile_step(dot, loops.model, loops.optimizer)
    loops.train(9)


def test_functions_give_the_c_librarys_results(device):
    def update(_, group, p, state):
        x, size = state["x"], abs(state["x"])
        small = min(x, 709.7)
        state.update(exp=math.exp(small), expm1=math.expm1(small), log=math.log(size), log1p=math.log1p(size))
        state.update(sin=math.sin(x), cos=math.cos(x), tanh=math.tanh(x), erf=math.erf(x), sqrt=math.sqrt(size))
        state.update(root=size**0.37, decay=0.999**size, signed=(-0.5) ** float(int(min(size, 2000))))

    draw, loops = random.Random(0), Loops(update, device)
    edges = [1.0, 2.0, -3.0, math.pi, math.pi / 2, 1e22, sys.float_info.max, 5e-324, -744.0, 5.9, -1e-9, 2.0**52]
    drawn = [draw.choice([-1, 1]) * 10 ** draw.uniform(-span, span) for span in (1, 3, 300) for _ in range(30)]
    for x in edges + drawn:
        found = loops.optimizer.state[loops.model.w[0]]
        found["x"], expected = x, {"x": x}
        update(None, None, None, expected)
        loops.step(loops.batch)
        for key, value in expected.items():
            # Neither side always rounds to nearest.
            assert abs(found[key] - value) <= {"erf": 16, "tanh": 2}.get(key, 1) * math.ulp(value), (key, x)


@pytest.mark.parametrize("count", [1, 5, 6, 300, 5000, 10**6, 2**24 + 1])
def test_scalars_keep_their_digits(count, device):
    def update(_, group, p, state):
        state["count"] += 1
        step, beta = state["count"], group["beta"]
        state["rho"] = 2 / (1 - beta) - 1 - 2 * step * beta**step / (1 - beta**step)
        state["gap"] = (step + 0.25) ** 0.5 - math.sqrt(step) + step % 7 + max(step - 3, 0, -step) // 2

    model = Weights(torch.ones(1, device=device))
    optimizer = Rule(model.parameters(), update, beta=0.9999)
    optimizer.state[model.w[0]] = expected = {"count": count - 1, "rho": 0.0, "gap": 0.0}
    expected = dict(expected)
    update(None, optimizer.param_groups[0], None, expected)
    ampc.compile_step(dot, model, optimizer, fullgraph=True)(torch.ones(1, device=device))
    assert optimizer.state[model.w[0]] == expected


def test_ties_go_as_in_python(device):
    def update(_, group, p, state):
        count = state["count"] = state.get("count", 0) + 1
        state["whole"] = int(count * 0.2) + 10 * math.ceil(count / 3) + 100 * math.floor(count * 7777 / 7777)
        state["late"] = int(count / 10 >= 0.8) + 2 * int(count / 10 == 0.3)
        state["peak"] = int(group["lr"] == 0.1)

    model, expected = Weights(torch.ones(1, device=device)), {}
    optimizer = Rule(model.parameters(), update)
    step = ampc.compile_step(dot, model, optimizer, fullgraph=True)
    for rate in (0.1, 0.1 + 1e-10) * 8:
        optimizer.param_groups[0]["lr"] = rate
        step(torch.ones(1, device=device))
        update(None, optimizer.param_groups[0], None, expected)
        assert optimizer.state[model.w[0]] == expected


def test_near_ties_go_as_in_python(device):
    def update(_, group, p, state):
        count = state["count"] = state.get("count", 0) + 1
        state["below"] = int(count * 0.1 <= 0.3) + 2 * int(0.1**count < 1e-3)
        state["whole"] = int(math.log(10.0**count) / math.log(10))
        state["rest"] = count * 0.1 - count / 10

    Loops(update, device).train(16)
