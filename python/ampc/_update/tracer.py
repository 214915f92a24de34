"""The tracer of ATen ops, as an update needs it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture.inference import Inference
from ampc._capture.ir.graph import Graph
from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._capture.ir.value import Value
from ampc._capture.memory import Block
from ampc._capture.nested import tensors_in
from ampc._capture.sites import Sites
from ampc._capture.tracer import Op, Options, Tracer
from ampc._update.refusal import Untraceable

_FILLS = ("full", "zeros", "ones")


class RuleInference(Inference):
    """A step repeats its ops for each parameter and in each run, so all runs share one that remembers."""

    def __init__(self) -> None:
        super().__init__(None, remembers=True)

    def fake(self, shape: Sequence[int], strides: Sequence[int], like: Tensor) -> Tensor:
        with _torch_private.autograd.without_function_modes():
            return _torch_private.tensors.new_fake(self._mode, shape, strides, like.dtype, like.device)


def _adopt_nothing(_: Tensor) -> Block:
    raise Untraceable("uses a tensor that is neither a parameter nor in its state")


def _rounded(value: Value, dtype: torch.dtype) -> Value:
    return value.convert("truncf", dtype).convert("extf", torch.float32)


class RuleTracer(Tracer):
    """An update runs in the types that it is written in, so each 16-bit result is rounded."""

    def __init__(self, graph: Graph, sites: Sites, inference: RuleInference) -> None:
        super().__init__(graph, sites, _adopt_nothing, None)
        self._inference = inference

    def rebind(self, tensor: Tensor, other: Tensor) -> None:
        """`tensor.data = other`."""
        self.alias(other).start_tracing(self.graph)
        self._register(tensor, self.alias(other))

    def _compute(self, op: Op, args: Any, options: Options) -> Any:
        """A new moment, as large as its parameter, need not be made for real."""
        name = op.overloadpacket.__name__
        is_fill = name in _FILLS and options.get("dtype") != torch.float64
        return self._lower(op, name, args, options) if is_fill else super()._compute(op, args, options)

    def _lower(self, op: Op, name: str, args: Any, options: Options) -> Any:
        results = super()._lower(op, name, args, options)
        for result in tensors_in(results):
            block = self.alias(result).block
            if result.dtype in SIXTEEN_BITS and block.value is not None:
                block.value = _rounded(block.value, result.dtype)
        return results

    def _write(self, destination: Tensor, new: Tensor) -> Tensor:
        if destination.dtype in SIXTEEN_BITS and new.dtype != destination.dtype:
            new = self._retrace(Tensor.to, (new, destination.dtype), {})
        return super()._write(destination, new)
