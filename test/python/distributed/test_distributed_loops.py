"""The torch.compile and Apex ways in, under DistributedDataParallel."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ampc
from ampc import amp
from support import assert_identical, classify, eager_step, make_batch, mlp, relative_error, spoiled


def accumulating(wrapper, is_last):
    return contextlib.nullcontext() if is_last else wrapper.no_sync()


class Wide(nn.Module):
    """Large enough for Dynamo to cut its graph where a bucket ends."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 5))

    def forward(self, x):
        return self.layers(x)


def compiled(model):
    return torch.compile(model, backend="ampc", options={"dtype": torch.bfloat16})


def trained(rank, device, way):
    torch.compiler.reset()
    warnings.simplefilter("error", ampc.FallbackWarning)
    model = Wide().to(device)
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer, eager = (torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, reference))
    if way == "Apex":
        amp.initialize(model, optimizer, opt_level="O2", loss_scale=ampc.LossScale(init=256))
    inner = compiled(model) if way == "compile, then wrap" else model
    wrapper = runner = DistributedDataParallel(inner, bucket_cap_mb=1)
    if way == "wrap, then compile":
        runner = compiled(wrapper)
    if way == "wrap, then Apex":
        amp.initialize(wrapper, optimizer, opt_level="O2", loss_scale=ampc.LossScale(init=256))
    for _ in range(3):
        batches = [make_batch(device, 8) for _ in range(2)]
        optimizer.zero_grad()
        for batch in batches:
            with accumulating(wrapper, batch is batches[-1]):
                loss = classify(runner, *(tensor.chunk(2)[rank] for tensor in batch)) / 2
                with amp.scale_loss(loss, optimizer) if "Apex" in way else contextlib.nullcontext(loss) as scaled:
                    scaled.backward()
        optimizer.step()
        eager_step(classify, reference, eager, *batches)
    found, expected = ({name: x - start[name] for name, x in each.state_dict().items()} for each in (model, reference))
    # fp32 would come closer, so the lower bound shows that ampc ran.
    assert 1e-5 < relative_error(found, expected) < 0.03
    return model.state_dict()


@pytest.mark.parametrize("way", ["compile, then wrap", "wrap, then compile", "Apex", "wrap, then Apex"])
def test_a_loop_with_no_sync_matches_one_process(on_both, way):
    assert_identical(*on_both(trained, way))


def one_fails(rank, device, failure, bad_call, delays):
    torch.compiler.reset()
    model = mlp(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=ampc.LossScale(init=1024), verbosity=0)
    wrapper = DistributedDataParallel(model)
    torch.manual_seed(rank)
    statuses = []
    for update in range(3):
        before = model[0].weight.clone()
        optimizer.zero_grad()
        for call in range(2):
            is_bad, batch = (rank, update, call) == (1, 1, bad_call), make_batch(device)
            with accumulating(wrapper, call == 1):
                loss = classify(wrapper, *(spoiled(batch) if is_bad and failure == "data" else batch))
                loss = loss * (1e4 if is_bad and failure.startswith("gradient") else 1)
                loss = loss + (torch.inf if is_bad and failure == "loss" else 0)
                loss = loss + (torch.nan if rank == 0 and failure == "gradient, beside a NaN loss" else 0)
                with amp.scale_loss(loss, optimizer, delay_unscale=delays and call == 0) as scaled:
                    scaled.backward()
        optimizer.step()
        statuses.append((torch.equal(model[0].weight, before), amp.state_dict()["loss_scaler0"]["loss_scale"]))
    return model.state_dict(), statuses


@pytest.mark.parametrize(("bad_call", "delays"), [(0, False), (0, True), (1, False)])
@pytest.mark.parametrize(
    ("failure", "scale"), [("gradient", 512), ("gradient, beside a NaN loss", 512), ("data", 1024), ("loss", 1024)]
)
def test_apex_ranks_agree_on_a_failure_of_one(on_both, failure, scale, bad_call, delays):
    first, second = on_both(one_fails, failure, bad_call, delays)
    assert_identical(first[0], second[0])
    assert first[1] == second[1] == [(False, 1024), (failure != "loss", scale), (False, scale)]


def reduced_by_hand(rank, device):
    torch.compiler.reset()
    model = nn.Linear(7, 5).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    amp.initialize(model, optimizer, verbosity=0, process_group=dist.group.WORLD)
    before = model.weight.clone()
    with amp.scale_loss(classify(model, *make_batch(device)) * (1e4 if rank else 0.01), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    return torch.equal(model.weight, before), amp.state_dict()["loss_scaler0"]["loss_scale"]


def test_apex_takes_a_process_group_where_there_is_no_wrapper(on_both):
    assert on_both(reduced_by_hand) == ((True, 32768),) * 2
