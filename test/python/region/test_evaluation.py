"""`compile_forward`."""

import copy

import pytest
import torch
from torch import nn

import ampc
from support import DTYPES, assert_identical, classify, make_batch, mlp, relative_error, sgd_step


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_follows_training_and_the_mode(dtype, device):
    model = mlp(device, dropout=0.5, norm=True)
    step, evaluate = sgd_step(classify, model), ampc.compile_forward(model, dtype=dtype)
    for rows in (9, 4, 6, 1):
        model.train()
        step(*make_batch(device))
        model.eval()
        x, _ = make_batch(device, rows)
        found = evaluate(x)
        assert (found.dtype, found.requires_grad) == (torch.float32, False)
        assert 1e-5 < relative_error(found, model(x)) < 2 * torch.finfo(dtype).eps


def test_a_function_with_keywords_and_nested_results(device):
    def score(model, batch, *, top):
        logits = model(batch["x"])
        return {"best": logits.topk(top).indices, "losses": [classify(model, batch["x"], batch["labels"])], "top": top}

    model, batch = mlp(device), dict(zip(("x", "labels"), make_batch(device), strict=True))
    with torch.inference_mode():
        torch.testing.assert_close(
            ampc.compile_forward(model, score, opt_level="O0")(batch, top=2), score(model, batch, top=2)
        )


def test_in_training_mode_the_statistics_move(device):
    model, x = mlp(device, norm=True), make_batch(device)[0]
    twin = copy.deepcopy(model)
    torch.testing.assert_close(ampc.compile_forward(model, opt_level="O0")(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_replaced_weights_and_pinned_modules(device):
    model, x = mlp(device), make_batch(device)[0]
    evaluate = ampc.compile_forward(model, precision={"[04]": torch.float32})
    first = evaluate(x)
    kept = first.clone()
    model[0].weight = nn.Parameter(torch.randn_like(model[0].weight))
    model[4].weight.data.mul_(2)
    assert relative_error(evaluate(x), model(x)) < 1e-6
    assert_identical(first, kept)


def test_errors_name_the_line():
    with pytest.raises(ampc.Error, match=r"test_evaluation.py:\d+: .*torch.nn.Module"):
        ampc.compile_forward(classify, mlp("cpu"))


def test_python_runs_in_every_call_and_may_read_values(device, recwarn):
    def predict(model, x):
        y = model(x) * model.gain
        return {"best": y[y > y.mean()], "mean": y.mean().item()}

    model, x = mlp(device), make_batch(device)[0]
    compiled = ampc.compile_forward(model, predict, opt_level="O0")
    for model.gain in (1.0, -2.0, 3.0):
        model[0].weight.data.mul_(1.1)
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), predict(model, x), rtol=1e-4, atol=1e-5)
    (warning,) = recwarn
    assert f"test_evaluation.py:{predict.__code__.co_firstlineno + 2}: a data-dependent shape" in str(warning.message)


@pytest.mark.parametrize("way", ["compile_forward", "torch.compile"])
def test_a_transformer_in_evaluation_is_compiled(way):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    # PyTorch's fast path zeroes the padding, and is off under autocast as with gradients.
    with torch.set_grad_enabled(way == "torch.compile"):
        expected = encoder(x, src_key_padding_mask=padding)
    if way == "compile_forward":
        compiled = ampc.compile_forward(encoder)
    else:
        compiled = torch.compile(encoder, backend="ampc", options={"dtype": torch.bfloat16})
    with torch.no_grad():
        assert 1e-5 < relative_error(compiled(x, src_key_padding_mask=padding), expected) < 0.01
