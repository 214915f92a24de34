"""What the user changes between two calls of a step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import nn

import ampc
from support import assert_same_weights, classify, eager_step, make_batch, mlp, relative_error, sgd_step, spoiled


def assert_follows(step, loss_fn, model, batch, tolerance=1e-5):
    expected = loss_fn(model, *batch)
    torch.testing.assert_close(step(*batch).loss, expected, rtol=tolerance, atol=0)


def test_modules_outside_the_model(device):
    def loss_fn(model, x, labels):
        return nn.CrossEntropyLoss()(head(model(x)), labels)

    model, batch = mlp(device), make_batch(device)
    head = nn.Sequential(nn.Dropout(1.0), nn.Linear(5, 5)).to(device)
    step = sgd_step(loss_fn, model, opt_level="O0")
    for change in (head.train, head.eval, head.train, head.eval, lambda: head.append(nn.Tanh())):
        change()
        assert_follows(step, loss_fn, model, batch)
    assert len(step._loop.whole.plans.traces) == 3


def test_forward_hooks(device):
    model, batch = mlp(device), make_batch(device)
    step = sgd_step(classify, model, opt_level="O0")
    step(*batch)
    for register, hook in [
        (model[0].register_forward_hook, lambda _module, _args, y: y * 3),
        (model[0].register_forward_pre_hook, lambda _module, args: -args[0]),
        (nn.modules.module.register_module_forward_hook, lambda _module, _args, y: y * 2),
    ]:
        with register(hook):
            assert_follows(step, classify, model, batch)
        assert_follows(step, classify, model, batch)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
def test_hooks_that_come_and_go(device):
    def make_loop(make_step):
        model, batch = mlp(device), make_batch(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        step, seen = make_step(classify, model, optimizer), []
        for register, hook in (
            (model[0].weight.register_hook, lambda gradient: gradient.clamp(min=0)),
            (model[0].bias.register_post_accumulate_grad_hook, lambda bias: seen.append(bias.grad.clone())),
            (model[4].register_full_backward_hook, lambda _module, given, _found: (-given[0],)),
            (optimizer.register_step_pre_hook, lambda *_: seen.append(model[4].bias.grad.clone())),
        ):
            step(*batch)
            with register(hook):
                step(*batch)
        return seen, model.state_dict()

    assert_loops_agree(make_loop)


@pytest.mark.parametrize("view", [torch.t, lambda weight: weight[:5]])
def test_another_view_at_the_same_address(view, device):
    model, batch = nn.Linear(7, 7, bias=False).to(device), make_batch(device)
    step = sgd_step(classify, model, opt_level="O0")
    step(*batch)
    model.weight.data = view(model.weight.data)
    assert_follows(step, classify, model, batch)


def test_a_fused_eager_step(device):
    model, batch = mlp(device), make_batch(device)
    step = sgd_step(classify, model)
    step(*batch)
    eager_step(classify, model, torch.optim.Adam(model.parameters(), lr=0.3, fused=True), batch)
    assert_follows(step, classify, model, batch, tolerance=0.03)


def test_an_eager_step_after_a_skipped_first_one(device):
    model, batch = mlp(device), make_batch(device)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.SGD(m.parameters(), 0.1, 0.9, dampening=0.5) for m in (model, twin))
    step = ampc.compile_step(classify, model, optimizer, opt_level="O0")
    assert step(*spoiled(batch)).skipped
    eager_step(classify, model, optimizer, batch)
    step(*batch)
    for _ in range(2):
        eager_step(classify, twin, twin_optimizer, batch)
    assert_same_weights(model, twin)


@pytest.mark.parametrize("opt_level", ["O2", "O3"])
@pytest.mark.parametrize(
    "double",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: setattr(weight, "data", weight.data * 2),
        lambda weight: weight.data.copy_(torch.from_numpy(weight.detach().cpu().numpy() * 2)),
        lambda weight: weight.untyped_storage().copy_((weight.detach() * 2).untyped_storage()),
    ],
)
def test_a_write_to_a_weight_is_seen_however_it_is_made(double, opt_level, device):
    model, batch = mlp(device), make_batch(device)
    model[0].requires_grad_(False)
    step = sgd_step(classify, model, opt_level=opt_level)
    for weight in (model[0].weight, model[4].weight):
        step(*batch)
        double(weight)
        assert_follows(step, classify, model, batch, tolerance=0.01)


def test_weights_that_move_to_shared_memory():
    def make_loop(make_step):
        model, batch = mlp("cpu", norm=True), make_batch("cpu")
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        step = make_step(classify, model, optimizer)
        for share in (model.share_memory, lambda: optimizer.state[model[0].weight]["exp_avg"].share_memory_(), list):
            step(*batch)
            step(*batch)
            share()
        return model.state_dict()

    assert_loops_agree(make_loop)


def test_refresh_captures_afresh():
    step, batch = sgd_step(classify, mlp("cpu"), lr=0.0), make_batch("cpu")
    before = step(*batch).loss
    (first,) = step._loop.whole.plans.traces
    step.refresh()
    assert step(*batch).loss == before
    assert [trace is first for trace in step._loop.whole.plans.traces] == [False]


def test_buffers_written_within_a_window(device):
    def loss_fn(model, *batch):
        model.calls += 1
        return classify(model, *batch)

    def resume():
        saved = copy.deepcopy((step.state_dict(), model.state_dict()))
        step.load_state_dict(saved[0])
        model.load_state_dict(saved[1])

    model, batch = mlp(device), make_batch(device)
    model.register_buffer("calls", torch.zeros((), device=device))
    step = sgd_step(loss_fn, model, accumulate=2)
    for change, expected in [
        (lambda: model.calls.fill_(100), 101),
        (lambda: step.check(*batch), 103),
        (resume, 105),
        (lambda: setattr(model, "calls", torch.full_like(model.calls, 7)), 8),
        (lambda: (model.calls.fill_(20), resume()), 21),
        (lambda: (model.calls.fill_(30), step.check(*batch)), 31),
    ]:
        step(*batch)
        change()
        step(*batch)
        assert model.calls == expected


@pytest.mark.parametrize("change", [{"betas": (0.9, 1 - 1e-8)}, {"betas": (-0.1, 0.9)}, {"lr": 1e39}])
def test_numbers_must_be_valid_in_float32(change):
    model, batch = mlp("cpu"), make_batch("cpu")
    optimizer = torch.optim.Adam(model.parameters())
    step = ampc.compile_step(classify, model, optimizer)
    step(*batch)
    optimizer.param_groups[0].update(change)
    with pytest.raises(ampc.Error, match="when rounded to float32"):
        step(*batch)


def test_replaced_parameters_are_named():
    model, batch = mlp("cpu"), make_batch("cpu")
    step = sgd_step(classify, model)
    step(*batch)
    model.load_state_dict(mlp("cpu").state_dict(), assign=True)
    with pytest.raises(ampc.Error, match=r"the model holds none of them.*assign=True"):
        step(*batch)


def test_each_step_has_its_own_masks():
    def masks():
        torch.manual_seed(1)
        model = nn.Linear(1, 1)
        steps = [sgd_step(lambda m: (m.bias.sum(), F.dropout(torch.ones(64))), model) for _ in range(2)]
        return [step().extras.tolist() for step in steps]

    first, second = masks()
    assert first != second
    assert masks() == [first, second]


@pytest.mark.parametrize(("opt_level", "tolerance"), [("O0", 1e-4), ("O2", 0.03)])
def test_two_steps_share_weights_as_in_a_gan(opt_level, tolerance, device):
    def critic_loss(nets, noise, real):
        return F.softplus(nets.critic(nets.maker(noise).detach())).mean() + F.softplus(-nets.critic(real)).mean()

    def maker_loss(nets, noise, real):
        return F.softplus(-nets.critic(nets.maker(noise))).mean()

    nets = nn.ModuleDict({"maker": nn.Linear(4, 7), "critic": mlp("cpu")}).to(device)
    twin, start = copy.deepcopy(nets), copy.deepcopy(nets.state_dict())
    roles = {"critic": critic_loss, "maker": maker_loss}
    steps = {
        name: ampc.compile_step(loss_fn, nets, torch.optim.SGD(nets[name].parameters(), lr=0.5), opt_level=opt_level)
        for name, loss_fn in roles.items()
    }
    for _ in range(5):
        batch = torch.randn(16, 4).to(device), torch.randn(16, 7).to(device) + 2
        for name, loss_fn in roles.items():
            steps[name](*batch)
            eager_step(loss_fn, twin, torch.optim.SGD(twin[name].parameters(), lr=0.5), batch)
    found, expected = ({name: x - start[name] for name, x in each.state_dict().items()} for each in (nets, twin))
    assert relative_error(found, expected) < tolerance


def test_freezing_and_thawing_are_followed(device):
    model = mlp(device)
    twin, step = copy.deepcopy(model), sgd_step(classify, model, opt_level="O0")
    for is_trained in (True, False, False, True):
        batch = make_batch(device)
        for each in (model, twin):
            each[0].requires_grad_(is_trained)
        step(*batch)
        eager_step(classify, twin, torch.optim.SGD(twin.parameters(), lr=0.1), batch)
    assert_same_weights(model, twin)
