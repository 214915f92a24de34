"""`repeat_interleave` with a tensor of repeats."""

import copy

import pytest
import torch

import ampc
from support import Weights, assert_same_weights, check_function, eager_step, sgd_step


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_with_an_output_size(dtype, device):
    def function(x, repeats):
        return (
            x.repeat_interleave(repeats, 0, output_size=7),
            torch.repeat_interleave(x.T, repeats, dim=-1, output_size=7),
            x[:, 0].repeat_interleave(repeats, output_size=7),
            x.repeat_interleave(repeats[1], 1, output_size=6),
            torch.repeat_interleave(repeats, output_size=7),
            x.repeat_interleave(repeats * 0, 0, output_size=0),
        )

    check_function(function, [torch.randn(7, 3), torch.tensor([0, 2, 0, 0, 4, 1, 0], dtype=dtype)], device)


def regulated(model, durations, target):
    frames = model.w[0][: len(durations)].repeat_interleave(durations, 0, output_size=len(target))
    return (frames - target).square().mean()


def test_lengths_that_change(device):
    model = Weights(torch.randn(300, 2, device=device))
    twin, step = copy.deepcopy(model), sgd_step(regulated, model, opt_level="O0", fullgraph=True)
    for count in (5, 9, 7, 300):
        durations = torch.randint(1, 4, (count,))
        batch = durations.to(device), torch.randn(int(durations.sum()), 2).to(device)
        step(*batch)
        eager_step(regulated, twin, torch.optim.SGD(twin.parameters(), 0.1), batch)
    assert_same_weights(model, twin)


def test_wrong_repeats_are_an_error_and_change_nothing(device):
    model = Weights(torch.randn(3, 2, device=device))
    before, step = copy.deepcopy(model), sgd_step(regulated, model, fullgraph=True)
    wrong = {(1, 1, 1): "sum", (4, 1, 1): "sum", (2**63 - 1, 2**63 - 1, 6): "sum", (3, -1, 2): "negative"}
    for durations, message in wrong.items():
        with pytest.raises(ampc.Error, match=rf"test_repeat_interleave.py:\d+.*repeat_interleave needs.*{message}"):
            _ = step(torch.tensor(durations, device=device), torch.ones(4, 2, device=device)), step.state_dict()
    assert_same_weights(model, before)
