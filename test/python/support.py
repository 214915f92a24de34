"""Models and comparisons that the tests share."""

import copy
import io

import torch
import torch.nn.functional as F
from torch import nn

import ampc

DTYPES = [torch.float16, torch.bfloat16]


def mlp(device, dropout=0.0, norm=False):
    layers = [nn.Linear(7, 13, bias=not norm), nn.BatchNorm1d(13) if norm else nn.Identity()]
    return nn.Sequential(*layers, nn.Tanh(), nn.Dropout(dropout), nn.Linear(13, 5)).to(device)


def classify(model, x, labels):
    return F.cross_entropy(model(x), labels)


def call(model, *batch):
    return model(*batch)


def in_pieces(model, *batch):
    loss = model(*batch)
    return loss if loss.item() > 0 else -loss


def make_batch(device, rows=9):
    return torch.randn(rows, 7).to(device), torch.randint(5, (rows,)).to(device)


def spoiled(batch, value=torch.nan):
    x = batch[0].clone()
    x[0, 0] = value
    return (x, *batch[1:])


class Weights(nn.Module):
    """Nothing but parameters, as `model.w[i]`."""

    def __init__(self, *tensors):
        super().__init__()
        self.w = nn.ParameterList(tensor.detach().clone() for tensor in tensors)


def dot(model, gradient):
    """A loss whose gradient is the batch."""
    return (model.w[0] * gradient).sum()


def sgd_step(loss_fn, model, lr=0.1, **options):
    return ampc.compile_step(loss_fn, model, torch.optim.SGD(model.parameters(), lr=lr), **options)


def compiled_gradients(loss_fn, model, batch, **options):
    """The result and gradients of the first applied step. With no learning rate, SGD's momentum is the gradient."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    step = ampc.compile_step(loss_fn, model, optimizer, **options)
    for _ in range(40):
        result = step(*batch)
        if not result.skipped:
            moments = {name: optimizer.state.get(p, {}).get("momentum_buffer") for name, p in model.named_parameters()}
            return result, {name: found for name, found in moments.items() if found is not None}
    raise AssertionError(f"every step was skipped: {result}")


def eager_gradients(loss_fn, model, batch, autocast=None):
    model = copy.deepcopy(model)
    with torch.autocast(next(model.parameters()).device.type, dtype=autocast, enabled=autocast is not None):
        result = loss_fn(model, *batch)
    scale = 1024 if autocast == torch.float16 else 1
    ((result[0] if isinstance(result, tuple) else result) * scale).backward()
    return result, {name: p.grad / scale for name, p in model.named_parameters() if p.grad is not None}


def cpu_autocast_gradients(loss_fn, model, batch, dtype):
    """The yardstick for 16 bits on every device. CUDA's autocast keeps more in f32, which would move the limits."""
    _, found = eager_gradients(loss_fn, copy.deepcopy(model).cpu(), [x.cpu() for x in batch], dtype)
    return {name: gradient.to(model.get_parameter(name).device) for name, gradient in found.items()}


def relative_error(found, expected):
    """The relative L2 error of a tensor, or of a dict of them taken as one."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = (torch.cat([side[name].flatten() for name in expected]) for side in (found, expected))
    return float((found.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def assert_as_fp32(loss_fn, model, batch, **options):
    """The loss and the gradient of the first applied step are within 3% of eager fp32's."""
    loss, expected = eager_gradients(loss_fn, model, batch)
    result, gradients = compiled_gradients(loss_fn, model, batch, **options)
    assert relative_error(result.loss, loss) < 0.03
    assert relative_error(gradients, expected) < 0.03
    return result


def eager_step(loss_fn, model, optimizer, *batches, max_grad_norm=None):
    optimizer.zero_grad()
    for batch in batches:
        (loss_fn(model, *batch) / len(batches)).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or torch.inf)
    optimizer.step()
    return float(norm)


def assert_same_weights(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def training_state(model, optimizer):
    return copy.deepcopy({"model": model.state_dict(), "moments": optimizer.state_dict()["state"]})


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def check_function(function, inputs, device):
    """Compares a function's results, and its gradients for its float inputs, with eager PyTorch's."""
    inputs = [x.to(device) for x in inputs]
    model = Weights(torch.ones((), device=device), *(x for x in inputs if x.is_floating_point()))

    def loss_fn(model, *others):
        floats, others = iter(list(model.w)[1:]), iter(others)
        results = function(*(next(floats) if x.is_floating_point() else next(others) for x in inputs))
        results = list(results) if isinstance(results, tuple | list) else [results]
        loss = model.w[0].sum()
        for result in results:
            if result.is_floating_point():
                weights = torch.arange(result.numel(), device=device).add(1).sin().reshape(result.shape)
                loss = loss + (result * weights).sum()
        return loss, results

    batch = [x for x in inputs if not x.is_floating_point()]
    (_, expected), expected_gradients = eager_gradients(loss_fn, model, batch)
    result, gradients = compiled_gradients(loss_fn, model, batch, opt_level="O0")
    torch.testing.assert_close(result.extras, expected, rtol=1e-4, atol=1e-5)
    for name, parameter in model.named_parameters():
        found, wanted = (side.get(name, torch.zeros_like(parameter)) for side in (gradients, expected_gradients))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5, msg=lambda m, n=name: f"gradient of {n}: {m}")
