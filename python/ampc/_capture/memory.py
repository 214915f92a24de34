"""What each tensor holds at this point of the forward pass, through views and in-place writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ampc._capture.ir.constants import constant
from ampc._capture.ir.graph import Graph
from ampc._capture.ir.text import Shape
from ampc._capture.ir.value import Value, depending_on, with_gradient
from ampc._capture.ops.views import PAIR_VIEWS, VIEWS, View, of_each_part
from ampc._errors import UnsupportedError


@dataclass(eq=False)
class Block:
    """The memory that a tensor shares with its views."""

    # None while it is a constant: then the tensors that refer to it are real, and hold its elements.
    value: Value | None
    # Why it may not be written, if so.
    protection: str | None = None


@dataclass(eq=False)
class Alias:
    """One tensor: a whole block, or the view that `op` takes of another alias."""

    block: Block
    tensor: Tensor
    source: Alias | None = None
    op: str = ""
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    detached: bool = False
    # An empty tensor is a constant. These are the values that it was made from, and that it gives a zero gradient.
    origins: tuple[Value, ...] = ()

    def __post_init__(self) -> None:
        self.shape: Shape = tuple(self.tensor.shape)
        # The block's value when this view was last read, and what that read gave.
        self._latest: tuple[Value, Value] | None = None

    def _view(self) -> View:
        if self.op not in VIEWS:
            raise UnsupportedError(f"on memory that aten.{self.op} has viewed")
        view = VIEWS[self.op]
        return of_each_part(view) if self.tensor.is_complex() and self.op not in PAIR_VIEWS else view

    def start_tracing(self, graph: Graph) -> None:
        """Makes a constant's block a value of the graph, as a view of varying size needs."""
        if self.block.value is None and self.source is not None:
            self.source.start_tracing(graph)
        elif self.block.value is None:
            self.block.value = constant(graph, self.tensor)

    def read(self, graph: Graph) -> Value:
        whole = self.block.value
        if whole is None:
            return constant(graph, self.tensor)
        if self.source is None:
            return whole
        if self._latest is None or self._latest[0] is not whole:
            value = self._view().read(self.source.read(graph), self.shape, *self.args, **self.options)
            self._latest = whole, value.detach() if self.detached else value
        return self._latest[1]

    def replace_value(self, graph: Graph, change: Callable[[Value], Value]) -> None:
        """`change` keeps the elements, and gives them another place in autograd's graph."""
        self.start_tracing(graph)
        value, whole = change(self.read(graph)), self.block.value
        if self.source is None or whole is None:
            self.block.value = value
        else:
            self._latest = whole, value

    def gradient_targets(self, graph: Graph) -> tuple[Value, ...]:
        """What autograd would lead to from a result that is made of this tensor."""
        if self.block.value is None or self.origins:
            return self.origins
        value = self.read(graph)
        return (value,) if value.differentiable else ()

    def depend_on(self, graph: Graph, targets: Sequence[Value]) -> None:
        """Sees to it that they get a gradient from this tensor, if only one of zero."""
        if not self.tensor.numel():
            self.origins = tuple(targets)
            return
        self.start_tracing(graph)
        value = self.read(graph)
        if (linked := depending_on(value, targets)) is not value:
            self.write(linked, tracks_gradients=True)

    def write(self, value: Value, tracks_gradients: bool) -> None:
        if self.block.protection:
            raise UnsupportedError(f"on {self.block.protection}")
        if self.source is not None:
            merged = self._view().write(self.source.read(value.graph), value, *self.args, **self.options)
            self.source.write(merged, tracks_gradients and not self.detached)
            if self.detached and tracks_gradients and self.block.value is not None:
                # To autograd a detached tensor is a new one, whose history starts with this write.
                self._latest = self.block.value, value
            return
        old = self.block.value
        if not tracks_gradients:
            # Autograd does not see such a write, so the gradient goes where it went before.
            value = value.detach() if old is None else with_gradient(value, old)
        elif old is not None:
            value = depending_on(value, [old])
        self.block.value = value
