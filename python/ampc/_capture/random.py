"""Every random op in terms of `torch.rand`.

Capture turns `rand` into `amp.random`. The eager reference of `check` goes through the same table, and is given
the same numbers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The numbers of `amp.random` are multiples of one over this.
_RESOLUTION = 2**24
# Two draws give 48 bits, so that no integer of this many is likelier than another by more than 2^-14.
_MOST_INTEGERS = 2**34


def _uniform(x: Tensor) -> Tensor:
    return torch.rand(x.shape, dtype=torch.float32, device=x.device)


def _normal(x: Tensor) -> Tensor:
    """The Box-Muller transform."""
    return torch.sqrt(-2 * torch.log1p(-_uniform(x))) * torch.cos(2 * math.pi * _uniform(x))


def _bernoulli(x: Tensor, p: Tensor | float) -> Tensor:
    """True where `amp.dropout` with a rate of `1 - p` keeps an element."""
    return _uniform(x) >= 1 - p


def _exponential(x: Tensor, rate: float = 1.0) -> Tensor:
    # Half a step keeps the result above zero, since users take its logarithm.
    return -torch.log1p(-_uniform(x).clamp(min=0.5 / _RESOLUTION)) / rate


def _integers(x: Tensor, *bounds: int) -> Any:
    low, high = (0, *bounds)[-2:]
    if not 0 < high - low <= _MOST_INTEGERS:
        return NotImplemented
    upper, lower = ((_uniform(x) * _RESOLUTION).long() for _ in range(2))
    return ((upper * _RESOLUTION + lower) % (high - low) + low).to(x.dtype)


def _with_zero_gradient(drawn: Tensor, *settings: Tensor | float) -> Tensor:
    """A draw gives its distribution's parameters a gradient of zero, which to an optimizer is not `None`."""
    drawn = drawn.detach()
    for setting in settings:
        if isinstance(setting, Tensor):
            drawn = torch.where(drawn.new_ones((), dtype=torch.bool), drawn, setting.to(drawn.dtype))
    return drawn


def _trials(x: Tensor, p: Tensor | float) -> Tensor:
    return _with_zero_gradient(_bernoulli(x, p).to(x.dtype), x, p)


def _template(size: Sequence[int], dtype: torch.dtype | None = None, device: Any = None, **_: object) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(size)


def _native_dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _bernoulli(x, 1 - rate)
    return x * kept / (1 - rate or 1), kept


def _gaussian(mean: Tensor | float, std: Tensor | float = 1.0, size: Sequence[int] = (), **options: Any) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    x = torch.broadcast_tensors(*tensors)[0] if tensors else _template(size, **options)
    return _with_zero_gradient(mean + std * _normal(x), mean, std)


RANDOM_OPS: dict[str, Callable[..., Any]] = {
    "rand_like": lambda x, dtype=None, **_: _uniform(x).to(dtype or x.dtype),
    "randn_like": lambda x, dtype=None, **_: _normal(x).to(dtype or x.dtype),
    "randn": lambda size, **options: _normal(x := _template(size, **options)).to(x.dtype),
    "randint": lambda *args, dtype=None, **rest: _integers(
        _template(args[-1], dtype or torch.long, **rest), *args[:-1]
    ),
    "randint_like": lambda x, *bounds, dtype=None, **_: _integers(x.to(dtype or x.dtype), *bounds),
    "normal": _gaussian,
    "bernoulli": lambda x, p=None, **_: _trials(x, x if p is None else p),
    "bernoulli_": lambda x, p=0.5, **_: x.copy_(_trials(x, p)),
    "uniform_": lambda x, low=0.0, high=1.0, **_: x.copy_(low + (high - low) * _uniform(x)),
    "normal_": lambda x, mean=0.0, std=1.0, **_: x.copy_(mean + std * _normal(x)),
    "exponential_": lambda x, rate=1.0, **_: x.copy_(_exponential(x, rate)),
    "log_normal_": lambda x, mean=1.0, std=2.0, **_: x.copy_(torch.exp(mean + std * _normal(x))),
    "geometric_": lambda x, p, **_: x.copy_(torch.floor(_exponential(x) / -math.log1p(-p)) + 1),
    "cauchy_": lambda x, median=0.0, sigma=1.0, **_: x.copy_(median + sigma * torch.tan(math.pi * (_uniform(x) - 0.5))),
    "native_dropout": _native_dropout,
}
