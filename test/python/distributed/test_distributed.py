"""compile_step on two ranks. Each function that takes a rank runs in both processes."""

import contextlib
import copy
import gc
import itertools
import os
import re
import signal
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from eager_loop import EagerStep
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ampc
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
    sgd_step,
    spoiled,
    through_a_file,
    training_state,
)

TINY_BUCKETS = 1e-4


def together(loss_fn, model, **options):
    return sgd_step(loss_fn, model, process_group=dist.group.WORLD, **options)


def share(batch, rank):
    return tuple(tensor.chunk(2)[rank] for tensor in batch)


class Tagger(nn.Module):
    """A tied embedding, attention and a recurrent layer: gradients that come from a scatter, a slice and a loop."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.rnn = nn.GRU(8, 8, batch_first=True)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return F.linear(self.rnn(x + self.attention(x, x, x, need_weights=False)[0])[0], self.embedding.weight)


def tag(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())


def doubled_batch(rank, device, accumulate):
    model = Tagger().to(device)
    reference = copy.deepcopy(model)
    optimizer, eager = (torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, reference))
    wrapper = DistributedDataParallel(model, bucket_cap_mb=TINY_BUCKETS)
    step = ampc.compile_step(tag, wrapper, optimizer, opt_level="O0", max_grad_norm=0.5, accumulate=accumulate)
    for _ in range(3):
        batches = [(torch.randint(11, (6, 5)).to(device),) for _ in range(accumulate)]
        results = [step(*share(batch, rank)) for batch in batches]
        norm = eager_step(tag, reference, eager, *batches, max_grad_norm=0.5)
        assert results[-1].grad_norm == pytest.approx(norm, rel=1e-4)
    assert_same_weights(model, reference)
    return training_state(model, optimizer)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_two_ranks_match_one_process_with_the_doubled_batch(on_both, accumulate):
    assert_identical(*on_both(doubled_batch, accumulate))


def own_shapes(rank, device):
    model = Tagger().to(device)
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    wrapper = DistributedDataParallel(model, bucket_cap_mb=TINY_BUCKETS)
    step = ampc.compile_step(tag, wrapper, optimizer, opt_level="O0", max_grad_norm=0.1)
    for shapes in [((3, 5), (3, 5)), ((3, 5), (2, 9)), ((1, 1), (4, 7))]:
        batches = [(torch.randint(11, shape).to(device),) for shape in shapes]
        step(*batches[rank])
        eager_step(tag, reference, torch.optim.SGD(reference.parameters(), lr=0.1), *batches, max_grad_norm=0.1)
    assert_same_weights(model, reference)
    return model.state_dict()


def test_ranks_may_have_batches_of_other_shapes(on_both):
    assert_identical(*on_both(own_shapes))


def own_seeds(rank, device, level):
    torch.manual_seed(rank)
    model = mlp(device, dropout=0.5, norm=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def loss_fn(model, x, labels):
        return classify(model, x, labels), F.dropout(torch.ones(64, device=device))

    step = ampc.compile_step(loss_fn, model, optimizer, opt_level=level, process_group=dist.group.WORLD)
    step.load_state_dict({"loss_scaler0": {"loss_scale": 8.0, "unskipped": 0}})
    masks = [step(*make_batch(device)).extras for _ in range(3)]
    return training_state(model, optimizer), masks[-1]


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_ranks_start_alike_and_stay_so_with_masks_of_their_own(on_both, level):
    (first, first_mask), (second, second_mask) = on_both(own_seeds, level)
    assert_identical(first, second)
    assert not torch.equal(first_mask, second_mask)


def one_overflows(rank, device, accumulate, bad_call):
    model = nn.Linear(8, 8, bias=False).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    options = {"dtype": torch.float16, "loss_scale": ampc.LossScale(init=1024), "accumulate": accumulate}
    step = ampc.compile_step(
        lambda model, x, weight: (model(x) * weight).sum(), model, optimizer, process_group=dist.group.WORLD, **options
    )
    torch.manual_seed(rank)
    statuses = []
    for call in range(3 * accumulate):
        weight = torch.tensor(100.0 if (rank, call) == (1, bad_call) else 0.1, device=device)
        before = copy.deepcopy(model.state_dict())
        result = step(torch.randn(4, 8).to(device), weight)
        statuses.append((result.skipped, result.scale))
        if result.skipped:
            assert_identical(model.state_dict(), before)
    return training_state(model, optimizer), statuses, [(event.cause, event.rank) for event in step.overflows]


@pytest.mark.parametrize(("accumulate", "bad_call"), [(1, 1), (2, 2), (2, 3)])
def test_an_overflow_on_one_rank_makes_both_skip_and_back_off(on_both, accumulate, bad_call):
    first, second = on_both(one_overflows, accumulate, bad_call)
    assert_identical(first[0], second[0])
    statuses = [(call == 2 * accumulate - 1, 1024 if call < 2 * accumulate else 512) for call in range(3 * accumulate)]
    assert first[1:] == second[1:] == (statuses, [("gradient overflow", 1)])


def one_has_an_infinite_gradient(rank, device):
    model = Weights(torch.zeros(3, device=device))
    step = together(lambda model, shift: (model.w[0] + shift).sqrt().sum(), model, loss_scale="dynamic")
    results = [step(torch.tensor(shift, device=device)) for shift in (1.0 - rank, 1.0)]
    return [(result.skipped, result.scale) for result in results], [str(event) for event in step.overflows]


def test_both_excuse_the_scale_for_what_fp32_does_on_one(on_both):
    first, second = on_both(one_has_an_infinite_gradient)
    assert first == second
    assert first[0] == [(True, 65536), (False, 65536)]
    assert first[1][0].startswith("step 0, rank 1: non-finite in fp32 too: the gradient of the sqrt")


def one_needs_a_repair(rank, device):
    model = nn.Linear(8, 8, bias=False).to(device)
    nn.init.ones_(model.weight)
    step = together(lambda model, x: model(x).mean(), model, lr=1e-6, dtype=torch.float16, loss_scale=1)
    x = torch.full((4, 8), 3e4 if rank else 1.0, device=device)
    with pytest.warns(ampc.OverflowWarning, match="rank 1: forward overflow"):  # noqa: PT031
        skips = [step(x).skipped]
        # One rank alone may save, so that must ask nothing of the other.
        if rank == 0:
            step.state_dict()
        dist.barrier()
        skips.append(step(x).skipped)
    return model.state_dict(), skips, step.state_dict()["repairs"]


def test_both_make_the_repair_that_one_needs(on_both):
    first, second = on_both(one_needs_a_repair)
    assert_identical(first[0], second[0])
    assert first[1:] == second[1:] == ([True, False], {"#0": "widen-result"})


def drops_its_step(_rank, device):
    step = together(classify, mlp(device))
    assert not step(*make_batch(device)).skipped
    trainer = weakref.ref(step._loop.model.session.trainer)
    gc.collect()
    gc.disable()
    try:
        del step
        return trainer() is None
    finally:
        gc.enable()


def test_a_dropped_step_frees_its_memory_at_once(on_both):
    assert on_both(drops_its_step) == (True, True)


def one_has_bad_data(rank, device):
    model = mlp(device, norm=True)
    step = together(classify, model)
    batch, before = make_batch(device), copy.deepcopy(model.state_dict())
    assert step(*(spoiled(batch) if rank else batch)).skipped
    with pytest.raises(ampc.Error, match=r"support.py:\d+: .*outside" if rank else "another rank's batch"):  # noqa: PT012
        step(batch[0], batch[1] + 5 * rank)
        if rank == 0:
            step.state_dict()
        step(*batch)
    assert_identical(model.state_dict(), before)
    assert not step(*batch).skipped
    return [(event.name, event.rank) for event in step.overflows]


def test_bad_data_on_one_rank_harms_neither(on_both):
    assert on_both(one_has_bad_data) == ([("batch[0]", 1)],) * 2


class NormAndRelu(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


def synchronized(rank, device, level):
    def network(norm, relu, flat_norm):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), norm, relu, nn.Flatten(), nn.Linear(72, 6), flat_norm, nn.Linear(6, 5)
        return nn.Sequential(*layers).to(device)

    def loss_fn(model, x, labels):
        return F.cross_entropy(model(x), labels, reduction="sum") / 4

    model = network(NormAndRelu(8), nn.Identity(), nn.SyncBatchNorm(6, momentum=None))
    reference = network(nn.BatchNorm2d(8), nn.ReLU(), nn.BatchNorm1d(6, momentum=None))
    start = copy.deepcopy(reference.state_dict())
    step = together(loss_fn, model, opt_level=level, dtype=torch.float16, loss_scale=64)
    for rows in (4, 7, 3):
        batch = torch.randn(8, 3, 5, 5).to(device) + 3, torch.randint(5, (8,)).to(device)
        step(*(tensor[rows:] if rank else tensor[:rows] for tensor in batch))
        eager_step(lambda *args: loss_fn(*args) / 2, reference, torch.optim.SGD(reference.parameters(), lr=0.1), batch)
    found, expected = ({name: x - start[name] for name, x in each.state_dict().items()} for each in (model, reference))
    assert relative_error(found, expected) < (1e-4 if level == "O0" else 0.03)
    if level == "O0":
        assert_same_weights(model, reference)
        assert step.check(*batch)
    assert type(model[1]) is NormAndRelu
    return model.state_dict()


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_sync_batch_norm_is_batch_norm_over_both_batches(on_both, level):
    assert_identical(*on_both(synchronized, level))


def own_buffers(rank, device):
    model = mlp(device, norm=True)
    step = sgd_step(lambda wrapper, x, labels: classify(wrapper.module, x, labels), without_sharing(model))
    torch.manual_seed(rank)
    step(*make_batch(device))
    return dict(model.named_parameters()), model[1].running_mean


def without_sharing(model):
    wrapper = DistributedDataParallel(model)
    wrapper.broadcast_buffers = False
    return wrapper


def test_a_wrapper_may_keep_each_ranks_buffers(on_both):
    first, second = on_both(own_buffers)
    assert_identical(first[0], second[0])
    assert not torch.equal(first[1], second[1])


def counted_sums(rank, device):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))).to(device)
    wrapper = DistributedDataParallel(model, bucket_cap_mb=64 * 64 * 4 / 2**20)
    step = sgd_step(lambda model, x: model(x).square().mean(), wrapper, accumulate=3)
    x, floats = torch.randn(8, 64).to(device), []
    for _ in range(5):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            step(x)
        floats.append(sum(call.args[0].numel() for call in reduce.call_args_list))
    kinds = [timing.name if timing.kind == "sum" else timing.kind for timing in step.profile(quiet=True).commands]
    return floats, [kind for kind in kinds if kind in ("matmul", "amp.start_sum", "amp.finish_sum")]


def test_buckets_are_summed_once_an_update_and_during_the_backward_pass(on_both):
    floats, commands = on_both(counted_sums)[0]
    assert [count // (64 * 64) for count in floats] == [0, 0, 4, 0, 0]
    starts = [index for index, kind in enumerate(commands) if kind == "amp.start_sum"]
    assert all("matmul" in commands[begin:end] for begin, end in itertools.pairwise(starts[:4]))
    assert commands.index("amp.finish_sum") > starts[-1]


def resumed(rank, device):
    def begin():
        model = mlp(device, dropout=0.3)
        return model, together(classify, model, dtype=torch.float16, loss_scale=ampc.LossScale(growth_interval=2))

    torch.manual_seed(rank)
    batches = [make_batch(device) for _ in range(4)]
    model, step = begin()
    for call, batch in enumerate(batches):
        if call == 2:
            saved = [through_a_file((model.state_dict(), step.state_dict())) if rank == 0 else None]
        step(*batch)
    dist.broadcast_object_list(saved)
    again, step = begin()
    again.load_state_dict(saved[0][0])
    if rank == 0:
        step.load_state_dict(saved[0][1])
    with pytest.raises(ampc.Error, match="Load the same checkpoint on every rank"):
        step(*batches[2])
    step.load_state_dict(saved[0][1])
    for batch in batches[2:]:
        step(*batch)
    return model.state_dict(), again.state_dict()


def test_the_first_ranks_checkpoint_resumes_both_exactly(on_both):
    for straight, again in on_both(resumed):
        assert_identical(again, straight)


def disagreeing(rank, device):
    with pytest.raises(ampc.Error, match="ranks 0 and 1 have different models"):
        together(dot, Weights(torch.zeros(3 + rank, device=device)))
    model = Weights(torch.zeros(3, device=device), torch.zeros(3, device=device))
    with pytest.raises(ampc.Error, match="gave compile_step different options"):
        together(dot, model, accumulate=1 + rank)
    together(dot, model)(torch.ones(3, device=device))
    return [weight.tolist() for weight in model.w]


def test_ranks_that_do_not_line_up_are_told_so_and_lose_nothing(on_both):
    assert on_both(disagreeing)[0] == [pytest.approx([-0.1] * 3), [0, 0, 0]]


def through_a_head(model, way, x, labels):
    hidden = model.trunk(x)
    if way == "reads":
        hidden = hidden / hidden.abs().max().item()
    return classify(model.second if way == "second" else model.first, hidden * model.gain, labels)


def with_heads(device):
    torch.manual_seed(0)
    model = nn.ModuleDict({"trunk": nn.Linear(7, 7), "first": mlp("cpu"), "second": mlp("cpu")})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    model.gain = nn.Parameter(torch.ones(7))
    pairs = ["first first", "first second", "reads first", "second second", "second second", "first first"]
    calls = [[(way, *(x.to(device) for x in make_batch("cpu"))) for way in pair.split()] for pair in pairs]
    return model.to(device), optimizer, calls


def on_their_own_paths(rank, device, accumulate):
    model, optimizer, calls = with_heads(device)
    options = {"opt_level": "O0", "accumulate": accumulate, "max_grad_norm": 0.5, "process_group": dist.group.WORLD}
    step = ampc.compile_step(through_a_head, model, optimizer, **options)
    with pytest.warns(ampc.FallbackWarning, match="different paths"):
        assert not any(step(*pair[rank]).skipped for pair in calls)
    step.flush()
    return model.state_dict(), model.gain.grad


@pytest.mark.parametrize("accumulate", [1, 2, 4])
def test_ranks_may_take_different_paths(accumulate, on_both):
    first, second = on_both(on_their_own_paths, accumulate)
    assert_identical(first, second)
    model, optimizer, calls = with_heads("cpu")
    eager = EagerStep(through_a_head, model, optimizer, accumulate=2 * accumulate, max_grad_norm=0.5)
    for batch in itertools.chain(*calls):
        eager(*batch)
    eager.flush()
    torch.testing.assert_close(first, (model.state_dict(), model.gain.grad), rtol=1e-4, atol=1e-5, check_device=False)


def in_pieces(model, x, labels, reads):
    hidden = model[0](x)
    return F.cross_entropy(model[1:](hidden if not reads or hidden.sum().item() < 1e9 else None), labels)


def normed_in_pieces(rank, device, batches):
    torch.manual_seed(0)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(mlp("cpu", norm=True)).to(device)
    step = together(in_pieces, model, opt_level="O0")
    batch = [x.to(device) for x in batches[rank]]
    with pytest.warns(ampc.FallbackWarning):
        assert not any(step(*batch, reads).skipped for reads in (True, rank == 0, False))
    return model.state_dict()


def test_sync_batch_norm_in_pieces(on_both):
    model, batches = mlp("cpu", norm=True), [make_batch("cpu") for _ in range(2)]
    for _ in range(3):
        eager_step(
            classify, model, torch.optim.SGD(model.parameters(), 0.1), map(torch.cat, zip(*batches, strict=True))
        )
    for found in on_both(normed_in_pieces, batches):
        torch.testing.assert_close(found, model.state_dict(), rtol=1e-4, atol=1e-5, check_device=False)


def drifting(rank, device):
    model = mlp(device)
    model.register_buffer("odd", torch.full((1,), rank, dtype=torch.float64, device=device).expand(3))
    optimizer = torch.optim.Adam(model.parameters())
    step = ampc.compile_step(classify, model, optimizer, process_group=dist.group.WORLD)
    assert not model.odd.any()
    batch, group = make_batch(device), optimizer.param_groups[0]
    step(*batch)
    group["lr"] = 0.1 + rank
    with pytest.raises(ampc.Error, match="have different learning rates"):
        step(*batch)
    if rank:
        group["lr"] = float("nan")
        with pytest.raises(ampc.Error, match="nan"):
            step(*batch)
    group["lr"] = 0.1
    step(*batch)
    before = copy.deepcopy(model.state_dict())
    if rank:
        model[0].bias.detach().add_(1)
    with pytest.raises(ampc.Error, match="hold different weights"):
        step(*batch)
    model[0].bias.detach().copy_(before["0.bias"])
    step(*batch)
    return training_state(model, optimizer)


def test_ranks_do_not_drift_apart_unnoticed(on_both):
    assert_identical(*on_both(drifting))


def interrupted(rank):
    model = mlp("cpu")
    step, reduce = together(classify, model), dist.all_reduce
    step(*make_batch("cpu"))

    def interrupt_and_reduce(*args, **options):
        signal.raise_signal(signal.SIGINT)
        return reduce(*args, **options)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        mock.patch.object(dist, "all_reduce", interrupt_and_reduce if rank else reduce),
        pytest.raises(KeyboardInterrupt) if rank else contextlib.nullcontext(),
    ):
        step(*make_batch("cpu"))
    step(*make_batch("cpu"))
    return model.state_dict()


def test_ctrl_c_on_one_rank_waits_for_the_end_of_the_step(world_on):
    assert_identical(*world_on("gloo").run(interrupted))


def refusals(rank):
    model = mlp("cpu")
    with pytest.raises(ampc.Error, match=r"process_group must be a torch\.distributed\.ProcessGroup"):
        sgd_step(classify, model, process_group="world")
    with pytest.raises(ampc.Error, match="a part of the model is a DistributedDataParallel"):
        sgd_step(classify, nn.Sequential(DistributedDataParallel(model)))
    wrapper = DistributedDataParallel(mlp("cpu"))
    wrapper.register_comm_hook(None, lambda state, bucket: None)
    with pytest.raises(ampc.Error, match="communication hooks"):
        sgd_step(classify, torch.compile(wrapper))
    alone = [dist.new_group([each]) for each in range(2)][rank]
    with pytest.raises(ampc.Error, match="must hold the same ranks"):
        together(classify, nn.SyncBatchNorm.convert_sync_batchnorm(mlp("cpu", norm=True), alone))(*make_batch("cpu"))
    return sgd_step(classify, mlp("cpu"), process_group=alone)(*make_batch("cpu")).skipped


def test_what_a_step_cannot_heed_is_refused(world_on):
    assert world_on("gloo").run(refusals) == (False, False)


def one_dies(rank, where):
    model = mlp("cpu", norm=True)
    optimizer = torch.optim.Adam(model.parameters())
    step = ampc.compile_step(classify, DistributedDataParallel(model, bucket_cap_mb=TINY_BUCKETS), optimizer)
    step(*make_batch("cpu"))
    before, reduce = training_state(model, optimizer), dist.all_reduce
    lives = iter(range({"between steps": 0, "within a step": 2}[where]))

    def reduce_or_die(*args, **options):
        if next(lives, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return reduce(*args, **options)

    with (
        mock.patch.object(dist, "all_reduce", reduce_or_die if rank == dist.get_world_size() - 1 else reduce),
        pytest.raises(ampc.Error) as found,
    ):
        step(*make_batch("cpu"))
    assert_identical(training_state(model, optimizer), before)
    return str(found.value), int(step.state_dict()["controls"]["amp:counter"])


def subgroup_with_a_scheduler(rank):
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        return None

    def begin():
        torch.manual_seed(0)
        model = mlp("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def compiled(model, optimizer, scheduler):
        options = {"opt_level": "O0", "accumulate": 2, "scheduler": scheduler, "process_group": group}
        return model, optimizer, scheduler, ampc.compile_step(classify, model, optimizer, **options)

    reference, eager, eager_scheduler = begin()
    parts = compiled(*begin())
    batches = [make_batch("cpu", 9) for _ in range(6)]
    for call, batch in enumerate(batches):
        if call == 3:
            saved, parts = through_a_file([part.state_dict() for part in parts]), compiled(*begin())
            for part, state in zip(parts, saved, strict=True):
                part.load_state_dict(state)
        parts[-1](*(tensor.chunk(3)[rank - 1] for tensor in batch))
        if call % 2:
            eager_step(classify, reference, eager, *batches[call - 1 : call + 1])
            eager_scheduler.step()
    assert_same_weights(parts[0], reference)
    return parts[0].state_dict()


def test_three_ranks_of_four_resume_within_a_window(world_on):
    _, first, *others = world_on("gloo", 4).run(subgroup_with_a_scheduler)
    assert_identical(others, [first, first])


@pytest.mark.parametrize(("size", "where"), [(2, "between steps"), (4, "within a step")])
def test_a_killed_rank_gives_the_others_an_error(world_on, size, where):
    world = world_on("gloo", size)
    world.start(one_dies, where)
    for rank in range(size - 1):
        message, calls = world.result_of(rank)
        assert re.search(r"test_distributed.py:\d+: cannot reach the other ranks", message)
        assert calls == 1


def over_the_budget(rank):
    model = mlp("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = ampc.compile_step(classify, model, optimizer, memory_budget=20_000, process_group=dist.group.WORLD)
    with pytest.raises(ampc.Error, match="fit the memory budget" if rank else "the least that would do"):
        step(*make_batch("cpu", 9 if rank else 5000))
    assert not step(*make_batch("cpu", 9 + rank)).skipped
    return model.state_dict()


def test_a_batch_over_one_ranks_budget_fails_on_all(world_on):
    assert_identical(*world_on("gloo").run(over_the_budget))


def test_the_example_trains_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "examples.parallel"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=ranks.PATIENCE, env=environment)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]
    assert losses[-1] < losses[0] / 2
