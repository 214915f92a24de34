"""Keeps recurrent layers whole. Dynamo would either unroll them for each length, or give up on their caller.

A layer over a padded tensor becomes one node of the graph. One over a packed sequence, which no graph can hold,
is compiled by itself.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import rnn
from torch.nn.utils import rnn as packing

from ampc._capture.recurrent import CELLS, RECURRENT, run_layers
from ampc._dynamo.evaluate import in_f32
from ampc._dynamo.normalize import DEVICE_TYPES, Switches
from ampc._dynamo.options import Options
from ampc._dynamo.shared import SharedRegion
from ampc._switches import CountedSwitch
from ampc._torch_private import (
    NATIVE_FUNCTIONS,
    FakeTensor,
    native_functions_replaced,
    pack_padded,
    pad_packed,
    tracing_recurrent_modules,
)

_options: contextvars.ContextVar[Options | None] = contextvars.ContextVar("options", default=None)
# Where unpacking a sequence should break the graph, older versions of Dynamo raise an error.
_CALLERS = (rnn,) if torch.__version__ >= "2.13" else (rnn, packing)


@functools.cache
def _region(options: Options, dtype: torch.dtype, *layer: object) -> SharedRegion:
    """Each kind of layer has its own, and so its own plans."""
    return options.region(run_layers, dtype, repr(layer))


def forget() -> None:
    _region.cache_clear()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def recurrent_layers(name: str, x: Tensor, *arguments: Any) -> Any:
    return (RECURRENT[name] if isinstance(x, FakeTensor) else getattr(NATIVE_FUNCTIONS, name))(x, *arguments)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_packed(name: str, rows: Tensor, batch_sizes: Tensor, *arguments: Any) -> Any:
    options, (initial, weights, *settings) = _options.get(), arguments
    if options is None or rows.device.type not in DEVICE_TYPES or any(x.dtype != torch.float32 for x in weights):
        return getattr(NATIVE_FUNCTIONS, name)(rows, batch_sizes, *arguments)
    region = _region(options, options.current_dtype(rows.device.type), name, *(weight.shape for weight in weights))
    with Switches.current().without_autocast().applied():
        x, lengths = pad_packed(in_f32(rows), batch_sizes, False, 0.0, len(batch_sizes))
        initial = in_f32(initial) if isinstance(initial, Tensor) else [in_f32(state) for state in initial]
        output, *finals = region(name, x, lengths, initial, list(weights), *settings)
        return pack_padded(output, lengths, False)[0], *finals


def _run(name: str, x: Tensor, second: Any, *rest: Any) -> Any:
    is_packed = isinstance(second, Tensor) and not second.is_floating_point()
    return (_run_packed if is_packed else recurrent_layers)(name, x, second, *rest)


class _Functions:
    """Stands for the native functions that `torch.nn`'s recurrent modules call."""

    def __init__(self) -> None:
        vars(self).update({name: functools.partial(_run, name) for name in CELLS})
        vars(self)[pad_packed.__name__] = torch.compiler.disable(lambda *arguments: pad_packed(*arguments))

    def __getattr__(self, name: str) -> Any:
        return getattr(NATIVE_FUNCTIONS, name)


_REDIRECTED = CountedSwitch(functools.partial(native_functions_replaced, _CALLERS, _Functions()))


@contextlib.contextmanager
def redirected(options: Options) -> Iterator[None]:
    token = _options.set(options)
    try:
        with _REDIRECTED, tracing_recurrent_modules():
            yield
    finally:
        _options.reset(token)
