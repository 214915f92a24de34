"""`memory_budget` has the compiler recompute, and changes no bit of an update."""

import copy
import gc
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from support import DTYPES, assert_identical, classify, sgd_step


class Blocks(nn.Module):
    def __init__(self, depth=8):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8))
            for _ in range(depth)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def convolutions():
    layers = [each for _ in range(8) for each in (nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU())]
    return nn.Sequential(nn.Unflatten(0, (8, -1)), Swap(), *layers, Swap(), nn.Flatten(0, 1))


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


def batch_on(device, rows=512):
    return torch.randn(rows, 8).to(device), torch.randint(8, (rows,)).to(device)


def arena_of(step):
    return step.explain(quiet=True).memory[0].bytes


def trained(model, batch, loss_fn=classify, calls=2, **options):
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    step = ampc.compile_step(loss_fn, model, torch.optim.AdamW(model.parameters()), **options)
    for _ in range(calls):
        step(*batch)
    return step, model.state_dict()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("make", [Blocks, convolutions])
def test_it_fits_and_makes_the_same_update(make, dtype, device):
    model, batch = make().to(device), batch_on(device)
    plain, expected = trained(model, batch, dtype=dtype, repair=False)
    budget = arena_of(plain) * 0.6
    step, found = trained(model, batch, dtype=dtype, repair=False, memory_budget=budget)
    assert arena_of(step) <= budget
    assert_identical(found, expected)


def test_a_wider_budget_costs_less_and_an_ample_one_nothing():
    model, batch = Blocks(), batch_on("cpu")
    full = arena_of(trained(model, batch)[0])
    explained = [
        trained(model, batch, memory_budget=full * share, repair=False)[0].explain(quiet=True)
        for share in (1, 0.8, 0.4)
    ]
    repeated = [[command for command in each.commands if command.is_recomputed] for each in explained]
    assert not repeated[0]
    assert repeated[1]
    # Kernels are cheaper to repeat than products.
    assert sum(x.flops for x in repeated[1]) == 0 < sum(x.flops for x in repeated[2])
    assert re.search(r"Repeated +\d+ commands to save memory, for [\d.]+% more matrix FLOPs", str(explained[2]))
    assert re.search(r"Peak .* of activations and .* of gradients", str(explained[2]))


def test_an_impossible_budget_names_the_least_that_does(device):
    model, batch = Blocks().to(device), batch_on(device)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ampc.Error, match=r"test_memory_budget.py:\d+: the memory budget of 1000 bytes") as raised:
        sgd_step(classify, model, memory_budget=1000)(*batch)
    assert_identical(model.state_dict(), before)
    least = int(re.search(r"the least that would do is (\d+)", str(raised.value))[1])
    assert arena_of(trained(model, batch, memory_budget=least, repair=False)[0]) <= least
    assert sgd_step(classify, model, memory_budget=least).check(*batch)
    assert least < arena_of(trained(model, batch)[0]) / 2


@pytest.mark.parametrize("budget", [0, -5, 0.5, "8GB", True, float("nan"), float("inf")])
def test_a_budget_is_a_number_of_bytes(budget):
    with pytest.raises(ampc.Error, match="memory_budget must be a number of bytes"):
        sgd_step(classify, Blocks(1), memory_budget=budget)


def test_a_window_and_changing_sizes():
    def run(**options):
        torch.manual_seed(0)
        model = Blocks()
        step = sgd_step(classify, model, accumulate=2, repair=False, **options)
        for rows in (512, 100, 300, 512):
            step(*batch_on("cpu", rows))
        return arena_of(step), model.state_dict()

    full, expected = run()
    arena, found = run(memory_budget=full / 2)
    assert arena <= full / 2
    assert_identical(found, expected)


def test_pieces_share_the_budget():
    def in_pieces(model, x, labels):
        for block in model.blocks:
            x = x + block(x)
            x = x if x.sum().item() < 1e30 else -x
        return F.cross_entropy(x, labels)

    model, batch, held = Blocks(), batch_on("cpu"), []

    def measured(model, x, labels):
        loss = in_pieces(model, x, labels)
        held.append(sum(t.nbytes for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype == torch.uint8))
        return loss

    with warnings.catch_warnings(action="ignore", category=ampc.FallbackWarning):
        _, expected = trained(model, batch, measured, calls=1, repair=False)
        _, found = trained(model, batch, measured, calls=1, repair=False, memory_budget=held[0] / 2)
    assert held[1] < held[0] / 2
    assert_identical(found, expected)


def test_a_step_takes_the_free_memory_as_its_budget(card):
    model, batch = Blocks(), batch_on("cpu")
    plain, expected = trained(model, batch, repair=False)
    card["largestAllocation"] = free = int(arena_of(plain) * 0.6)
    with pytest.warns(ampc.FallbackWarning, match=r"the device has \d+ free. So it takes a memory budget of \d+"):
        step, found = trained(model, batch, repair=False)
    assert arena_of(step) <= free
    assert_identical(found, expected)


def test_a_diagnosis_keeps_to_the_budget(card):
    model, (x, labels) = Blocks(), batch_on("cpu")
    budget = arena_of(trained(model, (x, labels), dtype=torch.float16)[0]) * 0.8
    step, _ = trained(model, (x, labels), dtype=torch.float16, memory_budget=budget)
    card["largestAllocation"] = int(budget)
    x[3, 3] = torch.nan
    assert step(x, labels).skipped
    assert step.overflows[-1].cause.name == "FP32"


def saved_and_gradients(share=1.0, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, (x, labels), sizes = Blocks(), batch_on("cpu", 2048), []

    def pack(tensor):
        sizes.append(tensor.nbytes * (tensor.dtype == torch.uint8))
        return tensor

    compiled = torch.compile(model, backend="ampc", options={"opt_level": "O2", "repair": False, **options})
    with (
        torch._functorch.config.patch(activation_memory_budget=share),
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
    ):
        loss = classify(compiled, x, labels)
    loss.backward()
    return sum(sizes), [parameter.grad for parameter in model.parameters()]


def test_the_back_end_heeds_both_kinds_of_budget():
    full, expected = saved_and_gradients()
    for share in (0.5, 0.2, 0):
        saved, found = saved_and_gradients(share)
        assert saved <= share * full + 1024
        torch.testing.assert_close(found, expected)
    saved, found = saved_and_gradients(memory_budget=full * 0.8)
    assert saved < full * 0.8
    torch.testing.assert_close(found, expected)
    with pytest.raises(ampc.Error, match="the least that would do"):
        saved_and_gradients(memory_budget=1000)
