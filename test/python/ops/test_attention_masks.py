"""Masks, biases, windows, soft caps and dropout: each form gives eager's gradients, and on CUDA it is cuDNN's."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F

from support import Weights, compiled_gradients, eager_gradients, relative_error, sgd_step

LOWEST = torch.finfo(torch.float32).min
sdpa = F.scaled_dot_product_attention


def distances(q, k):
    """How far each key is ahead of each query."""
    return torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device)[:, None]


def written(q, k, v, change):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return change(q @ k.mT / 4).softmax(-1) @ v


def lowest_unless(seen):
    return torch.where(seen, 0.0, LOWEST)


def grouped(q, k, v, mask=None, **options):
    return sdpa(q, k, v, mask, enable_gqa=True, **options)


# Each takes query, key and value, which keys are real, and a bias for each head. Beside it is what cuDNN is given.
FORMS = {
    "padding": (lambda q, k, v, real, bias: grouped(q, k, v, real), "mask 3x1x1 lengths"),
    "causal_padding": (
        lambda q, k, v, real, bias: grouped(q, k, v, real & (distances(q, k) <= 0)),
        "mask 3x1x1 lengths causal",
    ),
    "window": (
        lambda q, k, v, real, bias: grouped(q, k, v, (distances(q, k) <= 0) & (distances(q, k) > -4)),
        "causal lookback=3",
    ),
    "window_padding": (
        lambda q, k, v, real, bias: grouped(q, k, v, real & (distances(q, k).abs() <= 2)),
        "mask 3x1x1 lookahead=2 lookback=2",
    ),
    "both_sides_padded": (lambda q, k, v, real, bias: grouped(q, k, v, real & real.mT), "mask 3x1xQ lengths"),
    "any_boolean": (lambda q, k, v, real, bias: grouped(q, k, v, bias.detach() > 0), "mask 1x4xQ"),
    "slopes": (
        lambda q, k, v, real, bias: grouped(
            q, k, v, (distances(q, k) / 4).masked_fill(distances(q, k) > 0, -torch.inf)
        ),
        "mask 1x1xQ causal",
    ),
    "learned": (lambda q, k, v, real, bias: grouped(q, k, v, bias), "mask 1x4xQ flat_rows"),
    "learned_causal_padding": (
        lambda q, k, v, real, bias: grouped(q, k, v, bias.masked_fill(~real | (distances(q, k) > 0), -torch.inf)),
        "mask 3x4xQ causal flat_rows",
    ),
    "learned_lowest": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: s + (bias + lowest_unless(real))),
        "mask 3x4xQ flat_rows",
    ),
    "lowest_padding": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: s + lowest_unless(real)),
        "mask 3x1x1 lengths flat_rows",
    ),
    "lowest_causal": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: s + lowest_unless(distances(q, k) <= 0)),
        "causal",
    ),
    # A row that is all fill weighs the later keys too, so nothing may be skipped.
    "lowest_causal_padding": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: s + lowest_unless(real & (distances(q, k) <= 0))),
        "mask 3x1xQ lengths flat_rows",
    ),
    "minus_10000": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: s + (1 - real.float()) * -10000),
        "mask 3x1x1",
    ),
    "filled_causal": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: s.masked_fill(distances(q, k) > 0, -1e9)),
        "causal",
    ),
    "filled_twice": (
        lambda q, k, v, real, bias: written(
            q, k, v, lambda s: s.masked_fill(distances(q, k) > 0, -1e9).masked_fill(~real, -1e9)
        ),
        "mask 3x1xQ lengths",
    ),
    "slopes_then_filled": (
        lambda q, k, v, real, bias: written(
            q, k, v, lambda s: (s - distances(q, k).abs() / 4).masked_fill(~real, LOWEST)
        ),
        "mask 3x1xQ lengths",
    ),
    "less_its_maximum": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: s - s.amax(-1, keepdim=True).detach()),
        "",
    ),
    "raised_rows": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: s + torch.where(real, 1e9, 0.0)),
        "mask 3x1x1 flat_rows",
    ),
    "huge_hidden_keys": (
        lambda q, k, v, real, bias: grouped(q, k.masked_fill(~real.mT, 1e9), v, real),
        "mask 3x1x1 lengths",
    ),
    "soft_cap": (
        lambda q, k, v, real, bias: written(
            q, k, v, lambda s: (s / 1.5).tanh() * 1.5 + lowest_unless(distances(q, k).abs() <= 3)
        ),
        "lookahead=3 lookback=3 soft_cap",
    ),
    "soft_cap_learned": (
        lambda q, k, v, real, bias: written(q, k, v, lambda s: (s / 1.5).tanh() * 1.5 + (bias + lowest_unless(real))),
        "mask 3x4xQ flat_rows soft_cap",
    ),
}


def problem(function, device, length=11):
    """The first sequence is padded on the left, the second on the right, and the third is all padding."""
    torch.manual_seed(0)
    operands = [torch.randn(3, heads, length, 16) for heads in (4, 2, 2)]
    model = Weights(*operands, torch.randn(4, length, length), torch.eye(16)).to(device)
    positions = torch.arange(length)
    real = torch.stack([positions >= 3, positions < 6, positions < 0]).view(3, 1, 1, length)

    def loss_fn(model, real):
        *operands, bias, projection = model.w
        out = function(*(x @ projection.detach() for x in operands), real, bias).float()
        return (out * torch.arange(out.numel(), device=device).sin().view(out.shape)).sum(), out

    return loss_fn, model, (real.to(device),)


def check_form(name, device, tolerance, length=11, **options):
    loss_fn, model, batch = problem(FORMS[name][0], device, length)
    (_, expected), expected_gradients = eager_gradients(loss_fn, model, batch)
    result, gradients = compiled_gradients(loss_fn, model, batch, fullgraph=True, repair=False, **options)
    assert relative_error(result.extras, expected) < tolerance
    assert gradients.keys() == expected_gradients.keys()
    for key, gradient in expected_gradients.items():
        assert relative_error(gradients[key], gradient) < tolerance, key


@pytest.mark.parametrize("name", FORMS)
def test_gradients(name, device):
    check_form(name, device, 2 * torch.finfo(torch.bfloat16).eps, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", ["causal_padding", "lowest_causal_padding", "soft_cap_learned"])
def test_gradients_in_f16(name, device):
    check_form(name, device, 2 * torch.finfo(torch.float16).eps, dtype=torch.float16)


@pytest.mark.parametrize("name", FORMS)
def test_gradients_at_o0(name, device):
    check_form(name, device, 1e-3 if name == "minus_10000" else 1e-5, opt_level="O0")


@pytest.mark.parametrize("name", ["learned_causal_padding", "soft_cap"])
def test_several_blocks(name, device):
    check_form(name, device, 1e-5, length=261, opt_level="O0")


def test_a_written_softmax_of_nothing_is_nan(device):
    def attend(q, k, v, real, bias):
        return written(q, k, v, lambda s: s.masked_fill(~real, -torch.inf))

    loss_fn, model, batch = problem(attend, device)
    step = sgd_step(loss_fn, model)
    with warnings.catch_warnings(action="ignore"):
        result = step(*batch)
    assert "amp.attention" in step.ir("amp-simplify")
    assert torch.equal(result.extras.isnan(), loss_fn(model, *batch)[1].isnan())
    assert result.skipped


@pytest.mark.parametrize("offset", [0, -2e4])
def test_a_fill_of_minus_10000_shows_beside_lower_scores(offset, device):
    def attend(q, k, v, real, bias):
        q, k = F.pad(q, (0, 1), value=4.0), F.pad(k, (0, 1), value=offset)
        return written(q, k, v, lambda s: s.masked_fill(~real, -1e4))

    loss_fn, model, batch = problem(attend, device)
    (_, expected), expected_gradients = eager_gradients(loss_fn, model, batch)
    result, gradients = compiled_gradients(loss_fn, model, batch, opt_level="O0")
    assert relative_error(result.extras, expected) < 1e-5
    assert relative_error(gradients, expected_gradients) < 1e-5


def summary_of_call(ir):
    call = next(line for line in ir.splitlines() if "amp.flash_attention " in line)
    operands = re.findall(r"tensor<(\w+)>", call.partition("->")[0])
    assert operands[1].startswith("3x11x2x"), "keys are not repeated for each head"
    words = ["mask", operands[3].rsplit("x", 2)[0].replace("11", "Q")] if " mask " in call else []
    words += re.findall(r"\b(?:lengths|causal|flat_rows|soft_cap|look\w+ = \d+)", call)
    return " ".join(words).replace(" = ", "=")


@pytest.mark.parametrize("name", FORMS)
def test_what_cudnn_is_given(name, card):
    loss_fn, model, batch = problem(FORMS[name][0], "cpu")
    step = sgd_step(loss_fn, model, opt_level="O2", dtype=torch.bfloat16, repair=False)
    step(*batch)
    assert card["cudnnRuns"] == 2
    assert summary_of_call(step.ir("amp-lower-attention")) == FORMS[name][1]


@pytest.mark.parametrize(("level", "dtype"), [("O0", torch.bfloat16), ("O2", torch.bfloat16), ("O2", torch.float16)])
@pytest.mark.parametrize("length", [11, 16])
def test_dropout_is_repeated_by_check(level, dtype, length, device):
    def attend(q, k, v, real, bias):
        return grouped(q, k, v, bias.masked_fill(~real, -torch.inf), dropout_p=0.3)

    loss_fn, model, batch = problem(attend, device, length)
    report = sgd_step(loss_fn, model, opt_level=level, dtype=dtype).check(*batch)
    assert report, report
