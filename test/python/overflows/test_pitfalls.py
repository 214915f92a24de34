"""Forward passes that 16 bits spoil, each with several constants and in several spellings, against eager fp32."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from benchmarks.workloads import WORKLOADS
from support import DTYPES, Weights, assert_as_fp32, compiled_gradients, make_batch, mlp, relative_error, sgd_step

F16 = {"dtype": torch.float16}
pytestmark = pytest.mark.filterwarnings("ignore::ampc.OverflowWarning")


def run(loss_fn, model, batch, calls=1, **options):
    step = sgd_step(loss_fn, model, lr=0.0, **options)
    return step, [step(*batch) for _ in range(calls)]


def wide_ops(step):
    ops = step.explain(quiet=True).matrix_ops
    return [(op.name, op.operand_type) for op in ops if op.result_type == "f32"]


def cases(**named):
    return pytest.mark.parametrize("spelling", named.values(), ids=named.keys())


@cases(
    fill=lambda x, mask: x.masked_fill(mask, -1e9),
    where=lambda x, mask: torch.where(mask, -3e38, x),
    lowest=lambda x, mask: x + mask * torch.finfo(torch.float32).min,
    infinite=lambda x, mask: x.masked_fill(mask & ~mask.all(-1, keepdim=True), -torch.inf),
)
def test_a_mask_beyond_f16_is_no_overflow(spelling, device):
    def loss_fn(model, x, mask):
        return (model[1](spelling(model[0](x), mask).softmax(-1)) - x).square().mean()

    model = nn.ModuleList([mlp(device), nn.Linear(5, 7)]).to(device)
    batch = make_batch(device)[0], torch.arange(5, device=device) >= torch.arange(9, device=device)[:, None]
    assert_as_fp32(loss_fn, model, batch, **F16)
    step, _ = run(loss_fn, model, batch, **F16)
    assert (step.overflows, wide_ops(step)) == ([], [])


@pytest.mark.parametrize("fill", [-1e9, 7e4])
def test_a_constant_beyond_f16_reaches_a_matrix_op_in_f32(fill, device):
    def loss_fn(model, x, mask):
        return (model(x.masked_fill(mask, fill)) / fill).square().mean()

    x = make_batch(device)[0]
    model, batch = nn.Linear(7, 3).to(device), [x, x > 1]
    assert_as_fp32(loss_fn, model, batch, repair=False, **F16)
    step, (result,) = run(loss_fn, model, batch, **F16)
    assert not result.skipped
    assert "too large for f16" in step.explain(quiet=True).matrix_ops[0].reason


@pytest.mark.parametrize(("size", "eps"), [(2e-4, 1e-12), (3e-8, 1e-20)])
@cases(
    rsqrt=lambda h, eps: h * torch.rsqrt((h * h).mean(-1, keepdim=True) + eps),
    power=lambda h, eps: h / (h.pow(2).sum(-1, keepdim=True) + eps) ** 0.5,
    norm=lambda h, eps: F.normalize(h, eps=eps),
    layer=lambda h, eps: F.rms_norm(h, h.shape[-1:], eps=eps),
)
def test_squares_below_f16(spelling, size, eps, device):
    def loss_fn(model, x):
        return (spelling(model(x * size), eps) - x[:, :5]).square().mean()

    assert_as_fp32(loss_fn, nn.Linear(7, 5, bias=False).to(device), make_batch(device)[:1], **F16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("logit", [12, 9])
@cases(
    builtin=lambda p: F.binary_cross_entropy(p, torch.zeros_like(p)),
    log=lambda p: -(1 - p).log().mean(),
    log1p=lambda p: -torch.log1p(-p).sum(),
)
def test_saturation_before_a_log(spelling, logit, dtype, device):
    model, x = Weights(torch.full((1, 1), float(logit), device=device)), torch.ones(1, 1, device=device)
    result, gradients = compiled_gradients(lambda m, x: spelling((x @ m.w[0]).sigmoid()), model, [x], dtype=dtype)
    assert float(result.loss) == pytest.approx(logit, rel=0.01)
    assert gradients["w.0"].item() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize(("width", "entry"), [(64, 40), (24, 70)])
@cases(
    divided=lambda q, k: q @ k.mT / 8,
    einsum=lambda q, k: torch.einsum("bid,bjd->bij", q, k) * q.shape[-1] ** -0.5,
    baddbmm=lambda q, k: torch.baddbmm(q[..., :1], q, k.mT, alpha=0.1),
    attention=lambda q, k: (q @ k.mT / 2e3).softmax(-1) @ k,
    builtin=lambda q, k: F.scaled_dot_product_attention(q[None], k[None], k[None], scale=1e-3),
)
def test_overflow_before_a_rescale(spelling, width, entry, device):
    model = Weights(*(entry + torch.randint(-2, 3, (2, 2, 6, width)).to(device).float()))
    assert_as_fp32(lambda model: spelling(*model.w).square().mean().sqrt(), model, [], **F16)


LARGE_PRODUCTS = {
    "linear": (lambda x, w: F.linear(x, w), 1024, 10, 8),
    "negative": (lambda x, w: x @ w.T, 300, -50, 6),
    "convolution": (lambda x, w: F.conv1d(x[:, :, None], w[:, :, None])[..., 0], 512, 16, 20),
}


def large_product(name, device):
    product, width, entry, weight = LARGE_PRODUCTS[name]
    model = nn.ModuleList([Weights(weight + torch.randint(2, (4, width)).float()), nn.Linear(4, 2)]).to(device)
    return lambda model, x: product(x, model[0].w[0]), model, [entry + torch.randint(3, (4, width)).float().to(device)]


@pytest.mark.parametrize("name", LARGE_PRODUCTS)
@cases(
    plain=lambda y: y / 1e5,
    tanh=lambda y: (y / 1e5).tanh(),
    denominator=lambda y: 1 / (0.5 + y.abs() / 1e5),
    clamp=lambda y: y.clamp(-2e5, 2e5) / 1e5,
    sigmoid=lambda y: (y * 1e-5).sigmoid(),
)
def test_an_activation_beyond_f16_is_widened_even_if_hidden(spelling, name, device):
    product, model, batch = large_product(name, device)

    def loss_fn(model, x):
        return (model[1](spelling(product(model, x))) + 1).square().mean()

    assert_as_fp32(loss_fn, model, batch, **F16)
    step, results = run(loss_fn, model, batch, calls=2, loss_scale=ampc.LossScale(init=256), **F16)
    assert [(result.skipped, result.scale) for result in results] == [(True, 256), (False, 256)]
    assert [(event.cause, event.name) for event in step.overflows] == [(ampc.Cause.FORWARD, "#0")]
    assert [name for name, _ in wide_ops(step)] == ["#0"]


@cases(
    relu=lambda y, labels: (-y).relu().sum() + 1,
    exp=lambda y, labels: (-y).exp().sum(),
    softmax=lambda y, labels: F.cross_entropy(-F.pad(y, (0, 1)) / 1e5, labels),
    comparison=lambda y, labels: torch.where(y > 1e6, 0, y.tanh()).sum(),
    minimum=lambda y, labels: F.pad(y, (0, 1), value=9e4).amin(),
)
def test_an_overflow_is_noticed_though_the_loss_is_finite(spelling, device):
    product, model, (x,) = large_product("linear", device)
    batch = x, torch.full((4,), 4, device=device)
    options = {"loss_scale": ampc.LossScale(init=1), **F16}
    step, (result,) = run(lambda model, x, labels: spelling(product(model, x), labels), model, batch, **options)
    assert math.isfinite(result.loss)
    assert result.skipped
    assert step.overflows[-1].magnitude == pytest.approx(product(model, x).max().item())


def positions(count, device):
    return torch.arange(count, device=device).float()[:, None]


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 1024), (torch.bfloat16, 300), (torch.float16, 2500)])
@cases(
    constant=lambda ids, w: (positions(len(ids), ids.device) @ w[None]).cos(),
    given=lambda ids, w: (ids.float()[:, None] @ w[None]).cos(),
    rotary=lambda ids, w: torch.cat([(w[None, :, None] @ ids[None, None].float()).mT[0]] * 2, -1).sin(),
    counted=lambda ids, w: F.linear((ids >= 0).cumsum(0).float()[:, None] / 7, w[:, None], w).sin(),
    absolute=lambda ids, w: (ids.float()[:, None] @ w[None]).abs().cos(),
    fraction=lambda ids, w: (ids.float()[:, None] @ w[None, 1:] + 0.0005).frac(),
    no_wave=lambda ids, w: (positions(len(ids), ids.device) / len(ids) @ w[None]).diff(dim=0) * len(ids),
)
def test_positions_keep_their_digits(spelling, dtype, count, device):
    def loss_fn(model, ids):
        waves = spelling(ids, model.w[0])
        return (waves - 1).square().mean(), waves

    model, ids = Weights(torch.tensor([1, 0.37, 0.011], device=device)), torch.arange(count, device=device)
    step, (result,) = run(loss_fn, model, [ids], dtype=dtype)
    assert relative_error(result.extras, loss_fn(model, ids)[1]) < 1e-3
    assert wide_ops(step) == [("#0", "f32")]
    assert_as_fp32(lambda *arguments: loss_fn(*arguments)[0], model, [ids], dtype=dtype)


@cases(
    learned_rates=lambda model, ids: ids.float()[:, None] @ model[1](model[0].bias[None]),
    two_layers=lambda model, ids: model[1](model[0](positions(len(ids), ids.device))),
)
def test_a_large_phase_is_followed_through_layers(spelling, device):
    model = nn.ModuleList([nn.Linear(1, 4), nn.Linear(4, 4)]).to(device)
    step, _ = run(lambda *arguments: spelling(*arguments).cos().mean(), model, [torch.arange(1024, device=device)])
    assert step.explain(quiet=True).matrix_ops[-1].operand_type == "f32"


@cases(times=lambda loss: loss * 1e-6, over=lambda loss: (loss + loss.square() / 2) / 3e9)
def test_a_tiny_loss_over_a_large_batch(spelling, device):
    batch = torch.randn(2048, 8).to(device), torch.randint(64, (2048,)).to(device)
    result = assert_as_fp32(
        lambda model, x, y: spelling(F.cross_entropy(model(x), y)), nn.Linear(8, 64).to(device), batch, **F16
    )
    assert result.scale == 65536


@pytest.mark.parametrize("dtype", DTYPES)
@cases(
    distance=lambda a, b: ((a * a).sum(-1, keepdim=True) - 2 * a @ b.T + (b * b).sum(-1)).diagonal().sqrt(),
    cosine=lambda a, b: -(1 - F.normalize(a) @ F.normalize(b).T).diagonal().log(),
)
def test_what_cancels_before_a_root_or_a_log_stays_wide(spelling, dtype, device):
    a = torch.randn(6, 16)
    model = Weights(a, a + 0.03 * torch.randn_like(a)).to(device)
    assert_as_fp32(lambda model: spelling(*model.w).mean(), model, [], dtype=dtype, repair=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1001, 67])
def test_odd_sizes(width, dtype, device):
    model = nn.Sequential(nn.Linear(7, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 5)).to(device)
    assert_as_fp32(lambda model, x, y: F.cross_entropy(model(x), y), model, make_batch(device), dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_workloads_keep_their_matrix_work_in_16_bits(name, dtype):
    workload = WORKLOADS[name]("tiny", 0.1)
    step, _ = run(workload.loss_fn, workload.model, workload.batch, dtype=dtype, loss_scale=1)
    assert step.explain(quiet=True).narrow_share >= 0.95
