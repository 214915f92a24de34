"""`torch.autograd.grad` within a step's loss."""

import pytest
import torch
import torch.nn.functional as F
from eager_loop import assert_loops_agree
from torch import nn
from torch.autograd import Variable, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ampc
from support import assert_as_fp32, sgd_step

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")


def slope(y, x, **options):
    return grad(y.sum(), x, **{"create_graph": True} | options)[0]


def wgan(critic, x):
    between = Variable(x.lerp(x.flip(0), 0.3), requires_grad=True)
    scores = critic(between)
    (found,) = grad(scores, between, torch.ones_like(scores), create_graph=True, retain_graph=True, only_inputs=True)
    return critic(x).mean() + (found.norm(dim=1) - 1).square().mean()


def r1(critic, x):
    first = critic(x).mean()
    x.requires_grad = True
    scores = critic(x + x.detach())
    return first + F.softplus(-scores).mean() + slope(scores, x).square().sum()


def pinn(model, x):
    points = torch.linspace(-1, 1, 24, device=x.device).view(6, 4).requires_grad_()
    u = model(points)
    return (slope(slope(u, points)[:, 0], points) + u).square().mean()


def adversarial(model, x):
    noise = torch.zeros_like(x, requires_grad=True)
    found = slope(model(x + noise).square(), noise, create_graph=False)
    assert not found.requires_grad
    return model(x + 3 * found).square().mean()


def of_weights(model, x):
    loss = model(x).square().mean()
    return loss + sum(each.square().sum() for each in grad(loss, list(model.parameters()), create_graph=True))


def unused(model, x):
    h = model[0](x)
    y, other = model[1:](h), h * 2
    assert grad(y.sum(), [other, h], allow_unused=True, retain_graph=True)[0] is None
    zeros, found = grad(y.sum(), [other, h], materialize_grads=True, create_graph=True)
    return (zeros + found).square().sum() + y.mean()


def of_a_copy(model, x):
    h = model[0](x).tanh_().mul(2).add_(1)
    copy, view = h.clone(), h[...]
    y = model[1:](h + 2 * copy + 3 * view)
    return sum(each.square().sum() for each in grad(y.sum(), [copy, view, h], create_graph=True))


def two_leaves(model, x):
    x = model(x).expand(-1, 4)
    first, second = x.detach().requires_grad_(), x.detach().requires_grad_()
    assert first.is_leaf
    return slope(model(first * second.sin()), first).square().sum()


def recomputed(model, x):
    x = (x * 2).requires_grad_()
    return slope(checkpoint(model, x, use_reentrant=False), x).square().sum()


def agree(loss_fn, device, rows=(5, 5, 5), make_model=None, shape=(4,), tolerance=1e-4, **options):
    steps = []

    def loop(make_step):
        model = make_model() if make_model else nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        steps.append(make_step(loss_fn, model.to(device), torch.optim.SGD(model.parameters(), 0.02, 0.5)))
        batches = [torch.randn(count, *shape).to(device) for count in rows]
        return [steps[-1](x).loss for x in batches], [x.grad for x in batches], model.state_dict()

    assert_loops_agree(loop, tolerance, **options)
    return steps[-1]


LOSSES = [wgan, r1, pinn, adversarial, of_weights, unused, of_a_copy, two_leaves, recomputed]


@pytest.mark.parametrize("loss_fn", LOSSES)
def test_compiles_whole(loss_fn, device):
    step = agree(loss_fn, device, (5, 5, 7), fullgraph=True)
    assert step.check(torch.randn(5, 4).to(device))


@pytest.mark.parametrize("loss_fn", LOSSES)
def test_a_later_read_sends_it_to_pytorch(loss_fn):
    agree(lambda model, x: (loss := loss_fn(model, x)) * (loss.item() < 1e9), "cpu")


def penalty(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y = y[0] if isinstance(y, tuple) else y
    weights = torch.arange(y.numel(), device=x.device).view(y.shape).sin()
    return slope(y * weights + y.square(), x).square().mean()


class Applying(nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        return torch.cat([function(x).flatten() for function in self.functions])


def through(*layers):
    return lambda: nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), *(layer() for layer in layers))


def applying(*functions):
    return through(lambda: Applying(*functions))


LAYERS = {
    "convolutions": through(
        lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=2), nn.SiLU, lambda: nn.ConvTranspose2d(4, 2, 2, 2)
    ),
    "batch norm": through(lambda: nn.BatchNorm2d(4)),
    "layer norm": through(lambda: nn.LayerNorm(4), nn.Tanh, lambda: nn.RMSNorm(4)),
    "group norm": through(lambda: nn.GroupNorm(2, 4), nn.Tanh, lambda: nn.InstanceNorm2d(4, affine=True)),
    "smooth": applying(F.gelu, F.silu, F.elu, F.softplus, F.mish, torch.sigmoid, F.logsigmoid, F.normalize),
    "kinked": applying(F.relu, F.leaky_relu, F.hardswish, torch.abs, lambda x: x.clamp(-0.2, 0.3), F.glu),
    "softmax": applying(lambda x: x.softmax(1), lambda x: x.log_softmax(-1), lambda x: x.logsumexp(1), torch.std),
    "order": applying(lambda x: x.sort().values.cumsum(1), torch.tanh),
    "gamma": applying(lambda x: (x.square() + 0.5).lgamma()),
    "windows": applying(
        lambda x: F.max_pool2d(x, 2), lambda x: F.avg_pool2d(x, 2), lambda x: F.interpolate(x, scale_factor=2)
    ),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_second_derivatives(kind, device):
    agree(penalty, device, (3,), LAYERS[kind], (2, 4, 4), 1e-3, fullgraph=True)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def attend(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos())


WITHOUT_SECOND_DERIVATIVE = {
    "atan": applying(torch.atan),
    "binary_cross_entropy": applying(lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))),
    "a custom autograd function": applying(Square.apply),
    "attention": applying(attend),
    "(rnn|recurrent)": through(lambda: nn.Flatten(2), lambda: nn.GRU(16, 3)),
}


@pytest.mark.parametrize("name", WITHOUT_SECOND_DERIVATIVE)
def test_what_has_no_second_derivative_runs_in_pieces(name):
    make_model = WITHOUT_SECOND_DERIVATIVE[name]
    agree(penalty, "cpu", (3, 3), make_model, (2, 4, 4), 1e-3)
    with pytest.raises(ampc.Error, match=f"no second derivative of .*{name}"):
        sgd_step(penalty, make_model(), fullgraph=True)(torch.randn(3, 2, 4, 4))


def test_a_leaf_that_python_keeps_gets_its_gradient():
    def loop(make_step):
        def loss_fn(model, x):
            leaves.extend([(x * 2).requires_grad_(), model(x).detach().repeat(1, 2).requires_grad_()])
            return model(leaves[-1] + leaves[-2]).square().mean()

        leaves, step = [], make_step(loss_fn, nn.Linear(4, 2))
        return [step(torch.randn(3, 4)).loss for _ in range(2)], [leaf.grad for leaf in leaves]

    assert_loops_agree(loop)


def test_random_points_are_drawn_by_the_program(tmp_path):
    def loss_fn(model, x):
        points, between = torch.rand(3, 4, requires_grad=True), (x * torch.rand(3, 1)).requires_grad_()
        return sum(slope(model(each).tanh(), each).square().sum() for each in (points, between))

    step, x = sgd_step(loss_fn, nn.Linear(4, 2), opt_level="O0", fullgraph=True), torch.randn(3, 4)
    assert step.check(x)
    step.export(tmp_path, x)
    assert (tmp_path / "model.mlir").read_text().count("amp.random") == 2


def test_an_unused_input_is_pytorchs_error():
    step = sgd_step(lambda model, x: slope(model(x), model.bias * 2).sum(), nn.Linear(4, 2))
    with pytest.raises(RuntimeError, match="not have been used in the graph"):
        step(torch.randn(3, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_16_bits(dtype, device):
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    assert_as_fp32(wgan, model, [torch.randn(8, 4).to(device)], dtype=dtype, fullgraph=True)
