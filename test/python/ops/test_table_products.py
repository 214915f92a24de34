"""Products with rows that are looked up in a short table, which the compiler takes with the table itself."""

import pytest
import torch
import torch.nn.functional as F

import ampc
from support import DTYPES, Weights, assert_as_fp32, check_function, sgd_step


@pytest.mark.parametrize(
    ("formula", "shape"),
    [
        ("bhid,bijd->bhij", (2, 3, 7, 7)),
        ("bhij,bijd->bhid", (2, 3, 7, 7)),
        ("bhid,bjid->bhij", (2, 3, 7, 7)),
        ("bhij,bjid->bhid", (2, 1, 7, 7)),
        ("bd,bijd->bij", (2, 7)),
    ],
)
def test_each_order_of_the_dimensions_matches_eager(device, formula, shape):
    inputs = [torch.randn(shape), torch.randn(5, 7), torch.randint(5, (2, 7, 7))]
    check_function(lambda x, table, tokens: torch.einsum(formula, x, F.embedding(tokens, table)), inputs, device)


def attend(model, tokens):
    queries, keys, values = model.w
    weights = torch.einsum("bhid,bijd->bhij", queries, F.embedding(tokens, keys)).softmax(-1)
    return torch.einsum("bhij,bijd->bhid", weights, F.embedding(tokens, values)).square().mean()


@pytest.mark.parametrize("dtype", DTYPES)
def test_relative_attention_stores_no_rows_and_still_checks_its_indices(device, dtype):
    model = Weights(torch.randn(2, 3, 9, 16) / 4, torch.randn(5, 16), torch.randn(5, 16)).to(device)
    tokens = torch.randint(5, (2, 9, 9)).to(device)
    assert_as_fp32(attend, model, [tokens], dtype=dtype)
    step = sgd_step(attend, model, dtype=dtype)
    with pytest.raises(ampc.Error, match=r"test_table_products.py:\d+: an index is outside \[0, 5\)"):  # noqa: PT012
        step(tokens + 1)
        step.state_dict()
    assert "162x16" not in step.ir("amp-simplify")
