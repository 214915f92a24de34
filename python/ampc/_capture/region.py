"""Captures a function as a `@forward`, whose weights are arguments like any other tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ampc._capture.calls import autocast_flag
from ampc._capture.ir import text
from ampc._capture.ir.text import Shape
from ampc._capture.ir.value import Value
from ampc._capture.memory import Block
from ampc._capture.recording import Recording, Results
from ampc._capture.strides import strides_like
from ampc._capture.symbols import Symbols
from ampc._model import pytree


@dataclass(frozen=True)
class Captured:
    lines: list[str]
    # The arguments' tensors that are inputs. The tensors that the function finds elsewhere follow them, and then
    # its large constants.
    positions: list[int]
    outside: list[Tensor]
    results: Results
    # The inputs that it writes. Their new values are the last outputs.
    written: list[int]
    differentiable_outputs: list[bool]
    streams: list[int]

    def inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[position] for position in self.positions] + self.outside


@dataclass(frozen=True, eq=False)
class _Input:
    position: int | None
    # The caller's tensor, and the one that the function is given.
    tensor: Tensor
    traced: Tensor
    # The function's argument, and its value in the type that the IR computes in.
    argument: Value
    value: Value


def wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _Capture:
    def __init__(self, device: torch.device, symbols: Symbols, keeps_order: bool) -> None:
        self._recording = Recording(device, symbols, self._adopt)
        self._tracer = self._recording.tracer
        self._device, self._symbols, self._keeps_order = device, symbols, keeps_order
        self._tracks_gradients = self._recording.graph.hands_out_gradients = torch.is_grad_enabled()
        self._inputs: list[_Input] = []

    def _values(self, tensor: Tensor, shape: Shape) -> tuple[Value, Value]:
        """A 16-bit tensor is read where it lies, unless it is an activation whose gradient would then be rounded."""
        differentiable = tensor.requires_grad and self._tracks_gradients
        value = self._recording.argument(f"%input{len(self._inputs)}", tensor, shape, "an input", differentiable)
        if tensor.dtype not in text.SIXTEEN_BITS or (differentiable and not isinstance(tensor, nn.Parameter)):
            return value, value
        narrow = replace(value, dtype=tensor.dtype)
        return narrow, narrow.convert("extf", torch.float32)

    def _argument(self, position: int, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return tensor.detach()
        self._recording.check_device(tensor)
        argument, value = self._values(tensor, self._symbols.shape(position))
        strides = strides_like(tensor, self._symbols.shape(position)) if self._keeps_order else None
        self._inputs.append(_Input(position, tensor, self._tracer.new_input(tensor, value, strides), argument, value))
        return self._inputs[-1].traced

    def _adopt(self, tensor: Tensor) -> Block:
        self._inputs.append(_Input(None, tensor, tensor, *self._values(tensor, tuple(tensor.shape))))
        return Block(self._inputs[-1].value)

    def _writes(self) -> dict[_Input, Value]:
        finals = {each: self._tracer.read(each.traced) for each in self._inputs}
        return {each: final for each, final in finals.items() if final is not each.value}

    @staticmethod
    def _declaration(each: _Input, is_written: bool) -> str:
        marks = {
            "amp.wants_gradient": each.value.differentiable,
            "amp.weight": isinstance(each.tensor, nn.Parameter),
            "amp.overwritten": is_written,
        }
        return f"{each.argument}: {each.argument.type} {{{', '.join(name for name, holds in marks.items() if holds)}}}"

    def run(self, function: Callable[..., Any], structure: pytree.Structure, tensors: Sequence[Tensor]) -> Captured:
        arguments = pytree.unflatten(structure, iter([self._argument(*item) for item in enumerate(tensors)]))
        with torch.inference_mode(False), torch.set_grad_enabled(self._tracks_gradients):
            nested = self._recording.call(function, *arguments)
            with autocast_flag(self._device.type, False):
                results, outputs = self._recording.results(nested)
                writes = self._writes()
        outputs += writes.values()
        body, used = self._recording.graph.print(output.name for output in outputs)
        inputs = [each for each in self._inputs if each.argument.name in used or each in writes]
        declared, tables = self._recording.tables(used)
        declarations = [*(self._declaration(each, each in writes) for each in inputs), *declared]
        return Captured(
            lines=[*self._symbols.declarations(), *self._recording.function("forward", declarations, body, outputs)],
            positions=[each.position for each in inputs if each.position is not None],
            outside=[each.tensor for each in inputs if each.position is None] + tables,
            results=results,
            written=[inputs.index(each) for each in writes],
            differentiable_outputs=[output.differentiable for output in outputs],
            streams=self._recording.graph.streams,
        )


def capture_region(
    function: Callable[..., Any],
    device: torch.device,
    structure: pytree.Structure,
    tensors: Sequence[Tensor],
    symbols: Symbols,
    keeps_order: bool = False,
) -> Captured:
    """The function takes its arguments for contiguous, unless it `keeps_order` of their dimensions in memory."""
    return _Capture(device, symbols, keeps_order).run(function, structure, tensors)
