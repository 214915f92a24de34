"""The back end gives eager's results for idioms that bypass autograd, or that Dynamo cannot see into."""

import functools
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.jit._script import script
from torch.jit._trace import trace
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning", "ignore:.*torch.jit")


def assert_as_eager(make, call=lambda model, x: model(x)):
    def run(wrap):
        torch.manual_seed(0)
        model, x = make(), torch.randn(3, 4, requires_grad=True)
        y = call(wrap(lambda x: model(x)), x)
        (y.first if isinstance(y, tuple) else y).square().sum().backward()
        return y, x.grad, [parameter.grad for parameter in model.parameters()], dict(model.state_dict())

    torch.compiler.reset()
    torch.testing.assert_close(run(functools.partial(torch.compile, backend="ampc")), run(lambda f: f))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("queue", torch.randn(4, 4))


class MaxNorm(Layer):
    def forward(self, x):
        self.linear.weight.data = torch.renorm(self.linear.weight.data, 2, 0, 0.1)
        return self.linear(x)


class Binary(Layer):
    def forward(self, x):
        kept = self.linear.weight.data.clone()
        self.linear.weight.data.sign_()
        y = self.linear(x)
        self.linear.weight.data.copy_(kept)
        return y


class Contrast(Layer):
    def forward(self, x):
        logits = self.linear(x) @ self.queue.clone()
        self.queue[int(x.argmax()) % 4] = x[0].detach()
        return logits


@pytest.mark.parametrize("kind", [MaxNorm, Binary, Contrast])
def test_a_model_that_writes_what_it_reads(kind):
    assert_as_eager(kind)


def test_the_gradient_of_an_input_that_the_model_writes():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), torch.randn(3, 4, requires_grad=True)
    found, expected = (
        torch.autograd.grad(call(written := x * 1).square().sum(), [written, x])
        for call in (torch.compile(model, backend="ampc"), model)
    )
    torch.testing.assert_close(found, expected)


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


class Target(Layer):
    def forward(self, x):
        torch.set_grad_enabled(False)
        target = self.linear(x * 2)
        torch.set_grad_enabled(True)
        return self.linear(x) * target


class Stopped(Layer):
    def forward(self, x):
        y = self.linear(x)
        return y * (y * 2).detach_()


class Forces(Layer):
    def forward(self, x):
        force = torch.autograd.grad([self.linear(x).tanh().sum()], [x], create_graph=True)[0]
        assert force is not None
        return force * self.linear.bias


class Named(Layer):
    def forward(self, x):
        return Pair(self.linear(x), x.relu())


@pytest.mark.parametrize("kind", [Target, Stopped, Forces, Named])
def test_a_script_that_only_torchscript_can_run(kind):
    assert_as_eager(lambda: script(kind()))


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_a_traced_convolution_has_autocasts_type(kind):
    x = torch.randn(2, 4, 8)
    traced = trace(kind(4, 4, 3, stride=2, dilation=2), x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            torch.compile(lambda x: traced(x), backend="ampc")(x), traced(x), atol=0.02, rtol=0.02
        )


def test_selective_checkpointing_in_the_first_call():
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    assert_as_eager(
        lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)),
        lambda model, x: checkpoint(model, x, use_reentrant=False, context_fn=policy),
    )


def test_a_layer_that_python_calls_may_be_patched_and_need_not_print():
    class Unprintable(nn.Linear):
        def extra_repr(self):
            raise AttributeError

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Unprintable(4, 4)
            self.layer.register_forward_hook(torch.compiler.disable(lambda layer, *_: setattr(layer, "forward", abs)))

        def forward(self, x):
            for _ in range(2):
                torch._dynamo.graph_break()
                x = self.layer(x)
            return x

    assert_as_eager(Model)


def test_a_recurrent_layer_has_autocasts_types_after_a_call_in_f32():
    """The types are found once in a process."""
    code = """
import torch
layer, x = torch.nn.GRU(8, 4), torch.randn(3, 2, 8)
compiled = torch.compile(lambda x: layer(x), backend="ampc")
compiled(x)
with torch.autocast("cpu", torch.bfloat16):
    assert [y.dtype for y in compiled(x)] == [y.dtype for y in layer(x)]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
