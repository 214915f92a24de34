"""What the captures of a whole step and of a region share: the graph, the tracer, and the call of the user's code."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ampc._capture.calls import Calls, autocast_flag
from ampc._capture.ir.graph import Graph
from ampc._capture.ir.pairs import ir_type
from ampc._capture.ir.text import Shape
from ampc._capture.ir.value import Value
from ampc._capture.memory import Block
from ampc._capture.sites import Sites
from ampc._capture.symbols import Symbols
from ampc._capture.tracer import RUNNING, Tracer
from ampc._errors import UnsupportedError, error_at_user_line
from ampc._model import pytree
from ampc._native.pairs import from_pairs
from ampc._switches import WITHOUT_FAST_ATTENTION


@dataclass(frozen=True)
class Results:
    """A nested result, whose tensors a program computes."""

    structure: pytree.Structure
    # The type of each tensor, or the tensor itself if it is empty and so is no output.
    templates: list[Tensor | torch.dtype]

    def rebuild(self, outputs: Iterable[Tensor]) -> Any:
        remaining = iter(outputs)
        tensors = (
            kind.clone() if isinstance(kind, Tensor) else from_pairs(next(remaining), kind).to(kind)
            for kind in self.templates
        )
        return pytree.unflatten(self.structure, tensors)


class Recording:
    def __init__(self, device: torch.device, symbols: Symbols, adopt: Callable[[Tensor], Block]) -> None:
        self.graph, self._device = Graph(takes_tables=True), device
        sites = Sites(nn.Module(), {}, device.type, self.call.__code__)
        self.tracer = Tracer(self.graph, sites, adopt, symbols.environment)

    def argument(self, name: str, tensor: Tensor, shape: Shape, what: str, differentiable: bool = False) -> Value:
        if tensor.layout != torch.strided:
            raise error_at_user_line(f"{what} has the layout {tensor.layout}, but ampc needs dense tensors")
        try:
            return Value(self.graph, name, *ir_type(shape, tensor.dtype), differentiable)
        except UnsupportedError:
            raise error_at_user_line(f"{what} is {tensor.dtype}, which ampc does not support") from None

    def check_device(self, tensor: Tensor) -> None:
        """A number, or a list of integers such as the lengths of sequences, may stay on the CPU."""
        may_stay = tensor.is_cpu and tensor.dim() <= (0 if tensor.is_floating_point() else 1)
        if tensor.device != self._device and not may_stay:
            raise error_at_user_line(f"the batch is on {tensor.device}, but the model is on {self._device}")

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        kind = self._device.type
        with autocast_flag(kind, True), WITHOUT_FAST_ATTENTION, self.tracer, Calls(self.tracer, kind):
            token = RUNNING.set(self.tracer)
            try:
                return function(*arguments)
            except RuntimeError:
                if self.tracer.refusal is None:
                    raise
                raise self.tracer.refusal from None
            finally:
                RUNNING.reset(token)

    def results(self, nested: Any) -> tuple[Results, list[Value]]:
        tensors: list[Tensor] = []
        structure = pytree.flatten(nested, tensors)
        templates = [x.dtype if x.numel() else x for x in tensors]
        return Results(structure, templates), [self.tracer.read(x) for x in tensors if x.numel()]

    def tables(self, used: Container[str]) -> tuple[list[str], list[Tensor]]:
        """The declarations and the tensors of the large constants among those names."""
        tables = [table for table in self.graph.tables if table.name in used]
        with torch.inference_mode(False):
            return [table.declaration for table in tables], [table.tensor.to(self._device) for table in tables]

    def function(self, name: str, arguments: Iterable[str], body: Iterable[str], results: Sequence[Value]) -> list[str]:
        types = ", ".join(result.type for result in results)
        returned = f" {', '.join(result.name for result in results)} : {types}" if results else ""
        return [
            f"func.func @{name}({', '.join(arguments)}) -> ({types}) {{",
            *(f"  {line}" for line in body),
            f"  return{returned} {self.graph.site.location()}",
            "}",
        ]
