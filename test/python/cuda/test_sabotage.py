"""Mistakes planted in real kernels and library calls, each of which must fail the parity check."""

import re

import pytest
import torch
from simulator import FaultError

import ampc
from benchmarks.workloads import gpt
from support import Weights, compiled_gradients, eager_gradients, relative_error, sgd_step


def check_parity(loss_fn, model, batch=()):
    _, expected = eager_gradients(loss_fn, model, batch)
    _, found = compiled_gradients(loss_fn, model, batch, opt_level="O0")
    assert max(relative_error(found[name], expected[name]) for name in expected) < 1e-4, "gradients differ"


def check_gpt():
    workload = gpt("tiny", 0.0)
    check_parity(workload.loss_fn, workload.model, workload.batch)


def check_long_rows():
    """Several warps share each row, and a bias gradient sums columns."""
    model = Weights(torch.randn(5, 3000), torch.randn(3000))
    check_parity(lambda model: (model.w[0] + model.w[1]).log_softmax(1)[:, ::7].square().mean(), model)


def check_square_products():
    """No shape gives a mistake away: only the numbers do. The wider rows of a slice set its leading dimension apart."""
    model = Weights(torch.randn(8, 16), torch.randn(8, 8), torch.randn(8, 8))
    check_parity(lambda model: (model.w[0][:, :8] @ model.w[1] * model.w[2]).sum(), model)


def without_first_barrier(kernel):
    def edit(ptx):
        return re.sub(r"bar\.sync\s+0;", "", ptx, count=1) if f".entry {kernel}(" in ptx else ptx

    return edit


@pytest.mark.parametrize("order", [1, 2, 3])
def test_removing_a_barrier(order, card):
    texts = []
    card.edit_ptx(lambda ptx: texts.append(ptx) or ptx)
    card["order"] = order
    check_long_rows()
    kernels = [re.search(r"\.entry (\w+)", text)[1] for text in texts if "bar.sync" in text and "shfl" in text]
    assert kernels
    for kernel in kernels:
        card.reset()
        card["order"] = order
        card.edit_ptx(without_first_barrier(kernel))
        with pytest.raises(FaultError, match=rf"{kernel}: (race on|read of unwritten) shared memory"):
            check_long_rows()


def test_removing_the_barriers_of_gpt(card):
    card.edit_ptx(lambda ptx: re.sub(r"bar\.sync\s+0;", "", ptx))
    with pytest.raises(FaultError, match=r"shared memory.*\n  in block \(.*\), thread \(.*\), PTX line \d+: .*shared"):
        check_gpt()


def test_shifting_the_stores_of_gpt(card):
    card.edit_ptx(lambda ptx: re.sub(r"(st\.global\.v4\.b32\s+\[%rd\d+)\]", r"\1+16]", ptx))
    with pytest.raises(FaultError, match=r"out-of-bounds|read of unwritten global"):
        check_gpt()


@pytest.mark.parametrize("mistake", ["swapLeadingDimensions", "transposeOperand"])
def test_wrong_descriptor_in_gpt(mistake, card):
    card[mistake] = 1
    with pytest.raises(ampc.Error, match=r"cublasLtMatmul.*(leading dimension|shapes do not match)"):
        check_gpt()


def test_square_products_as_they_are(card):
    check_square_products()
    assert card["matmuls"] == 3


def test_swapping_leading_dimensions_that_both_cover_the_rows(card):
    card["swapLeadingDimensions"] = 1
    with pytest.raises(ampc.Error, match="cublasLtMatmul: an operand does not lie within one allocation"):
        check_square_products()


@pytest.mark.parametrize("product", [1, 2, 3])
def test_transposing_a_square_operand(product, card):
    card["transposeOperand"] = product
    with pytest.raises(AssertionError, match="gradients differ"):
        check_square_products()


@pytest.mark.parametrize("opt_level", ["O0", "O2"])
@pytest.mark.parametrize("product", [1, 2, 3])
def test_check_finds_a_transposed_operand(product, opt_level, card):
    model = Weights(*torch.randn(3, 8, 8))
    step = sgd_step(
        lambda model: (model.w[0] @ model.w[1] * model.w[2]).sum(), model, opt_level=opt_level, repair=False
    )
    card["transposeOperand"] = product
    assert "DIFFERS" in str(step.check())


def test_every_order_gives_the_same_bits(card):
    def train(order):
        card["order"] = order
        torch.manual_seed(0)
        workload = gpt("tiny", 0.1)
        return compiled_gradients(workload.loss_fn, workload.model, workload.batch)[1]

    first, *others = (train(order) for order in (1, 2, 3))
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
