"""The user's Python runs in every call, and the step still compiles whole."""

import contextlib
import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import nn
from torch.distributions import Normal

import ampc
from support import classify, make_batch, mlp, sgd_step


def batch_on(device, rows=9):
    return [x.to(device) for x in make_batch("cpu", rows)]


def traces_of(step):
    return len(step._loop.whole.plans.traces)


def is_real(tensor):
    return type(tensor) is torch.Tensor and tensor.cpu().numpy() is not None


# Each is given the model's output, the labels and a number between 0 and 1.
USES_OF_A_NUMBER = {
    "factor": lambda y, labels, a: a * y.square().mean(),
    "blend": lambda y, labels, a: ((1 - a) * y + a * y.flip(0)).square().mean(),
    "alpha": lambda y, labels, a: torch.add(y, y.sin(), alpha=a).square().mean(),
    "temperature": lambda y, labels, a: F.cross_entropy(y / (a + 0.5), labels),
    "smoothing": lambda y, labels, a: F.cross_entropy(y, labels, label_smoothing=a),
    "bound": lambda y, labels, a: y.clamp(max=a).sum(),
    "threshold": lambda y, labels, a: torch.where(y > a, y, a).sum(),
    "exponent": lambda y, labels, a: y.sigmoid().pow(1 + a).mean(),
    "slope": lambda y, labels, a: F.leaky_relu(y, a).mean(),
    "fill": lambda y, labels, a: F.mse_loss(y, torch.full_like(y, a)),
    "tensor": lambda y, labels, a: (y * torch.tensor(a, device=y.device)).square().mean(),
    "list": lambda y, labels, a: (y[:, :2] * y.new_tensor([a, 1 - a])).square().mean(),
    "integer": lambda y, labels, a: (y * (labels + int(100 * a))[:, None]).mean() / 100,
}


@pytest.mark.parametrize("use", USES_OF_A_NUMBER)
def test_a_number_that_changes_costs_one_more_trace(use, device):
    steps = []

    def make_loop(make_step):
        model, knobs = mlp(device), SimpleNamespace()
        steps.append(make_step(lambda m, x, labels: USES_OF_A_NUMBER[use](m(x), labels, knobs.number), model))
        losses = []
        for knobs.number in (0.1, 0.3, 0.35, 0.5, 0.7, 0.8, 0.9):
            losses.append(steps[-1](*batch_on(device)).loss)
        return losses, model.state_dict()

    assert_loops_agree(make_loop)
    assert traces_of(steps[-1]) <= 2


def test_a_scheduled_dropout_rate(device):
    model = nn.Sequential(nn.Linear(7, 400), nn.Dropout()).to(device)
    step = sgd_step(lambda m, x: ((y := m(x)).square().mean(), (y == 0).float().mean()), model)
    for model[1].p in (0.1, 0.3, 0.5, 0.7, 0.9):
        assert float(step(torch.randn(50, 7).to(device)).extras) == pytest.approx(model[1].p, abs=0.02)
    assert traces_of(step) == 2


def by_numpy_mask(model, x, labels):
    hidden = torch.from_numpy(np.random.rand(*x.shape) < 0.3).to(x.device)
    return classify(model, x.masked_fill(hidden, 0), labels)


def by_mixup(model, x, labels):
    share, order = np.random.beta(0.4, 0.4), np.random.permutation(len(x))
    y = model(share * x + (1 - share) * x[order])
    return share * F.cross_entropy(y, labels) + (1 - share) * F.cross_entropy(y, labels[order])


def by_own_generator(model, x, labels):
    return classify(model, x + torch.randn(x.shape, generator=model.generator).to(x.device), labels)


def by_seeding(model, x, labels):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(random.randrange(3))
        noise = torch.randn(x.shape)
    return classify(model, x + noise.to(x.device), labels)


def by_counter(model, x, labels):
    model.calls += 1
    return classify(model, x, labels) * min(1.0, model.calls / 4)


def by_coin(model, x, labels):
    return classify(model, x.flip(1) if random.random() < 0.5 else x, labels)


def by_freezing(model, x, labels):
    fit = classify(model, x, labels)
    model[4].requires_grad_(False)
    gain = model(x).square().mean()
    model[4].requires_grad_(True)
    return fit + gain


def by_carrying(model, x, labels):
    y = model(x)
    model.carry = y.detach().mean(0) if model.carry is None else model.carry.lerp(y.detach().mean(0), 0.3)
    return F.cross_entropy(y - model.carry, labels)


def by_a_growing_cache(model, x, labels):
    model.history.append(model(x).detach()[0])
    return classify(model, x, labels) + (model(x) * model.history[0]).mean()


def by_reading_the_batch(model, x, labels):
    return classify(model, x, labels) / int((labels > 1).sum().clamp(min=1)) if (labels >= 0).all() else None


def by_float64(model, x, labels):
    times = 1.7e9 + x.double()
    return classify(model, (times - times.mean()).float(), labels)


def by_a_reused_array(model, x, labels):
    array = np.ones(7, np.float32)
    first = x * torch.from_numpy(array).to(x.device)
    array[:] = np.random.rand(7)
    return classify(model, first + torch.from_numpy(array).to(x.device), labels)


@pytest.mark.parametrize(
    "loss_fn",
    [
        *(by_numpy_mask, by_mixup, by_own_generator, by_seeding, by_counter, by_coin, by_freezing, by_carrying),
        *(by_a_growing_cache, by_reading_the_batch, by_float64, by_a_reused_array),
    ],
)
def test_python_does_as_in_eager(loss_fn, device):
    def make_loop(make_step):
        model = mlp(device)
        model.calls, model.carry, model.history, model.generator = 0, None, [], torch.Generator().manual_seed(5)
        step = make_step(loss_fn, model)
        losses = [step(*batch_on(device, rows)).loss for rows in (9, 9, 9, 6, 9, 4, 9)]
        return losses, model.state_dict(), model.calls, model.carry, model.history, random.random(), np.random.rand()

    assert_loops_agree(make_loop)


def test_names_that_are_bound_anew(device):
    def make_loop(make_step):
        def loss_fn(model, x, labels):
            with torch.no_grad():
                goal = target(x)
            return F.mse_loss(model(x), goal + 1) + F.cross_entropy(model(x), labels, weights)

        model = mlp(device)
        step = make_step(loss_fn, model)
        for _ in range(4):
            target, weights = copy.deepcopy(model), torch.rand(5).to(device)
            step(*batch_on(device))
        return model.state_dict(), [parameter.grad for parameter in target.parameters()]

    assert_loops_agree(make_loop)


def test_a_teacher_that_is_averaged_through_data(device):
    def make_loop(make_step):
        student = mlp(device)
        teacher = copy.deepcopy(student).requires_grad_(False)
        both, optimizer = nn.ModuleList([student, teacher]), torch.optim.SGD(student.parameters(), 0.3)
        step = make_step(lambda m, x: F.mse_loss(m[0](x), 1 + m[1](x)), both, optimizer)
        for _ in range(8):
            step(batch_on(device)[0])
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.5)
        return both.state_dict()

    assert_loops_agree(make_loop, tolerance=0.04, opt_level="O2")


def test_what_a_hook_keeps_is_real_and_shares_memory_as_in_eager(device):
    def make_loop(make_step):
        model, kept = mlp(device), []
        model[2].register_forward_hook(lambda _module, _args, y: kept.extend([y, y[1], y.detach().t()]))
        step = make_step(classify, model)
        for _ in range(3):
            step(*batch_on(device))
        kept[0].data.zero_()
        assert all(is_real(tensor.detach()) for tensor in kept)
        return [tensor.detach() for tensor in kept]

    assert_loops_agree(make_loop)


def test_no_placeholder_outlives_an_error(device):
    def loss_fn(model, x):
        model.latest = model(x).detach()
        raise KeyError("the user's own")

    model, x = mlp(device, norm=True), batch_on(device)[0]
    before, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(model)(x).detach()
    with pytest.raises(KeyError, match="the user's own"):
        sgd_step(loss_fn, model)(x)
    assert is_real(model.latest)
    torch.testing.assert_close((model.latest, model.state_dict()), (expected, before))


def test_extras_and_batches_may_hold_any_object(device):
    def loss_fn(model, batch):
        y = model(batch.x)
        return y.square().mean(), {"box": SimpleNamespace(y=y.detach()), "bias": model[4].bias, "tags": batch.tags}

    model, x = mlp(device), batch_on(device)[0]
    y, bias = model(x).detach(), model[4].bias.detach().clone()
    extras = sgd_step(loss_fn, model, opt_level="O0")(SimpleNamespace(x=x, tags={"a"})).extras
    torch.testing.assert_close((extras["box"].y, extras["bias"]), (y, bias))
    assert extras["tags"] == {"a"}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("is_in_model", [False, True])
def test_a_parameter_of_another_optimizer_gets_its_gradient(is_in_model, accumulate, device):
    def make_loop(make_step):
        model, centre = mlp(device), nn.Parameter(torch.ones(5, device=device))
        optimizer, other = torch.optim.SGD(model.parameters(), 0.1), torch.optim.SGD([centre], 0.5)
        if is_in_model:
            model.centre = centre
        step = make_step(lambda m, x: (m(x) - centre).square().mean(), model, optimizer, accumulate=accumulate)
        for _ in range(3):
            other.zero_grad()
            for _ in range(accumulate):
                x = batch_on(device)[0].requires_grad_()
                step(x)
            other.step()
        return centre, x.grad, model.state_dict()

    assert_loops_agree(make_loop)


def test_an_overflow_reaches_no_other_optimizer_and_no_kept_tensor(device):
    def loss_fn(model, x):
        y = model(x) @ projection
        model.carry = y.detach().mean(0)
        return y.mean()

    model, x = nn.Linear(7, 7).to(device), torch.full((4, 7), 300.0, device=device)
    projection = nn.Parameter(torch.full((7, 3), 1e5, device=device))
    expected = (model(x) @ projection).detach().mean(0)
    step = sgd_step(loss_fn, model, dtype=torch.float16)
    with pytest.warns(ampc.OverflowWarning):
        assert (step(x).skipped, step.overflows[0].cause) == (True, ampc.Cause.FORWARD)
    assert projection.grad is None
    torch.testing.assert_close(model.carry, expected)


def test_an_assert_on_a_tensor_is_compiled(device):
    # pytest would rewrite an assert in this file.
    source = "def loss_fn(model, x):\n y = model(x)\n assert not y.isnan().any(), 'NaN'\n return y.square().mean()"
    scope = {}
    exec(compile(source, "losses.py", "exec"), scope)
    model, x = mlp(device), batch_on(device)[0]
    step = sgd_step(scope["loss_fn"], model, fullgraph=True)
    assert not step(x).skipped
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(AssertionError, match=r"losses.py:3.*an assert on a tensor failed"):
        _ = step(x * torch.nan), step.state_dict()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_transformer_with_a_mask_compiles_whole(is_causal, device):
    def make_loop(make_step):
        model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True).to(device)
        mask = nn.Transformer.generate_square_subsequent_mask(5) if is_causal else torch.randn(5, 5)
        step = make_step(lambda m, x, mask: m(x, x, tgt_mask=mask)[..., 0].square().mean(), model, fullgraph=True)
        return [step(torch.randn(2, 5, 8).to(device), mask.to(device)).loss for _ in range(3)], model.state_dict()

    assert_loops_agree(make_loop, tolerance=1e-3)


def test_check_puts_back_what_python_changed():
    def loss_fn(model, x, labels):
        x.mul_(2)
        return by_counter(model, x, labels) + by_carrying(model, x, labels) + by_mixup(model, x, labels)

    model, batch = mlp("cpu"), make_batch("cpu")
    model.calls, model.carry = 0, None
    step, before = sgd_step(loss_fn, model, opt_level="O0"), batch[0].clone()
    np.random.seed(3)
    assert step.check(*batch)
    assert (model.calls, model.carry, np.random.rand()) == (0, None, np.random.RandomState(3).rand())
    assert torch.equal(batch[0], before)


def test_threads_take_turns():
    step = sgd_step(classify, mlp("cpu"), lr=0.0)
    batches = [make_batch("cpu", rows) for rows in (9, 300)]
    expected, found = [[float(step(*batch).loss)] * 50 for batch in batches * 2][2:], [[], []]
    threads = [
        threading.Thread(target=lambda batch=batch, own=own: own.extend(float(step(*batch).loss) for _ in range(50)))
        for batch, own in zip(batches, found, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == expected


def test_lazy_modules(device):
    def loop(make_step):
        layers = nn.LazyConv1d(4, 3, bias=False), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2)
        model = nn.Sequential(*layers).to(device)
        step = make_step(lambda m, x: m(x).square().mean(), model)
        return [step(torch.randn(5, 2, 6).to(device)).loss for _ in range(3)], model.state_dict()

    assert_loops_agree(loop)


@pytest.mark.parametrize("cuts", [False, True])
def test_an_empty_tensor_that_python_keeps(cuts, device):
    def loop(make_step):
        kept = []

        def loss_fn(model, x, labels):
            loss = classify(model, x, labels)
            kept.append(x.new_zeros(0, 4))
            return loss * (2 if cuts and loss > 0 else 1)

        step = make_step(loss_fn, mlp(device))
        return [step(*batch_on(device)).loss for _ in range(3)], torch.cat(kept) + 1

    with pytest.warns(ampc.FallbackWarning) if cuts else contextlib.nullcontext():
        assert_loops_agree(loop)


def test_a_parameter_that_the_loss_adds_to_the_optimizer(device):
    def loop(make_step):
        model, gains = mlp(device), [torch.full((), 2.0, device=device, requires_grad=True) for _ in range(2)]
        optimizer, used = torch.optim.SGD(model.parameters(), 0.1), []

        def loss_fn(model, x, labels):
            if gains:
                used.append(gains.pop())
                optimizer.add_param_group({"params": used[-1:]})
            optimizer.param_groups[0]["weight_decay"] = 0.5 * (len(used) > 1)
            return classify(model, x, labels) * sum(used)

        step = make_step(loss_fn, model, optimizer)
        return [step(*batch_on(device)).loss for _ in range(3)], used, model.state_dict()

    assert_loops_agree(loop)


@pytest.mark.parametrize("make", [torch.zeros_like, lambda x, **options: x.new_ones(x.shape, **options)])
def test_a_leaf_made_from_a_template_gets_its_gradient(make, device):
    def loop(make_step):
        offsets = []

        def loss_fn(model, x, labels):
            offsets.append(make(x, requires_grad=True))
            return classify(model, x + offsets[-1], labels)

        step = make_step(loss_fn, mlp(device))
        return [step(*batch_on(device)).loss for _ in range(3)], [offset.grad for offset in offsets]

    assert_loops_agree(loop)


def test_writes_before_an_error_stay_except_in_the_model(device):
    model, seen = nn.Sequential(nn.Linear(7, 4), nn.BatchNorm1d(4)).to(device), torch.zeros((), device=device)

    def loss_fn(model, x, _):
        seen.add_(len(model(x)))
        raise KeyError

    step = sgd_step(loss_fn, model)
    for _ in range(2):
        with pytest.raises(KeyError):
            step(*batch_on(device))
    assert seen == 18
    assert model[1].num_batches_tracked == 0


def test_a_distributions_check_raises_its_own_type(device):
    step = sgd_step(lambda model, x, _: Normal(0, model(x), validate_args=True).entropy().mean(), mlp(device))
    with pytest.raises(ValueError, match="outside its valid range"):
        step(*batch_on(device)), step.state_dict()


def test_cpp_gets_no_null_pointer():
    step = sgd_step(lambda model, x, _: torch.utils.dlpack.to_dlpack(model(x).detach()), mlp("cpu"))
    with pytest.raises(RuntimeError, match="needs the memory of a tensor of the step"):
        step(*batch_on("cpu"))


def test_another_thread_reads_an_activation():
    def loop(make_step):
        read = []

        def loss_fn(model, x, _):
            y = model(x)
            with ThreadPoolExecutor(1) as pool:
                read.append(pool.submit(lambda z: (z.tolist(), z.numpy()), y.detach()).result())
            return y.square().mean()

        step = make_step(loss_fn, mlp("cpu"), fullgraph=True)
        return [step(*batch_on("cpu")).loss for _ in range(2)], read

    assert_loops_agree(loop)


def test_a_branch_on_a_constant_follows_its_numbers(device):
    def loop(make_step):
        def loss_fn(model, x, labels, limit):
            return classify(model, x, labels) * (2 if (torch.arange(len(x), device=device) < limit).all() else 1)

        step = make_step(loss_fn, mlp(device))
        return [step(*batch_on(device, rows), limit).loss for rows, limit in [(5, 6), (5, 6), (7, 6), (7, 7), (7, 3)]]

    assert_loops_agree(loop)
