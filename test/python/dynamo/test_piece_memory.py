"""What a compiled piece holds between its passes, and during the backward one."""

import copy

import pytest
import torch
from torch import nn

from ampc._native import runtime
from ampc._region import executor
from support import assert_identical, relative_error


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def gradients_of(model):
    found = {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


@pytest.mark.parametrize("is_frozen", [True, False])
def test_sixteen_bit_weights_are_read_where_they_lie(is_frozen, device, monkeypatch):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)).to(device, torch.bfloat16)
    model[2].requires_grad_(not is_frozen)
    reference, x, copied = copy.deepcopy(model).float(), torch.randn(40, 16).to(device, torch.bfloat16), []
    dense_copy = runtime.dense_copy
    monkeypatch.setattr(runtime, "dense_copy", lambda x, *rest: copied.append(x.shape) or dense_copy(x, *rest))
    torch.compile(model, backend="ampc")(x).float().square().sum().backward()
    reference(x.float()).square().sum().backward()
    assert relative_error(gradients_of(model), gradients_of(reference)) < 0.02
    assert set(copied) <= {(40, 8)}


def test_gradients_take_the_place_of_saved_activations(monkeypatch):
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.Tanh())))
    compiled, x = torch.compile(model, backend="ampc"), torch.randn(8192, 32)
    parts, held, forward, allocate = [], [], executor.Passes.forward, executor._Operands.allocate

    def note_parts(passes, inputs, seed):
        result = forward(passes, inputs, seed)
        parts[:] = result[1][: -len(inputs)]
        return result

    def note_held(operands, index):
        held.append(sum(part.untyped_storage().nbytes() for part in parts))
        return allocate(operands, index)

    monkeypatch.setattr(executor.Passes, "forward", note_parts)
    loss = compiled(x).square().sum()
    monkeypatch.setattr(executor._Operands, "allocate", note_held)
    loss.backward(retain_graph=True)
    first = gradients_of(model)
    assert min(held) == max(held)
    loss.backward()
    assert held[-1] <= held[0] / 4
    assert_identical(gradients_of(model), first)
    model(x).square().sum().backward()
    assert relative_error(first, gradients_of(model)) < 1e-5
