"""`step.check()`: it raises no false alarm, and misses no fault."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ampc._capture.ops import RULES
from support import Weights, assert_identical, classify, eager_gradients, make_batch, mlp, relative_error, sgd_step

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
WHOLE_AND_IN_PIECES = pytest.mark.parametrize("cuts", [False, True], ids=["whole", "pieces"])


def cut(x, cuts):
    return x * 2 if cuts and x.sum() > 1e30 else x


class Adapted(nn.Module):
    """A frozen 16-bit base between trained layers."""

    def __init__(self, dtype, cuts=False):
        super().__init__()
        self.stem, self.head, self.cuts = nn.Linear(7, 16), nn.Linear(16, 5), cuts
        layers = nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.BatchNorm1d(16)
        self.base = nn.Sequential(*layers, nn.Linear(16, 16)).to(dtype).requires_grad_(False)

    def forward(self, x):
        x = self.base[:3](self.stem(x).to(self.base[0].weight.dtype))
        x = x + 1
        x[:, :2] *= 1.1
        return self.head(self.base[3:](cut(x, self.cuts)).float())


@WHOLE_AND_IN_PIECES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_16_bit_base_is_run_in_fp32(dtype, cuts):
    model, batch = Adapted(dtype, cuts), make_batch("cpu")
    step, before = sgd_step(classify, model, opt_level="O0"), copy.deepcopy(model.state_dict())
    report = step.check(*batch)
    assert report, report
    assert cuts or report.gradient_error < 1e-5
    assert_identical(model.state_dict(), before)
    model.base[3].eval()
    expected = classify(copy.deepcopy(model).float(), *batch).item()
    assert step.check(*batch).eager_loss == pytest.approx(expected, rel=1e-6)


def test_16_bit_constants_and_draws_at_o0():
    def loss_fn(model, x):
        table = (torch.arange(5).bfloat16() / 7).exp()
        noise = torch.randn(9, 5, dtype=torch.bfloat16) + torch.zeros(5, dtype=torch.float16).add_(x[0, :5]) / 3
        return (model(x) * table + noise).square().mean()

    report = sgd_step(loss_fn, mlp("cpu"), opt_level="O0").check(torch.randn(9, 7))
    assert report, report
    assert report.gradient_error < 1e-5


def test_16_bit_code_between_pieces_is_run_in_fp32():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.autocast("cpu"):
                return (x @ table).float()

        @staticmethod
        def backward(ctx, gradient):
            # NumPy keeps this out of the program.
            return (torch.from_numpy(gradient.numpy()).bfloat16() @ table.T).float()

    model, x, table = nn.Linear(7, 9), torch.randn(4, 7), torch.randn(9, 3).bfloat16()
    report = sgd_step(lambda model, x: Product.apply(model(x)).square().mean(), model, opt_level="O0").check(x)
    assert report, report
    assert report.eager_loss == pytest.approx((model(x) @ table.float()).square().mean().item(), rel=1e-6)
    assert report.gradient_error > 1e-4


@pytest.mark.parametrize("where", ["within", "around"])
def test_autocast_regions_do_not_reach_the_reference(where, device):
    def loss_fn(model, *batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=where == "within"):
            return classify(model, *batch)

    model, batch = mlp(device), make_batch(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=where == "around"):
        report = sgd_step(loss_fn, model, opt_level="O0").check(*batch)
    assert report.eager_loss == pytest.approx(classify(model, *batch).item(), rel=1e-6)
    assert report.gradient_error < 1e-5


@pytest.mark.parametrize("spelling", ["older", "general", "per op"])
def test_tf32_is_off_meanwhile_and_is_put_back(spelling, device):
    owners, seen = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul), []

    def precisions():
        return [owner.fp32_precision for owner in owners]

    def loss_fn(model, *batch):
        logits = model(batch[0])
        logits.register_hook(lambda _: seen.extend(precisions()))
        return F.cross_entropy(logits, batch[1])

    original = precisions()
    try:
        if spelling == "older":
            torch.set_float32_matmul_precision("medium")
        for owner in {"older": (), "general": [torch.backends], "per op": owners}[spelling]:
            owner.fp32_precision = "tf32"
        before = precisions()
        assert sgd_step(loss_fn, mlp(device), opt_level="O0").check(*make_batch(device))
        assert set(seen) == {"ieee"}
        assert precisions() == before
        if spelling == "older":
            assert torch.get_float32_matmul_precision() == "medium"
        if spelling == "general":
            torch.backends.fp32_precision = "none"
            assert precisions() == original
    finally:
        torch.set_float32_matmul_precision("highest")
        for owner in (torch.backends, *owners):
            owner.fp32_precision = "none"


def touchy(cuts=False):
    """Batch norms over few rows magnify rounding."""
    blocks = [nn.Sequential(nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(5)]
    model = nn.Sequential(nn.Linear(7, 32), *blocks, nn.Tanh(), nn.Linear(32, 5))
    return lambda model, x, y: F.cross_entropy(model[3:](cut(model[:3](x), cuts)), y), model, make_batch("cpu", 16)


@WHOLE_AND_IN_PIECES
def test_an_error_like_autocasts_is_no_fault(cuts):
    loss_fn, model, batch = touchy(cuts)
    report = sgd_step(loss_fn, model).check(*batch)
    exact, theirs = (eager_gradients(loss_fn, model, batch, dtype)[1] for dtype in (None, torch.bfloat16))
    assert report, report
    assert 0.03 < report.gradient_error < report.tolerance
    assert report.autocast_error == pytest.approx(relative_error(theirs, exact), rel=0.5)
    assert "autocast" in str(report)


@WHOLE_AND_IN_PIECES
def test_a_fault_smaller_than_autocasts_error_is_found(cuts, monkeypatch):
    loss_fn, model, batch = touchy(cuts)
    right = RULES["tanh"]
    monkeypatch.setitem(RULES, "tanh", lambda x: right(x) * 1.01)
    report = sgd_step(loss_fn, model).check(*batch)
    assert report.gradient_error < report.tolerance
    assert not report
    assert "the same step at O0" in str(report)


def test_autocast_leaves_the_users_f32_regions_alone():
    def loss_fn(model, *batch):
        with torch.autocast("cpu", enabled=False):
            return classify(model, *batch)

    assert sgd_step(loss_fn, mlp("cpu")).check(*make_batch("cpu")).autocast_error < 1e-6


def test_autocast_has_a_figure_for_a_recurrent_layer():
    report = sgd_step(lambda model, x: model(x)[0].square().mean(), nn.LSTM(4, 8)).check(torch.randn(5, 3, 4))
    assert report, report
    assert 1e-4 < report.autocast_error < 0.03


def test_a_loss_whose_terms_cancel():
    model, x = nn.Linear(7, 1), torch.randn(9, 7)
    offset = model(x).mean().item()
    report = sgd_step(lambda model, x: model(x).mean() - offset, model).check(x)
    assert abs(report.loss) > 2 * abs(report.eager_loss)
    assert report, report


def test_a_relu_that_rounding_flips_at_o0(monkeypatch):
    def check():
        model = Weights(torch.cat([torch.zeros(1, 4), torch.randn(7, 4)]))
        return sgd_step(lambda model, x: (model.w[0] @ x).relu().sum(), model, opt_level="O0").check(torch.ones(4, 3))

    right = RULES["relu"]
    monkeypatch.setitem(RULES, "relu", lambda x: right(x + 1e-8))
    report = check()
    assert report.gradient_error > 0.1
    assert report, report
    monkeypatch.setitem(RULES, "relu", lambda x: right(x + 100))
    assert not check()


def test_a_batch_that_fp32_cannot_handle_is_named():
    x, labels = make_batch("cpu")
    report = sgd_step(classify, mlp("cpu")).check(x * torch.nan, labels)
    assert not report
    assert "not finite in eager fp32" in str(report)
