"""Complex tensors: the ops that compile, rotary embeddings, and complex tensors that enter or leave a program."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import ampc
from support import DTYPES, assert_as_fp32, assert_same_weights, check_function, eager_step, relative_error, sgd_step


def written(z, w, x, i):
    z, real = z.clone(), x.clone()
    z.mul_(w)
    z[1] = 2j
    z[:, 1].conj().add_(w[:, 0])
    z.real.mul_(x)
    z.conj().imag[2].add_(1)
    z[i[:1]] = w[:1]
    torch.view_as_complex(real.view(4, 3, 2)).mul_(w[:, :3])
    grown = torch.zeros(4, 6, dtype=torch.complex64, device=x.device)
    grown[:2] += x[2:]
    return z, real, grown


def conjugates(z, w, x, i):
    lazy = z.conj()
    resolved = lazy.resolve_conj()
    resolved.mul_(2)
    constant = torch.full((6,), 1 + 2j, device=x.device)
    flags = torch.tensor([lazy.is_conj(), lazy.conj().is_conj(), lazy[0].is_conj(), lazy.imag.is_neg()])
    views = lazy, lazy.real, lazy.imag, lazy.imag * 2, lazy.conj(), z.mH, z.H[1:]
    return (
        *views,
        lazy * w,
        resolved,
        z.conj_physical(),
        torch.linalg.vecdot(constant, constant) * x,
        constant.conj() * x,
        constant.conj().imag * x,
        flags,
    )


# `z` and `w` are complex, `x` is real, all are 4 by 6, and `i` holds rows.
OPS = {
    "arithmetic": lambda z, w, x, i: (z * w, z + w[0], z - x, x * z, -z, 2 - z, z.add(w, alpha=2j), z[0] + x, z * i[0]),
    "numbers": lambda z, w, x, i: (
        1j * x,
        x + 2j,
        z * (2 - 3j),
        z * 0,
        z / 2,
        z / (1 + 1j),
        (2 + 1j) / z,
        x * i[0] * 1j,
    ),
    "quotients": lambda z, w, x, i: (z / w, x / z, z / (x.abs() + 1), (z * 1e25) / (w * 1e25)),
    "polar": lambda z, w, x, i: (torch.polar(x, z.real), torch.exp(1j * x), z.exp(), z.abs(), z.angle(), (z * 0).abs()),
    "sums": lambda z, w, x, i: (
        z.sum(),
        z.sum(-1),
        z.mean(0, keepdim=True),
        z.cumsum(-1),
        x.detach().sum(0, dtype=z.dtype),
    ),
    "views": lambda z, w, x, i: (
        z.T,
        z[1:, ::2],
        z[-1],
        z[..., None].expand(4, 6, 2),
        z.T.flatten(),
        z.diagonal(),
        z.imag,
    ),
    "joins": lambda z, w, x, i: (torch.cat([z, x], -1), torch.stack([z, w], -1), *z.split([1, 5], -1), z.repeat(2, 1)),
    "choices": lambda z, w, x, i: (
        z[i],
        z[:, i],
        z.flip(-1),
        z.roll(1, -1),
        z.where(x > 0, x.detach()),
        z.masked_fill(x > 0, 1j),
    ),
    "casts": lambda z, w, x, i: (x.to(torch.complex64), x.type_as(z), torch.ones_like(z) * x, z.new_full((6,), 2j) * x),
    "conjugates": conjugates,
    "written": written,
}


@pytest.mark.parametrize("name", OPS)
def test_ops(name, device):
    def function(pairs, x, y, i):
        results = OPS[name](torch.view_as_complex(pairs), torch.complex(y, x), x, i)
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]

    check_function(function, [torch.randn(4, 6, 2), *torch.randn(2, 4, 6), torch.tensor([3, 0, -1])], device)


def table(length, width=4):
    angles = torch.outer(torch.arange(length).float(), 100 ** -(torch.arange(width) / width))
    return torch.polar(torch.ones_like(angles), angles)


class Rotary(nn.Module):
    """Attention with two heads of 8, whose `source` says where the rotations come from."""

    def __init__(self, source, device):
        super().__init__()
        self.source, self.project = source, nn.Linear(6, 48)
        self.rates = nn.Parameter(torch.rand(4))
        self.register_buffer("buffer", table(32), persistent=False)
        self.to(device).attribute = table(32).to(device)

    def rotations(self, length, given):
        positions = torch.arange(length, device=self.rates.device)
        match self.source:
            case "buffer":
                return self.buffer[2 : 2 + length]
            case "attribute":
                self.attribute = self.attribute.to(self.rates.device)
                return self.attribute[positions.flip(0)]
            case "argument":
                return given
            case "axes":
                time, space = self.attribute.split([1, 3], dim=1)
                return torch.cat([time[:length], space[:1].expand(length, -1)], dim=-1)
            case "constant":
                return table(length).to(self.rates.device)
        return torch.exp(1j * positions[:, None] * self.rates)

    def forward(self, x, given):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 8)).unbind(2)
        rotations = self.rotations(x.shape[1], given).view(1, x.shape[1], 1, 4)

        def rotate(y):
            z = torch.view_as_complex(y.float().reshape(*y.shape[:-1], -1, 2))
            return torch.view_as_real(z * rotations).flatten(3).type_as(y)

        return nn.functional.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (rotate(q), rotate(k), v)))


def rotary_loss(model, x, given):
    return (model(x, given) - 1).square().mean()


def rotary_batch(length, device):
    return torch.randn(2, length, 6).to(device), table(length).to(device).conj()


@pytest.mark.parametrize("source", ["buffer", "attribute", "argument", "axes", "constant", "learned"])
def test_rotary_embeddings_of_changing_lengths(source, device):
    model = Rotary(source, device)
    twin, step = copy.deepcopy(model), sgd_step(rotary_loss, model, lr=1.0, opt_level="O0", fullgraph=True)
    for length in (5, 7, 9, 6):
        batch = rotary_batch(length, device)
        step(*batch)
        eager_step(rotary_loss, twin, torch.optim.SGD(twin.parameters(), 1.0), batch)
        for each in (model, twin):
            each.buffer.mul_(1j ** torch.arange(32, device=device)[:, None])
    assert_same_weights(model, twin)
    assert len(step._loop.whole.plans.traces) == 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotary_embeddings_in_16_bits(dtype, device):
    assert_as_fp32(rotary_loss, Rotary("buffer", device), rotary_batch(9, device), dtype=dtype, fullgraph=True)


def test_rotary_embeddings_under_torch_compile(device):
    model = Rotary("buffer", device)
    torch.compiler.reset()
    ours = torch.compile(model, backend="ampc", fullgraph=True, options={"opt_level": "O0"})
    for length in (5, 7, 9):
        batch = rotary_batch(length, device)
        gradients = (torch.autograd.grad(rotary_loss(each, *batch), model.project.weight) for each in (ours, model))
        torch.testing.assert_close(*gradients)


def test_check_takes_complex_tensors():
    assert sgd_step(rotary_loss, Rotary("argument", "cpu")).check(*rotary_batch(9, "cpu"))


class Spectral(nn.Module):
    """Reads, writes, keeps and returns complex tensors, around `middle`."""

    def __init__(self, middle, device, has_complex_weight=False):
        super().__init__()
        self.middle, self.first, self.second = middle, nn.Linear(6, 8), nn.Linear(8, 3)
        self.gain = nn.Parameter(torch.randn(4, dtype=torch.complex64), requires_grad=has_complex_weight)
        self.register_buffer("total", torch.zeros(4, dtype=torch.complex64))
        self.to(device)

    def forward(self, x, shift):
        z = torch.view_as_complex(self.first(x).float().view(-1, 4, 2)) * self.gain + shift
        self.total.add_(z.detach().conj().mean(0))
        self.kept = z.conj()
        y = self.middle(self.kept) * z
        y.mul_(1 + 1j)
        return self.second(torch.view_as_real(y).flatten(1)), y


def spectral_loss(model, x, shift):
    scores, y = model(x, shift)
    return scores.square().mean() + (y * shift).imag.mean(), y


def train_spectral(model, device, make_step):
    step, seen = make_step(torch.optim.SGD(model.parameters(), 0.02)), []
    torch.manual_seed(1)
    for _ in range(3):
        shift = torch.randn(4, dtype=torch.complex64).to(device).requires_grad_()
        y = step(torch.randn(5, 6).to(device), shift)
        assert model.kept.is_conj()
        seen += [y.detach(), model.kept.detach().resolve_conj(), shift.grad]
    return seen, model.state_dict()


def own_loop(model):
    def make_step(optimizer):
        def step(*batch):
            optimizer.zero_grad()
            loss, y = spectral_loss(model, *batch)
            loss.backward()
            optimizer.step()
            return y

        return step

    return make_step


def hooked(z):
    z.register_hook(lambda gradient: gradient * 2j)
    return z


MIDDLES = {
    "whole": lambda z: z * 0.5j,
    "fft": torch.fft.fft,
    "pinv": lambda z: torch.linalg.pinv(z + 4 * torch.eye(5, 4, device=z.device)).T,
    "product": lambda z: z @ z.mH @ z / 20,
    "wide": lambda z: (z.to(torch.complex128) * 2).to(torch.complex64),
    "noise": lambda z: z + torch.randn_like(z),
    "hook": hooked,
}


@pytest.mark.parametrize(("name", "has_complex_weight"), [*((name, False) for name in MIDDLES), ("whole", True)])
def test_complex_tensors_enter_and_leave_programs(name, has_complex_weight, device):
    model = Spectral(MIDDLES[name], device, has_complex_weight)
    twin = copy.deepcopy(model)

    def make_step(optimizer):
        step = ampc.compile_step(spectral_loss, model, optimizer, opt_level="O0")
        return lambda *batch: step(*batch).extras

    is_whole = name in ("whole", "noise") and not has_complex_weight
    with contextlib.nullcontext() if is_whole else pytest.warns(ampc.FallbackWarning):
        found = train_spectral(model, device, make_step)
    torch.testing.assert_close(found, train_spectral(twin, device, own_loop(twin)), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
@pytest.mark.parametrize("name", ["whole", "fft"])
@pytest.mark.parametrize("way", ["torch.compile", "amp"])
def test_in_a_loop_of_ones_own(way, name, device):
    model = Spectral(MIDDLES[name], device, has_complex_weight=True)
    twin = copy.deepcopy(model)
    if way == "amp":
        ampc.amp.initialize(model, opt_level="O1", cast_model_type=None, verbosity=0)
    else:
        torch.compiler.reset()
        model.compile(backend="ampc", options={"opt_level": "O0"})
    (found, weights), (expected, expected_weights) = (train_spectral(m, device, own_loop(m)) for m in (model, twin))
    for ours, theirs in zip([*found, *weights.values()], [*expected, *expected_weights.values()], strict=True):
        pairs = (torch.view_as_real(x.to(torch.complex64).resolve_conj()) for x in (ours, theirs))
        assert relative_error(*pairs) < (0.03 if way == "amp" else 1e-4)


def test_a_second_derivative_through_complex_inputs_and_outputs():
    def function(z, x):
        return (z * torch.exp(1j * (x @ x))).conj() * z * z

    def penalty_gradients(function):
        y = function(*inputs)
        slopes = torch.autograd.grad(y.imag.sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(slope.abs().sum() for slope in slopes), inputs)

    inputs = [torch.randn(3, 3, dtype=dtype, requires_grad=True) for dtype in (torch.complex64, torch.float32)]
    ours = torch.compile(function, backend="ampc", options={"opt_level": "O0"})
    torch.testing.assert_close(penalty_gradients(ours), penalty_gradients(function), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
def test_a_complex_number_that_changes():
    def loss_fn(model, x):
        return (model(x) * complex(1, next(turns))).imag.square().mean()

    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    twin, step = copy.deepcopy(model), sgd_step(loss_fn, model, opt_level="O0")
    for turn in range(6):
        turns = iter([turn / 5] * 2)
        step(x)
        eager_step(loss_fn, twin, torch.optim.SGD(twin.parameters(), 0.1), [x])
    assert_same_weights(model, twin)
