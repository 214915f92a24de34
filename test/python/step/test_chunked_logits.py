"""Logits that feed only a loss are computed in chunks of rows, and give the gradients of eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from ampc._settings import Settings
from support import DTYPES, compiled_gradients, cpu_autocast_gradients, eager_gradients, relative_error, sgd_step

CLASSES, WIDTH = 1027, 8


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    options = Settings.pipeline_options
    monkeypatch.setattr(Settings, "pipeline_options", lambda *given: options(*given) + " chunk-rows=16")


class Model(nn.Module):
    def __init__(self, bias=False, tied=False):
        super().__init__()
        self.table, self.mix = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES, bias)
        self.teacher = nn.Linear(WIDTH, CLASSES).requires_grad_(False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.mix(self.table(tokens)).tanh())


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def log_probabilities(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1) * (labels >= 0)


def distil(model, tokens, _):
    teacher = model.teacher(model.table(tokens).detach())
    return F.kl_div((model(tokens) / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")


def z_loss(model, tokens, labels):
    logits = model(tokens)
    return entropy(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean()


def with_accuracy(model, tokens, labels):
    logits = model(tokens)
    return entropy(logits, labels), (logits.argmax(-1) == labels).sum()


def preference(model, tokens, labels):
    totals = log_probabilities(model(tokens), labels).sum(1)
    return -F.logsigmoid(0.05 * (totals[0] - totals[1:])).mean()


def focal(model, tokens, labels):
    losses = entropy(model(tokens), labels, reduction="none")
    return ((1 - (-losses / 8).exp()) ** 2 * losses).mean()


# Each with the number of loops that it takes.
LOSSES = {
    "plain": (1, lambda m, x, y: entropy(m(x), y)),
    "shifted": (1, lambda m, x, y: entropy(m(x).float()[..., :-1, :].contiguous(), y[..., 1:])),
    "two widenings": (1, lambda m, x, y: entropy(m.head((m.table(x)[..., :4] @ m.mix.weight[:4]).tanh())[1:], y[1:])),
    "capped": (1, lambda m, x, y: entropy(3 * (m(x) / 3).tanh(), y)),
    "smoothed": (1, lambda m, x, y: entropy(m(x), y, label_smoothing=0.1)),
    "weighted": (1, lambda m, x, y: entropy(m(x), y, weight=torch.linspace(1, 2, CLASSES, device=x.device))),
    "classes last": (1, lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y)),
    "cut classes": (1, lambda m, x, y: entropy(m(x)[..., :1000], y.clamp(max=999))),
    "log-probabilities": (1, lambda m, x, y: -log_probabilities(m(x), y).mean(1).sum()),
    "unit rows": (1, lambda m, x, y: F.normalize(m(x), dim=-1, eps=0)[..., :3].sum()),
    "z-loss": (1, z_loss),
    "distillation": (1, distil),
    "accuracy": (1, with_accuracy),
    "focal": (1, focal),
    "preference": (2, preference),
}


def batch_on(device, shape=(3, 23)):
    labels = torch.randint(CLASSES, shape)
    labels[0, -5:] = -100
    return torch.randint(CLASSES, shape).to(device), labels.to(device)


def loops_of(loss_fn, model, batch, **options):
    step = sgd_step(loss_fn, model, lr=0, **options)
    step(*batch)
    return step.ir("amp-chunk-rows").count("amp.chunks")


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradients_are_those_of_eager(name, device):
    (loops, loss_fn), model, batch = LOSSES[name], Model(bias=True).to(device), batch_on(device)
    wanted, expected = eager_gradients(loss_fn, model, batch)
    result, found = compiled_gradients(loss_fn, model, batch, opt_level="O0", fullgraph=True)
    loss, extras = wanted if isinstance(wanted, tuple) else (wanted, None)
    torch.testing.assert_close((result.loss, found), (loss, expected), rtol=1e-4, atol=1e-5)
    assert result.extras == extras
    assert loops_of(loss_fn, model, batch, opt_level="O0") == loops


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "tied"), [((3, 23), False), ((2, 32), True)])
def test_in_sixteen_bits(shape, tied, dtype, device):
    model, batch = Model(bias=not tied, tied=tied).to(device), batch_on(device, shape)
    _, expected = eager_gradients(z_loss, model, batch)
    _, found = compiled_gradients(z_loss, model, batch, dtype=dtype)
    limit = 1.5 * relative_error(cpu_autocast_gradients(z_loss, model, batch, dtype), expected)
    assert relative_error(found, expected) < limit
    assert loops_of(z_loss, model, batch, dtype=dtype) == 1


WHOLE = {
    "returned": lambda m, x, y: (entropy(logits := m(x), y), logits.detach()),
    "read by a product": lambda m, x, y: (m(x).relu() @ m.table.weight).square().mean(),
    "pooled over positions": lambda m, x, y: m(x).amax(1).square().mean(),
    "normalised over rows": lambda m, x, y: entropy(m(x).softmax(1), y),
}


@pytest.mark.parametrize("name", WHOLE)
def test_logits_that_are_needed_whole(name):
    model, batch = Model(), batch_on("cpu")
    _, found = compiled_gradients(WHOLE[name], model, batch, opt_level="O0")
    torch.testing.assert_close(found, eager_gradients(WHOLE[name], model, batch)[1], rtol=1e-4, atol=1e-5)
    assert loops_of(WHOLE[name], model, batch) == 0


def test_a_plain_loss_takes_no_further_product_and_no_whole_logits():
    step = sgd_step(LOSSES["plain"][1], Model())
    step(*batch_on("cpu", (16, 64)))
    explanation = step.explain(quiet=True)
    forward = sum(op.flops for op in explanation.matrix_ops)
    assert sum(command.flops for command in explanation.commands) == 3 * forward
    assert explanation.memory[0].bytes < 16 * 64 * CLASSES * 2 / 4


def test_lengths_that_change_and_a_window():
    model, twin = Model(tied=True), Model(tied=True)
    twin.load_state_dict(model.state_dict())
    loss_fn, optimizer = LOSSES["shifted"][1], torch.optim.SGD(twin.parameters(), 0.1)
    step = sgd_step(loss_fn, model, accumulate=2, opt_level="O0", fullgraph=True)
    for count, length in enumerate((23, 40, 7, 33, 17, 50)):
        step(*(batch := batch_on("cpu", (3, length))))
        (loss_fn(twin, *batch) / 2).backward()
        if count % 2:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_bad_label_names_its_line():
    tokens, labels = batch_on("cpu")
    labels[2, 20] = CLASSES
    with pytest.raises(ampc.Error, match=r"test_chunked_logits.py:\d+: .*outside"):
        sgd_step(LOSSES["plain"][1], Model())(tokens, labels)
