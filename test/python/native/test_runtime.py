"""What a step asks of the device: its memory, its waits and its profile."""

import copy
import gc
import subprocess
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from eager_loop import assert_loops_agree
from torch import nn

import ampc
from support import classify, make_batch, mlp, relative_error, sgd_step


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_a_steady_call_is_one_graph_and_one_wait(card):
    model = mlp("cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    step = ampc.compile_step(classify, model, optimizer, dtype=torch.float16, loss_scale=8.0, scheduler=scheduler)
    for rows in (9, 5, 9, 5):
        step(*make_batch("cpu", rows))
    counters = ("graphLaunches", "hostWaits", "graphInstantiations", "allocations", "kernelLaunches", "matmuls")
    for rows in (9, 9, 5, 9):
        for counter in counters:
            card[counter] = 0
        step(*make_batch("cpu", rows))
        assert [card[counter] for counter in counters] == [1, 1, 0, 0, 0, 0]
    assert scheduler.last_epoch == 7


def test_changing_shapes_binds_nothing_again(device, monkeypatch):
    step = sgd_step(classify, mlp(device))
    batches = [make_batch(device, rows) for rows in (9, 5)]
    for batch in batches:
        step(*batch)
    monkeypatch.setattr(step._loop.model.session, "_load", None)
    assert not any(step(*batch).skipped for batch in batches)


def test_an_update_follows_tensors_that_move(device):
    def train(moves):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 5)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        step = ampc.compile_step(classify, model, optimizer)
        for rows in (9, 5, 9, 5):
            step(*make_batch(device, rows))
            for parameter in model.parameters() if moves else ():
                parameter.data = parameter.data.clone()
                optimizer.state[parameter]["exp_avg"] = optimizer.state[parameter]["exp_avg"].clone()
        return weights_of(model)

    assert torch.equal(train(moves=True), train(moves=False))


def test_memory_comes_from_pytorch_and_goes_back(card, monkeypatch):
    lent, allocate = [], card.library.allocate

    def record(size):
        tensor = allocate(size)
        lent.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(card.library, "allocate", record)
    step = sgd_step(classify, mlp("cpu"))
    step(*make_batch("cpu"))
    assert len(lent) > card["calls:cuMemAlloc"]
    assert any(tensor() is not None for tensor in lent)
    del step
    gc.collect()
    assert all(tensor() is None for tensor in lent)


@pytest.mark.parametrize(
    ("failure", "raised"), [(torch.OutOfMemoryError("none left"), ampc.Error), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_allocation_loses_nothing(card, monkeypatch, failure, raised):
    failures, allocate = [], card.library.allocate

    def allocate_or_fail(size):
        if failures:
            raise failures.pop()
        return allocate(size)

    monkeypatch.setattr(card.library, "allocate", allocate_or_fail)
    model = mlp("cpu")
    twin = copy.deepcopy(model)
    step, undisturbed = sgd_step(classify, model), sgd_step(classify, twin)
    for rows in (9, 200):
        batch = make_batch("cpu", rows)
        failures.append(failure)
        with pytest.raises(raised) as caught:
            step(*batch)
        if raised is ampc.Error:
            assert caught.match("is out of memory: cannot allocate")
            assert caught.value.__cause__ is failure
        step(*batch)
        undisturbed(*batch)
        assert torch.equal(weights_of(model), weights_of(twin))


@pytest.mark.parametrize("call", ["cuGraphInstantiateWithFlags", "cuGraphLaunch"])
def test_a_failed_launch_loses_nothing(card, call):
    model, batch = mlp("cpu"), make_batch("cpu")
    twin = copy.deepcopy(model)
    step, undisturbed = sgd_step(classify, model, accumulate=2), sgd_step(classify, twin, accumulate=2)
    for _ in range(2):
        card[f"fail:{call}"] = 2
        with pytest.raises(ampc.Error, match="out of memory"):
            step(*batch)
        card[f"fail:{call}"] = 0
        step(*batch)
        undisturbed(*batch)
        assert torch.equal(weights_of(model), weights_of(twin))


def test_a_refused_epilogue_is_generated_instead(card):
    model = nn.Sequential(nn.Linear(7, 16), nn.GELU("tanh"), nn.Linear(16, 5))
    batch, updates = make_batch("cpu"), []
    for is_refused in (False, True):
        card["refuseEpilogues"] = is_refused
        twin = copy.deepcopy(model)
        step = sgd_step(classify, twin)
        with pytest.warns(ampc.FallbackWarning, match="with epilogues=false") if is_refused else nullcontext():
            step(*batch)
        timings = step.profile(quiet=True).commands
        assert any(timing.name == "amp.linear" for timing in timings) != is_refused
        updates.append(weights_of(twin) - weights_of(model))
    assert relative_error(*updates) < 2e-2


def test_python_exits_cleanly_with_a_live_step(request):
    script = """
import sys, simulator, support
with simulator.simulated_card(sys.argv[1]):
    step = support.sgd_step(support.classify, support.mlp("cpu"))
    result = step(*support.make_batch("cpu"))
"""
    folder = Path(request.config.getoption("simulator")).resolve()
    prelude = f"import sys; sys.path[:0] = {[str(Path(ampc.__file__).parents[1]), str(Path(__file__).parents[1])]!r}"
    done = subprocess.run([sys.executable, "-c", prelude + script, folder], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("cause", ["a library", "the environment"])
def test_a_step_runs_without_a_graph(cause, card, request):
    def loop(make_step):
        model = mlp("cpu", norm=True)
        step = make_step(classify, model, accumulate=2)
        return [step(*make_batch("cpu")).loss for _ in range(4)], model.state_dict()

    if cause == "a library":
        card["breakCaptures"] = 1
    else:
        card.libc.setenv(b"AMPC_NO_CUDA_GRAPHS", b"1", 1)
        request.addfinalizer(lambda: card.libc.unsetenv(b"AMPC_NO_CUDA_GRAPHS"))
    with pytest.warns(ampc.FallbackWarning, match="no CUDA graph") if cause == "a library" else nullcontext():
        assert_loops_agree(loop)
    assert card["graphLaunches"] == 0
