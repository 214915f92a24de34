"""Errors that give no NaN and that no analysis can foresee, against eager fp32: the probe finds and repairs them."""

import contextlib
import copy
import itertools
import os
import subprocess
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import simulator
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ampc
from ampc import amp
from ampc._overflows.policy import OverflowPolicy
from support import (
    DTYPES,
    assert_identical,
    call,
    compiled_gradients,
    eager_gradients,
    in_pieces,
    relative_error,
    sgd_step,
    through_a_file,
    training_state,
)

OFFSET = 290
F16 = {"dtype": torch.float16}
pytestmark = [
    pytest.mark.filterwarnings("ignore::ampc.OverflowWarning"),
    pytest.mark.filterwarnings("error:.*the probe failed"),
]


def layers(*widths):
    parts = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*parts[:-1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96, bias=False), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Convolutions(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(32, 16, 3, padding=1), nn.GELU(), nn.Conv1d(16, 32, 3, padding=1))

    def forward(self, x):
        return super().forward(x.mT).mT


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(32, 32, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


class Scaled(nn.Module):
    """A branch under a layer scale."""

    def __init__(self, branch=None, gain=1e-7):
        super().__init__()
        self.stem, self.branch, self.head = nn.Linear(32, 32), branch or layers(32, 48, 32), nn.Linear(32, 10)
        self.gain = nn.Parameter(torch.full((32,), gain))

    def forward(self, x, labels):
        x = self.stem(x)
        return F.cross_entropy(self.head((x + self.gain * self.branch(x)).mean(1)).float(), labels)


class Offset(nn.Module):
    """Raw features, such as temperatures in kelvin, reach a norm through a linear layer."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.rest = nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32), layers(32, 32, 10)

    def forward(self, x, labels):
        return F.cross_entropy(self.rest(self.norm(self.first(x).float())).float(), labels)


def sequences(device):
    return torch.randn(64, 24, 32, device=device), torch.randint(10, (64,), device=device)


def readings(device):
    return OFFSET + torch.randn(64, 32, device=device), torch.randint(10, (64,), device=device)


def gradients_by_step(model, batch, dtype):
    return compiled_gradients(call, model, batch, dtype=dtype)[1]


def gradients_in_pieces(model, batch, dtype):
    with pytest.warns(ampc.FallbackWarning):
        return compiled_gradients(in_pieces, model, batch, dtype=dtype)[1]


def gradients_by_backend(model, batch, dtype):
    torch.compiler.reset()
    with torch.autocast(batch[0].device.type, dtype):
        loss = torch.compile(model, backend="ampc")(*batch)
    (loss * 1024).backward()
    return {name: p.grad / 1024 for name, p in model.named_parameters() if p.requires_grad}


def gradients_by_amp(model, batch, dtype):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    amp.initialize(model, optimizer, cast_model_type=None if dtype == torch.float16 else dtype, verbosity=0)
    with amp.scale_loss(model(*batch), optimizer) as scaled:
        scaled.backward()
    return {name: p.grad for name, p in model.named_parameters()}


WAYS = pytest.mark.parametrize("way", [gradients_by_step, gradients_in_pieces, gradients_by_backend, gradients_by_amp])


def assert_each_as_fp32(found, expected):
    errors = {name: relative_error(found[name], gradient) for name, gradient in expected.items()}
    assert max(errors.values()) < 0.03, errors


@WAYS
def test_a_branch_under_a_layer_scale_has_its_gradients_at_the_first_step(way, device):
    model, batch = Scaled().to(device), sequences(device)
    expected = eager_gradients(call, model, batch)[1]
    assert_each_as_fp32(way(model, batch, torch.float16), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("branch", "gain"), [(Attention, 3e-8), (Convolutions, 1e-9), (Recurrent, 2e-12)])
def test_each_kind_of_matrix_op_takes_a_scale_of_its_own_and_stays_in_16_bits(branch, gain, dtype, device):
    model, batch = Scaled(branch(), gain).to(device), sequences(device)
    expected = eager_gradients(call, model, batch)[1]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    step = ampc.compile_step(call, model, optimizer, dtype=dtype)
    assert not step(*batch).skipped
    assert_each_as_fp32({name: optimizer.state[p]["momentum_buffer"] for name, p in model.named_parameters()}, expected)
    assert step.explain(quiet=True).narrow_share == 1
    assert {event.module.partition(".")[0] for event in step.overflows} == (
        {"branch"} if dtype == torch.float16 else set()
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("factor", [4e-12, 1e-25])
def test_a_loss_times_a_tiny_tensor_has_its_gradients(factor, dtype, device):
    def loss_fn(model, x, weight):
        return (model(x) - 1).abs().mean() * weight

    model = layers(24, 32, 32, 8).to(device)
    batch = torch.randn(64, 24, device=device), torch.tensor(factor, device=device)
    assert_each_as_fp32(
        compiled_gradients(loss_fn, model, batch, dtype=dtype)[1], eager_gradients(loss_fn, model, batch)[1]
    )


def test_the_first_applied_step_is_right_though_the_loss_scale_backs_off_first(device):
    def loss_fn(model, *batch):
        return model(*batch) * 3e4

    model, batch = Scaled(gain=1e-8).to(device), sequences(device)
    result, found = compiled_gradients(loss_fn, model, batch, **F16)
    assert result.scale < 1024
    assert_each_as_fp32(found, eager_gradients(loss_fn, model, batch)[1])


@WAYS
@pytest.mark.parametrize("dtype", DTYPES)
def test_features_far_from_zero_keep_their_digits_before_a_norm(way, dtype, device):
    model, batch = Offset().to(device), readings(device)
    expected = eager_gradients(call, model, batch)[1]
    assert relative_error(way(model, batch, dtype), expected) < 0.03


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_difference_of_two_passes_widens_back_through_the_layers_and_no_further(dtype, device):
    def loss_fn(model, x, slopes):
        features = model["stem"](x)
        slope = (model["field"](features.detach() + 1e-4) - model["field"](features.detach())) / 1e-4
        return F.mse_loss(slope, slopes) + features.square().mean()

    model = nn.ModuleDict({"stem": layers(32, 32, 32), "field": layers(32, 32, 16)}).to(device)
    batch = torch.randn(64, 32, device=device), torch.randn(64, 16, device=device) / 4
    assert_each_as_fp32(
        compiled_gradients(loss_fn, model, batch, dtype=dtype)[1], eager_gradients(loss_fn, model, batch)[1]
    )
    step = sgd_step(loss_fn, model, dtype=dtype)
    step(*batch)
    assert {event.module for event in step.overflows} == {"field.0", "field.2"}


class NearTwins(nn.Module):
    """A student that has just begun to differ from its teacher, so their distance magnifies every layer's error."""

    def __init__(self, distance, gap):
        super().__init__()
        self.blocks = nn.ModuleList(layers(32, 64, 32) for _ in range(6))
        self.teacher, self.distance = copy.deepcopy(self.blocks).requires_grad_(False), distance
        for weight in self.blocks.parameters():
            weight.detach().mul_(1 + gap * torch.randn_like(weight))

    def forward(self, x):
        student = teacher = x
        for own, theirs in zip(self.blocks, self.teacher, strict=True):
            student, teacher = own(F.layer_norm(student, (32,))), theirs(F.layer_norm(teacher, (32,)))
        return self.distance(student.float(), teacher.float())


def divergence(student, teacher):
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def soft_cross_entropy(student, teacher):
    """It has the divergence's gradient, under a loss that stays large."""
    return F.cross_entropy(student, teacher.softmax(-1))


def cosine_with_an_offset(student, teacher):
    return 2 - F.cosine_similarity(student, teacher).mean()


@WAYS
@pytest.mark.parametrize(
    ("dtype", "distance", "gap"),
    [
        (torch.bfloat16, divergence, 5e-3),
        (torch.bfloat16, F.mse_loss, 1e-2),
        (torch.float16, divergence, 6e-4),
        (torch.bfloat16, soft_cross_entropy, 5e-3),
        (torch.bfloat16, cosine_with_an_offset, 1e-3),
    ],
)
def test_errors_that_are_too_large_only_together_are_repaired(way, dtype, distance, gap, device):
    model, batch = NearTwins(distance, gap).to(device), (torch.randn(64, 32, device=device),)
    expected = eager_gradients(call, model, batch)[1]
    found = way(model, batch, dtype)
    assert relative_error({name: found[name] for name in expected}, expected) < 0.03


def test_a_repair_of_shared_errors_says_so_and_a_distant_teacher_needs_none():
    step = sgd_step(call, NearTwins(divergence, 5e-3))
    step(torch.randn(64, 32))
    assert "and other ops together put the loss's terms off by" in str(step.overflows[-1])
    step = sgd_step(call, NearTwins(soft_cross_entropy, 1e-3))
    step(torch.randn(64, 32))
    assert "the loss's gradient off by" in str(step.overflows[0])
    for distance in (divergence, soft_cross_entropy):
        step = sgd_step(call, NearTwins(distance, 0.3))
        step(torch.randn(64, 32))
        assert step.overflows == []


@pytest.mark.parametrize("sizes", [(1e-9, 1), (1e-4, 1e-5)], ids=["operand", "result"])
def test_forward_values_that_f16_would_flush_are_kept(sizes, device):
    def loss_fn(model, x, gain):
        return (model(x) * gain - 1).square().mean()

    model = nn.Linear(32, 16, bias=False).to(device)
    model.weight.detach().normal_().sign_().mul_(sizes[1] / 4)
    batch = torch.randn(64, 32, device=device) * sizes[0], torch.tensor(1 / sizes[0] / sizes[1], device=device)
    step, expected = sgd_step(loss_fn, model, lr=0.0, **F16), loss_fn(model, *batch)
    assert relative_error(step(*batch).loss, expected) < 0.03
    assert step.overflows[0].cause in (ampc.Cause.UNDERFLOW, ampc.Cause.ROUNDING)


def test_a_batch_is_probed_again_once_its_overflow_is_repaired(device):
    def loss_fn(model, *batch):
        return model[0](*batch) + (model[1](batch[0]) / 1e5).tanh().mean()

    model, batch = nn.ModuleList([Offset(), nn.Linear(32, 8)]).to(device), readings(device)
    model[1].weight.detach().uniform_(8, 12)
    found = compiled_gradients(loss_fn, model, batch, **F16)[1]
    assert_each_as_fp32(found, eager_gradients(loss_fn, model, batch)[1])


def test_evaluation_is_probed_too(device):
    model, (x, _) = Offset().to(device), readings(device)
    model = nn.Sequential(model.first, model.norm, model.rest)
    assert relative_error(ampc.compile_forward(model)(x), model(x)) < 0.03


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_deep_relu_network_is_left_alone_though_its_whole_gradient_is_off(dtype, device):
    def loss_fn(model, x, labels):
        logits = model(x)
        return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()

    blocks = [part for _ in range(16) for part in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    model, batch = (
        nn.Sequential(*blocks, nn.Linear(32, 10)).to(device),
        (readings(device)[0] - OFFSET, readings(device)[1]),
    )
    assert (
        relative_error(
            compiled_gradients(loss_fn, model, batch, dtype=dtype)[1], eager_gradients(loss_fn, model, batch)[1]
        )
        > 0.04
    )
    step = sgd_step(loss_fn, model, dtype=dtype, loss_scale=16)
    step(*batch)
    assert step.overflows == []


@pytest.mark.parametrize("trains_alone", [False, True])
def test_a_small_term_that_cancels_widens_only_if_it_alone_trains_a_layer(trains_alone, device):
    def loss_fn(model, x):
        y = model[0](x)
        return y.square().mean() + (y - model[1](x)).square().mean()

    model = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32).requires_grad_(trains_alone)]).to(device)
    model[1].load_state_dict({name: x * 1.001 for name, x in model[0].state_dict().items()})
    batch = (torch.randn(64, 32, device=device),)
    assert_each_as_fp32(compiled_gradients(loss_fn, model, batch)[1], eager_gradients(loss_fn, model, batch)[1])
    step = sgd_step(loss_fn, model)
    step(*batch)
    assert bool(step.overflows) == trains_alone


def test_repairs_are_named_explained_and_saved(tmp_path):
    step, batch = sgd_step(call, Scaled(), **F16), sequences("cpu")
    with pytest.warns(ampc.OverflowWarning, match=r"step 0: underflow: the gradient of the matmul in branch\.0 \("):
        step(*batch)
    assert [(x.cause, x.name, x.in_gradient) for x in step.overflows] == [
        (ampc.Cause.UNDERFLOW, f"branch.{index}#0", True) for index in (0, 2)
    ]
    assert {(x.partition(":")[0], kind) for x, kind in step.state_dict()["repairs"].items()} == {
        ("branch.0#0", "scale"),
        ("branch.2#0", "scale"),
    }
    report = step.explain(quiet=True)
    assert ["a scale of 2^" in op.reason for op in report.matrix_ops] == [False, True, True, False]
    assert "NaN" not in str(report)
    report.save(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count('<text class="error"') == 4

    step = sgd_step(call, Offset())
    with pytest.warns(ampc.OverflowWarning, match=r"rounding: the matmul in first .* operand of the matmul in rest\.0"):
        step(*readings("cpu"))
    assert step.state_dict()["repairs"] == {"first#0": "widen"}


@pytest.fixture
def probes(monkeypatch):
    """The number of the call of each probe."""
    numbers, probe = [], OverflowPolicy.probe

    def counted(policy, trainer, program, occasion):
        numbers.append(occasion.step)
        return probe(policy, trainer, program, occasion)

    monkeypatch.setattr(OverflowPolicy, "probe", counted)
    return numbers


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, 8, 128]), ({"accumulate": 3}, [0, 24]), ({"repair": False}, []), ({"opt_level": "O0"}, [])],
)
def test_probes_come_at_growing_intervals_unless_they_are_off(options, expected, probes):
    step, batch = sgd_step(call, Offset(), **options), readings("cpu")
    for _ in range(130):
        step(*batch)
    assert probes == expected
    assert bool(step.overflows) == bool(expected)


def test_a_new_path_is_probed_at_once_and_so_is_the_first_good_batch(probes):
    def loss_fn(model, task, *batch):
        return model[task](*batch)

    step, (x, labels) = sgd_step(loss_fn, nn.ModuleList([Offset(), Offset()])), readings("cpu")
    for task, data in [(0, x * torch.nan), (0, x), (0, x), (1, x), (0, x), (1, x)]:
        step(task, data, labels)
    assert probes == [0, 1, 3]
    assert step.state_dict()["repairs"] == {"0.first#0": "widen", "1.first#0": "widen"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_probe_that_repairs_nothing_changes_no_bit(dtype, device):
    def train(repair):
        torch.manual_seed(1)
        model = Offset().to(device)
        model.rest.insert(1, nn.Dropout(0.3))
        optimizer = torch.optim.Adam(model.parameters())
        step = ampc.compile_step(call, model, optimizer, dtype=dtype, repair=repair)
        for _ in range(10):
            x, labels = readings(device)
            step(x - OFFSET, labels)
        return training_state(model, optimizer), step.state_dict()["controls"]

    assert_identical(train(True), train(False))


def test_a_probe_that_outgrows_the_arena_takes_its_place(card):
    model, tokens = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 2000, bias=False)), torch.randint(20, (256,))
    allocate, live, most = card.library.allocate, weakref.WeakSet(), {}

    def counted(size):
        memory = allocate(size)
        live.add(memory.loan)
        most[repair] = max(most.get(repair, 0), sum(loan.size for loan in live))
        return memory

    for repair in (False, True):
        live.clear()
        with mock.patch.object(card.library, "allocate", counted):
            step = sgd_step(lambda model, x: F.cross_entropy(model(x), x), model, repair=repair)
            assert not any(step(tokens).skipped for _ in range(2))
    assert most[True] < 1.1 * most[False]


def factored(model, x, factor):
    return F.mse_loss(model(x), x) * factor


def test_a_scale_of_its_own_falls_when_the_gradient_grows_and_the_loss_scale_stays(device):
    model, x = layers(32, 32, 32).to(device), torch.randn(64, 32, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    step = ampc.compile_step(factored, model, optimizer, keep_gradients=True, **F16)
    results = [step(x, torch.tensor(factor, device=device)) for factor in (1e-14, 1e-6, 1e-6)]
    assert [(result.skipped, result.scale) for result in results] == [(False, 65536), (True, 65536), (False, 65536)]
    assert step.overflows[-1].remedy.startswith("lowered its own scale")
    found = {name: p.grad for name, p in model.named_parameters()}
    model.zero_grad()
    assert_each_as_fp32(found, eager_gradients(factored, model, (x, 1e-6))[1])


@pytest.mark.parametrize("way", ["backend", "amp"])
def test_a_region_whose_gradient_outgrows_its_own_scale_runs_again_within_the_call(way, device):
    torch.compiler.reset()
    model, batch = Scaled(gain=1e-10).to(device), sequences(device)
    twin = copy.deepcopy(model)
    run = torch.compile(model, backend="ampc", options=F16) if way == "backend" else amp.initialize(model, verbosity=0)
    for gain in 1e-10, 1e-7, 1.0:
        for each in model, twin:
            each.gain.detach().fill_(gain)
            each.zero_grad()
        (run(*batch) * 1024).backward()
        found = {name: p.grad / 1024 for name, p in model.named_parameters()}
        assert_each_as_fp32(found, eager_gradients(call, twin, batch)[1])


def test_a_pass_that_runs_again_has_the_batch_as_it_was():
    model, (x, labels) = Scaled(), sequences("cpu")
    model.stem = nn.Sequential(nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
    expected = eager_gradients(call, model, (x, labels))[1]
    loss = amp.initialize(model, verbosity=0)(x, labels)
    x.numpy()[:] = 0
    (loss * 1024).backward()
    assert_each_as_fp32({name: p.grad / 1024 for name, p in model.named_parameters()}, expected)


def test_each_part_that_a_loop_calls_in_turn_has_its_later_probes():
    parts, x = nn.ModuleList(layers(32, 32, 32) for _ in range(3)), torch.randn(64, 32)

    def loss_fn(parts, factor):
        return sum(factored(part, x, factor) for part in parts)

    expected = eager_gradients(loss_fn, parts, [1e-9])[1]
    amp.initialize(parts, verbosity=0)
    for number in range(9):
        parts.zero_grad()
        loss_fn(parts, 1e-9 if number else 1024).backward()
    assert_each_as_fp32({name: p.grad for name, p in parts.named_parameters()}, expected)


class Block(nn.Sequential):
    def forward(self, x):
        return super().forward(x).float()


def test_layers_that_share_a_compiled_graph_are_each_probed():
    torch.compiler.reset()
    blocks, x = nn.ModuleList(Block(*layers(32, 32, 32)) for _ in range(2)), torch.randn(64, 32)

    def loss_fn(blocks, x):
        return F.mse_loss(blocks[0](x), x) + 1e-9 * F.mse_loss(blocks[1](x), x)

    expected = eager_gradients(loss_fn, blocks, [x])[1]
    for block in blocks:
        block.compile(backend="ampc")
    with torch.autocast("cpu", torch.float16):
        (loss_fn(blocks, x) * 1024).backward()
    assert_each_as_fp32({name: p.grad / 1024 for name, p in blocks.named_parameters()}, expected)


def test_a_graph_that_is_retained_survives_its_probe():
    model, batch = Scaled(gain=1.0), sequences("cpu")
    amp.initialize(model, verbosity=0)
    loss = model(*batch) * 1024
    first, second = (torch.autograd.grad(loss, model.parameters(), retain_graph=keep) for keep in (True, False))
    assert_identical(first, second)


def shrinking(calls):
    """The first probe finds nothing, the second a need for scales, and the calls between them would too."""
    generator = torch.Generator().manual_seed(3)
    return [(torch.randn(64, 32, generator=generator), torch.tensor(1e-11 if call else 1.0)) for call in range(calls)]


def by_step(model, optimizer):
    step = ampc.compile_step(factored, model, optimizer, **F16)
    return step, step


def by_amp(model, optimizer):
    amp.initialize(model, optimizer, verbosity=0)

    def run(*batch):
        optimizer.zero_grad()
        with amp.scale_loss(factored(model, *batch), optimizer) as scaled:
            scaled.backward()
        optimizer.step()

    return run, amp


@pytest.mark.parametrize("way", [by_step, by_amp])
@pytest.mark.parametrize("saved_after", [3, 10])
def test_a_resumed_run_matches_bit_for_bit(way, saved_after):
    def start():
        model = layers(32, 32, 32)
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-30, betas=(0.0, 0.0))
        run, holder = way(model, optimizer)
        return run, (model, optimizer, holder)

    (run, parts), batches = start(), shrinking(12)
    for number, batch in enumerate(batches):
        if number == saved_after:
            saved = through_a_file([part.state_dict() for part in parts])
        run(*batch)
    expected = training_state(*parts[:2])
    assert "scale'" in str(parts[2].state_dict())
    run, parts = start()
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    for batch in batches[saved_after:]:
        run(*batch)
    assert_identical(training_state(*parts[:2]), expected)


@pytest.mark.parametrize("loss_fn", [call, in_pieces])
def test_check_sees_the_step_as_its_first_probe_will_leave_it(loss_fn):
    step = sgd_step(loss_fn, Offset())
    report = step.check(*readings("cpu"))
    assert report.gradient_error < 0.03
    assert (step.overflows, step.state_dict()["repairs"]) == ([], {})


def one_has_raw_features(rank, device, loss_fn):
    model = Offset().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = ampc.compile_step(loss_fn, DistributedDataParallel(model), optimizer)
    x, labels = readings(device)
    with contextlib.nullcontext() if loss_fn is call else pytest.warns(ampc.FallbackWarning):
        for _ in range(2):
            step(x if rank else x - OFFSET, labels)
    state = step.state_dict()
    return state["repairs"], state["probed"], copy.deepcopy(dict(model.named_parameters())), [*map(str, step.overflows)]


@pytest.mark.parametrize("loss_fn", [call, in_pieces])
def test_ranks_agree_on_what_one_of_them_finds(on_both, loss_fn):
    first, second = on_both(one_has_raw_features, loss_fn)
    assert first[:2] == second[:2]
    assert first[0] == {"first#0": "widen"}
    assert_identical(first[2], second[2])
    if loss_fn is call:
        assert first[3] == second[3]
        assert first[3][0].startswith("step 0, rank 1: rounding")


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_amp_run_probes_as_a_step_does_and_resumes_with_the_scales(where, tmp_path):
    def loss_fn(model, x):
        return F.mse_loss(model(x), x) * model.factor

    def amp_run(*options):
        command = [Path(__file__).parents[3] / "build/bin/amp-run", "exported", "x.npy", "--device", where, *options]
        environment = os.environ | {"LD_LIBRARY_PATH": str(simulator.BUILT)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stderr

    model, batches = layers(32, 32, 32), torch.randn(2, 64, 32)
    model.factor = nn.Buffer(torch.tensor(1e-11))
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    sgd_step(loss_fn, model, lr=1e11, **F16).export(tmp_path / "exported", batches[0])
    np.save(tmp_path / "x.npy", batches)
    assert "step 0: underflow" in amp_run("--no-shuffle", "--checkpoint", "run.st", "--steps", "1")
    assert "Remedy" not in amp_run("--no-shuffle", "--checkpoint", "run.st", "--resume", "--steps", "2")
    optimizer = torch.optim.SGD(reference.parameters(), lr=1e11)
    for x in batches:
        optimizer.zero_grad()
        loss_fn(reference, x).backward()
        optimizer.step()
    saved = load_file(tmp_path / "run.st")
    moves = [
        {name: x[name] - start[name] for name in dict(model.named_parameters())}
        for x in (saved, reference.state_dict())
    ]
    assert_each_as_fp32(*moves)
