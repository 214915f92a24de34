"""Has PyTorch run a region again, for the gradients that its compiled backward pass cannot give."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture.region import Captured
from ampc._capture.replayed_random import same_random_numbers
from ampc._model import pytree
from ampc._native.pairs import as_pairs


def needs_pytorch(tensor: Tensor) -> bool:
    """Whether the tensor carries more than its elements: a tangent, or the batch of a `vmap`."""
    return _torch_private.tensors.is_batched(tensor) or _torch_private.tensors.has_tangent(tensor)


class Rerun:
    """Recomputes one call of a region in PyTorch. It holds none of the call's tensors."""

    def __init__(
        self, function: Callable[..., Any], structure: pytree.Structure, tensors: Sequence[Tensor], captured: Captured
    ) -> None:
        self._function, self._structure, self.captured = function, structure, captured
        inputs = set(captured.positions)
        # The arguments that are no inputs of the program. No result depends on their elements, so zeros will do.
        self._idle = {i: (x.shape, x.dtype, x.device) for i, x in enumerate(tensors) if i not in inputs}

    def _outputs(self, inputs: Sequence[Tensor], seed: Tensor | None) -> list[Tensor]:
        captured = self.captured
        inputs = [x.clone() if index in captured.written else x for index, x in enumerate(inputs)]
        tensors = dict(zip(captured.positions, inputs, strict=False))
        tensors |= {
            i: torch.zeros(shape, dtype=dtype, device=device) for i, (shape, dtype, device) in self._idle.items()
        }
        arguments = pytree.unflatten(self._structure, (tensors[position] for position in sorted(tensors)))
        results: list[Tensor] = []
        with (
            _torch_private.dynamo.tracing_lock(),
            same_random_numbers(0 if seed is None else int(seed), 0, captured.streams),
        ):
            pytree.flatten(self._function(*arguments), results)
        return [as_pairs(x) for x in (*results, *(inputs[index] for index in captured.written)) if x.numel()]

    def gradients(
        self, inputs: Sequence[Tensor], seed: Tensor | None, given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The inputs' gradients, from the `given` gradients of the outputs, with the compiled pass's random numbers."""
        creates_graph, count = torch.is_grad_enabled(), len(self.captured.positions)
        with torch.enable_grad():
            # Fresh views keep the inputs apart. If one derives from another, each must get only its own gradient.
            inputs = [*(x.view_as(x) for x in inputs[:count]), *inputs[count:]]
            outputs = self._outputs(inputs, seed)
        used = [(x, g) for x, g in zip(outputs, given, strict=True) if g is not None and x.requires_grad]
        if not used:
            return [None] * len(inputs)
        wanted = [x for x in inputs if x.requires_grad]
        roots, seeds = zip(*used, strict=True)
        found = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=creates_graph, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in inputs]
