"""Optimizers whose `step` is traced, against the same optimizers in eager PyTorch."""

import contextlib
import copy
import math
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import simulator
import torch
from eager_loop import assert_loops_agree
from own_optimizers import Lamb, Lion, Rule
from safetensors.torch import load_file
from torch import nn, optim

import ampc
from ampc._capture import cache
from support import Weights, assert_identical, classify, make_batch, mlp, spoiled, through_a_file, training_state

AMP_RUN = Path(__file__).parents[3] / "build/bin/amp-run"


def muon_and_adamw(model):
    matrices, others = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    return [optim.Muon(matrices, lr=0.02), optim.AdamW(others, lr=0.01)]


def alone(kind, **options):
    return lambda model: [kind(model.parameters(), **options)]


def first_step_differs(_, group, p, state):
    if "velocity" not in state:
        state["velocity"], state["kind"], state["travelled"] = p.grad.clone(), "heavy ball", 0.0
    else:
        state["velocity"].mul_(0.9).add_(p.grad, alpha=0.5)
    state["travelled"] += group["lr"] * state["velocity"].norm().item()
    p.sub_(state["velocity"], alpha=group["lr"])


def lookahead(_, group, p, state):
    if not state:
        state.update(count=0, slow=p.clone().bfloat16())
    state["count"] += 1
    p.add_(p.grad * (group["lr"] * math.cos(state["count"] / 10)), alpha=-1)
    if state["count"] % group["period"] == 0:
        state["slow"] += (p - state["slow"]) * 0.5
        p.copy_(state["slow"])


def averages_after_a_silence(_, group, p, state):
    """As schedule-free optimizers do."""
    state["count"] = state.get("count", 0) + 1
    weight = max(state["count"] - 2, 0) * group["lr"]
    try:
        state["total"] += weight
    except KeyError:
        state["total"] = weight
    try:
        share = weight / state["total"]
    except ZeroDivisionError:
        share = 0.25
    p.sub_(p.grad * torch.tensor([[share, 2], [group["lr"], 0.5]], device=p.device).prod())


class CountsByGroup(optim.Optimizer):
    """As Apex's optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            group.setdefault("warmth", torch.zeros(())).lerp_(torch.ones(()), 0.5)
            for p in group["params"]:
                if p not in self.state:
                    self.state[p] = {"sum": torch.zeros_like(p)}
                self.state[p]["sum"] += p.grad * group["warmth"]
                p.data -= self.state[p]["sum"] * (group["lr"] / group["step"] if group["step"] > 2 else 0.01)


class AllAtOnce(optim.Optimizer):
    """Each update depends on every parameter, in every group."""

    def __init__(self, params):
        params = list(params)
        super().__init__([{"params": params[:1], "lr": 0.3}, {"params": params[1:]}], {"lr": 0.1, "beta": 0.8})

    @torch.no_grad()
    def step(self, closure=None):
        norm = torch.stack(torch._foreach_norm([p.grad for g in self.param_groups for p in g["params"]])).norm()
        for group in self.param_groups:
            gradients = [p.grad for p in group["params"]]
            if norm > 0.8:
                torch._foreach_div_(gradients, norm)
            means = [self.state[p].setdefault("mean", torch.zeros_like(p)) for p in group["params"]]
            torch._foreach_lerp_(means, gradients, 1 - group["beta"])
            scales = torch._foreach_maximum(torch._foreach_abs(gradients), 0.5)
            torch._foreach_addcdiv_(group["params"], means, scales, [-group["lr"] for _ in means])


class Clamped(optim.Adam):
    def step(self, closure=None):
        super().step(closure)
        for p in self.param_groups[0]["params"]:
            p.data.clamp_(-0.3, 0.3)


HEADLINE = {"muon": muon_and_adamw, "adafactor": alone(optim.Adafactor, weight_decay=0.1), "lion": alone(Lion)}
OTHERS = {
    "lamb": alone(Lamb),
    "adadelta": alone(optim.Adadelta, weight_decay=0.1),
    "adagrad": alone(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1, foreach=True),
    "adamax": lambda model: [optim.Adamax(model.parameters(), lr=torch.tensor(0.01), maximize=True)],
    "asgd": alone(optim.ASGD, t0=3, lambd=0.1),
    "nadam": alone(optim.NAdam, lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "radam": alone(optim.RAdam, lr=0.1, betas=(0.9, 0.9999)),
    "rprop": alone(optim.Rprop),
    "first": alone(Rule, update=first_step_differs),
    "lookahead": alone(Rule, update=lookahead, period=3),
    "silence": alone(Rule, update=averages_after_a_silence),
    "group": alone(CountsByGroup),
    "foreach": alone(AllAtOnce),
    "subclass": alone(Clamped, lr=0.05),
}


@pytest.fixture
def compilations(monkeypatch):
    sources, compile_program = [], cache.Program
    monkeypatch.setattr(cache, "Program", lambda *args: sources.append(args[0]) or compile_program(*args))
    return sources


class Twins:
    """A compiled step, and the eager loop that it stands for. Each optimizer has a falling rate."""

    def __init__(self, make, device="cpu", loss_fn=classify, fullgraph=True, **options):
        self.model, self.device, self.loss_fn, self.limit = mlp(device), device, loss_fn, options.get("max_grad_norm")
        self.twin = copy.deepcopy(self.model)
        self.optimizers, self.references = make(self.model), make(self.twin)
        own, self.schedulers = (
            [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in side]
            for side in (self.optimizers, self.references)
        )
        options = {"opt_level": "O0", "scheduler": own, "fullgraph": fullgraph, **options}
        self.step = ampc.compile_step(loss_fn, self.model, self.optimizers, **options)

    def eager(self, *batches, schedules=True):
        self.twin.zero_grad()
        for batch in batches:
            (self.loss_fn(self.twin, *batch) / len(batches)).backward()
        norm = nn.utils.clip_grad_norm_(self.twin.parameters(), self.limit or math.inf)
        for each in (*self.references, *self.schedulers * schedules):
            each.step()
        return float(norm)

    def train(self, count, skipped=()):
        for index in range(count):
            batch = make_batch(self.device)
            result = self.step(*(spoiled(batch) if index in skipped else batch))
            assert result.skipped == (index in skipped)
            if not result.skipped:
                assert result.grad_norm == pytest.approx(self.eager(batch), rel=1e-2)

    def assert_alike(self, tolerance=1e-5):
        # On a GPU, the schedulers advance with the next use of the step.
        assert self.step.flush() is None
        torch.testing.assert_close(self.model.state_dict(), self.twin.state_dict(), rtol=0, atol=tolerance)
        for pair in zip(self.optimizers, self.references, strict=True):
            assert pair[0].state_dict()["param_groups"] == pair[1].state_dict()["param_groups"]
            found, expected = (each.state_dict()["state"] for each in pair)
            assert found.keys() == expected.keys()
            for index, state in expected.items():
                assert {key: type(x) for key, x in found[index].items()} == {key: type(x) for key, x in state.items()}
                for key, value in state.items():
                    if isinstance(value, str):
                        assert found[index][key] == value
                    else:
                        limits = {"rtol": 1e-4, "atol": tolerance, "check_device": False}
                        torch.testing.assert_close(found[index][key], value, **limits)


def tolerance_of(name):
    """Muon's products are in bf16, where a sum in another order may round the other way."""
    return 2e-3 if name == "muon" else 1e-5


@pytest.mark.parametrize("name", HEADLINE | OTHERS)
def test_ten_steps_with_a_skip_and_a_changing_rate(name, device, compilations):
    twins = Twins((HEADLINE | OTHERS)[name], device)
    twins.train(11, skipped=[4])
    twins.assert_alike(tolerance_of(name))
    assert len(compilations) == 1


@pytest.mark.parametrize("name", ["group", "first", "rprop"])
def test_a_skipped_first_step_leaves_no_state(name):
    twins = Twins(OTHERS[name])
    twins.train(1, skipped=[0])
    assert not twins.optimizers[0].state
    twins.train(2)
    twins.assert_alike()


@pytest.mark.parametrize(("name", "warm_up", "target"), [
    ("muon", 2, "cpu"), ("muon", 0, "cuda"), ("adafactor", 0, "cpu"), ("adafactor", 2, "cuda"),
    ("lion", 2, "cpu"), ("lion", 0, "cuda"), ("lamb", 2, "cpu"), ("radam", 0, "cpu"), ("group", 1, "cpu"),
])  # fmt: skip
def test_an_export_trains_in_amp_run(name, warm_up, target, tmp_path):
    twins, batch = Twins((HEADLINE | OTHERS)[name]), make_batch("cpu")
    twins.train(warm_up)
    twins.step.export(tmp_path, *batch, updates=1)
    for index, tensor in enumerate(batch):
        np.save(tmp_path / f"{index}.npy", tensor.numpy())
    options = ["--steps", "8", "--no-shuffle", "--lr", "0.03", "--device", target, "--opt-level", "O0"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(simulator.BUILT)}
    command = [AMP_RUN, ".", "0.npy", "1.npy", "--checkpoint", "out.safetensors", *options]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    for optimizer in twins.references:
        optimizer.param_groups[0]["lr"] = 0.03
    for _ in range(8):
        twins.eager(batch, schedules=False)
    state, expected = load_file(tmp_path / "out.safetensors"), dict(twins.twin.state_dict())
    torch.testing.assert_close({key: state[key] for key in expected}, expected, rtol=0, atol=3 * tolerance_of(name))


def test_muon_multiplies_in_bf16_and_once():
    twins = Twins(muon_and_adamw)
    twins.train(1)
    rule = twins.step.ir().partition("func.func private")[2]
    products = [line for line in rule.splitlines() if "amp.matmul" in line]
    assert len(products) == 2 * 5 * 3
    assert all(line.count("xbf16>") == 2 for line in products)


@pytest.mark.parametrize("name", ["lamb", "asgd", "group"])
def test_state_moves_between_ampc_and_pytorch(name, compilations):
    twins = Twins(OTHERS[name])
    fresh = through_a_file(twins.optimizers[0].state_dict())
    twins.train(3)
    states = [through_a_file(side[0].state_dict()) for side in (twins.optimizers, twins.references)]
    for pair in (reversed(states), (fresh, fresh)):
        twins.train(2)
        for side, state in zip((twins.optimizers, twins.references), pair, strict=True):
            side[0].load_state_dict(copy.deepcopy(state))
        twins.train(4)
        twins.assert_alike()
    assert len(compilations) == 1


def test_numbers_change_freely_and_the_rest_is_guarded(compilations):
    twins = Twins(OTHERS["lamb"])

    def change(expected, function):
        for optimizer in (*twins.optimizers, *twins.references):
            function(optimizer)
        twins.train(4)
        twins.assert_alike()
        assert len(compilations) == expected

    change(1, lambda _: None)
    change(1, lambda optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.9), eps=1e-3, weight_decay=0.2))
    change(2, lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.0))
    change(2, lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.1))
    change(2, lambda optimizer: [state.update(step=100) for state in optimizer.state.values()])
    change(3, lambda optimizer: setattr(optimizer, "most_trust", 0.1))


def test_frozen_and_unused_parameters():
    twins = Twins(OTHERS["radam"], loss_fn=lambda model, x, labels: classify(model[:1], x, labels))
    for is_trained in (False, True):
        for model in (twins.model, twins.twin):
            model[0].bias.requires_grad_(is_trained)
        twins.train(4)
        twins.assert_alike()


def test_counts_go_on_through_an_update_on_the_host():
    twins = Twins(lambda model: [CountsByGroup(model[0].parameters()), Lamb(model[4].parameters())], accumulate=2)
    for size in (1, 2, 1, 2, 2):
        batches = [make_batch("cpu") for _ in range(size)]
        for batch in batches:
            twins.step(*batch)
        twins.step.flush()
        twins.eager(*batches)
    twins.assert_alike()


def test_a_parameter_may_depend_on_the_branches_of_others(device):
    class Wary(optim.Optimizer):
        def step(self):
            parameters = self.param_groups[0]["params"]
            are_rising = [bool(p.grad.sum() > 0) for p in parameters]
            for p in parameters:
                p.data -= p.grad * (0.5 if any(are_rising) else 0.1)

    def make_loop(make_step):
        model = Weights(torch.ones(2), torch.ones(2)).to(device)
        step = make_step(lambda m, a, b: (m.w[0] * a + m.w[1] * b).sum(), model, Wary(model.parameters(), {}))
        for signs in torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], device=device):
            step(*signs.clone())
        return model.state_dict()

    assert_loops_agree(make_loop, fullgraph=True)


LOG, TOTAL = [], 0


def descend(p, rate):
    p.sub_(p.grad * rate)


def counts_in_an_attribute(optimizer, group, p, _):
    optimizer.count = getattr(optimizer, "count", 0) + 1
    descend(p, group["lr"] / optimizer.count)


def counts_in_a_global(_, group, p, state):
    global TOTAL
    TOTAL += 1
    descend(p, group["lr"] / TOTAL)


def counts_in_a_list(_, group, p, state):
    LOG.append(None)
    descend(p, group["lr"] / len(LOG))


def sets_the_rate(_, group, p, state):
    group["lr"] *= 0.9
    descend(p, group["lr"])


def keeps_a_history(_, group, p, state):
    state.setdefault("history", []).append(p.grad.clone())
    p.sub_(sum(state["history"][-2:]), alpha=group["lr"])


def keeps_an_alias(_, group, p, state):
    descend(p, group["lr"] * state.setdefault("alias", p.data).abs())


def survives_a_failed_factorization(_, group, p, state):
    try:
        size = torch.linalg.svdvals(p.grad.reshape(len(p), -1))[0]
    except RuntimeError:
        size = 1
    descend(p, group["lr"] / size)


def survives_anything(_, group, p, state):
    with contextlib.suppress(BaseException):
        descend(p, round(group["lr"], 1))


def survives_a_negative_root(_, group, p, state):
    try:
        descend(p, math.sqrt(group["lr"] - 1))
    except ValueError:
        descend(p, group["lr"])


def shuffles_a_seed(_, group, p, state):
    state["seed"] = (state.get("seed", 1) * 6364136223846793005 + 1) % 2**31
    descend(p, state["seed"] / 2**34)


def backs_off(_, group, p, state):
    state["count"] = state.get("count", 0) + 1
    descend(p, (2 ** (30 * state["count"]) + 1) % 7 / 100)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (counts_in_an_attribute, "sets its attribute count"),
        (counts_in_a_global, "changes TOTAL"),
        (counts_in_a_list, "changes a list"),
        (sets_the_rate, "writes 'lr' in its groups"),
        (keeps_a_history, "keeps 'history'"),
        (keeps_an_alias, "share memory"),
        (survives_a_failed_factorization, "does not support aten.linalg_svd"),
        (survives_anything, "plain Python number"),
        (survives_a_negative_root, "plain Python number"),
        (shuffles_a_seed, "more than 53 bits"),
        (backs_off, "integer to a power that changes"),
        (lambda _, group, p, state: descend(p, random.random()), "calls random"),
        (lambda _, group, p, state: descend(p, np.random.rand()), "rand"),
        (lambda _, group, p, state: descend(p, round(group["lr"], 1)), "plain Python number"),
        (lambda _, group, p, state: descend(p, 0.1 if id(p) else 0), "calls id"),
    ],
)
def test_what_a_trace_would_lose_runs_on_the_host(update, reason):
    def make_loop(make_step):
        global TOTAL
        TOTAL, LOG[:], model = 0, [], mlp("cpu")
        step = make_step(classify, model, Rule(model.parameters(), update))
        return [step(*make_batch("cpu")).loss for _ in range(3)], model.state_dict(), TOTAL, len(LOG)

    with pytest.warns(ampc.FallbackWarning, match=f"the step of Rule .*{reason}"):
        assert_loops_agree(make_loop)
    model = mlp("cpu")
    optimizer = Rule(model.parameters(), update)
    before, attributes = training_state(model, optimizer), set(vars(optimizer))
    with pytest.raises(ampc.Error, match=rf"test_traced_optimizers.py:\d+: .*{reason}"):
        ampc.compile_step(classify, model, optimizer, fullgraph=True)(*make_batch("cpu"))
    assert_identical(training_state(model, optimizer), before)
    assert set(vars(optimizer)) == attributes
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert not {"min", "float", "getattr"} & globals().keys()


def test_a_wrapper_of_another_optimizer_runs_on_the_host():
    class Wrapper(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.inner = optim.SGD(self.param_groups, lr=0.1)

        def step(self):
            self.inner.step()

    twins = Twins(alone(Wrapper), fullgraph=False)
    with pytest.warns(ampc.FallbackWarning, match="uses inner"):
        twins.train(2)
    twins.assert_alike()


def test_an_attribute_that_keeps_changing_ends_on_the_host(monkeypatch):
    monkeypatch.setattr("ampc._update.cache.MOST_TRACES", 2)
    twins = Twins(OTHERS["lamb"], fullgraph=False)

    def train(limit):
        twins.optimizers[0].most_trust = twins.references[0].most_trust = limit
        twins.train(1)

    train(0.1)
    train(0.2)
    with pytest.warns(ampc.FallbackWarning, match="keeps changing"):
        train(0.3)
    twins.assert_alike()


def lamb_and_sgd(model):
    return [Lamb(model[0].parameters()), optim.SGD(model[4].parameters(), lr=0.1, momentum=0.9)]


def in_pieces(model, x, labels):
    loss = classify(model, x, labels)
    return loss * 2 if loss.item() > 100 else loss


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("loss_fn", [classify, in_pieces])
def test_several_optimizers_share_a_norm_a_window_and_a_checkpoint(loss_fn, device):
    twins = Twins(lamb_and_sgd, device, loss_fn, loss_fn is classify, max_grad_norm=0.3, accumulate=2)
    for size in (2, 1, 0, 2, 2):
        batches = [make_batch(device) for _ in range(size)] or [spoiled(make_batch(device)), make_batch(device)]
        twins.step(*batches[0])
        twins.step.load_state_dict(through_a_file(twins.step.state_dict()))
        result = twins.step(*batches[1]) if batches[1:] else twins.step.flush()
        assert result.skipped if not size else result.grad_norm == pytest.approx(twins.eager(*batches), rel=1e-4)
    twins.assert_alike()


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
def test_a_parameter_of_two_optimizers_gets_both_updates():
    twins = Twins(lambda model: [Lion(model.parameters()), optim.SGD(model[0].parameters(), 0.1)], fullgraph=False)
    twins.train(2)
    twins.assert_alike()


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_in_16_bits_with_the_tools(level, device):
    twins, batch = Twins(lamb_and_sgd, device, opt_level=level, dtype=torch.float16), make_batch(device)
    assert twins.step.check(*batch)
    twins.train(2)
    twins.step.explain(quiet=True)
    twins.step.profile(quiet=True)
    twins.train(1)
    twins.assert_alike(5e-3)


def test_bad_lists():
    model = mlp("cpu")
    lion, other = Lion(model.parameters()), Lion(model.parameters())
    for optimizers, schedulers, message in [
        ([], None, "an optimizer or a list"),
        ([lion, None], None, "an optimizer or a list"),
        ([lion, lion], None, "twice"),
        ([lion], [optim.lr_scheduler.StepLR(other, 1)], "this step's optimizer"),
        ([lion, optim.LBFGS(model.parameters())], None, "LBFGS .* cannot share"),
    ]:
        with pytest.raises(ampc.Error, match=message):
            ampc.compile_step(classify, model, optimizers, scheduler=schedulers)
