"""A model that was loaded in 16 bits trains as one in f32 would, whose forward pass read its weights rounded."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from support import DTYPES, Weights, assert_identical, relative_error, sgd_step

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")

# Each update is far below the spacing of the weights.
OPTIMIZERS = {
    "built in": lambda parameters: torch.optim.AdamW(parameters, 1e-5),
    "traced": lambda parameters: torch.optim.Adamax(parameters, 1e-5),
}


def whole(model, x):
    return (x @ model.w[0].float()).sub(1).square().mean() * 1e-3


def in_pieces(model, x):
    loss = whole(model, x)
    return loss if loss.item() < 1e9 else -loss


def masters_of(step):
    return {name: x for name, x in step.state_dict()["controls"].items() if name.endswith(":master")}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("loss_fn", [whole, in_pieces])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_small_updates_add_up(dtype, kind, loss_fn, accumulate, device):
    first = torch.randn(6, 5).to(device, dtype)
    model, reference = Weights(first), Weights(first.float())
    ours, theirs = (OPTIMIZERS[kind](each.parameters()) for each in (model, reference))
    step = ampc.compile_step(loss_fn, model, ours, opt_level="O0", accumulate=accumulate, fullgraph=loss_fn is whole)
    for _ in range(5):
        rounded = Weights(reference.w[0].to(dtype).float())
        for x in torch.randn(accumulate, 4, 6).to(device):
            step(x)
            (whole(rounded, x) / accumulate).backward()
        reference.w[0].grad = rounded.w[0].grad
        theirs.step()
    master = masters_of(step)["w.0:master"].to(device)
    torch.testing.assert_close(master, reference.w[0].data, rtol=0, atol=5e-7)
    assert torch.equal(model.w[0], master.to(dtype))
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False)


@pytest.mark.parametrize("loss_fn", [whole, in_pieces])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_resumed_run_loses_no_bit(dtype, loss_fn):
    def start():
        model = Weights(torch.randn(6, 5).to(dtype))
        optimizer = OPTIMIZERS["built in"](model.parameters())
        return model, optimizer, ampc.compile_step(loss_fn, model, optimizer)

    first, second, batches, file = start(), start(), torch.randn(6, 4, 6), io.BytesIO()
    for x in batches[:3]:
        first[2](x)
    torch.save([each.state_dict() for each in first], file)
    for each, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    for x in batches[3:]:
        first[2](x), second[2](x)
    assert_identical(masters_of(second[2]), masters_of(first[2]))


@pytest.mark.parametrize("loss_fn", [whole, in_pieces])
def test_a_write_to_a_weight_holds(loss_fn):
    model = Weights(torch.randn(6, 5).bfloat16())
    step = sgd_step(loss_fn, model, lr=1e-6)
    step(torch.randn(4, 6))
    model.w[0].data[0] = 7
    step(torch.randn(4, 6))
    assert model.w[0][0].tolist() == [7] * 5


def test_o3_trains_in_place_and_keeps_small_updates_on_average(device):
    model = Weights(torch.ones(4096, dtype=torch.bfloat16)).to(device)
    step = sgd_step(lambda m, x: (m.w[0] * x).sum(), model, lr=1e-3, opt_level="O3")
    for _ in range(20):
        step(torch.ones(4096, device=device))
    assert model.w[0].float().mean().item() == pytest.approx(0.98, abs=1e-3)
    assert not masters_of(step)


def test_a_model_in_bf16_gets_f32_gradients_and_passes_its_check(device):
    def loss_fn(model, tokens):
        return F.cross_entropy(model(tokens).float(), tokens)

    model = nn.Sequential(nn.Embedding(11, 16), nn.LayerNorm(16), nn.Linear(16, 11)).to(device, torch.bfloat16)
    reference, tokens = copy.deepcopy(model).float(), torch.randint(11, (64,)).to(device)
    step = sgd_step(loss_fn, model, keep_gradients=True)
    assert step.check(tokens)
    step(tokens)
    loss_fn(reference, tokens).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert not torch.equal(ours.grad, ours.grad.bfloat16().float())
        assert relative_error(ours.grad, theirs.grad) < 0.02


def test_moments_that_were_rounded_to_f16_are_refused():
    model = Weights(torch.randn(6, 5).half())
    optimizer = torch.optim.Adam(model.parameters())
    whole(model, torch.randn(4, 6)).backward()
    optimizer.step()
    with pytest.raises(ampc.Error, match=r"state is in float16.*Load it after compile_step"):
        ampc.compile_step(whole, model, optimizer)


def test_a_fused_optimizer_on_a_weight_with_channels_last():
    def loss_fn(model, x):
        loss = model(x).float().square().mean()
        return loss if loss.item() < 1e9 else -loss

    model = nn.Conv2d(3, 4, 3).to(dtype=torch.bfloat16, memory_format=torch.channels_last)
    reference, x = copy.deepcopy(model).float(), torch.randn(2, 3, 6, 6).bfloat16()
    step = ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters(), 0.5, fused=True), opt_level="O0")
    step(x)
    loss_fn(reference, x.float()).backward()
    torch.optim.SGD(reference.parameters(), 0.5).step()
    assert relative_error(masters_of(step)["weight:master"], reference.weight) < 0.01
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


def test_an_optimizer_that_keeps_aliases_of_its_weights():
    class Aliasing(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.aliases = [(p, p.data) for p in self.param_groups[0]["params"]]

        def step(self, closure=None):
            for parameter, alias in self.aliases:
                alias.sub_(parameter.grad, alpha=0.125)

    model = Weights(torch.ones(3, dtype=torch.bfloat16))
    step = ampc.compile_step(lambda m: m.w[0].float().sum(), model, Aliasing(model.parameters()))
    for _ in range(4):
        step()
    assert model.w[0].tolist() == [0.5] * 3


def test_an_optimizers_hooks_see_the_model_in_its_own_type():
    model, seen = Weights(torch.ones(3, dtype=torch.bfloat16)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(lambda *_: seen.append(model.w[0].detach().clone()))
    step = ampc.compile_step(lambda m: m.w[0].float().sum(), model, optimizer)
    for _ in range(8):
        step()
    assert {x.dtype for x in seen} == {torch.bfloat16}
    assert_identical(seen[-1], torch.full((3,), 0.992).bfloat16())
