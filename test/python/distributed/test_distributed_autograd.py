"""Custom Functions, checkpoints and `autograd.grad` on two ranks, against one eager process with both batches."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampc
from support import assert_identical, assert_same_weights


class Clipped(torch.autograd.Function):
    """Its gradient is not linear, so it shows whether a rank's gradient is divided before or after it."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-0.02, 0.02)


def rank_loss(model, x, in_pieces):
    x = x.clone().requires_grad_()
    y = checkpoint(model[0], x, use_reentrant=False)
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    y = checkpoint(model[1], Clipped.apply(y), use_reentrant=True)
    return (y / y.abs().max().item() if in_pieces else y).square().mean() + slope.square().mean()


def trained(rank, device, in_pieces):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))).to(device)
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"opt_level": "O0", "process_group": dist.group.WORLD, "fullgraph": not in_pieces}
    step = ampc.compile_step(rank_loss, model, optimizer, **options)
    for _ in range(3):
        batches = [torch.randn(5, 4).to(device) for _ in range(2)]
        with warnings.catch_warnings(action="ignore", category=ampc.FallbackWarning):
            step(batches[rank], in_pieces)
        # As under DistributedDataParallel, each rank differentiates its own loss, and the gradients are averaged.
        reference.zero_grad()
        for x in batches:
            rank_loss(reference, x, in_pieces).backward()
        torch.optim.SGD(reference.parameters(), lr=0.1 / 2).step()
    assert_same_weights(model, reference)
    return model.state_dict()


@pytest.mark.parametrize("in_pieces", [False, True])
def test_two_ranks_match_one_process(on_both, in_pieces):
    assert_identical(*on_both(trained, in_pieces))
