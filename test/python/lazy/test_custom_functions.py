"""Custom autograd Functions within a step."""

import array
import collections
import cProfile
import functools
import gc
import itertools
import logging
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import ampc
from support import assert_as_fp32, make_batch, mlp, sgd_step

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")


def function(forward, backward):
    return type("Own", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


class Straight(Function):
    @staticmethod
    def forward(x, levels=2):
        return (x * levels).round() / levels

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        passed = gradient.clone()
        passed[x.abs() > 0.5] = 0
        return passed, None


class Linear(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        found = []
        for is_needed, factors in zip(ctx.needs_input_grad, [(gradient, weight), (gradient.T, x)], strict=False):
            found.append(torch.mm(*factors) if is_needed else None)
        # PyTorch sums the last down to the bias's shape.
        return *found, gradient


class Several(Function):
    @staticmethod
    def forward(ctx, x, materializes):
        ctx.set_materialize_grads(materializes)
        grown, sign, ctx.inner = x.exp(), x.sign(), (x.cos(), 3)
        ctx.mark_non_differentiable(sign)
        ctx.save_for_backward(grown, None)
        return grown, "text", sign, x.argmax(1), x.sin()

    @staticmethod
    def backward(ctx, of_grown, of_text, of_sign, of_index, of_sine):
        assert of_text is None
        factor = 2 if of_sine is None else 1 + of_sine.sum() + of_sign.sum()
        return of_grown * ctx.saved_tensors[0] * factor * ctx.inner[0] * ctx.inner[1], None


class Dirty(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.relu_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0] + 0.5)


def several(h, materializes):
    grown, text, sign, index, _ = Several.apply(h, materializes)
    assert (text, grown.requires_grad, sign.requires_grad) == ("text", True, False)
    return grown * sign + index[:, None] / 9


def dirtied(h):
    h = h * 2
    Dirty.apply(h)
    return h


# Bound before any recording begins.
straight = Straight.apply
reverse = function(lambda ctx, x: x.view_as(x), lambda ctx, gradient: -gradient.clamp(-0.01, 0.01))
ignore_second = function(lambda ctx, x, y: x + y, lambda ctx, gradient: (gradient, None))
WHOLE = {
    "setup_context": lambda m, h: straight(h),
    "weights": lambda m, h: F.linear(h, straight(m.extra.weight, 8), reverse(m.extra.bias)),
    "products": lambda m, h: Linear.apply(h, m.extra.weight, m.extra.bias).relu_(),
    "frozen input": lambda m, h: h + Linear.apply(h.detach(), m.extra.weight, m.extra.bias),
    "no gradient": lambda m, h: ignore_second(h, m.extra(h)),
    "zeros": lambda m, h: several(h, True),
    "nones": lambda m, h: several(h, False),
    "dirty": lambda m, h: dirtied(h),
    "nested": lambda m, h: function(lambda ctx, x: straight(x), lambda ctx, gradient: reverse(gradient) * 2)(h),
    "numpy's numbers": lambda m, h: function(lambda ctx, x: x + 1, lambda ctx, g: g.sum() * g / np.sqrt(np.pi))(h),
    "the model": lambda m, h: function(
        lambda ctx, x: ctx.save_for_backward(x) or x + 1, lambda ctx, g: g @ m.extra.weight * ctx.saved_tensors[0]
    )(h),
    "unused": lambda m, h: (function(lambda ctx, x: x + 1, print)(h), h)[1],
    "checkpoint": lambda m, h: checkpoint(lambda h: straight(m.extra(reverse(h))).sin(), h, use_reentrant=False),
}


def agree(between, device, rows=(9, 9, 9), **options):
    steps = []

    def loss_fn(model, x, labels):
        hidden = between(model, model.layers[:3](x))
        assert hidden.requires_grad
        return F.cross_entropy(model.layers[3:](hidden), labels)

    def loop(make_step):
        model = nn.ModuleDict({"layers": mlp("cpu"), "extra": nn.Linear(13, 13)}).to(device)
        steps.append(make_step(loss_fn, model, torch.optim.SGD(model.parameters(), 0.2, 0.5, weight_decay=0.1)))
        return [steps[-1](*make_batch(device, count)).loss for count in rows], model.state_dict()

    assert_loops_agree(loop, **options)
    return steps[-1]


@pytest.mark.parametrize("kind", WHOLE)
def test_compiles_whole(kind, device):
    step = agree(WHOLE[kind], device, (9, 9, 6), fullgraph=True)
    assert step.check(*make_batch(device))


@pytest.mark.parametrize("kind", WHOLE)
def test_a_later_read_sends_it_to_pytorch(kind):
    agree(lambda m, h: (y := WHOLE[kind](m, h)) / y.abs().max().item(), "cpu")


@pytest.mark.parametrize("source", ["argument", "class", "set later"])
def test_an_annealed_factor_compiles_once_more(source, device):
    class Reverse(Function):
        factor = 0.0

        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * -(ctx.factor if source == "argument" else Reverse.factor), None

    def between(model, h):
        model.calls = getattr(model, "calls", 0) + 1
        Reverse.factor = model.calls / 3
        h = Reverse.apply(h, Reverse.factor)
        Reverse.factor += source == "set later"
        return h

    assert len(agree(between, device, [9] * 6, fullgraph=True)._loop.whole.plans.traces) == 2


def test_the_finalizers_of_garbage_are_no_part_of_a_backward():
    made, finalized, thresholds = [], [], gc.get_threshold()

    def litter(*_):
        """After each collection, so that the next one has a finalizer to run wherever it falls."""
        cycle = type("Cycle", (), {})()
        cycle.itself = cycle
        made.append(weakref.finalize(cycle, finalized.append, None))

    def backward(ctx, gradient):
        return gradient * len([[index] for index in range(500)])

    gc.callbacks.append(litter)
    gc.set_threshold(200, 1000, 1000)
    try:
        agree(lambda m, h: function(lambda ctx, x: x / 500, backward)(h), "cpu", fullgraph=True)
    finally:
        gc.callbacks.remove(litter)
        gc.set_threshold(*thresholds)
    gc.collect()
    assert len(finalized) == len(made) > 0


def test_a_backward_sees_the_gradient_of_the_windows_mean(device):
    def loop(make_step):
        model, batches = mlp(device), [make_batch(device) for _ in range(6)]
        step = make_step(lambda m, x, labels: F.cross_entropy(reverse(m(x)), labels) / 4, model, accumulate=3)
        assert not isinstance(step, ampc.Step) or step.check(*batches[0])
        return [step(*batch).loss for batch in batches], model.state_dict()

    assert_loops_agree(loop, fullgraph=True)


class Counter:
    count = 0

    def add(self):
        self.count += 1


def count_in(table):
    table["count"] += 1


def count_through_an_alias(model):
    table = model.table
    table["count"] += 1


EFFECTS = {
    "argument": lambda log, m, g: count_in(m.table) or log.append(g.sum().item() + m.table["count"]),
    "alias": lambda log, m, g: count_through_an_alias(m) or log.append(g.sum().item() + m.table["count"]),
    "item": lambda log, m, g: log.append(0) or log.append(g.sum().item()),
    "tensor": lambda log, m, g: log.append(g.sum()),
    "numpy": lambda log, m, g: log.append(float(g.numpy().sum())),
    "attribute": lambda log, m, g: m.counter.add() or log.append(g.sum().item() + m.counter.count),
    "logging": lambda log, m, g: logging.getLogger("funcs").warning("%s", g.shape),
    "unseen read": lambda log, m, g: log.append(float(torch.Tensor(g).sum())),
    "buffer": lambda log, m, g: m.total.add_(g.sum()),
    "noise": lambda log, m, g: torch.rand_like(g),
}


@pytest.mark.parametrize("kind", EFFECTS)
def test_a_backwards_effect_happens_once(kind, caplog):
    def make_loss(log):
        def loss_fn(model, x):
            def backward(ctx, gradient):
                EFFECTS[kind](log, model, gradient)
                return -gradient

            return model[3:](function(lambda ctx, x: x * 2, backward)(model[:3](x))).square().mean()

        return loss_fn

    def make_model():
        model = mlp("cpu")
        model.counter, model.table, model.total = Counter(), {"count": 0}, nn.Buffer(torch.zeros(()))
        return model

    def loop(make_step):
        caplog.clear()
        log, model = [], make_model()
        step = make_step(make_loss(log), model)
        return [step(torch.ones(4, 7)).loss for _ in range(3)], log, len(caplog.records), model.state_dict()

    assert_loops_agree(loop)
    with pytest.raises(ampc.Error, match=r"test_custom_functions.py:\d+: the backward of the custom .* Own"):
        sgd_step(make_loss([]), make_model(), fullgraph=True)(torch.ones(4, 7))


def count_in_a_result(state):
    state.get_table()["count"] += 1


def count_in_an_item(state):
    table = state.tables[0]
    table["count"] += 1


def count_in_a_loop(state):
    for table in state.tables:
        table["count"] += 1


def count_by_name(state):
    state.__dict__["count"] += 1


def count_in_an_array(state):
    counts = state.counts
    counts += 1


def count_in_a_long_list(state):
    state.long.append(0)
    count_in(state.long[0])


def count_in_bytes(state):
    state.bytes[0] += 1


def grow_through_an_alias(state):
    log = state.log
    log += [len(log)]
    log.append(len(log))


def delete_an_item(state):
    del state.queue[0]


def take_one(numbers):
    for number in numbers:
        return number
    return None


REVERSIBLE = {
    **{f.__name__: f for f in (count_in_a_result, count_in_an_item, count_in_a_loop, count_by_name, count_in_an_array)},
    **{f.__name__: f for f in (count_in_a_long_list, grow_through_an_alias, delete_an_item)},
    "argument": lambda state: count_in(state.tables[0]),
    "closure": lambda state: state.count_in_a_closure(),
    "default": lambda state: state.count_in_a_default(),
    "append": lambda state: state.get_log().append(1),
    "partial": lambda state: state.append_one(),
    "slot": lambda state: state.tables[0].__setitem__("count", state.tables[0]["count"] + 1),
    "ufunc": lambda state: np.add(state.counts, 1, out=state.counts),
    "defaultdict": lambda state: state.lists[len(state.lists)],
}
IRREVERSIBLE = {
    "generator": lambda state: state.log.append(take_one(state.generator)),
    "iterator": lambda state: state.log.append(next(iter(zip(state.iterator, [0], strict=False)))[0]),
    "bound iterator": lambda state: state.log.append(state.tick()),
    "numpy's generator": lambda state: state.log.append(np.random.rand()),
    "nonlocal": lambda state: state.log.append(state.count_in_a_variable()),
    "bytes": count_in_bytes,
}


def shared_state():
    table, log, count = {"count": 0}, [], 0

    def count_in_a_variable():
        nonlocal count
        return (count := count + 1)

    return SimpleNamespace(
        tables=[table],
        log=log,
        count=0,
        counts=np.zeros(2),
        long=[{"count": 0}] + [0] * 2000,
        queue=collections.deque(range(9)),
        lists=collections.defaultdict(list),
        bytes=array.array("b", [0]),
        generator=(n for n in range(99)),
        iterator=iter(range(99)),
        tick=itertools.count().__next__,
        get_table=lambda: table,
        get_log=lambda: log,
        append_one=functools.partial(log.append, 1),
        count_in_a_closure=lambda: count_in(table),
        count_in_a_default=lambda table=table: count_in(table),
        count_in_a_variable=count_in_a_variable,
    )


def agree_on_effects(effect, reads, make_optimizer=lambda weights: torch.optim.SGD(weights, 0.1), **options):
    """The effect is in a `backward` that may then read a value, and in one that has ended before that."""

    def loop(make_step):
        def backward(ctx, gradient):
            effect(state)
            return -gradient / gradient.abs().max().item() if ctx.reads else -gradient

        def forward(ctx, x, reads):
            ctx.reads = reads
            return x * 2

        own = function(forward, lambda ctx, gradient: (backward(ctx, gradient), None))
        model, state = nn.Linear(3, 3), shared_state()
        step = make_step(
            lambda m, x: own(own(m(x), reads), False).sin().mean(), model, make_optimizer(model.parameters())
        )
        losses = [step(torch.ones(4, 3)).loss for _ in range(2)]
        counts = state.count, state.counts, state.long[0], len(state.long), len(state.queue), len(state.lists)
        return losses, state.tables, state.log, counts, state.bytes[0], model.state_dict()

    assert_loops_agree(loop, **options)


@pytest.mark.parametrize("kind", REVERSIBLE | IRREVERSIBLE)
def test_an_effect_that_no_profiler_hears_of_happens_once(kind):
    agree_on_effects((REVERSIBLE | IRREVERSIBLE)[kind], reads=True)


def test_changes_to_containers_compile_whole():
    agree_on_effects(lambda state: [effect(state) for effect in REVERSIBLE.values()], reads=False, fullgraph=True)


def test_an_effect_happens_once_if_the_optimizer_needs_pieces():
    agree_on_effects(grow_through_an_alias, False, lambda weights: torch.optim.LBFGS(weights, 0.01, max_iter=2))


def through_numpy(x):
    y = torch.empty_like(x)
    y.numpy()[:] = x.detach().numpy() ** 2
    return y


FORWARDS = {
    "numpy": through_numpy,
    "read": lambda x: x / x.abs().max().item(),
    "builtin that needs memory": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach() * 2)),
    "unknown op": lambda x: x + torch.fft.rfft(x).abs().mean(),
    "float64": lambda x: x.double().sin(),
}


@pytest.mark.parametrize("kind", FORWARDS)
def test_a_forward_that_cannot_be_recorded_runs_once(kind):
    def forward(ctx, x):
        calls.append(ctx.save_for_backward(x))
        return FORWARDS[kind](x)

    calls, own = [], function(forward, lambda ctx, gradient: gradient * ctx.saved_tensors[0])
    agree(lambda m, h: own(h).float().relu_() + own(h).float() + h, "cpu")
    assert len(calls) == 2 * 2 * 3


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (function(lambda ctx, x: x + 1, lambda ctx, gradient: gradient[:2]), "invalid gradient"),
        (function(lambda ctx, x: x + 1, lambda ctx, gradient: (gradient, gradient)), "incorrect number"),
        (lambda h: straight(h := h + 1) + h.mul_(2), "inplace"),
    ],
)
def test_a_mistake_gets_pytorchs_error(between, message):
    with pytest.raises(RuntimeError, match=message):
        sgd_step(lambda model, x: between(model(x)).sum(), nn.Linear(3, 3))(torch.ones(4, 3))


def test_a_profiler_keeps_running():
    step = agree(WHOLE["setup_context"], "cpu", fullgraph=True)
    with cProfile.Profile() as profile:
        step(*make_batch("cpu"))
    assert "run_whole" in {getattr(entry.code, "co_name", None) for entry in profile.getstats()}


def test_small_gradients_survive_products_in_f16(device):
    def loss_fn(model, x):
        return Linear.apply(model[0](x), model[1].weight, model[1].bias).square().mean() * 1e-7

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
    options = {"dtype": torch.float16, "loss_scale": 2.0**30, "fullgraph": True}
    assert_as_fp32(loss_fn, model, [torch.randn(16, 8).to(device)], **options)
