"""Keeps recurrent layers whole. Dynamo would either unroll them for each length, or give up on their caller.

A layer over a padded tensor becomes one node of the graph. One over a packed sequence, which no graph can hold,
is compiled by itself.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import rnn
from torch.nn.utils import rnn as packing

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._capture.recurrent import CELLS, RECURRENT, run_layers
from ampc._dynamo.normalize import DEVICE_TYPES, Switches
from ampc._dynamo.options import Options, current_options
from ampc._dynamo.shared import SharedRegion
from ampc._torch_private.autograd import without_dispatch_modes, without_function_modes
from ampc._torch_private.modules import NATIVE_FUNCTIONS, native_functions_replaced, pack_padded, pad_packed
from ampc._torch_private.tensors import FakeTensor

# Where unpacking a sequence should break the graph, older versions of Dynamo raise an error.
_CALLERS = (rnn,) if torch.__version__ >= "2.13" else (rnn, packing)


def _run_layers_in_pytorch(
    name: str, x: Tensor, lengths: Tensor, initial: Any, weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    """As `run_layers`. Dropout sees the padded tensor here too, so that the same numbers give the same masks."""
    has_biases, layers, dropout, training, bidirectional = settings
    states = [state.chunk(layers) for state in ([initial] if isinstance(initial, Tensor) else initial)]
    each, finals = len(weights) // layers, []
    for layer in range(layers):
        rows, batch_sizes = pack_padded(torch.dropout(x, dropout, training) if layer else x, lengths, False)
        starts = [state[layer] for state in states]
        own = [weight.float() for weight in weights[layer * each : (layer + 1) * each]]
        rows, *final = getattr(NATIVE_FUNCTIONS, name)(
            rows, batch_sizes, starts if name == "lstm" else starts[0], own, has_biases, 1, 0.0, training, bidirectional
        )
        x = pad_packed(rows, batch_sizes, False, 0.0, len(x))[0]
        finals.append(final)
    return x, *(torch.cat(kind) for kind in zip(*finals, strict=True))


@functools.cache
def _autocast_result_types(
    name: str, device: torch.device, dtypes: tuple[torch.dtype, ...], is_packed: bool, projects: bool
) -> list[torch.dtype]:
    """The types of a recurrent layer's results under autocast.

    They depend on which kernel PyTorch picks, so a tiny layer is run. `dtypes` are those of autocast, the input, the
    state and the weights.
    """
    autocast, given, state, weight = dtypes
    gates = {"lstm": 4, "gru": 3}.get(name, 1) * 2
    with (
        without_dispatch_modes(),
        without_function_modes(),
        torch.no_grad(),
        torch.autocast(device.type, autocast),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        zeros = functools.partial(torch.zeros, device=device)
        hidden, memory = zeros(1, 2, 2 - projects, dtype=state), zeros(1, 2, 2, dtype=state)
        weights = [zeros(shape, dtype=weight) for shape in [(gates, 1), (gates, 2 - projects), (1, 2)][: 2 + projects]]
        settings = (hidden, memory) if name == "lstm" else hidden, weights, False, 1, 0.0, False, False
        packed = zeros(3, 1, dtype=given), torch.tensor([2, 1], device="cpu"), *settings
        arguments = packed if is_packed else (zeros(2, 2, 1, dtype=given), *settings, False)
        try:
            return [result.dtype for result in getattr(NATIVE_FUNCTIONS, name)(*arguments)]
        except RuntimeError:  # This processor has no such kernel for 16 bits.
            return [autocast] * 3


def _result_types(name: str, x: Tensor, initial: Any, weights: Sequence[Tensor], is_packed: bool) -> list[torch.dtype]:
    if not torch.is_autocast_enabled(x.device.type) or x.dtype == torch.float64:
        return [x.dtype] * 3
    states = [initial] if isinstance(initial, Tensor) else initial
    dtypes = torch.get_autocast_dtype(x.device.type), x.dtype, states[0].dtype, weights[0].dtype
    return _autocast_result_types(name, x.device, dtypes, is_packed, bool(states[0].shape[2] != states[-1].shape[2]))


def _cast(results: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> tuple[Tensor, ...]:
    return tuple(result.to(dtype) for result, dtype in zip(results, dtypes, strict=False))


@functools.cache
def _region(options: Options, dtype: torch.dtype, *layer: object) -> SharedRegion:
    """A region for each kind and size of layer, so that each has its own cache of programs."""
    return options.region(run_layers, _run_layers_in_pytorch, dtype, repr(layer))


def forget() -> None:
    _region.cache_clear()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def recurrent_layers(name: str, x: Tensor, *arguments: Any) -> Any:
    if not isinstance(x, FakeTensor):
        return getattr(NATIVE_FUNCTIONS, name)(x, *arguments)
    results = RECURRENT[name](x, *arguments)
    return _cast(results, _result_types(name, x, arguments[0], arguments[1], is_packed=False))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_packed(name: str, rows: Tensor, batch_sizes: Tensor, *arguments: Any) -> Any:
    options, (initial, weights, *settings) = current_options.get(), arguments
    if options is None or rows.device.type not in DEVICE_TYPES or rows.dtype == torch.float64:
        return getattr(NATIVE_FUNCTIONS, name)(rows, batch_sizes, *arguments)
    dtype, dtypes = options.current_dtype(rows.device.type), _result_types(name, rows, initial, weights, is_packed=True)
    if dtype == torch.float32 and weights[0].dtype in SIXTEEN_BITS and options.opt_level != "O0":
        dtype = weights[0].dtype
    region = _region(options, dtype, name, *(weight.shape for weight in weights))
    with Switches.current().without_autocast().applied():
        x, lengths = pad_packed(rows, batch_sizes, False, 0.0, len(batch_sizes))
        initial = initial.float() if isinstance(initial, Tensor) else [state.float() for state in initial]
        output, *finals = region(name, x.float(), lengths, initial, list(weights), *settings)
        return _cast((pack_padded(output, lengths, False)[0], *finals), dtypes)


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


redirecting = functools.partial(native_functions_replaced, _CALLERS, _Functions())
