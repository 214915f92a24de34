"""Batches whose sizes change."""

import copy
import os
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from ops.test_recurrent import packed
from torch import nn

import ampc
from ampc._capture import cache
from benchmarks.shapes import batch_of
from benchmarks.workloads import WORKLOADS
from support import Weights, assert_identical, classify, eager_gradients, make_batch, mlp, relative_error, sgd_step


def latest_program(step):
    return next(reversed(step._loop.whole.plans.plans.values())).program


def follow(loss_fn, model, batches, tolerance=1e-4, opt_level="O0"):
    """Compares each batch's gradient with eager's, and yields the step after it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=1e-30)
    step = ampc.compile_step(loss_fn, model, optimizer, opt_level=opt_level)
    for batch in batches:
        _, expected = eager_gradients(loss_fn, model, batch)
        assert not step(*batch).skipped
        found = {name: optimizer.state[model.get_parameter(name)]["momentum_buffer"] for name in expected}
        assert relative_error(found, expected) < tolerance
        yield step


def count_traces(*arguments):
    *_, step = follow(*arguments)
    return len(step._loop.whole.plans.traces)


@pytest.mark.parametrize(("opt_level", "tolerance"), [("O0", 1e-4), ("O2", 0.05)])
@pytest.mark.parametrize("name", ["text", "parser"])
def test_new_shapes_need_no_trace_and_no_machine_code(name, opt_level, tolerance, device):
    workload = WORKLOADS[name]("tiny", 0.0)
    shapes = [(3, 9), (5, 43), (7, 45), (5, 47), (7, 49), (5, 51)]
    batches = [[x.to(device) for x in batch_of(workload, *shape)] for shape in shapes]
    steps = follow(workload.loss_fn, workload.model.to(device), batches, tolerance, opt_level)
    counts = [(len(step._loop.whole.plans.traces), latest_program(step).kernel_counts.built) for step in steps]
    assert [traces for traces, _ in counts] == [1, 2, 2, 2, 2, 2]
    assert [built for _, built in counts[2:]].count(0) >= 2


@pytest.mark.parametrize("name", ["gpt", "acoustic"])
def test_other_workloads(name, device):
    workload = WORKLOADS[name]("tiny", 0.0)
    shapes = [(2, 16), (3, 12), (4, 15), (1, 14)]
    batches = [[x.to(device) for x in batch_of(workload, *shape)] for shape in shapes]
    assert count_traces(workload.loss_fn, workload.model.to(device), batches) == 3


def test_every_length_up_to_seventy(device):
    """Kernels take another form at the edges of vectors and warps, and where a length meets a size of the model."""

    def loss_fn(model, x):
        scores = (model(x) @ x.mT * x.shape[1] ** -0.5).softmax(-1)
        return F.layer_norm(torch.cat([scores, x.sum(-1, True)], -1), [x.shape[1] + 1])[:, 1:].sin().mean()

    batches = ([torch.randn(2, length, 12).to(device)] for length in [*range(3, 71, 1), 300])
    assert count_traces(loss_fn, nn.Linear(12, 12).to(device), batches) <= 3


def test_images(device):
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Tanh(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device)
    batches = [[torch.randn(rows, 3, side, side + 2).to(device)] for rows, side in [(2, 9), (3, 12), (5, 15)]]
    assert count_traces(lambda model, x: model(x).sin().sum(), model, batches) == 2


def test_a_convolution_over_text():
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.MaxPool1d(2), nn.AdaptiveMaxPool1d(1))
    batches = [[torch.randn(2, 3, length)] for length in (9, 12, 15, 20)]
    # An older PyTorch's rule for the shape of a pool asks whether the length is even.
    most = 2 if torch.__version__ >= "2.13" else 3
    assert 2 <= count_traces(lambda model, x: model(x).sin().sum(), model, batches) <= most


def test_packed_lengths(device):
    batches = [(torch.randn(length, 2, 5).to(device), torch.tensor([2, length])) for length in (3, 4, 7, 9)]
    assert count_traces(packed, nn.LSTM(5, 8, bidirectional=True).to(device), batches) == 2


@pytest.mark.parametrize(
    ("function", "traces"),
    [
        (lambda y: y.sum() * (2 if y.shape[0] > 6 else 3), 3),
        (lambda y: y[:5].sum() + y[-3:, ::2].mean(), 3),
        (lambda y: sum(row.sum() * index for index, row in enumerate(y)), 6),
        (lambda y: y.sum() * {3: 1.0}.get(y.shape[0], 2.0), 6),
        (lambda y: (y.T @ torch.ones(y.shape[0], y.shape[0], device=y.device).tril()).square().mean(), 2),
    ],
    ids=["branch", "slices", "loop", "dictionary", "mask"],
)
def test_python_that_looks_at_a_size(function, traces):
    batches = [[torch.randn(rows, 7)] for rows in (3, 4, 5, 8, 9, 11, 4)]
    assert count_traces(lambda model, x: function(model(x)), mlp("cpu"), batches) <= traces


def test_sizes_that_must_agree_are_checked():
    step = sgd_step(classify, mlp("cpu"))
    for rows in (4, 5):
        step(*make_batch("cpu", rows))
    with pytest.raises((ValueError, RuntimeError), match="batch"):
        step(make_batch("cpu", 6)[0], make_batch("cpu", 7)[1])


def test_a_marked_size_is_open_from_the_start():
    batches = [make_batch("cpu", rows) for rows in (4, 6, 9)]
    for tensor in batches[0]:
        torch._dynamo.mark_dynamic(tensor, 0)
    assert count_traces(classify, mlp("cpu"), batches) == 1


def test_ir_and_check_show_the_latest_shape():
    step = sgd_step(classify, mlp("cpu"))
    for rows in (4, 6, 11):
        step(*make_batch("cpu", rows))
    assert "tensor<11x7xf32>" in step.ir()
    assert "$(" not in step.ir()
    assert step.check(*make_batch("cpu", 12))


def test_a_formula_in_a_name_stays_text():
    model = nn.ModuleDict({'$(1//0) "$(2)': nn.Linear(7, 5)})
    loss_fn = lambda model, x: next(model.children())(x).sin().mean()  # noqa: E731
    assert count_traces(loss_fn, model, [[torch.randn(rows, 7)] for rows in (3, 4, 6)]) == 2


def test_a_resumed_run_matches_though_its_first_shape_differs():
    workload = WORKLOADS["parser"]("tiny", 0.1)
    batches, model = [batch_of(workload, 3, length) for length in (9, 14, 37, 21)], workload.model
    step = sgd_step(workload.loss_fn, model)
    for batch in batches[:2]:
        step(*batch)
    twin = copy.deepcopy(model)
    resumed = sgd_step(workload.loss_fn, twin)
    resumed.load_state_dict(step.state_dict())
    for batch in batches[2:]:
        step(*batch), resumed(*batch)
    assert_identical(twin.state_dict(), model.state_dict())


def test_device_memory_is_flat_over_many_lengths(card, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 8)
    step = sgd_step(lambda model, x: (x @ model.w[0]).softmax(0).square().sum(), Weights(torch.randn(8, 8)))
    held = []
    for length in range(202, 2, -1):
        step(torch.randn(length, 8))
        held.append(sum(tensor.nbytes for tensor in step._loop.model.session.trainer._pool._lent.values()))
    assert max(held) == held[1]
    assert len(step._loop.whole.plans.plans) == 8


SCRIPT = """
import torch, ampc
torch.manual_seed(0)
model = torch.nn.Linear(7, 5)
step = ampc.compile_step(lambda m, x: m(x).tanh().mean(), model, torch.optim.Adam(model.parameters()))
losses = [float(step(torch.randn(9, 7)).loss) for _ in range(2)]
(plan,) = step._loop.whole.plans.plans.values()
print(plan.program.kernel_counts.built, plan.program.kernel_counts.found_on_disk, losses[1])
"""


def test_a_second_process_starts_from_the_disk_cache(tmp_path):
    def run():
        environment = os.environ | {"AMPC_CACHE_DIR": str(tmp_path / "new folder")}
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, check=True)
        return [float(word) for word in done.stdout.split()]

    kernels, found, loss = run()
    assert kernels > found == 0
    assert run() == [0, kernels, loss]
    for damaged in (tmp_path / "new folder").glob("llvmcache-*"):
        damaged.write_bytes(damaged.read_bytes()[:-9])
    assert run() == [kernels, 0, loss]


def test_a_size_as_the_ignored_label(device):
    """As in the question answering models of transformers."""

    def loop(make_step):
        def loss_fn(model, x, starts):
            scores = model(x).squeeze(-1)
            return F.cross_entropy(scores, starts.clamp(0, scores.size(1)), ignore_index=scores.size(1))

        model, starts = nn.Linear(4, 1, bias=False).to(device), torch.tensor([0, 6, 8], device=device)
        step = make_step(loss_fn, model, fullgraph=True)
        return [step(torch.randn(3, length, 4).to(device), starts).loss for length in (5, 7, 9, 6)], model.weight

    assert_loops_agree(loop)


def padded_within(model, examples):
    rows = [torch.tensor(example) for example in examples]
    padded = rows[0].new_zeros(len(rows), max(map(len, rows)))
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return model(padded).square().mean()


def masked_by_a_list(model, examples):
    steps = torch.arange(max(map(len, examples)))
    y = model((steps % 9).expand(len(examples), -1))[..., 0]
    return (y * (steps < steps.new(list(map(len, examples)))[:, None])).square().mean()


@pytest.mark.parametrize("loss_fn", [padded_within, masked_by_a_list])
def test_ragged_examples_stop_taking_traces(loss_fn):
    sources = []

    def loop(make_step):
        model, draw = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 1)), random.Random(0)
        step, losses = make_step(loss_fn, model, fullgraph=True), []
        for _ in range(16):
            losses.append(step([[draw.randrange(9) for _ in range(draw.randint(3, 12))] for _ in range(4)]).loss)
            if isinstance(step, ampc.Step):
                sources.append(step._loop.whole.latest[0])
        return losses, model.state_dict()

    assert_loops_agree(loop)
    assert set(sources[9:]) <= set(sources[:9])
