"""`torch.utils.checkpoint` within a step."""

import copy

import pytest
import torch
from eager_loop import assert_loops_agree
from torch import nn
from torch.jit._script import script
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import ampc
from support import assert_identical, sgd_step

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning", "ignore:.*torch.jit.script")
BOTH_FORMS = pytest.mark.parametrize("reentrant", [False, True])


def blocks(count, width=6, between=nn.Identity):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), between(), nn.GELU(), nn.Linear(4 * width, width))

    return nn.ModuleList(block() for _ in range(count))


def agree(loss_fn, make_model, device, rows=(5, 5, 5), **options):
    steps = []

    def loop(make_step):
        model = make_model().to(device)
        steps.append(make_step(loss_fn, model))
        return [steps[-1](torch.randn(count, 6).to(device)).loss for count in rows], model.state_dict()

    assert_loops_agree(loop, **{"fullgraph": True} | options)
    return steps[-1]


@pytest.mark.parametrize(("reentrant", "rate"), [(False, 0.0), (False, 0.2), (True, 0.2)])
def test_the_arena_is_halved_and_no_bit_changes(reentrant, rate, device):
    def train(call):
        def loss_fn(model, x):
            x = model[0](x)
            for block in model[1:]:
                x = x + call(block, x)
            return x.square().mean()

        torch.manual_seed(0)
        model = blocks(12, 16, lambda: nn.Dropout(rate)).to(device)
        step = sgd_step(loss_fn, model, fullgraph=True)
        losses = [step(torch.randn(512, 16).to(device)).loss for _ in range(2)]
        return step.explain(quiet=True).memory[0].bytes, (losses, model.state_dict())

    plain = train(lambda block, x: block(x))
    saving = train(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert saving[0] <= plain[0] / 2
    assert_identical(saving[1], plain[1])


@BOTH_FORMS
def test_nested_and_sequential_with_changing_sizes(reentrant, device):
    def loss_fn(model, x):
        def outer(h, gain):
            top, _ = checkpoint(model[1], h, use_reentrant=reentrant).topk(6)
            return top * gain, h.sin()

        first, second = checkpoint(outer, model[0](x), 0.5, use_reentrant=reentrant)
        return checkpoint_sequential(model[2], 2, first + second, use_reentrant=reentrant).square().mean()

    step = agree(loss_fn, lambda: blocks(3), device, rows=(5, 7, 4))
    assert step.ir().count(" recompute ") == 2
    assert step.check(torch.randn(5, 6).to(device))


class Averaging(nn.Module):
    """Its result depends on what it has just written, so a second write would show in the gradients too."""

    def __init__(self, write):
        super().__init__()
        self.write = write
        self.mean, self.codes = nn.Buffer(torch.ones(24)), nn.Parameter(torch.ones(24), requires_grad=False)

    def forward(self, x):
        self.write(self, 0.5 * self.mean * self.codes + x.detach().mean(0))
        return x * (self.mean + self.codes)


WRITERS = {
    "batch norm": lambda: nn.BatchNorm1d(24),
    "cumulative": lambda: nn.BatchNorm1d(24, momentum=None),
    "spectral norm": lambda: spectral_norm(nn.Linear(24, 24), n_power_iterations=1),
    "in place": lambda: Averaging(lambda m, new: m.mean.copy_(new)),
    "assigned": lambda: Averaging(lambda m, new: setattr(m, "mean", new)),
}
WRITERS_IN_PIECES = {
    "views": lambda: Averaging(lambda m, new: (m.mean[:9].add_(1), m.mean.data.mul_(new))),
    "data": lambda: Averaging(lambda m, new: setattr(m.mean, "data", new)),
    "parameter": lambda: Averaging(lambda m, new: m.codes.data.copy_(new)),
    "TorchScript": lambda: script(nn.BatchNorm1d(24)),
}


def agree_with_no_checkpoint(between, reentrant, device, read=None):
    """`read` is where Python reads a value: "within" the block, or "after" it."""

    def loop(make_step):
        def call(function, h):
            return checkpoint(function, h, use_reentrant=reentrant) if isinstance(step, ampc.Step) else function(h)

        def block(h):
            h = model[1](h)
            return h / h.abs().max().item() if read == "within" else h

        def loss_fn(model, x):
            h = call(block, call(block, model[0](x)))
            return (h / h.abs().max().item() if read == "after" else h).square().mean()

        model = blocks(2, between=between).to(device)
        step = make_step(loss_fn, model)
        batches = [torch.randn(5, 6).to(device) for _ in range(3)]
        losses = [step(x).loss for x in batches]
        assert not isinstance(step, ampc.Step) or step.check(batches[0])
        return losses, model.state_dict()

    assert_loops_agree(loop, fullgraph=read is None)


@BOTH_FORMS
@pytest.mark.parametrize("kind", WRITERS)
def test_buffers_are_written_once(reentrant, kind, device):
    agree_with_no_checkpoint(WRITERS[kind], reentrant, device)


@pytest.mark.parametrize(("reentrant", "read"), [(False, "within"), (True, "after")])
@pytest.mark.parametrize("kind", WRITERS | WRITERS_IN_PIECES)
def test_buffers_are_written_once_in_pieces(reentrant, read, kind):
    agree_with_no_checkpoint((WRITERS | WRITERS_IN_PIECES)[kind], reentrant, "cpu", read)


@BOTH_FORMS
@pytest.mark.parametrize("kind", ["batch norm", "assigned"])
def test_a_skipped_call_in_pieces_takes_its_writes_back(reentrant, kind):
    def loss_fn(model, x, factor):
        h = checkpoint(model[1], model[0](x), use_reentrant=reentrant)
        return (h / h.abs().max().item()).square().mean() * factor

    model = blocks(2, between=WRITERS[kind])
    step = sgd_step(loss_fn, model)
    step(torch.randn(5, 6), torch.tensor(1.0))
    before = copy.deepcopy(model.state_dict())
    assert step(torch.randn(5, 6), torch.tensor(torch.inf)).skipped
    assert_identical(model.state_dict(), before)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@BOTH_FORMS
def test_what_gets_a_gradient(reentrant, device):
    def loss_fn(model, x):
        def with_a_side_loss(h):
            side.append(model[2](h).square().mean())
            return model[1](h), {"nested": model[3](h)}

        side, first = [], checkpoint(model[0], x, use_reentrant=reentrant)
        y, more = checkpoint(with_a_side_loss, first + model[4](x), use_reentrant=reentrant)
        return y.square().mean() + more["nested"].square().mean() + side[0]

    agree(loss_fn, lambda: blocks(5), device)


@BOTH_FORMS
def test_a_step_in_pieces_recomputes_from_its_second_call(reentrant, device):
    runs = []

    def loss_fn(model, x):
        h = checkpoint(lambda h: runs.append(1) or model[1](h), model[0](x), use_reentrant=reentrant)
        return model[2](h / h.abs().max().item()).square().mean()

    step = agree(loss_fn, lambda: blocks(3), device, fullgraph=False)
    runs.clear()
    step(torch.randn(5, 6).to(device))
    # PyTorch runs a reentrant block twice, and the other is a piece of its own.
    assert (len(runs), step.ir().count("func.func")) == ((2, 2) if reentrant else (1, 3))


def test_a_read_in_the_first_call_does_not_last():
    def loss_fn(model, x):
        h = checkpoint(model[1], model[0](x), use_reentrant=False)
        model.gain = getattr(model, "gain", None) or 1 + h.std().item()
        return (h / model.gain).square().mean()

    assert " recompute " in agree(loss_fn, lambda: blocks(2), "cpu", fullgraph=False).ir()


@BOTH_FORMS
def test_transformers(reentrant):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    steps = []

    def loop(make_step):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        steps.append(make_step(lambda model, ids: model(ids, labels=ids).loss, model))
        return [steps[-1](torch.randint(20, (2, 5))).loss for _ in range(2)], model.state_dict()

    assert_loops_agree(loop, fullgraph=True)
    assert isinstance(steps[-1], ampc.Step)
    assert steps[-1].ir().count(" recompute ") == 2
