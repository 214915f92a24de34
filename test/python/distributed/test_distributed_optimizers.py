"""Several optimizers, one of them traced, on two ranks."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from own_optimizers import Lion

import ampc
from support import assert_identical, assert_same_weights, classify, make_batch, mlp, spoiled


def in_pieces(model, x, labels):
    loss = classify(model, x, labels)
    return loss * 2 if loss.item() > 100 else loss


def trained(rank, device, is_whole):
    warnings.simplefilter("ignore", ampc.FallbackWarning)
    model = mlp(device)
    twin = copy.deepcopy(model)
    own, references = ([Lion(m[0].parameters()), torch.optim.SGD(m[4].parameters(), 0.1)] for m in (model, twin))
    options = {"opt_level": "O0", "max_grad_norm": 0.1, "keep_gradients": True, "fullgraph": is_whole}
    step = ampc.compile_step(classify if is_whole else in_pieces, model, own, process_group=dist.group.WORLD, **options)
    for _ in range(3):
        batch = make_batch(device, 8)
        share = [tensor.chunk(2)[rank] for tensor in batch]
        assert step(*(spoiled(share) if rank else share)).skipped
        step(*share)
        twin.zero_grad()
        classify(twin, *batch).backward()
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        for optimizer in references:
            optimizer.step()
    assert_same_weights(model, twin)
    return model.state_dict()


@pytest.mark.parametrize("is_whole", [True, False])
def test_ranks_share_one_transaction_and_keep_the_mean_gradient(on_both, is_whole):
    assert_identical(*on_both(trained, is_whole))
