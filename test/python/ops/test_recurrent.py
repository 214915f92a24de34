"""LSTMs, GRUs and plain recurrent layers."""

import copy

import pytest
import torch
from eager_loop import assert_loops_agree
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from support import (
    DTYPES,
    assert_same_weights,
    compiled_gradients,
    eager_gradients,
    eager_step,
    relative_error,
    sgd_step,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
LAYERS = {
    "lstm": lambda: nn.LSTM(5, 16),
    "lstm_deep": lambda: nn.LSTM(5, 7, 2, bidirectional=True, batch_first=True),
    "lstm_projected": lambda: nn.LSTM(5, 9, 2, proj_size=4, bias=False),
    "gru": lambda: nn.GRU(5, 11, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 8, batch_first=True),
    "relu": lambda: nn.RNN(5, 3, nonlinearity="relu", bidirectional=True),
}


def weighted(results):
    tensors = [x for x in tree_leaves(results) if x.is_floating_point()]
    return sum((x * torch.arange(x.numel(), device=x.device).cos().view(x.shape)).sum() for x in tensors), results


def whole(model, x):
    """The second call starts from the states that the first left, so their gradients count."""
    first, states = model(x)
    return weighted((first, model(x.flip(0), states)))


def packed(model, x, lengths, total_length=None):
    sequence = pack_padded_sequence(x, lengths, model.batch_first, enforce_sorted=False)
    output, states = model(PackedSequence(sequence.data.tanh(), *sequence[1:]))
    return weighted((pad_packed_sequence(output, model.batch_first, -2.0, total_length), states))


def assert_as_eager(loss_fn, model, batch):
    (_, expected_results), expected = eager_gradients(loss_fn, model, batch)
    result, found = compiled_gradients(loss_fn, model, batch, opt_level="O0")
    torch.testing.assert_close(result.extras, expected_results, rtol=1e-4, atol=1e-5, check_device=False)
    assert max(relative_error(found[name], expected[name]) for name in expected) < 1e-4


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, device):
    assert_as_eager(whole, LAYERS[name]().to(device), [torch.randn(6, 3, 5).to(device)])


@pytest.mark.parametrize("shape", [(1, 1, 5), (4, 5)], ids=["one step", "unbatched"])
def test_small_inputs(shape, device):
    assert_as_eager(whole, nn.LSTM(5, 6).to(device), [torch.randn(shape).to(device)])


@pytest.mark.parametrize("name", LAYERS)
def test_packed_sequences(name, device):
    model, x, lengths = LAYERS[name]().to(device), torch.randn(4, 4, 5).to(device), torch.tensor([2, 4, 1, 3])
    (x if model.batch_first else x.transpose(0, 1))[2, 1:] = torch.nan
    assert_as_eager(packed, model, [x, lengths])


def test_flatten_parameters_leaves_the_weights_where_they_are(device, monkeypatch):
    def loss_fn(model, x):
        model.flatten_parameters()
        return weighted(model(x)[0])[0]

    model, x, asked = nn.LSTM(5, 6, 2).to(device), torch.randn(4, 2, 5).to(device), []
    twin, step = copy.deepcopy(model), sgd_step(loss_fn, model, opt_level="O0", fullgraph=True)
    eager_step(loss_fn, twin, torch.optim.SGD(twin.parameters(), 0.1), [x])
    # Whether cuDNN takes the weights is the last thing that PyTorch asks before it moves them.
    with monkeypatch.context() as patch:
        patch.setattr(nn.Parameter, "is_cuda", True)
        patch.setattr(torch.backends.cudnn, "is_acceptable", asked.append)
        step(x)
        assert not asked
        model.flatten_parameters()
        assert asked
    assert_same_weights(model, twin)


def test_weights_that_lie_in_one_buffer_as_cudnn_leaves_them(device):
    model, x = nn.GRU(5, 7, 2).to(device), torch.randn(4, 2, 5).to(device)
    twin = copy.deepcopy(model)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    step, optimizer = sgd_step(whole, model, opt_level="O0", fullgraph=True), torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(2):
        step(x)
        eager_step(lambda *inputs: whole(*inputs)[0], twin, optimizer, [x])
    assert_same_weights(model, twin)


def test_a_layer_wider_than_the_cpus_blocks():
    assert_as_eager(whole, nn.LSTM(5, 270), [torch.randn(3, 7, 5)])


def test_only_the_final_state_is_used(device):
    assert_as_eager(
        lambda model, x: weighted(model(x)[1][1]), nn.LSTM(5, 8).to(device), [torch.randn(6, 3, 5).to(device)]
    )


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind, device):
    assert_as_eager(lambda cell, x: weighted(cell(x, cell(x))), kind(5, 6).to(device), [torch.randn(3, 5).to(device)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize("name", ["lstm_deep", "lstm_projected", "gru"])
def test_sixteen_bits(name, opt_level, dtype, device):
    model, batch = LAYERS[name]().to(device), [torch.randn(4, 4, 5).to(device), torch.tensor([2, 4, 1, 3])]
    _, expected = eager_gradients(packed, model, batch)
    _, found = compiled_gradients(packed, model, batch, opt_level=opt_level, dtype=dtype)
    assert 1e-5 < relative_error(found, expected) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("rows", [9, 37])
def test_both_directions_run_at_once_in_integer_products(kind, rows):
    model, batch = kind(5, 72, bidirectional=True), [torch.randn(12, rows, 5), torch.randint(1, 13, (rows,))]
    (_, results), expected = eager_gradients(packed, model, batch)
    result, found = compiled_gradients(packed, model, batch, dtype=torch.bfloat16)
    torch.testing.assert_close(result.extras, results, rtol=0, atol=0.02)
    assert max(relative_error(found[name], expected[name]) for name in expected) < 2 * torch.finfo(torch.bfloat16).eps
    commands = sgd_step(packed, model).profile(*batch, quiet=True).commands
    assert [command.kind for command in commands].count("loop") == 2


def test_dropout_between_layers():
    report = sgd_step(whole, nn.GRU(5, 8, 3, dropout=0.4), opt_level="O0").check(torch.randn(6, 3, 5))
    assert report, report


def test_the_program_does_not_grow_with_the_length():
    def ops_at(length):
        step = sgd_step(lambda model, x: model(x)[0][-1].sum(), nn.LSTM(5, 8, bias=False))
        step(torch.randn(length, 2, 5))
        return step.ir("amp-plan-memory").count("amp.buffer_assignment")

    assert ops_at(9) == ops_at(900)


def test_padding_beyond_the_longest_sequence(device):
    model, batch = nn.GRU(5, 4).to(device), [torch.randn(6, 2, 5).to(device), torch.tensor([3, 4])]
    assert_as_eager(lambda *arguments: packed(*arguments, total_length=8), model, batch)
    assert_as_eager(packed, model, batch)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda model, sequence: model(sequence)[0].data.mean(),
        lambda model, sequence: model(sequence)[1].sum() / sequence.data.size(0),
        lambda model, sequence: model(sequence)[1].sum() / len(sequence.batch_sizes),
        lambda model, sequence: (model(sequence)[1].sum(), sequence.data),
        lambda model, sequence: (model(sequence)[1].sum(), model(sequence)[0]),
    ],
)
def test_padding_never_passes_for_data(use, device):
    def make_loop(make_step):
        model = nn.GRU(5, 4).to(device)
        step = make_step(lambda model, x, lengths: use(model, pack_padded_sequence(x, lengths)), model)
        results = [step(torch.randn(4, 2, 5).to(device), torch.tensor(n)) for n in ([3, 1], [4, 2], [2, 2])]
        return [(result.loss, result.extras) for result in results], model.state_dict()

    assert_loops_agree(make_loop)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
def test_a_sequence_that_is_packed_outside_the_step(device):
    def make_loop(make_step):
        model = nn.GRU(5, 4).to(device)
        step = make_step(lambda model, sequence: model(sequence)[1].sum(), model)
        for lengths in ([3, 1], [2, 2]):
            step(pack_padded_sequence(torch.randn(3, 2, 5).to(device), torch.tensor(lengths)))
        return model.state_dict()

    assert_loops_agree(make_loop)
