"""The value and gradient of matrix products, norms, losses and attention."""

import pytest
import torch
import torch.nn.functional as F

from support import Weights, check_function, make_batch, mlp, sgd_step

sdpa = F.scaled_dot_product_attention

LAYERS = {
    "mm": (torch.mm, (5, 7), (7, 3)),
    "vectors": (lambda a, v: (a @ v, v @ a.mT, v @ v, torch.mv(a[0], v), torch.outer(v, v)), (2, 5, 7), (7,)),
    "folded": (torch.matmul, (2, 3, 5, 7), (7, 3)),
    "broadcast_batch": (lambda a, b: (a @ b, a[0, 0] @ b), (2, 1, 5, 7), (3, 7, 4)),
    "sizes_of_one": (lambda a, b: (a @ b, b @ a), (1, 7), (7, 1)),
    "linear": (lambda x, w, b: (F.linear(x, w, b), F.linear(x[0, 0], w)), (2, 5, 67), (33, 67), (33,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), (3,), (5, 7), (7, 3)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, alpha=0.5), (5, 3), (2, 5, 7), (2, 7, 3)),
    "einsum": (lambda q, r: torch.einsum("bhid,bijd->bhij", q, r), (2, 3, 5, 7), (2, 5, 4, 7)),
    "softmax": (lambda x: (x.softmax(-1), x.softmax(0), (x * 40).log_softmax(1), F.softmin(x, 2)), (3, 5, 67)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x + 10, (67,), w, b), (3, 5, 67), (67,), (67,)),
    "layer_norm_2d": (lambda x, w: F.layer_norm(x, (5, 7), w, eps=0.1), (3, 5, 7), (5, 7)),
    "rms_norm": (lambda x, w: (F.rms_norm(x, (67,), w, 1e-6), F.rms_norm(x, (5, 67))), (3, 5, 67), (67,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (3, 6, 7), (6,), (6,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), (3, 6, 7), (6,), (6,)),
    "instance_norm": (lambda x, w: F.instance_norm(x, weight=w), (3, 6, 7), (6,)),
    "bilinear": (F.bilinear, (2, 3, 4), (2, 3, 5), (6, 4, 5), (6,)),
    "addbmm": (lambda c, a, b: torch.addbmm(c, a, b, beta=2), (3,), (2, 5, 7), (2, 7, 3)),
    "cdist": (lambda a, b: (torch.cdist(a, b), torch.cdist(a[0], a[0]), torch.cdist(a, b, 1)), (2, 5, 7), (4, 7)),
    "angles": (lambda x, y: ((x * 9).atan(), x.atan2(y), x.tanh().asin(), y.tanh().acos(), x.hypot(y)), (40,), (40,)),
    "angles_at_zero": (lambda x: [f(x - x.detach()) for f in (torch.atan, torch.asin, torch.acos, torch.asinh)], (3,)),
    "areas": (lambda x: ((x * 9).asinh(), (x.exp() + 1).acosh(), F.rrelu(x)), (40,)),
    "signs": (lambda x, y: (x.fmax(y), x.fmin(y), x.copysign(y), x.copysign(-0.0), (y * 0).signbit()), (40,), (40,)),
    "distribution": (lambda x, y: torch.distributions.Normal(x, y.exp(), True).log_prob(y), (3, 7), (7,)),
    "native_layer_norm": (lambda x, w: torch.native_layer_norm(x, (7,), w, None, 1e-5), (3, 7), (7,)),
    "native_batch_norm": (lambda x, w: torch.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-5), (6, 7), (7,)),
    "tiny_cosine": (lambda x, y: F.cosine_similarity(x / 100, y, eps=0.1), (3, 7), (3, 7)),
    "dropout_off": (lambda x: (F.dropout(x, 0.5, training=False), F.dropout(x, 0.0), F.dropout(x, 1.0)), (3, 7)),
}
ATTENTION = {
    "plain": (sdpa, (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
    "causal": (lambda *x: sdpa(*x, is_causal=True, scale=0.2), (1, 2, 131, 9), (1, 2, 131, 9), (1, 2, 131, 9)),
    "causal_more_keys": (lambda *x: sdpa(*x, is_causal=True), (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
    "wider_values": (sdpa, (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 11)),
    "no_heads": (lambda q, k: (sdpa(q, k, k), sdpa(q[0], k[0], k[0])), (3, 5, 8), (3, 7, 8)),
    "five_dimensions": (lambda q, k: sdpa(q, k, k), (2, 2, 3, 5, 8), (2, 2, 3, 7, 8)),
    "grouped": (lambda *x: sdpa(*x, enable_gqa=True), (2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
    "learned_mask": (sdpa, (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (3, 5, 7)),
    "boolean_mask": (lambda q, k, m: sdpa(q, k, k, m > 0), (2, 3, 5, 8), (2, 3, 7, 8), (2, 1, 1, 7)),
    "hidden_rows": (lambda q, k, m: sdpa(q, k, k, (m > 0).expand(5, 7)), (2, 3, 5, 8), (2, 3, 7, 8), (5, 1)),
}
# `x` and `y` are 6 by 5, and `t` holds a class for each row.
LOSSES = {
    "cross_entropy": lambda x, y, t, r: F.cross_entropy(x * 10, t, reduction=r),
    "ignored": lambda x, y, t, r: F.cross_entropy(x, t.masked_fill(t == 1, -100), reduction=r),
    "weighted_smooth": lambda x, y, t, r: F.cross_entropy(
        x, t, y[0].detach().abs(), ignore_index=1, label_smoothing=0.2, reduction=r
    ),
    "soft": lambda x, y, t, r: F.cross_entropy(x, y.softmax(1), y[0].detach().abs(), label_smoothing=0.1, reduction=r),
    "spatial": lambda x, y, t, r: F.cross_entropy(x.view(2, 3, 5).mT, t.view(2, 3), reduction=r),
    "unbatched": lambda x, y, t, r: F.cross_entropy(x[0], t[0], reduction=r),
    "nll": lambda x, y, t, r: F.nll_loss(x.log_softmax(1), t, y[0].detach().abs(), ignore_index=1, reduction=r),
    "mse": lambda x, y, t, r: F.mse_loss(x, y, reduction=r),
    "l1": lambda x, y, t, r: F.l1_loss(x, y, reduction=r),
    "smooth_l1": lambda x, y, t, r: F.smooth_l1_loss(x, y, beta=0.5, reduction=r),
    "huber": lambda x, y, t, r: F.huber_loss(x, y, delta=0.7, reduction=r),
    "kl_div": lambda x, y, t, r: F.kl_div(x.log_softmax(1), y.softmax(1), reduction=r.replace("mean", "batchmean")),
    "bce": lambda x, y, t, r: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y.detach().abs(), reduction=r),
    "bce_saturated": lambda x, y, t, r: F.binary_cross_entropy(
        (x.sign() * 200 + x).sigmoid(), (y > 0) * 1.0, reduction=r
    ),
    "bce_logits": lambda x, y, t, r: F.binary_cross_entropy_with_logits(
        x * 30 - (x[0] * 30).detach(), y.sigmoid(), pos_weight=y[0].detach().abs(), reduction=r
    ),
    "margin_ranking": lambda x, y, t, r: F.margin_ranking_loss(x[:, 0], y[:, 0], t.sign() * 2.0 - 1, reduction=r),
    "gaussian": lambda x, y, t, r: F.gaussian_nll_loss(x, y, y[:, 0].square(), True, 0.5, r),
    "cosine": lambda x, y, t, r: F.cosine_embedding_loss(x, y, t.sign() * 2 - 1, reduction=r),
    "poisson": lambda x, y, t, r: F.poisson_nll_loss(x, y.abs(), reduction=r),
    "soft_margin": lambda x, y, t, r: F.multilabel_soft_margin_loss(x, (y > 0) * 1.0, reduction=r),
    "multi_margin": lambda x, y, t, r: F.multi_margin_loss(
        x + (x.round() - x).detach(), t, weight=y[0].detach().abs(), reduction=r
    ),
    "multilabel_margin": lambda x, y, t, r: F.multilabel_margin_loss(
        x + (x.round() - x).detach(), torch.stack([t, t.flip(0) - 1, t - 1, t * 0 - 1, t], 1), reduction=r
    ),
    "multilabel_unbatched": lambda x, y, t, r: F.multilabel_margin_loss(
        x[0], t[1:].flip(0) - 1 - (t[1:] == 2).long(), reduction=r
    ),
    "triplet": lambda x, y, t, r: F.triplet_margin_loss(x, y, y.flip(0), reduction=r),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, device):
    function, *shapes = LAYERS[name]
    check_function(function, [torch.randn(shape) for shape in shapes], device)


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, device):
    function, *shapes = ATTENTION[name]
    check_function(function, [torch.randn(shape) for shape in shapes], device)


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name, device):
    def with_each_reduction(*inputs):
        return [LOSSES[name](*inputs, reduction) for reduction in ("none", "mean", "sum")]

    check_function(
        with_each_reduction, [torch.randn(6, 5), torch.randn(6, 5), torch.tensor([0, 1, 4, 1, 2, 3])], device
    )


@pytest.mark.parametrize(
    ("make_mask", "causal", "masked"),
    [
        (lambda ones: ones.tril().bool(), True, False),
        (lambda ones: (ones * -torch.inf).triu(1), True, False),
        (lambda ones: ones.bool(), False, False),
        (lambda ones: ones.tril(1).bool(), False, True),
        (lambda ones: (ones * -5).triu(1), False, True),
    ],
)
def test_constant_masks(make_mask, causal, masked, device):
    def attend(x):
        return sdpa(x, x, x, make_mask(torch.ones(5, 5, device=device)))

    x = torch.randn(2, 3, 5, 8).to(device)
    check_function(attend, [x], device)
    step = sgd_step(lambda model: attend(model.w[0]).sum(), Weights(x))
    step()
    lines = step.ir("amp-lower-attention").splitlines()
    (line,) = (line.partition(" loc(")[0] for line in lines if "amp.flash_attention " in line)
    assert ("causal" in line, "mask" in line or "lookahead" in line) == (causal, masked)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode, device):
    def pool(table, tokens, offsets):
        ragged = F.embedding_bag(tokens, table, offsets, mode=mode, padding_idx=2)
        tied = F.embedding_bag(tokens, table + (table.round() - table).detach(), offsets, mode=mode, padding_idx=-1)
        return ragged, tied, F.embedding_bag(tokens.view(2, 4), table, mode=mode)

    check_function(
        pool, [torch.randn(9, 5), torch.tensor([1, 2, 8, 0, 2, 5, 7, 3]), torch.tensor([0, 3, 3, 4, 5])], device
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_unreduced_cross_entropy_as_the_batch_size_changes(smoothing, device):
    def loss_fn(model, x, labels):
        losses = F.cross_entropy(model(x), labels, reduction="none", label_smoothing=smoothing)
        return losses.mean(), losses

    model = mlp(device)
    step = sgd_step(loss_fn, model, opt_level="O0")
    for rows in (16, 11, 5):
        batch = make_batch(device, rows)
        expected = loss_fn(model, *batch)[1]
        torch.testing.assert_close(step(*batch).extras, expected)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"weight": torch.arange(5.0)}])
def test_cross_entropy_with_every_label_ignored(options, device):
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    logits = torch.randn(9, 5).to(device).requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(lambda x, labels: F.cross_entropy(x, labels, **options), backend="ampc")
    loss = compiled(logits, torch.full((9,), -100, device=device))
    loss.backward()
    assert loss.isnan()
    assert torch.equal(logits.grad, torch.zeros_like(logits))
