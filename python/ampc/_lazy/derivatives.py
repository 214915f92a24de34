"""Lets the user's own autograd calls and hooks see into a compiled piece.

A piece is one node to autograd. If one of its outputs was also used within it, the gradient through that use never
reaches the output. So the piece is run again in PyTorch, where that use shows.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ampc._lazy.arguments import tensors_within
from ampc._lazy.pieces import Piece
from ampc._lazy.tape import Values


class InnerUses:
    def __init__(self) -> None:
        self._outputs: dict[Piece, dict[int, weakref.ref[Tensor]]] = {}
        self._origins: dict[int, tuple[Piece, int]] = {}

    def note(self, piece: Piece, values: Values) -> None:
        """`values` are those of the slots that the piece has made real."""
        tracked = {slot: x for slot, x in values.items() if x.requires_grad and slot not in piece.tape.externals}
        self._outputs[piece] = {slot: weakref.ref(tensor) for slot, tensor in tracked.items()}
        self._origins.update({id(tensor): (piece, slot) for slot, tensor in tracked.items()})

    def _origin(self, tensor: Any) -> tuple[Piece, int] | None:
        """The piece and the slot of an output that was used within its piece."""
        piece, slot = self._origins.get(id(tensor), (None, -1))
        if piece is None or self._outputs[piece][slot]() is not tensor:
            return None
        return (piece, slot) if any(slot in node.operands for node in piece.tape.nodes) else None

    def register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        origin = self._origin(tensor)
        if origin is None:
            return tensor.register_hook(hook)
        piece, slot = origin
        if piece.tape.bases[slot] != slot:
            # What comes from outside the piece reaches a view before its base.
            tensor.register_hook(hook)
        return piece.replicate()[1][slot].register_hook(hook)

    def retain_grad(self, tensor: Tensor) -> None:
        reference = weakref.ref(tensor)

        def retain(gradient: Tensor) -> None:
            if (held := reference()) is not None:
                held.grad = gradient.detach().clone() if held.grad is None else held.grad + gradient.detach()

        if self._origin(tensor) is None:
            tensor.retain_grad()
        else:
            self.register_hook(tensor, retain)

    def backward(self, function: Callable[..., None], outputs: Any, options: dict[str, Any]) -> None:
        """As `function`, which is `Tensor.backward` or `torch.autograd.backward`."""
        inputs = tensors_within(options.get("inputs"))
        inner = [tensor for tensor in inputs if self._origin(tensor)]
        if inner:
            given = options.get("gradient", options.get("grad_tensors"))
            settings = {"retain_graph": True, "create_graph": options["create_graph"], "allow_unused": True}
            for tensor, gradient in zip(inner, self.grad(outputs, inner, grad_outputs=given, **settings), strict=True):
                if gradient is not None:
                    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that it is no leaf.
                        tensor.grad = gradient if tensor.grad is None else tensor.grad + gradient
            options = options | {"inputs": [tensor for tensor in inputs if not self._origin(tensor)]}
        if len(inner) < len(inputs) or not inner:
            function(outputs, **options)

    def grad(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], **options: Any) -> tuple[Tensor | None, ...]:
        """As `torch.autograd.grad`."""
        origins = {index: origin for index, tensor in enumerate(inputs) if (origin := self._origin(tensor))}
        if not origins:
            return torch.autograd.grad(outputs, inputs, **options)
        arrived: dict[Piece, Sequence[Tensor | None]] = {}
        pieces = {piece for piece, _ in origins.values()}
        edges = {piece: piece.output_edges() for piece in pieces}
        asked = [*inputs, *(edge for piece in pieces for edge in edges[piece].values())]
        lenient = options | {"allow_unused": True, "materialize_grads": False}
        found = list(torch.autograd.grad(outputs, asked, **lenient))  # type: ignore[arg-type]
        rest = iter(found[len(inputs) :])
        for piece in pieces:
            arrived[piece] = [next(rest) for _ in edges[piece]]
        for index, (piece, slot) in origins.items():
            values = piece.replicate()[1]
            pairs = zip(edges[piece], arrived[piece], strict=True)
            given = {each: g for each, g in pairs if g is not None and each != piece.tape.bases[slot]}
            if given:
                keywords = {"create_graph": options.get("create_graph", False), "retain_graph": True}
                ends, gradients = [values[each] for each in given], list(given.values())
                (inner,) = torch.autograd.grad(ends, values[slot], gradients, allow_unused=True, **keywords)
                found[index] = (
                    found[index] if inner is None else inner if found[index] is None else found[index] + inner
                )
        results = zip(found, inputs, strict=False)
        return tuple(torch.zeros_like(x) if g is None and options.get("materialize_grads") else g for g, x in results)
