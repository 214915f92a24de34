"""Attention that is written out by hand is recognised, and keeps its meaning."""

import pytest
import torch

from support import Weights, check_function, sgd_step


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_finite_fill_with_a_row_wholly_masked(batch, fill, device):
    def attend(q, k, v, hidden):
        return (q @ k.mT / 2).masked_fill(hidden, fill).softmax(-1) @ v

    hidden = torch.rand(5, 7) < 0.4
    hidden[2] = True
    inputs = [torch.randn(*batch, 5, 4), torch.randn(*batch, 7, 4), torch.randn(*batch, 7, 3)]
    check_function(attend, [*inputs, hidden], device)

    step = sgd_step(lambda model, hidden: attend(*model.w, hidden).sum(), Weights(*inputs).to(device))
    step(hidden.to(device))
    assert "amp.attention" in step.ir("amp-simplify")
