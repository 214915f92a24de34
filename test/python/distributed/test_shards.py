"""compile_step with `shard=True`. Each function that takes a rank runs in every process."""

import copy
import os
import signal
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from own_optimizers import Lamb, Lion
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ampc
from ampc._torch_private import distributed as private
from support import (
    assert_identical,
    assert_same_weights,
    classify,
    eager_step,
    make_batch,
    mlp,
    relative_error,
    sgd_step,
    spoiled,
    through_a_file,
)

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, amsgrad=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, dampening=0.1),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, lr=0.01, eps=1e-3, momentum=0.5, centered=True),
    "adamax": lambda parameters: torch.optim.Adamax(parameters, lr=0.01),
    "lion": Lion,
}


def share(batch):
    return [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in batch]


def in_pieces(model, x, labels):
    loss = classify(model, x, labels)
    return loss * 2 if loss.item() > 100 else loss


def own_parts(optimizer):
    return [private.local_of(x) for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)]


def begin(model, make_optimizer=OPTIMIZERS["adamw"], loss_fn=classify, **options):
    warnings.simplefilter("ignore", ampc.FallbackWarning)
    optimizer = make_optimizer(model.parameters())
    return optimizer, ampc.compile_step(loss_fn, model, optimizer, shard=True, **{"opt_level": "O0"} | options)


def assert_same_moments(optimizer, reference):
    found, expected = (each.state_dict()["state"] for each in (optimizer, reference))
    torch.testing.assert_close(through_a_file(found), expected, rtol=1e-4, atol=1e-6, check_device=False)


def as_one_process(rank, device, name, accumulate, pieces):
    """`pieces` has, for each update, whether it runs in pieces."""
    model, now = mlp(device), {}
    twin = copy.deepcopy(model)
    reference = OPTIMIZERS[name](twin.parameters())
    options = {"max_grad_norm": 0.2, "accumulate": accumulate, "keep_gradients": True, "fullgraph": not any(pieces)}
    optimizer, step = begin(model, OPTIMIZERS[name], lambda *arguments: now["loss"](*arguments), **options)
    for is_cut in pieces:
        now["loss"] = in_pieces if is_cut else classify
        batches = [make_batch(device, 8) for _ in range(accumulate)]
        assert [step(*(spoiled(share(x)) if rank else share(x))) for x in batches][-1].skipped
        result = [step(*share(batch)) for batch in batches][-1]
        norm = eager_step(classify, twin, reference, *batches, max_grad_norm=0.2)
        assert result.grad_norm == pytest.approx(norm, rel=1e-4)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(ours.grad * min(1, 0.2 / norm), theirs.grad, rtol=1e-3, atol=1e-6)
        assert_same_weights(model, twin)
    assert sum(x.numel() for x in own_parts(optimizer)) < 0.65 * sum(x.numel() for x in own_parts(reference))
    step.gather()
    assert_same_moments(optimizer, reference)
    return model.state_dict()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_two_ranks_match_one_process(on_both, name):
    assert_identical(*on_both(as_one_process, name, 1, [False] * 3))


@pytest.mark.parametrize("name", ["adamw", "sgd", "lion"])
@pytest.mark.parametrize("pieces", [[False, True, False], [True, False]], ids=["whole first", "pieces first"])
def test_a_window_and_pieces(on_both, name, pieces):
    assert_identical(*on_both(as_one_process, name, 2, pieces))


def language_model():
    """Four ranks get uneven parts of 11 rows, cut 5 rows by their columns, and each keep all of 5 biases."""
    torch.manual_seed(0)
    layers = nn.Embedding(11, 32), nn.Linear(32, 50), nn.LayerNorm(50), nn.GELU(), nn.Linear(50, 5)
    return nn.Sequential(*layers)


def token_batches():
    draw = torch.Generator().manual_seed(1)
    return [(torch.randint(11, (16,), generator=draw), torch.randint(5, (16,), generator=draw)) for _ in range(10)]


def whole_state(model, optimizer, step):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step.state_dict()}


def first_half(rank, folder):
    model = language_model()
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    wrapper = DistributedDataParallel(model, bucket_cap_mb=1e-3)
    step = ampc.compile_step(classify, wrapper, optimizer, shard=True, opt_level="O0", max_grad_norm=1, accumulate=2)
    for batch in token_batches()[:5]:
        step(*share(batch))
    dcp.save(whole_state(model, optimizer, step), checkpoint_id=folder)
    return sum(x.untyped_storage().nbytes() for x in own_parts(optimizer)), model.state_dict()


def resume(model, folder, **options):
    optimizer, step = begin(model, **options)
    dcp.load(state := whole_state(model, optimizer, step), checkpoint_id=folder)
    for name, each in (("model", model), ("optimizer", optimizer), ("step", step)):
        each.load_state_dict(state[name])
    return optimizer, step


def second_half(rank, folder):
    optimizer, step = resume(model := language_model(), folder, max_grad_norm=1, accumulate=2)
    for batch in token_batches()[5:]:
        step(*share(batch))
    step.gather(rank=0)
    return model.state_dict(), None if rank else optimizer.state_dict()["state"]


def test_four_ranks_each_hold_a_part_and_resume_on_two_within_a_window(world_on, tmp_path):
    twin, batches = language_model(), token_batches()
    reference = OPTIMIZERS["adamw"](twin.parameters())
    for first in 0, 2:
        eager_step(classify, twin, reference, *batches[first : first + 2], max_grad_norm=1)
    for size, weights in world_on("gloo", 4).run(first_half, tmp_path):
        assert size <= 0.3 * sum(x.nbytes for x in own_parts(reference))
        torch.testing.assert_close(weights, twin.state_dict(), rtol=1e-4, atol=1e-5)

    for first in 4, 6, 8:
        eager_step(classify, twin, reference, *batches[first : first + 2], max_grad_norm=1)
    (weights, moments), (other_weights, _) = world_on("gloo").run(second_half, tmp_path)
    assert_identical(weights, other_weights)
    torch.testing.assert_close(weights, twin.state_dict(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(moments, reference.state_dict()["state"], rtol=1e-4, atol=1e-6)


def weighted(model, x, labels, factor):
    return classify(model, x, labels) * factor


def resumed_in_16_bits(rank, folder, level):
    """With master weights, a repair, a lowered scale and dropout."""
    warnings.simplefilter("ignore", ampc.OverflowWarning)
    options = {"loss_fn": weighted, "opt_level": level, "dtype": torch.float16}
    model = mlp("cpu", dropout=0.2).half()
    optimizer, step = begin(model, **options)
    batches = [(make_batch("cpu", 8)[0].half(), torch.randint(5, (8,))) for _ in range(8)]
    skips = [step(*share(batch), torch.tensor(1e3 if rank else 1.0)).skipped for batch in batches[:5]]
    assert skips[0]
    dcp.save(whole_state(model, optimizer, step), checkpoint_id=folder)
    _, resumed = resume(other := mlp("cpu", dropout=0.2).half(), folder, **options)
    for batch in batches[5:] * 4:
        results = [each(*share(batch), torch.tensor(1.0)) for each in (step, resumed)]
        assert results[0].scale == results[1].scale
    assert not results[0].skipped
    assert_identical(other.state_dict(), model.state_dict())
    return skips, model.state_dict()


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_a_model_in_16_bits_resumes_bit_for_bit(world_on, tmp_path, level):
    assert_identical(*world_on("gloo").run(resumed_in_16_bits, tmp_path, level))


def small_updates(rank, device, loss_fn):
    model = mlp(device).bfloat16()
    twin = copy.deepcopy(model).float()
    start = copy.deepcopy(twin.state_dict())
    reference = torch.optim.SGD(twin.parameters(), 2e-3)
    _, step = begin(model, lambda parameters: torch.optim.SGD(parameters, 2e-3), loss_fn, opt_level="O2")
    x, labels = make_batch(device, 8)
    for _ in range(10):
        step(*share((x.bfloat16(), labels)))
        eager_step(classify, twin, reference, (x, labels))
    step.gather()
    moved = [
        {name: weights[name].cpu() - start[name].cpu() for name in start}
        for weights in (step.state_dict()["masters"], twin.state_dict())
    ]
    assert relative_error(*moved) < 0.03
    return model.state_dict()


@pytest.mark.parametrize("loss_fn", [classify, in_pieces])
def test_split_masters_keep_updates_that_bf16_would_drop(on_both, loss_fn):
    assert_identical(*on_both(small_updates, loss_fn))


def with_a_norm_in_the_rule(rank, device):
    model = mlp(device)
    twin = copy.deepcopy(model)
    own, references = ([Lamb(m[0].parameters()), torch.optim.Adam(m[4].parameters())] for m in (model, twin))
    with pytest.warns(ampc.FallbackWarning, match="update of Lamb is not elementwise. So every rank keeps all"):
        step = ampc.compile_step(classify, model, own, shard=True, opt_level="O0", fullgraph=True)
    for _ in range(3):
        step(*share(batch := make_batch(device, 8)))
        twin.zero_grad()
        classify(twin, *batch).backward()
        for optimizer in references:
            optimizer.step()
    assert_same_weights(model, twin)
    assert_same_moments(own[0], references[0])
    assert private.is_dtensor(own[1].state[model[4].weight]["exp_avg"])


def test_an_update_that_is_not_elementwise_keeps_its_state_whole(on_both):
    on_both(with_a_norm_in_the_rule)


def gathering(rank, folder):
    model, batch = mlp("cpu"), make_batch("cpu", 8)
    twin = copy.deepcopy(model)
    reference = OPTIMIZERS["adamw"](twin.parameters())
    eager_step(classify, twin, reference, batch)
    model.load_state_dict(twin.state_dict())
    optimizer, step = begin(model)
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    step(*share(batch))
    assert step.check(*batch)
    assert "as one program" in str(step.explain(quiet=True))
    with pytest.raises(ampc.Error, match=r"only one rank's part of its state.*step.gather\(\)"):
        step.export(folder / f"parts of {rank}", *batch)
    with pytest.raises(ampc.Error, match="do not gather together"):
        step.gather() if rank else step(*share(batch))
    step.gather()
    step.export(folder / f"whole of {rank}", *batch)
    step(*share(batch))
    for _ in range(2):
        eager_step(classify, twin, reference, batch)
    assert_same_weights(model, twin)

    torch.save(optimizer.state_dict(), folder / f"{rank}.pt")
    dist.barrier()
    optimizer.load_state_dict(torch.load(folder / f"{1 - rank}.pt", weights_only=False))
    with pytest.raises(ampc.Error, match="was given another rank's part"):
        step(*share(batch))


def test_whole_state_loads_and_gathers_and_a_part_is_not_taken_for_it(world_on, tmp_path):
    world_on("gloo").run(gathering, tmp_path)


def one_dies(rank, collective, loss_fn):
    model = mlp("cpu")
    optimizer, step = begin(model, loss_fn=loss_fn)
    step(*make_batch("cpu"))
    before = copy.deepcopy((model.state_dict(), own_parts(optimizer)))
    if rank:
        mock.patch(collective, side_effect=lambda *_: os.kill(os.getpid(), signal.SIGKILL)).start()
    with pytest.raises(ampc.Error):
        step(*make_batch("cpu"))
    assert_identical((model.state_dict(), own_parts(optimizer)), before)


@pytest.mark.parametrize(
    ("collective", "loss_fn"),
    [
        (f"{private.__name__}.start_reduce_scatter", classify),
        (f"{private.__name__}.start_all_gather", classify),
        ("ampc._distributed.ranks.Ranks.whole", in_pieces),
    ],
)
def test_a_lost_rank_leaves_no_update_half_made(world_on, collective, loss_fn):
    world = world_on("gloo")
    world.start(one_dies, collective, loss_fn)
    world.result_of(0)


def masks_in_pieces(rank):
    def loss_fn(model, x, labels):
        return in_pieces(model, x, labels), F.dropout(model(x)) == 0

    return begin(mlp("cpu"), loss_fn=loss_fn)[1](*make_batch("cpu")).extras


def test_ranks_draw_their_own_masks_in_pieces(world_on):
    assert not torch.equal(*world_on("gloo").run(masks_in_pieces))


def test_one_process_has_nothing_to_split():
    twin = copy.deepcopy(model := mlp("cpu"))
    optimizer, batch = OPTIMIZERS["adamw"](model.parameters()), make_batch("cpu")
    step = ampc.compile_step(classify, model, optimizer, shard=True, opt_level="O0")
    step(*batch)
    step.gather()
    step.load_state_dict(through_a_file(step.state_dict()))
    eager_step(classify, twin, OPTIMIZERS["adamw"](twin.parameters()), batch)
    assert_same_weights(model, twin)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_a_whole_step_loses_nothing_silently(tmp_path):
    step, fresh = (sgd_step(classify, mlp("cpu"), dtype=torch.float16, loss_scale="dynamic") for _ in range(2))
    step(*make_batch("cpu"))
    dcp.save({"bare": step.state_dict(), "wrapped": (step.state_dict(),)}, checkpoint_id=tmp_path)
    dcp.load(state := {"bare": fresh.state_dict(), "wrapped": (fresh.state_dict(),)}, checkpoint_id=tmp_path)
    with pytest.raises(ampc.Error, match="some of its entries are missing"):
        fresh.load_state_dict(state["bare"])
    fresh.load_state_dict(*state["wrapped"])
    assert_identical(fresh.state_dict()["controls"], step.state_dict()["controls"])
