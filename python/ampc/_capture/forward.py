"""Captures a recorded loss function as the states and the function of a step's IR."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ampc._capture.calls import autocast_flag
from ampc._capture.derivatives import leaf_value
from ampc._capture.ir import text
from ampc._capture.ir.functions import FunctionPrinter
from ampc._capture.ir.graph import Site
from ampc._capture.ir.value import Value, leaf, working_dtype
from ampc._capture.memory import Block
from ampc._capture.recording import Recording, Results
from ampc._capture.strides import strides_like
from ampc._capture.symbols import Symbols
from ampc._errors import UnsupportedError, error_at_user_line
from ampc._model.inventory import State


@dataclass(frozen=True)
class Forward:
    """Of the tensors that the function takes, those that are no states are *loose*. The numbers here count those."""

    # The declarations of the states, and the function.
    lines: list[str]
    # The loose tensors that are arguments.
    positions: list[int]
    # The large constants, which are the last arguments.
    tables: list[Tensor]
    # After the loss, the program gives these, then the new values of `written`, then the gradients of `wanting`.
    results: Results
    written: list[int]
    wanting: list[int]
    streams: list[int]
    # The names of the parameters that get a gradient.
    trained: frozenset[str]

    def inputs(self, loose: Sequence[Tensor]) -> list[Tensor]:
        return [loose[position] for position in self.positions] + self.tables

    def split(self, outputs: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """The outputs after the loss, as those three."""
        last = len(outputs) - len(self.wanting)
        first = last - len(self.written)
        return self.results.rebuild(outputs[:first]), outputs[first:last], outputs[last:]


def _adopt_nothing(_: Tensor) -> Block:
    raise UnsupportedError("with a tensor that is not among its arguments")


class _Capture:
    def __init__(self, device: torch.device, symbols: Symbols, is_alone: bool) -> None:
        self._device, self._symbols, self._is_alone = device, symbols, is_alone
        self._recording = Recording(device, symbols, _adopt_nothing)
        self._graph, self._tracer = self._recording.graph, self._recording.tracer
        # Each has the tensor that the function is given, and its first value. A state also has its load.
        self._loose: list[tuple[Tensor, Value | None]] = []
        self._loaded: dict[State, tuple[Tensor, Value, Value]] = {}
        self._weights: set[int] = set()
        # The values of an exported step's batch, by their addresses.
        self._batch: dict[tuple[int, torch.Size], Value] = {}

    def _argument(self, tensor: Tensor, batch_size: int) -> Tensor:
        position = len(self._loose)
        if not tensor.numel():
            self._loose.append((tensor.detach(), None))
            return self._loose[-1][0]
        name, shape = f"%batch{position}", self._symbols.shape(position)
        if tensor.is_leaf and (earlier := self._batch.get((tensor.data_ptr(), tensor.shape))):
            # A tape meets a tensor anew once its `requires_grad` has changed.
            again = leaf_value(earlier) if tensor.requires_grad else earlier.detach()
            self._loose.append((self._tracer.new_input(tensor, again, strides_like(tensor, shape)), None))
            return self._loose[-1][0]
        value = self._recording.argument(name, tensor, shape, "a tensor", tensor.requires_grad)
        if position < batch_size:
            self._batch[tensor.data_ptr(), tensor.shape] = value
        self._loose.append((self._tracer.new_input(tensor, value, strides_like(tensor, shape)), value))
        if isinstance(tensor, nn.Parameter):
            self._weights.add(position)
        return self._loose[-1][0]

    def _load(self, state: State, site: Site) -> Tensor:
        tensor = state.tensor
        if state not in self._loaded:
            self._graph.site = replace(site, name=f"{site.name}/0", checkpoint=0)
            load = leaf(self._graph, f"amp.load {text.symbol(state.name)}", tensor.shape, tensor.dtype)
            value = load if load.dtype == working_dtype(load.dtype) else load.convert("extf", torch.float32)
            value = Value(self._graph, value.name, value.shape, value.dtype, differentiable=state.group is not None)
            self._loaded[state] = self._tracer.new_input(tensor, value, strides_like(tensor, value.shape)), value, load
        return self._loaded[state][0]

    def _store_buffers(self, assigned: dict[State, Tensor]) -> set[State]:
        stored = set()
        for state, (traced, initial, load) in self._loaded.items():
            final = self._tracer.read(assigned.get(state, traced))
            if final is not initial:
                final = final.detach() if final.dtype == load.dtype else final.detach().convert("truncf", load.dtype)
                self._graph.add_effect(f"amp.store {text.symbol(state.name)}, {final} : {final.type}", [final.name])
                stored.add(state)
        return stored

    def _declaration(self, position: int, wanting: Sequence[int]) -> str:
        value = self._loose[position][1]
        assert value is not None
        marks = f" {{amp.wants_gradient{', amp.weight' * (position in self._weights)}}}" * (position in wanting)
        return f"{value}: {value.type}{marks}"

    def run(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[tuple[State, Site] | Tensor],
        assigned: Sequence[State],
        batch_size: int,
    ) -> Forward:
        arguments = [self._load(*x) if isinstance(x, tuple) else self._argument(x, batch_size) for x in inputs]
        for state in assigned:
            self._load(state, self._graph.site)
        with torch.inference_mode(False), torch.enable_grad():
            loss, *others = self._recording.call(function, *arguments)
        self._graph.site = replace(self._graph.site, checkpoint=0)
        with autocast_flag(self._device.type, False):
            count = len(others) - len(assigned)
            stored = self._store_buffers(dict(zip(assigned, others[count:], strict=True)))
            described, extras = self._recording.results(others[:count])
            total = self._tracer.read(loss).reshape(())
            present = {at: (self._tracer.read(x), first) for at, (x, first) in enumerate(self._loose) if first}
        trained = frozenset(state.name for state, (_, x, _) in self._loaded.items() if total.sources & x.sources)
        if not trained:
            raise error_at_user_line("the loss does not depend on any parameter that the optimizer trains")
        written = [
            position for position, (final, first) in present.items() if final is not first and position >= batch_size
        ]
        wanting = [at for at, (_, first) in present.items() if total.sources & first.sources and not self._is_alone]
        results = [total, *extras, *(present[position][0] for position in written)]
        printer = FunctionPrinter(self._graph)
        body, used = printer.print([result.name for result in results])
        positions = [at for at, (_, first) in present.items() if first.name in used or at in wanting or at < batch_size]
        states = [state for state, (_, _, load) in self._loaded.items() if load.name in used or state in stored]
        declared, tables = self._recording.tables(used)
        declarations = [*(self._declaration(at, wanting) for at in positions), *declared]
        lines = [
            *self._symbols.declarations(),
            *(state.declaration() for state in states),
            *printer.functions,
            *self._recording.function("train", declarations, body, results),
        ]
        return Forward(lines, positions, tables, described, written, wanting, self._graph.streams, trained)


def capture(
    function: Callable[..., list[Tensor]],
    device: torch.device,
    inputs: Sequence[tuple[State, Site] | Tensor],
    symbols: Symbols,
    assigned: Sequence[State] = (),
    batch_size: int | None = None,
) -> Forward:
    """`function` gives the loss, the other results, and last a new value for each of the `assigned` buffers.

    A state comes with the site of its first use. `symbols` are those of the loose tensors.
    With a `batch_size` the program runs alone, and hands out no gradient. So many of the first loose tensors are then
    arguments even if they are not used, and their writes are dropped.
    """
    return _Capture(device, symbols, batch_size is not None).run(function, inputs, assigned, batch_size or 0)
