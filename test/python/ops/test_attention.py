"""Attention in 16 bits, which on CUDA is cuDNN's where it can be, and else done in blocks."""

import functools

import pytest
import torch
import torch.nn.functional as F

import ampc
from support import DTYPES, Weights, assert_identical, compiled_gradients, eager_gradients, relative_error, sgd_step

pytestmark = pytest.mark.filterwarnings("ignore:cuDNN cannot run attention with heads of width")
sdpa = F.scaled_dot_product_attention
causal = functools.partial(sdpa, is_causal=True)


def packed(x):
    return causal(*x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4))


def misaligned(x):
    gate, rest = x.split([1, 96], -1)
    return packed(rest) * gate.unsqueeze(1)


def padded(x):
    """The second sequence is all padding."""
    keep = torch.arange(5, device=x.device) < torch.tensor([3, 0], device=x.device).view(2, 1, 1, 1)
    return sdpa(x, x, x, torch.where(keep, 0.0, -torch.inf))


# Whether cuDNN runs it, the function, and its operands' shapes.
CASES = {
    "packed": (True, packed, (2, 19, 96)),
    "cross": (True, functools.partial(sdpa, scale=0.2), (2, 3, 5, 16), (2, 3, 70, 16), (2, 3, 70, 8)),
    "more_keys": (True, causal, (1, 1, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8)),
    "more_queries": (True, causal, (2, 2, 7, 8), (2, 2, 5, 8), (2, 2, 5, 8)),
    "grouped": (True, functools.partial(causal, enable_gqa=True), (2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)),
    "one_key_head": (True, functools.partial(causal, enable_gqa=True), (2, 4, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8)),
    "odd_width": (True, causal, (2, 2, 5, 12), (2, 2, 5, 12), (2, 2, 5, 12)),
    "one_query": (False, sdpa, (2, 2, 1, 8), (2, 2, 5, 8), (2, 2, 5, 8)),
    "hidden_rows": (True, padded, (2, 2, 5, 8)),
    "widest": (True, causal, *[(1, 1, 3, 256)] * 3),
    "wide_queries": (True, causal, (1, 1, 3, 192), (1, 1, 3, 192), (1, 1, 3, 128)),
    "untrusted_width": (False, causal, *[(1, 1, 3, 160)] * 3),
    "misaligned": (True, misaligned, (2, 5, 97)),
}


def check_gradients(name, device, dtype=torch.bfloat16, **options):
    _, function, *shapes = CASES[name]
    torch.manual_seed(0)
    model = Weights(*(torch.randn(shape) for shape in shapes), *(torch.eye(shape[-1]) for shape in shapes)).to(device)

    def loss_fn(model):
        inputs, projections = list(model.w)[: len(shapes)], list(model.w)[len(shapes) :]
        out = function(*map(torch.matmul, inputs, projections)).float()
        return (out * torch.arange(out.numel(), device=device).sin().view(out.shape)).sum(), out

    (_, expected), expected_gradients = eager_gradients(loss_fn, model, ())
    result, gradients = compiled_gradients(loss_fn, model, (), dtype=dtype, repair=False, **options)
    tolerance = 2 * torch.finfo(dtype).eps
    assert relative_error(result.extras, expected) < tolerance
    for key, gradient in expected_gradients.items():
        assert relative_error(gradients[key], gradient) < tolerance, key
    return gradients


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_gradients(name, dtype, device):
    check_gradients(name, device, dtype)


def test_runs_repeat(device):
    assert_identical(check_gradients("cross", device), check_gradients("cross", device))


@pytest.mark.parametrize("name", CASES)
def test_what_cudnn_runs(name, card):
    check_gradients(name, "cpu")
    assert card["cudnnRuns"] == 2 * CASES[name][0]


@pytest.mark.parametrize(("level", "runs"), [("O0", 0), ("O1", 2), ("O3", 2)])
def test_levels(level, runs, card):
    check_gradients("packed", "cpu", opt_level=level)
    assert card["cudnnRuns"] == runs


@pytest.mark.parametrize(("setting", "value"), [("cudnnRefuseIn", 2), ("cudnnVersion", 91002)])
def test_refusal(setting, value, card):
    card[setting] = value
    with pytest.warns(ampc.FallbackWarning, match="(?s)cuDNN cannot run this attention: .* attention=generated"):
        check_gradients("packed", "cpu")
    assert card["cudnnRuns"] == 0


def test_blocks_in_place_of_cudnn_are_reported(card):
    with pytest.warns(ampc.FallbackWarning, match="heads of width 160 on sm_90. So it is computed in blocks"):
        check_gradients("untrusted_width", "cpu")


@pytest.mark.parametrize("keys", [64, 192])
def test_keys_that_end_within_a_tile_are_counted(keys, card):
    """Without their number, cuDNN's backward pass on sm_90 gives NaN for a row of very low scores."""
    model = Weights(torch.randn(1, 1, 3, 8), torch.randn(1, 1, keys, 8))
    step = sgd_step(lambda model: sdpa(*model.w, model.w[1].tanh()).square().sum(), model, dtype=torch.bfloat16)
    assert step.check()
    step()
    assert " lengths " in step.ir("amp-lower-attention")


def capped(query, key, value, keep):
    scores = 30 * torch.tanh(query @ key.mT / (30 * 32**0.5))
    return scores.masked_fill(~keep, -torch.inf).softmax(-1) @ value


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, _: causal(q, k, v),
        lambda q, k, v, _: causal(q, k[:, :1], v[:, :1], enable_gqa=True),
        sdpa,
        capped,
    ],
    ids=["causal", "grouped", "padded", "capped"],
)
def test_an_offset_that_keys_and_values_share(function, device):
    """With each row's sum taken from the 16-bit result, the query's gradient would err by half."""
    query, key, value, gradient = torch.randn(4, 2, 2, 64, 32)
    keep = torch.arange(64) < torch.tensor([20, 64]).view(2, 1, 1, 1)
    key, value = key + 10, value + 5
    if function in (sdpa, capped):
        key[0, :, 20:] = value[0, :, 20:] = 3000  # Padding may hold anything.
    model = Weights(query, key.bfloat16().float(), value.bfloat16().float()).to(device)
    batch = keep.to(device), gradient.to(device)

    def loss_fn(model, keep, gradient):
        return (function(*model.w, keep) * gradient).sum()

    _, expected = eager_gradients(loss_fn, model, batch)
    _, found = compiled_gradients(loss_fn, model, batch, dtype=torch.bfloat16, repair=False)
    for name in expected:
        assert relative_error(found[name], expected[name]) < 0.03, name


def test_a_soft_cap_with_dropout_is_accurate_in_blocks(card):
    query, key, value, gradient = torch.randn(4, 2, 2, 64, 32)
    model = Weights(query, (key + 10).bfloat16().float(), (value + 5).bfloat16().float())

    def loss_fn(model, gradient):
        query, key, value = model.w
        weights = (30 * torch.tanh(query @ key.mT / (30 * 32**0.5))).softmax(-1)
        return (F.dropout(weights, 0.1) @ value * gradient).sum()

    def gradients(level):
        torch.manual_seed(0)
        return compiled_gradients(loss_fn, model, (gradient,), dtype=torch.bfloat16, opt_level=level, repair=False)[1]

    with pytest.warns(ampc.FallbackWarning, match="both a soft cap and dropout"):
        found = gradients("O2")
    assert relative_error(found["w.0"], gradients("O0")["w.0"]) < 0.03
