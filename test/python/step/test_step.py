"""Batches, extras, programs, `ir` and `check`."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampc
from ampc._capture import cache
from support import (
    Weights,
    assert_identical,
    assert_same_weights,
    classify,
    eager_step,
    make_batch,
    mlp,
    sgd_step,
    training_state,
)

Example = collections.namedtuple("Example", "x labels")


@dataclasses.dataclass
class Options:
    factor: float
    offset: torch.Tensor


def test_nested_batches_and_extras(device):
    def loss_fn(model, batch, options):
        x, labels = batch["examples"][0]
        logits = model(x) * options.factor + options.offset
        extras = {"logits": logits, "hits": [(logits.argmax(1) == labels).sum(), labels > 2], "x": x, "again": x}
        return F.cross_entropy(logits, labels), (extras, batch["name"], None, x[:0], x.half())

    model = mlp(device)
    step, pairs = sgd_step(loss_fn, model, opt_level="O0"), []
    for factor in (2.0, 3.0, 2.0):
        batch = collections.UserDict(
            examples=[Example(*make_batch(device))], name=b"a", unused=torch.ones(2).to(device)
        )
        arguments = batch, Options(factor, torch.randn(()))
        pairs.append((loss_fn(model, *arguments), step(*arguments)))
    for (loss, extras), result in pairs:
        assert result.extras[1:3] == (b"a", None)
        torch.testing.assert_close((result.loss, result.extras[0], result.extras[3:]), (loss, extras[0], extras[3:]))


def test_inputs_of_any_layout_and_type(device):
    model, (x, labels) = mlp(device), make_batch(device)
    x = x.half().float()
    step = sgd_step(lambda model, x, labels: classify(model, x.float(), labels.long()), model, lr=0.0)
    expected = step(x, labels).loss
    for variant in (x.t().contiguous().t(), torch.cat([x[:1], x])[1:], x.double(), x.half()):
        assert_identical(step(variant, labels.to(torch.uint8)).loss, expected)
    assert_identical(step(x[:1].expand(9, 7), labels).loss, step(x[:1].repeat(9, 1), labels).loss)


def test_weights_mapped_at_an_odd_address():
    model, batch = mlp("cpu"), make_batch("cpu")
    twin, weight = copy.deepcopy(model), model[0].weight
    mapped = torch.frombuffer(bytearray(weight.nbytes + 1), dtype=weight.dtype, offset=1)
    weight.data = mapped.view_as(weight).copy_(weight.data)
    step = sgd_step(classify, model, opt_level="O0")
    assert step.check(*batch)
    step(*batch)
    eager_step(classify, twin, torch.optim.SGD(twin.parameters(), lr=0.1), batch)
    assert_same_weights(model, twin)


def test_programs_are_bounded_and_share_one_state(device, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 2)
    model = mlp(device)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.Adam(m.parameters(), lr=0.01) for m in (model, twin))
    step = ampc.compile_step(classify, model, optimizer, opt_level="O0")

    def train(*sizes):
        for batch in (make_batch(device, rows) for rows in sizes):
            step(*batch)
            eager_step(classify, twin, twin_optimizer, batch)

    train(3, 1, 3, 1, 5, 3, 1, 6)
    assert len(step._loop.whole.plans.plans) == 2
    monkeypatch.setattr(cache, "MAX_TRACES", 2)
    with pytest.warns(UserWarning, match="traced this more than 2 times"):
        train(1, 7, 3)
    assert_same_weights(model, twin)
    assert len(step._loop.whole.plans.traces) == 2


def test_modes_and_replaced_modules_are_followed(device):
    model, batch = mlp(device, dropout=0.5, norm=True), make_batch(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = ampc.compile_step(classify, model, optimizer, opt_level="O0")
    step(*batch)

    def replace_head():
        model[4] = nn.Linear(13, 11).to(device)
        optimizer.param_groups[0]["params"] = list(model.parameters())

    swaps = [lambda slope=slope: model.__setitem__(2, nn.LeakyReLU(slope)) for slope in (0.1, 0.2, 0.3, 0.4)]
    for change in (model.eval, *swaps, replace_head):
        change()
        expected = classify(model, *batch)
        torch.testing.assert_close(step(*batch).loss, expected)
    assert model[1].num_batches_tracked == 1
    assert step.state_dict()["controls"]["amp:counter"] == 7


def test_tensors_from_outside_are_read_in_every_step(device):
    model, teacher, weights = mlp(device), mlp(device), torch.rand(5).to(device)
    model.register_buffer("shift", torch.rand(5, dtype=torch.float64).to(device))

    def loss_fn(model, x, labels):
        with torch.no_grad():
            targets = teacher(x).softmax(-1)
        return F.cross_entropy(model(x) + model.shift.float(), targets, weights)

    step, batch = sgd_step(loss_fn, model, opt_level="O0"), make_batch(device)
    for _ in range(2):
        expected = loss_fn(model, *batch)
        torch.testing.assert_close(step(*batch).loss, expected)
        for tensor in (weights, teacher[4].weight.data, model.shift):
            tensor.mul_(3)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({'we"ird\\ é:{type}\n': nn.Linear(7, 5)})
        self.frozen = nn.Parameter(torch.randn(5).bfloat16(), requires_grad=False)
        self.register_buffer("average", torch.zeros(5))
        self.register_buffer("history", torch.zeros(3, dtype=torch.long))
        self.register_buffer("seen", torch.tensor(False))
        self.cache = None

    def forward(self, x):
        if self.cache is None:
            self.cache = torch.arange(5, device=x.device) / 5
        (layer,) = self.layers.values()
        y = layer(x) + self.cache + self.frozen - self.average * self.seen
        self.average = 0.5 * self.average + y.detach().mean(0)
        self.history[1:] = self.history[:-1].clone()
        self.history[0] += (y > 0).sum()
        self.seen = torch.ones_like(self.seen)
        return y


def test_buffers_written_in_every_way(device):
    model = Stateful().to(device)
    twin = copy.deepcopy(model)
    step, twin_optimizer = sgd_step(classify, model, opt_level="O0"), torch.optim.SGD(twin.parameters(), lr=0.1)
    assert step.check(*make_batch(device))
    for batch in [make_batch(device) for _ in range(4)]:
        step(*batch)
        eager_step(classify, twin, twin_optimizer, batch)
    assert_same_weights(model, twin)
    assert torch.equal(model.cache, twin.cache)


def test_autograd_notices_the_update(device):
    model, batch = mlp(device), make_batch(device)
    loss = classify(model, *batch)
    sgd_step(classify, model)(*batch)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_surrounding_modes_make_no_difference(device):
    model, batch = mlp(device), make_batch(device)
    expected = sgd_step(classify, model, lr=0.0)(*batch)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast(device.type)):
        with mode:
            step = sgd_step(classify, model, lr=0.0)
            assert step(*batch).grad_norm == expected.grad_norm
            assert step.check(*batch)


def test_ir(device):
    step = sgd_step(classify, mlp(device))
    with pytest.raises(ampc.Error, match="no IR yet"):
        step.ir("input")
    step(*make_batch(device))
    assert f'loc("4/0"("{classify.__code__.co_filename}":{classify.__code__.co_firstlineno + 1}:0))' in step.ir("input")
    assert "bf16" not in step.ir("input")
    assert "bf16" in step.ir("amp-assign-precision")
    assert "amp.kernel" in step.ir("amp-fuse")
    for stage in ("amp-nothing", "amp-fuse dtype=f16"):
        with pytest.raises(ampc.Error, match=stage):
            step.ir(stage)


@pytest.mark.parametrize(("opt_level", "dtype"), [("O0", torch.bfloat16), ("O2", torch.float16), ("O3", torch.float16)])
def test_check_changes_nothing(opt_level, dtype, device):
    model, batch = mlp(device, dropout=0.3, norm=True), make_batch(device, 33)
    optimizer = torch.optim.Adam(model.parameters())
    step = ampc.compile_step(classify, model, optimizer, opt_level=opt_level, dtype=dtype, accumulate=2)

    def everything():
        return training_state(model, optimizer), step.state_dict()["controls"], torch.get_rng_state()

    for _ in range(3):
        before = everything()
        report = step.check(*batch)
        assert report, report
        assert_identical(everything(), before)
        assert float(step(*batch).loss) == pytest.approx(report.loss, rel=1e-4)
    assert report.parameter_errors.keys() == dict(model.named_parameters()).keys()
    assert report.buffer_errors.keys() == dict(model.named_buffers()).keys()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_check_backs_off_and_reports_a_difference(device):
    def check(factor, **options):
        step = sgd_step(
            lambda model, *batch: classify(model, *batch) * factor, mlp(device), dtype=torch.float16, **options
        )
        return step.check(*make_batch(device))

    report = check(1e4)
    assert report
    assert report.scale < 1024
    report = check(1e-9, loss_scale=1, repair=False)
    assert not report
    assert "DIFFERS" in str(report)
    assert "0.weight" in str(report)


def test_random_ops(device):
    def loss_fn(model):
        x = model.w[0]
        draws = {
            "uniform": torch.rand_like(x),
            "normal": torch.randn(x.shape, device=device),
            "shifted": torch.empty_like(x).normal_(3, 2),
            "integers": torch.randint(2, 7, x.shape, device=device).float(),
            "coins": torch.bernoulli(x * 0.25),
            "dropout": F.dropout(x, 0.2),
            "channels": F.dropout1d(x.view(-1, 10, 2), 0.5).flatten(),
        }
        return (x * sum(draws.values())).sum() + F.gumbel_softmax(x.view(-1, 4))[:, 0].sum(), draws

    step = sgd_step(loss_fn, Weights(torch.ones(40000, device=device)), opt_level="O0")
    assert step.check()
    found = {name: (float(x.mean()), float(x.var())) for name, x in step().extras.items()}
    expected = {"uniform": (0.5, 1 / 12), "normal": (0, 1), "shifted": (3, 4), "integers": (4, 2)}
    expected |= {"coins": (0.25, 0.1875), "dropout": (1, 0.25), "channels": (1, 1)}
    for name, moments in expected.items():
        assert found[name] == pytest.approx(moments, rel=0.03, abs=0.02), name
