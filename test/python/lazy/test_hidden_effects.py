"""What a step must follow although no op of the loss shows it: NumPy, `.data`, handlers, and PyTorch's fast paths."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import nn

import ampc
from ampc._lazy import exposure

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


def array_of(tensor, made_by):
    """Gives a function that returns an array in the tensor's memory."""
    if made_by == "numpy_in_the_call":
        return lambda: tensor.data.numpy()
    array = tensor.detach().numpy() if made_by == "numpy" else tensor.detach().numpy().copy()
    if made_by == "from_numpy":
        tensor.data = torch.from_numpy(array)
    return lambda: array


every_array = pytest.mark.parametrize("made_by", ["numpy", "from_numpy", "numpy_in_the_call"])


@in_pieces
@every_array
@pytest.mark.parametrize("cut", [lambda y: None, lambda y: y.sum().item()], ids=["pending", "after_a_cut"])
@pytest.mark.parametrize("name", ["2.weight", "bank"])
def test_an_array_may_write_what_the_call_has_read(name, cut, made_by):
    def loop(make_step):
        model = network()
        tensor = model.state_dict(keep_vars=True)[name]
        array = array_of(tensor, made_by)

        def loss_fn(model, x):
            y, view = model(x) @ model.bank, tensor[:2]
            cut(y)
            array()[:] *= 0.8
            y = y * view.mean() + model(x * 2) @ model.bank
            array()[0] += 0.1
            return y.square().mean()

        return train(make_step(loss_fn, model), model)

    assert_loops_agree(loop)


@in_pieces
@every_array
def test_an_array_shares_running_statistics_at_every_line(made_by):
    def loop(make_step):
        model, seen = network().append(nn.BatchNorm1d(4)), []
        array = array_of(model[3].running_mean, made_by)

        def loss_fn(model, x):
            y = model(x)
            seen.append(array().tolist())
            array()[:] += 1
            return (y * model(x * 2) + model[3].running_mean).square().mean()

        return train(make_step(loss_fn, model), model), seen

    assert_loops_agree(loop)


@in_pieces
@every_array
@pytest.mark.parametrize("shared", ["buffer", "batch"])
def test_an_array_shares_a_large_tensor_at_every_line(monkeypatch, shared, made_by):
    monkeypatch.setattr(exposure, "MOST_BYTES_COPIED", 0)

    def loop(make_step):
        model, seen, batch = network(), [], torch.randn(4, 4)
        tensor = model.bank if shared == "buffer" else batch
        array = array_of(tensor, made_by)

        def loss_fn(model, x, batch):
            y = model(x) + (tensor + x[:4, :4]).sum(0)
            tensor.mul_(0.5)
            seen.append(array().tolist())
            y = y @ tensor
            array()[:] += 0.2
            return y.square().mean()

        step = make_step(loss_fn, model)
        return [step(torch.randn(5, 6), batch).loss for _ in range(3)], model.state_dict(), seen

    assert_loops_agree(loop)


def load(model, folder):
    """As `from_pretrained` does, which leaves the tensors in the memory of a file."""
    torch.save(model.state_dict(), path := folder / f"{len(list(folder.iterdir()))}.pt")
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model


@in_pieces
def test_an_array_may_take_the_place_of_a_state_dict_between_calls(tmp_path):
    def loop(make_step):
        model, arrays = load(network(), tmp_path), []

        def loss_fn(model, x):
            y = model(x)
            for array in arrays:
                array *= 0.5
            return y.square().mean()

        step, held = make_step(loss_fn, model), model.state_dict()
        train(step, model)
        del held
        arrays.append(model[2].weight.data.numpy())
        return train(step, model)

    assert_loops_agree(loop)


@in_pieces
def test_an_array_that_only_a_local_variable_holds_may_be_passed_later():
    def loop(make_step):
        model, array = network(), np.ones((4, 8), np.float32)
        model[2].weight.data = torch.from_numpy(array)

        def loss_fn(model, x, given):
            y = model(x)
            if given is not None:
                given *= 0.5
            return y.square().mean()

        step = make_step(loss_fn, model)
        return [step(torch.randn(5, 6), array if index else None).loss for index in range(3)], model.state_dict()

    assert_loops_agree(loop)


@in_pieces
@every_array
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(4, 4), lambda: nn.LayerNorm(4)], ids=["compiled", "left_to_pytorch"]
)
def test_an_array_may_write_a_weight_within_a_forward_pass(make, made_by):
    def results(compiles):
        torch.manual_seed(0)
        model, x = make(), torch.randn(2, 5, 4, requires_grad=True)
        array, optimizer = array_of(model.weight, made_by), torch.optim.SGD(model.parameters(), 0.1)

        def shrink(*_):
            array()[:] *= 0.5

        model.register_forward_hook(shrink)
        with torch.no_grad():
            evaluated = (ampc.compile_forward(model, opt_level="O0") if compiles else model)(x)
        if compiles:
            model, optimizer = ampc.amp.initialize(model, optimizer, opt_level="O0", verbosity=0)
        loss = (model(x[0]) * model(x[1])).sum()
        return evaluated, loss, torch.autograd.grad(loss, [x, *model.parameters()])

    torch.testing.assert_close(results(True), results(False))


@in_pieces
def test_a_gradient_penalty_reads_what_an_array_has_written():
    def loop(make_step):
        model = network()
        array = model[2].weight.data.numpy()

        def loss_fn(model, x):
            y = model(x.requires_grad_())
            array[:] *= 0.8
            return y.square().mean() + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()

        return train(make_step(loss_fn, model), model)

    assert_loops_agree(loop)


def test_weights_whose_arrays_the_loss_leaves_alone_stay_whole():
    def loop(make_step):
        model = network()
        arrays = [array_of(weight, "from_numpy") for weight in model.parameters()]
        step = make_step(lambda model, x: (model(x) @ model[2].weight[:, :4]).square().mean(), model, fullgraph=True)
        return train(step, model), [array().tolist() for array in arrays]

    assert_loops_agree(loop)


@pytest.fixture
def searches(monkeypatch):
    """Has an item for each look at the whole heap. No collection ages the young objects meanwhile."""
    made, get_objects = [], gc.get_objects

    def counted(*generation):
        made.extend([] if generation else [None])
        return get_objects(*generation)

    monkeypatch.setattr(gc, "get_objects", counted)
    gc.disable()
    yield made
    gc.enable()


def test_a_weight_that_comes_from_numpy_before_each_call_costs_one_search(searches):
    def loop(make_step):
        model = network()
        step = make_step(lambda model, x: model(x).square().mean(), model, fullgraph=True)
        for _ in range(4):
            model[0].weight.data = torch.from_numpy(model[0].weight.data.numpy().clip(-0.3, 0.3))
            step(torch.randn(5, 6))
        return model.state_dict()

    assert_loops_agree(loop)
    assert len(searches) == 1


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("case", ["loaded", "held", "held_anew", "logged", "dropped_arrays", "mapped_batch"])
def test_memory_that_no_array_can_write_is_neither_copied_nor_searched_again(monkeypatch, searches, tmp_path, case):
    model, held, guarded = network().append(nn.BatchNorm1d(4)), [], []
    np.save(tmp_path / "rows.npy", np.ones((20, 6), np.float32).cumsum(0))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    if case == "dropped_arrays":
        model.load_state_dict(
            {k: torch.from_numpy(x.numpy().copy()) for k, x in model.state_dict().items()}, assign=True
        )
    elif case != "logged":
        load(model, tmp_path)

    def loss_fn(model, x):
        loss = model(x).square().mean()
        guarded.extend(loss.ampc_tape.guarded)
        return loss

    monkeypatch.setattr(exposure, "MOST_BYTES_COPIED", 0)
    step = ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters(), 0.1), fullgraph=True)
    for index in range(4):
        if case == "held_anew" or (case == "held" and not index):
            held[:] = [model.state_dict()]
        if case == "logged":
            assert all(np.isfinite(x.numpy()).all() for x in model.state_dict().values())
        step(torch.from_numpy(rows[5 * index :][:5]) if case == "mapped_batch" else torch.randn(5, 6))
    assert (guarded, len(searches)) == ([], 1)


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
