"""A vocabulary's product leaves out the rows whose label is ignored, and no gradient changes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import compiled_gradients, eager_gradients, relative_error

CLASSES = 1100
LOSSES = {
    "plain": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()),
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten()),
    "after a prefix": lambda z, y: F.cross_entropy(z[:, 5:].flatten(0, 1), y[:, 5:].flatten()),
    "classes first": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "capped": lambda z, y: F.cross_entropy(3 * torch.tanh(z / 3).flatten(0, 1), y.flatten()),
    "padding is class 0": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.clamp(min=0).flatten(), ignore_index=0),
    "smoothed": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "read again": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()) + z.logsumexp(-1).square().mean(),
}


@pytest.mark.parametrize("kept", [0.15, 0.8])
@pytest.mark.parametrize("name", LOSSES)
def test_gradients(name, kept):
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, CLASSES))
    labels = torch.randint(CLASSES, (3, 40)).masked_fill(torch.rand(3, 40) > kept, -100)
    batch = torch.randn(3, 40, 16), labels

    def loss_fn(model, x, labels):
        return LOSSES[name](model(x), labels)

    loss, expected = eager_gradients(loss_fn, model, batch)
    result, found = compiled_gradients(loss_fn, model, batch, dtype=torch.bfloat16, fullgraph=True)
    assert relative_error(result.loss, loss) < 1e-3
    assert all(relative_error(found[key], expected[key]) < 0.01 for key in expected)
