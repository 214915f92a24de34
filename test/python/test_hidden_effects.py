"""What a step must follow although no op of the loss shows it: NumPy, `.data`, handlers, and PyTorch's fast paths."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import nn

import ampc

in_pieces = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")


def network(device="cpu"):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    model.register_buffer("bank", torch.ones(4, 4))
    return model.to(device)


def train(step, model, device="cpu"):
    return [step(torch.randn(5, 6).to(device)).loss for _ in range(4)], model.state_dict()


@pytest.mark.parametrize("made_by", ["numpy", "from_numpy"])
def test_an_array_shares_a_buffer_at_every_line(made_by):
    def loop(make_step):
        model, seen = network(), []
        array = model.bank.numpy() if made_by == "numpy" else model.bank.numpy().copy()
        model.bank = model.bank if made_by == "numpy" else torch.from_numpy(array)

        def loss_fn(model, x):
            y = model(x) + model.bank[0]
            array[:] += 1
            model.bank.mul_(0.5)
            seen.append(float(array[0, 0]))
            return (y + model.bank[1]).square().mean()

        return train(make_step(loss_fn, model, fullgraph=True), model), seen

    assert_loops_agree(loop)


@pytest.mark.parametrize("writer", ["array", "tensor"])
def test_an_array_shares_the_batch_at_every_line(writer):
    def loop(make_step):
        model, seen = network(), []

        def loss_fn(model, x, array):
            y = model(x + 1)
            (array if writer == "array" else x)[0] = 2
            seen.append(float(array.sum()))
            return (y + model(x * 2)).square().mean()

        step, arrays = make_step(loss_fn, model, fullgraph=True), torch.randn(3, 5, 6).numpy()
        return [step(torch.from_numpy(array), array).loss for array in arrays], model.state_dict(), seen

    assert_loops_agree(loop)


def write_bank(model, hidden, cut):
    y = model[2](hidden) @ model.bank
    cut(y)
    model.bank.data[0] = y[0].detach()
    return y


def write_result(model, hidden, cut):
    y = model[2](hidden).sigmoid()
    cut(y)
    y.data.mul_(0.5)
    return y


def write_weight(model, hidden, cut):
    y = model[2](hidden)
    cut(y)
    model[2].weight.data.mul_(0.9)
    return y


@in_pieces
@pytest.mark.parametrize("cut", [lambda y: None, lambda y: y.sum().item()], ids=["pending", "after_a_cut"])
@pytest.mark.parametrize("write", [write_bank, write_result, write_weight])
def test_the_backward_pass_reads_what_data_has_written(device, write, cut):
    def loop(make_step):
        model = network(device)
        step = make_step(lambda model, x: write(model, model[:2](x), cut).square().mean(), model)
        return train(step, model, device)

    assert_loops_agree(loop)


def test_a_write_through_data_that_no_gradient_reads_stays_whole(device):
    def loss_fn(model, x):
        scores = model(x)
        scores.data.masked_fill_(x[:, :4] > 1.5, -9)
        nearest = (scores @ model.bank).argmax(-1)
        model.bank.data.add_(F.one_hot(nearest, 4).T.float() @ scores.detach())
        return scores.softmax(-1).square().mean()

    def loop(make_step):
        model = network(device)
        model.bank.copy_(torch.randn(4, 4))
        return train(make_step(loss_fn, model, fullgraph=True), model, device)

    assert_loops_agree(loop)


@in_pieces
def test_hooks_and_the_loss_see_the_sum_of_a_window(device):
    def loop(make_step):
        model, seen = network(device), []

        def clamp(parameter):
            seen.append(parameter.grad.clone())
            parameter.grad.clamp_(-0.03, 0.03)

        def loss_fn(model, x):
            seen.append(None if model[0].bias.grad is None else model[0].bias.grad.clone())
            return model(x).square().mean()

        model[2].bias.register_post_accumulate_grad_hook(clamp)
        return train(make_step(loss_fn, model, accumulate=3), model, device), seen

    assert_loops_agree(loop)


def caught(y):
    try:
        return torch.distributions.Categorical(probs=y).entropy().mean()
    except ValueError:
        return y.square().mean()


def suppressed(y):
    with contextlib.suppress(AssertionError):
        assert (y > 0).all()
        return y.log().mean()
    return y.square().mean()


@in_pieces
@pytest.mark.parametrize("loss_of", [caught, suppressed])
def test_the_loss_can_handle_a_failed_check(loss_of):
    def loop(make_step):
        model = network()
        return train(make_step(lambda model, x: loss_of(model(x)), model), model)

    assert_loops_agree(loop)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("lengths", [[4, 2, 3], [4, -2, 3]], ids=["padded_right", "padded_left"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_frozen_encoder_treats_its_padding_as_in_eager(norm, lengths):
    def loop(make_step):
        layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(6) if norm else None).eval().requires_grad_(False)
        padding = torch.stack([(torch.arange(4) >= abs(n)).roll(n if n < 0 else 0) for n in lengths])
        model = nn.ModuleList([encoder, network()])

        def loss_fn(model, x):
            return model[1](model[0](x, src_key_padding_mask=padding).mean(1)).square().mean()

        step = make_step(loss_fn, model, fullgraph=True)
        return [step(torch.randn(3, 4, 6)).loss for _ in range(2)], model.state_dict()

    assert_loops_agree(loop)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"opt_level": "O0"}, None), ({"dtype": torch.float16}, torch.float16), ({}, torch.bfloat16)],
)
def test_the_loss_sees_the_autocast_of_the_step(options, expected):
    model, seen = network(), []

    def loss_fn(model, x):
        seen.append(torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None)
        return model(x).square().mean()

    ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters(), 0.1), **options)(torch.randn(5, 6))
    assert seen == [expected]
    assert (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")) == (False, torch.bfloat16)


@pytest.mark.parametrize("split", [torch.Tensor.unbind, lambda y: y.chunk(5), lambda y: y.sort()])
def test_a_tuple_of_results_may_be_kept_whole(split):
    def loop(make_step):
        model, kept = network(), [[torch.zeros(4)]]

        def loss_fn(model, x):
            y = model(x)
            kept.append(split(y.detach() * 2))
            return (y - kept[-2][0]).square().mean()

        return train(make_step(loss_fn, model, fullgraph=True), model), [list(parts) for parts in kept]

    assert_loops_agree(loop)


@in_pieces
def test_threads_may_take_branches_of_the_model():
    def loss_fn(model, x):
        hidden = model[:2](x)
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda gain: model[2](hidden * gain).square().mean(), (1, 2)))

    def loop(make_step):
        model = network()
        return train(make_step(loss_fn, model), model)

    assert_loops_agree(loop)
