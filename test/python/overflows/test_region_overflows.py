"""Diagnosis and repair under `torch.compile`, Apex's interface and `compile_forward`."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampc
from ampc import Cause, amp
from ampc._region.watch import PROCESS
from support import relative_error, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore::ampc.OverflowWarning")
F16 = {"dtype": torch.float16}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    PROCESS.__init__()


class Net(nn.Module):
    """Its tanh hides that `up` is beyond f16 for inputs of 10."""

    def __init__(self):
        super().__init__()
        self.up, self.heads = nn.Linear(8, 8), nn.ModuleList([nn.Linear(8, 8)])
        self.up.weight.detach().uniform_(1000, 2000)

    def forward(self, x, weights=None):
        out = self.heads[0]((self.up(x) / 1e5).tanh())
        return out if weights is None else (out * weights).square().sum(-1).sqrt()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def inputs(device):
    return 10 + torch.rand(6, 8).to(device)


def summary():
    return [(event.cause, event.module, event.remedy) for event in ampc.overflows()]


def scale():
    return amp.state_dict()["loss_scaler0"]["loss_scale"]


def amp_step(model, optimizer, *batch, factor=1):
    optimizer.zero_grad()
    with amp.scale_loss(model(*batch).mean() * factor, optimizer) as loss:
        loss.backward()
    optimizer.step()


def initialized(model, **options):
    return amp.initialize(model, torch.optim.SGD(model.parameters(), lr=0.0), opt_level="O2", verbosity=0, **options)


def test_a_repair_costs_a_grad_scaler_no_step(device):
    model, x = Net().to(device), inputs(device)
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="ampc")
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.0), torch.amp.GradScaler(device.type, 4096)
    with pytest.warns(ampc.OverflowWarning, match="the matmul in up"), torch.autocast(device.type, torch.float16):
        loss = compiled(x).square().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    twin(x).square().sum().backward()
    assert scaler.get_scale() == 4096
    assert relative_error(gradients(model), gradients(twin)) < 0.01
    assert summary() == [(Cause.FORWARD, "up", "widened its result to f32")]
    assert ampc.overflows()[0].source.startswith(__file__)


@pytest.mark.parametrize("repair", [True, False])
def test_evaluation(repair, device):
    model, x = Net().to(device), inputs(device)
    error = relative_error(ampc.compile_forward(model, repair=repair, **F16)(x), model(x))
    assert (error < 0.01) == repair
    assert [event.module for event in ampc.overflows()] == ["up"]


def test_a_bad_input_widens_nothing(device):
    compiled = torch.compile(Net().to(device), backend="ampc", options=F16)
    compiled(inputs(device) * torch.nan).sum().backward()
    assert {(event.cause, event.name) for event in ampc.overflows()} == {(Cause.FP32, "a tensor of shape (6, 8)")}
    assert not any(region.repairs for region in PROCESS.save().values())


def test_the_second_try_has_the_same_dropout(device):
    compiled = torch.compile(nn.Sequential(Net(), nn.Dropout()).to(device), backend="ampc", options=F16)
    x, outputs = inputs(device), []
    for _ in range(2):
        torch.manual_seed(3)
        outputs.append(compiled(x))
    assert len(ampc.overflows()) == 1
    assert torch.equal(*outputs)


def test_a_repair_between_a_checkpointed_pass_and_its_recomputation(device):
    layers = nn.ModuleList([Net(), Net()]).to(device)
    twins, x = copy.deepcopy(layers), torch.rand(6, 8).to(device).requires_grad_()
    compiled = torch.compile(lambda layer, x: layer(x), backend="ampc", options=F16)
    hidden = checkpoint(compiled, layers[0], x, use_reentrant=False)
    checkpoint(compiled, layers[1], hidden + 10, use_reentrant=False).sum().backward()
    twins[1](twins[0](x) + 10).sum().backward()
    assert [event.cause for event in ampc.overflows()].count(Cause.FORWARD) == 1
    assert relative_error(gradients(layers), gradients(twins)) < 0.02


def test_apex_keeps_its_scale_when_a_gradient_fails_in_fp32_too(device):
    model, optimizer = initialized(Net().to(device), loss_scale=ampc.LossScale(init=64, growth_interval=2))
    x, scales = inputs(device) / 10, []
    for weight in (1.0, 0.0, 0.0, 1.0):
        amp_step(model, optimizer, x, torch.full((6, 1), weight, device=device))
        scales.append(scale())
    assert scales == [64, 64, 64, 128]
    assert [(event.cause, event.op, event.in_gradient) for event in ampc.overflows()] == [
        (Cause.FP32, "sqrt", True)
    ] * 2


def test_apex_backs_off_and_widens_at_its_floor(device):
    model, optimizer = initialized(Net().to(device), loss_scale=ampc.LossScale(init=2, min=1))
    for _ in range(3):
        amp_step(model, optimizer, inputs(device) / 10, factor=1e8)
    assert summary() == [
        (Cause.GRADIENT, "heads.0", "left it to the loss scaler"),
        (Cause.GRADIENT, "heads.0", "widened the op to f32"),
    ]
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())


def test_repairs_of_format_1_load(device):
    """Release eca2239 saved these."""
    repairs = {"version": 1, "regions": {"7367f342efa2c1d5": {"up#0": "widen-result"}}}
    model, optimizer = initialized(Net().to(device), loss_scale=4096)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4096.0, "unskipped": 0, "ampc_repairs": repairs}})
    report = ampc.explain(amp_step, model, optimizer, inputs(device), quiet=True)
    assert [(op.module, op.result_type) for op in report.matrix_ops] == [("up", "f32"), ("heads.0", "f16")]
    assert ampc.overflows() == []


def test_repairs_of_format_2_load_and_are_saved_as_one_dict(device):
    model, optimizer = initialized(Net().to(device), loss_scale=4096)
    (key,) = (watch.key for watch in PROCESS.watches)
    repairs = {"version": 2, "regions": {key: {"up#0": "widen-result"}}}
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4096.0, "unskipped": 0, "ampc_repairs": repairs}})
    amp_step(model, optimizer, inputs(device))
    assert ampc.overflows() == []
    saved = amp.state_dict()["loss_scaler0"]["ampc_repairs"]
    assert (saved["version"], saved["repairs"]) == (3, {f"{key}/up#0": "widen-result"})


def test_apex_checkpoints_hold_the_repairs(device):
    amp_step(*initialized(Net().to(device), loss_scale=4096), inputs(device))
    saved = through_a_file(amp.state_dict())
    assert list(saved) == ["loss_scaler0"]
    torch.compiler.reset()
    PROCESS.__init__()
    model, optimizer = initialized(Net().to(device), loss_scale=4096)
    amp.load_state_dict(saved)
    assert amp.state_dict() == saved
    report = ampc.explain(amp_step, model, optimizer, inputs(device), quiet=True)
    assert [(op.module, op.result_type) for op in report.matrix_ops] == [("up", "f32"), ("heads.0", "f16")]
    assert ampc.overflows() == []
    saved["loss_scaler0"]["ampc_repairs"]["version"] = 4
    with pytest.raises(ampc.Error, match="newer ampc"):
        amp.load_state_dict(saved)


def test_the_analysis_and_the_page(device, tmp_path, capsys):
    model = nn.Linear(1, 4).to(device)
    compiled = torch.compile(lambda ids: model(ids.float()[:, None]).cos(), backend="ampc", options={"opt_level": "O2"})
    ids = torch.arange(1024, device=device)
    assert relative_error(compiled(ids), model(ids.float()[:, None]).cos()) < 1e-3
    report = ampc.explain(lambda: compiled(ids).sum().backward())
    assert "the phase of the cos" in capsys.readouterr().out
    report.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count('<path class="top"') == 2
    with pytest.raises(ampc.Error, match="ran no region"):
        ampc.explain(lambda: None)


def loss_step(model, optimizer, x, loss_fn):
    optimizer.zero_grad()
    with amp.scale_loss(loss_fn(model(x)), optimizer) as loss:
        loss.backward()
    optimizer.step()


def test_apex_keeps_its_scale_for_a_root_of_zero_in_the_loss_and_says_it_has_stalled(device):
    model, optimizer = initialized(nn.Linear(8, 2).to(device))
    with pytest.warns(ampc.OverflowWarning, match="training has stalled.*code that PyTorch runs"):  # noqa: PT031
        for _ in range(50):
            loss_step(model, optimizer, inputs(device), lambda y: (y * 0).sqrt().mean())
        assert scale() == 65536
    assert [event.cause for event in ampc.overflows()] == [Cause.FP32] * 50


def test_apex_backs_off_for_an_overflow_in_the_users_own_f16(device):
    model, optimizer = initialized(nn.Linear(8, 2).to(device))
    loss_step(model, optimizer, inputs(device), lambda y: y.half().sum())
    assert scale() == 32768


class Counting(nn.Linear):
    """Its buffer grows so fast that the next pass would overflow."""

    def __init__(self):
        super().__init__(8, 2)
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        y = super().forward(x * self.gain)
        self.gain.mul_(1e6)
        return y


def test_a_replay_sees_buffers_as_the_forward_pass_found_them(device):
    model, optimizer = initialized(Counting().to(device))
    loss_step(model, optimizer, inputs(device), torch.sum)
    assert (scale(), [event.cause for event in ampc.overflows()]) == (32768, [Cause.GRADIENT])


def test_bad_outputs_do_not_delay_the_repair_of_finite_ones(device):
    model = Net().to(device)
    forward = ampc.compile_forward(model, lambda model, x: model(x.sqrt().square()), **F16)
    for _ in range(20):
        forward(-inputs(device))
    x = inputs(device)
    assert relative_error(forward(x), model(x)) < 0.01


class IdleHead(nn.Linear):
    """Its loss has a term that is NaN and has no gradient, as a head with no labels gives."""

    def loss(self, y):
        return y.sum() + nn.functional.cross_entropy(y, torch.full(y.shape[:1], -100, device=y.device))

    def forward(self, x, with_loss):
        y = super().forward(x)
        return self.loss(y) if with_loss else y


@pytest.mark.parametrize("is_compiled", [True, False])
def test_apex_backs_off_for_an_overflow_although_the_loss_is_nan(is_compiled, device):
    model, optimizer = initialized(IdleHead(8, 2).to(device))
    x = inputs(device)
    for _ in range(12):
        optimizer.zero_grad()
        loss = model(x, True) if is_compiled else model.loss(model(x, False))
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    assert loss.isnan()
    assert 512 <= scale() < 65536
    assert relative_error(model.weight.grad, x.sum(0).expand(2, 8)) < 1e-3


def test_apex_keeps_its_scale_for_bad_data_under_a_compiled_loss(device):
    model, optimizer = initialized(IdleHead(8, 2).to(device))
    for _ in range(3):
        amp_step(model, optimizer, inputs(device) * torch.nan, True)
    assert scale() == 65536
