"""What cannot be compiled whole runs in pieces, with the same scale, clipping, accumulation and transaction."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ampc
from support import assert_identical, classify, make_batch, mlp, sgd_step, spoiled, through_a_file, training_state

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
SCRIPT = torch.jit.CompilationUnit("def swish(x):\n  return x * torch.sigmoid(x)\n")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x

    @staticmethod
    def backward(ctx, gradient):
        # The read keeps this out of the program.
        return (-ctx.gain * gradient).clamp(-0.01, 0.01) * (gradient.sum().item() != 1e9), None


def penalized(hidden):
    (slope,) = torch.autograd.grad(hidden.atan().sum(), hidden, create_graph=True)
    return hidden + slope


def hooked(hidden):
    hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return hidden


def halted(hidden):
    while hidden.abs().max() > 0.3:
        hidden = hidden * 0.6
    return hidden


def compressed(hidden):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().round(), lambda saved: saved):
        return hidden.sin()


def counted(hidden):
    with FlopCounterMode(display=False) as counter:
        mixed = hidden @ hidden.T @ hidden
    return mixed * 100 / counter.get_total_flops()


def penalized_after_a_read(hidden):
    scores = hidden.tanh() @ hidden.T
    scores.sum().item()
    (slope,) = torch.autograd.grad(scores.sum(), hidden, create_graph=True)
    return hidden + slope / 10 + scores.mean()


def differentiated_in_place(hidden):
    total = hidden.sin().sum()
    total.item()
    total.backward(inputs=[hidden], retain_graph=True)
    return hidden * hidden.grad.clone()


def hooked_at_its_node(hidden):
    bent = hidden.sin()
    bent.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
    return bent + hidden


def seeded(hidden):
    torch.default_generator.manual_seed(5)
    return hidden + torch.rand(hidden.shape, device="cpu").to(hidden.device)


# Each stands between the two layers of the model.
BREAKS = {
    "branch": lambda h: h.sin() if h.sum() > 0 else h.cos(),
    "loop": halted,
    "item": lambda h: h / h.abs().max().item(),
    "numpy": lambda h: h - torch.from_numpy(h.detach().cpu().numpy().mean(0)).to(h.device),
    "mask": lambda h: h + h[h > 0].mean(),
    "routing": lambda h: h.index_add(0, rows := (h[:, 0] > 0).nonzero()[:, 0], h[rows].square()),
    "unknown op": lambda h: h + torch.fft.rfft(h).abs().mean(),
    "float64": lambda h: h.double().softmax(-1).float(),
    "function": lambda h: Reverse.apply(h, 0.5),
    "script": SCRIPT.swish,
    "inner gradient": penalized,
    "hook": hooked,
    "saved tensors": compressed,
    "dispatch mode": counted,
    "penalty after a read": penalized_after_a_read,
    "backward to an activation": differentiated_in_place,
    "hook on a node": hooked_at_its_node,
    "seed on the generator": seeded,
    "cond": lambda h: torch.cond(h.sum() > 0, lambda x: x.sin() * h, torch.cos, (h + 1,)),
    "pickle": lambda h: h * pickle.loads(pickle.dumps(h.detach())),
    "resized result": lambda h: h * torch.add(h.detach(), 1, out=h.new_empty(0)),
    "vmap": torch.vmap(lambda row: row * row.sum()),
    "checkpoint": lambda h: checkpoint(lambda x: x / x.abs().max().item(), h, use_reentrant=True),
}


def broken(between):
    return lambda model, x, labels: F.cross_entropy(model[3:](between(model[:3](x))), labels)


def batches_on(device, count):
    return [[x.to(device) for x in make_batch("cpu")] for _ in range(count)]


@pytest.mark.parametrize("kind", BREAKS)
def test_pieces_train_as_eager_does(kind, device):
    def make_loop(make_step):
        model = mlp(device, norm=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        step = make_step(broken(BREAKS[kind]), model, optimizer, accumulate=2, max_grad_norm=0.2, scheduler=scheduler)
        losses = [step(*batch).loss for batch in batches_on(device, 7)]
        step.flush()
        return losses, model.state_dict(), scheduler.last_epoch

    assert_loops_agree(make_loop)


@pytest.mark.parametrize("kind", ["item", "function", "hook", "inner gradient"])
def test_the_users_code_sees_unscaled_gradients_in_f16(kind, device):
    def make_loop(make_step):
        model = mlp(device)
        start, step = copy.deepcopy(model.state_dict()), make_step(broken(BREAKS[kind]), model)
        for batch in batches_on(device, 3):
            step(*batch)
        return {name: 10 * (x - start[name]) for name, x in model.state_dict().items()}

    assert_loops_agree(make_loop, 0.02, "O2", dtype=torch.float16, loss_scale=1024)


def test_a_gradient_penalty(device):
    def loss_fn(critic, real, fake):
        between = real.lerp(fake, 0.3).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return critic(fake).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()

    def make_loop(make_step):
        model = mlp(device)
        step = make_step(loss_fn, model)
        return [step(*torch.randn(2, 9, 7).to(device)).loss for _ in range(3)], model.state_dict()

    assert_loops_agree(make_loop)


def test_a_gradient_goes_on_through_the_batch(device):
    def make_loop(make_step):
        encoder, model = nn.Linear(7, 7).to(device), mlp(device)
        step = make_step(classify, model)
        for x, labels in batches_on(device, 2):
            step(encoder(x), labels)
        return encoder.weight.grad, model.state_dict()

    assert_loops_agree(make_loop)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_layer_drop_takes_a_bounded_number_of_programs(accumulate, device):
    def loss_fn(layers, x):
        for layer in layers:
            x = x if layer is not layers[0] and random.random() < 0.4 else x + layer(x).tanh()
        return x.square().mean()

    steps = []

    def make_loop(make_step):
        model = nn.ModuleList(nn.Linear(4, 4) for _ in range(8)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.003, weight_decay=1.0)
        steps.append(make_step(loss_fn, model, optimizer, accumulate=accumulate))
        return [steps[-1](torch.randn(5, 4).to(device)).loss for _ in range(24)], model.state_dict()

    assert_loops_agree(make_loop, 1e-3)
    assert len(steps[-1]._loop.whole.plans.traces) <= 13
    assert steps[-1].explain(quiet=True).compiled_share == 1


def test_one_warning_gives_the_line_and_the_share(device):
    def loss_fn(model, x):
        return (model(x).double() @ table).square().mean()

    table = torch.randn(6, 12, dtype=torch.float64).to(device)
    step, line = sgd_step(loss_fn, nn.Linear(4, 6).to(device)), loss_fn.__code__.co_firstlineno + 1
    with pytest.warns(ampc.FallbackWarning, match=rf"test_pieces.py:{line}: .*float64.* 25% of its matrix") as caught:
        assert not any(step(torch.randn(5, 4).to(device)).skipped for _ in range(3))
    assert len(caught) == 1
    assert step.explain(quiet=True).compiled_share == 0.25
    assert "func.func @forward" in step.ir()


class Clipping(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.clamp_(-0.2, 0.2)


def patched(parameters):
    optimizer = torch.optim.Adam(parameters, 0.01)
    plain = optimizer.step
    optimizer.step = lambda: (plain(), plain())
    return optimizer


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.Adagrad(parameters, 0.1),
        lambda parameters: torch.optim.NAdam(parameters, 0.01),
        lambda parameters: torch.optim.LBFGS(parameters, 0.5, max_iter=3),
        lambda parameters: Clipping(parameters, 0.1),
        patched,
    ],
)
def test_any_optimizer(make, device):
    def make_loop(make_step):
        model = mlp(device)
        step = make_step(classify, model, make(model.parameters()))
        return [step(*batch).loss for batch in batches_on(device, 1) * 3], model.state_dict()

    assert_loops_agree(make_loop, 1e-3)


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.SGD])
def test_sparse_gradients(kind, device):
    def make_loop(make_step):
        model = nn.Embedding(20, 4, sparse=True).to(device)
        step = make_step(lambda m, ids: m(ids).square().mean(), model, kind(model.parameters(), 0.1), accumulate=2)
        return [step(torch.randint(20, (6,)).to(device)).loss for _ in range(6)], model.state_dict()

    assert_loops_agree(make_loop)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_batch_changes_nothing_and_is_named(accumulate, device):
    model, batch = mlp(device, norm=True), make_batch(device)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    options = {"dtype": torch.float16, "loss_scale": ampc.LossScale(init=8), "scheduler": scheduler}
    step = ampc.compile_step(broken(BREAKS["function"]), model, optimizer, accumulate=accumulate, **options)
    for _ in range(accumulate):
        step(*batch)
    before = training_state(model, optimizer)
    results = [step(*each) for each in [batch, spoiled(batch)][-accumulate:]]
    assert (results[-1].skipped, scheduler.last_epoch, step(*batch).scale) == (True, 1, 8)
    assert [event.cause for event in step.overflows] == [ampc.Cause.FP32]
    if accumulate == 2:
        step(*spoiled(batch))
        assert_identical(training_state(model, optimizer), before)


def test_the_scale_follows_the_rule_of_a_whole_step(device):
    def scales(between):
        torch.manual_seed(0)
        rule = ampc.LossScale(init=2.0**22, growth_interval=2)
        step = sgd_step(broken(between), mlp(device), lr=0.0, dtype=torch.float16, loss_scale=rule)
        batch = make_batch(device)
        return [(result.scale, result.skipped) for result in (step(*batch) for _ in range(12))]

    found = scales(lambda h: h if h.abs().max() < 2 else None)
    assert found == scales(lambda h: h)
    assert {skipped for _, skipped in found[-6:]} == {False, True}


def test_an_overflow_is_repaired(device):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device), torch.full((3, 4), 1e6, device=device)
    step = sgd_step(lambda m, x: m[1](m[0](x) / m[0](x).abs().max().item()).mean(), model, 0.0, dtype=torch.float16)
    expected = model[1](model[0](x) / model[0](x).abs().max()).mean()
    with pytest.warns(ampc.OverflowWarning, match="widened"):
        torch.testing.assert_close(step(x).loss, expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", ["branch", "function"])
def test_check_and_resume(kind, device):
    def start():
        torch.manual_seed(1)
        model = mlp(device, dropout=0.3, norm=True)
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, ampc.compile_step(broken(BREAKS[kind]), model, optimizer, accumulate=2, opt_level="O0")

    batches, first, second = batches_on(device, 6), start(), start()
    for batch in batches[:3]:
        first[2](*batch)
    assert first[2].check(*batches[0])
    for part, saved in zip(second, through_a_file([part.state_dict() for part in first]), strict=True):
        part.load_state_dict(saved)
    for batch in batches[3:]:
        assert first[2](*batch).loss == second[2](*batch).loss
    assert_identical(training_state(*first[:2]), training_state(*second[:2]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "max_grad_norm": 0.5}])
def test_a_parameter_of_another_type(dtype, options, device):
    def loop(make_step):
        model = nn.Linear(6, 4)
        model.gain = nn.Parameter(torch.randn(4, dtype=dtype))
        optimizer = torch.optim.Adam(model.to(device).parameters(), 0.01)
        step = make_step(lambda m, x: (m(x) * m.gain - 1).abs().mean(), model, optimizer, **options)
        return [step(torch.randn(5, 6).to(device)).loss for _ in range(4)], model.state_dict()

    with pytest.warns(ampc.FallbackWarning):
        assert_loops_agree(loop)


def test_a_parameter_made_from_an_activation(device):
    def loop(make_step):
        model = nn.Linear(6, 4).to(device)
        optimizer, norms = torch.optim.SGD(model.parameters(), 0.1), []

        def loss_fn(model, x):
            y = model(x)
            if not hasattr(model, "centre"):
                model.centre = nn.Parameter(y.detach().mean(0) + 1)
                optimizer.add_param_group({"params": [model.centre]})
                model.bias.register_post_accumulate_grad_hook(lambda bias: norms.append(bias.grad.norm()))
            return (y - model.centre).square().mean()

        step = make_step(loss_fn, model, optimizer)
        losses = [step(torch.randn(5, 6).to(device)).loss for _ in range(3)]
        assert type(model.centre) is nn.Parameter
        return losses, norms, model.state_dict()

    assert_loops_agree(loop)


def test_a_buffer_that_is_resized(device):
    def loop(make_step):
        model = nn.Linear(6, 4)
        model.latest = nn.Buffer(torch.zeros(0))

        def loss_fn(model, x):
            y, before = model(x), model.latest.sum()
            model.latest.resize_(y.shape).copy_(y.detach())
            return (y - before).square().mean()

        step = make_step(loss_fn, model.to(device))
        return [step(torch.randn(rows, 6).to(device)).loss for rows in (3, 3, 5, 2)], model.state_dict()

    assert_loops_agree(loop)


@pytest.mark.parametrize("write", [lambda x: x.detach().clamp_(-0.1, 0.1), lambda x: setattr(x, "data", x.data.sign())])
def test_a_parameter_that_is_written_after_its_use(write, device):
    def loop(make_step):
        def loss_fn(model, x):
            y = model(x)
            write(model[0].bias)
            return y.square().mean()

        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)
        step = make_step(loss_fn, model)
        return [step(torch.randn(5, 6).to(device)).loss for _ in range(3)], model.state_dict()

    assert_loops_agree(loop, 0.03, opt_level="O2")


@pytest.mark.parametrize(
    "use", [lambda layer, h: checkpoint(layer, h, use_reentrant=True), lambda _, h: torch.linalg.svdvals(h.bfloat16())]
)
def test_code_that_relies_on_autocast(use):
    def loop(make_step):
        def loss_fn(model, x):
            hidden = model[0](x)
            with torch.autocast("cpu", torch.bfloat16):
                return use(model[1], hidden).float().square().mean()

        model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4).bfloat16().requires_grad_(False))
        step = make_step(loss_fn, model)
        return [step(torch.randn(5, 6)).loss for _ in range(3)], model.state_dict()

    assert_loops_agree(loop, 0.03)


def test_a_growing_list_stops_growing_the_tree():
    sizes = []

    def loop(make_step):
        means = []

        def loss_fn(model, x):
            y = model(x)
            means.append(y.detach().mean(0))
            return (y - torch.stack(means).mean(0)).square().mean()

        step, losses = make_step(loss_fn, nn.Linear(6, 4)), []
        for _ in range(40):
            losses.append(step(torch.randn(5, 6)).loss)
            sizes.append(step._loop.tree.size if isinstance(step, ampc.Step) else None)
        return losses

    assert_loops_agree(loop)
    assert sizes[-1] == sizes[-5]
