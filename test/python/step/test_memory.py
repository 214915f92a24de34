"""What the compiler does to save memory, and that the results stay those of eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from support import (
    DTYPES,
    Weights,
    assert_as_fp32,
    assert_identical,
    assert_same_weights,
    classify,
    eager_step,
    sgd_step,
    training_state,
)

ROWS, COLUMNS = 4099, 64
ARENA = "activations and gradients"


def memory_of(step):
    return {part.part: part.bytes for part in step.explain(quiet=True).memory}


def look_up_twice(model, first, second):
    rows = F.embedding(first, model.w[0], padding_idx=0).sum(1) * F.embedding(second, model.w[0])
    return rows.tanh().sum(1).square().mean()


def tokens_on(device):
    """With repeats, padding, the table's last row, and rows that both lookups name."""
    first = torch.cat([torch.randint(ROWS, (5, 4)), torch.randint(3, (5, 3))], 1)
    return first.to(device), torch.tensor([ROWS - 1, 1, 1, 17, first[0, 0]], device=device)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_long_table_trains_as_in_eager_with_no_dense_gradient(device, accumulate):
    model = Weights(torch.randn(ROWS, COLUMNS) / 2).to(device)
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.5, 0.9, weight_decay=0.1) for m in (model, reference))
    step = ampc.compile_step(look_up_twice, model, ours, max_grad_norm=0.5, accumulate=accumulate, loss_scale=8.0)
    for _ in range(2):
        batches = [tokens_on(device) for _ in range(accumulate)]
        *_, result = [step(*batch) for batch in batches]
        norm = eager_step(look_up_twice, reference, theirs, *batches, max_grad_norm=0.5)
        assert result.grad_norm == pytest.approx(norm, rel=1e-5)
    assert_same_weights(model, reference)
    assert memory_of(step)[ARENA] < model.w[0].nbytes / 4


def test_a_long_table_survives_a_bad_token_and_a_bad_row(device):
    model = Weights(torch.randn(ROWS, COLUMNS)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    step = ampc.compile_step(lambda m, x, scale: (F.embedding(x, m.w[0]) * scale).sqrt().sum(), model, optimizer)
    model.w[0].data.abs_()
    tokens, one = torch.tensor([3, ROWS - 1], device=device), torch.ones(2, 1, device=device)
    assert not step(tokens, one).skipped
    before = training_state(model, optimizer)
    assert step(tokens, one * 0).skipped
    with pytest.raises(ampc.Error, match=rf"test_memory.py:\d+: an index is outside \[0, {ROWS}\)"):  # noqa: PT012
        step(tokens + 1, one)
        step.state_dict()
    assert_identical(training_state(model, optimizer), before)


@pytest.mark.parametrize("dtype", DTYPES)
def test_wide_convolutions_keep_no_copy_of_their_weights(dtype):
    layers = [layer for _ in range(3) for layer in (nn.Conv1d(432, 432, 3, padding=1), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Flatten())
    batch = torch.randn(2, 432, 4), torch.tensor([1, 7])
    assert_as_fp32(classify, model, batch, dtype=dtype)
    step = sgd_step(classify, model, dtype=dtype)
    step(*batch)
    memory = memory_of(step)
    assert memory.get("16-bit weights", 0) == 0
    assert memory[ARENA] < 1.05 * sum(weight.nbytes for weight in model.parameters())
