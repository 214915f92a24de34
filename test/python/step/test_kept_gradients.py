"""`keep_gradients=True`."""

import copy

import pytest
import torch
from own_optimizers import Lion

import ampc
from support import classify, make_batch, mlp, relative_error, sgd_step, spoiled

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")


def in_pieces(model, x, labels):
    loss = classify(model, x, labels)
    return loss * 2 if loss.item() > 100 else loss


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def mean_gradient(model, batches):
    twin = copy.deepcopy(model)
    twin.zero_grad()
    (sum(classify(twin, *batch) for batch in batches) / len(batches)).backward()
    return gradients_of(twin)


@pytest.mark.parametrize("loss_fn", [classify, in_pieces])
def test_an_update_leaves_the_unscaled_unclipped_mean(loss_fn, device):
    model = mlp(device)
    model.unused = torch.nn.Parameter(torch.ones(2, device=device))
    options = {"dtype": torch.float16, "loss_scale": 256.0, "max_grad_norm": 0.01, "accumulate": 2}
    step = ampc.compile_step(loss_fn, model, Lion(model.parameters()), keep_gradients=True, **options)
    history = []
    for size in (2, 1, 2, 2):
        batches = [make_batch(device) for _ in range(size)]
        expected = mean_gradient(model, batches)
        step(*batches[0])
        assert not gradients_of(model)
        step(*batches[1]) if size == 2 else step.flush()
        history.append((gradients_of(model), expected))
    assert step.check(*batches[0])
    history.append((gradients_of(model), expected))
    assert all(relative_error(*pair) < 3e-3 for pair in history)


@pytest.mark.parametrize("loss_fn", [classify, in_pieces])
def test_a_skipped_update_shows_its_gradient_and_is_diagnosed(loss_fn, device):
    model = mlp(device)
    step = sgd_step(loss_fn, model, keep_gradients=True)
    assert step(*spoiled(make_batch(device))).skipped
    assert model[0].weight.grad.isnan().any()
    assert len(step.overflows) == 1
    assert not step(*make_batch(device)).skipped
    assert model[0].weight.grad.isfinite().all()


def test_with_extras_another_leaf_and_the_tools(device, tmp_path):
    model, batch, factor = mlp(device), make_batch(device), torch.ones((), device=device, requires_grad=True)
    expected, loss = mean_gradient(model, [batch]), classify(model, *batch).detach()
    step = sgd_step(lambda m, *b: (classify(m, *b) * factor, b[0] + 1), model, opt_level="O0", keep_gradients=True)
    torch.testing.assert_close(step(*batch).extras, batch[0] + 1)
    step.profile(quiet=True)
    step.explain(quiet=True).save(tmp_path / "page.html")
    torch.testing.assert_close((gradients_of(model), factor.grad), (expected, loss))
    model[4].requires_grad_(False)
    step(*batch)
    assert gradients_of(model).keys() == {"0.weight", "0.bias"}
