"""Notes which sizes of a step's batches vary, and which vary together, so that an export can leave them open."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ampc._capture.cache import shapes_of
from ampc._capture.ir.text import Shape
from ampc._capture.symbols import Dim
from ampc._model import pytree
from ampc._torch_private.autograd import marked_dynamic

# Those of a batch's tensors.
Shapes = tuple[Shape, ...]


def _ranks(shapes: Shapes) -> list[int]:
    return list(map(len, shapes))


def _groups(batches: Sequence[Shapes], marked: Iterable[Dim]) -> list[list[Dim]]:
    """The dimensions that vary or are marked. Those of a group have been equal in every batch."""
    groups, marked = defaultdict[tuple[int, ...], list[Dim]](list), set(marked)
    for position, shapes in enumerate(zip(*batches, strict=True)):
        for dim, history in enumerate(zip(*shapes, strict=True)):
            if len(set(history)) > 1 or (position, dim) in marked:
                groups[history].append((position, dim))
    return list(groups.values())


def _marked(tensors: Sequence[Tensor]) -> set[Dim]:
    return {(position, dim) for position, tensor in enumerate(tensors) for dim in marked_dynamic(tensor)}


@dataclass(frozen=True)
class OpenSizes:
    """The sizes that an export of the batch `example` should leave open."""

    example: Shapes
    # By the size's name in the export, the dimensions that have it.
    dims: Mapping[str, Sequence[Dim]]
    # Batches that the step has been called with.
    seen: Sequence[Shapes]

    def values_in(self, shapes: Shapes) -> dict[str, int]:
        return {name: shapes[position][dim] for name, ((position, dim), *_) in self.dims.items()}

    def shapes_with(self, values: Mapping[str, int]) -> Shapes:
        changed = {dim: value for name, value in values.items() for dim in self.dims[name]}
        return tuple(
            tuple(changed.get((position, dim), size) for dim, size in enumerate(shape))
            for position, shape in enumerate(self.example)
        )

    def _other_values(self, least: Mapping[str, int]) -> Iterator[dict[str, int]]:
        values = self.values_in(self.example)
        for name, value in values.items():
            yield from ({name: least[name]}, {name: value + 1}, {name: 2 * value})
        yield {name: value + 3 for name, value in values.items()}
        yield from map(self.values_in, self.seen)

    def probes(self, least: Mapping[str, int]) -> list[Shapes]:
        """Other shapes at which to record the loss, with no size below its `least`."""
        allowed = (values for values in self._other_values(least) if all(values[n] >= least[n] for n in values))
        found = map(self.shapes_with, allowed)
        return [shapes for shapes in dict.fromkeys(found) if shapes != self.example]


class BatchSizes:
    def __init__(self) -> None:
        # The first batch, and each that has shown a size to vary, or to vary apart from another.
        self._telling: list[Shapes] = []
        self._marked: set[Dim] = set()
        self._latest: Shapes | None = None

    def note(self, batch: tuple[Any, ...]) -> None:
        tensors: list[Tensor] = []
        pytree.flatten(batch, tensors)
        shapes = () if any(tensor.is_nested for tensor in tensors) else shapes_of(tensors)
        if shapes == self._latest:
            return
        if self._latest is None or _ranks(shapes) != _ranks(self._latest):
            self._telling, self._marked = [shapes], set()
        elif _groups([*self._telling, shapes], ()) != _groups(self._telling, ()):
            self._telling.append(shapes)
        self._latest = shapes
        self._marked |= _marked(tensors) if shapes else set()

    def open_in(self, batch: tuple[Any, ...]) -> OpenSizes:
        tensors: list[Tensor] = []
        pytree.flatten(batch, tensors)
        example = shapes_of(tensors)
        seen = [shapes for shapes in self._telling if _ranks(shapes) == _ranks(example)]
        groups = _groups([*seen, example], _marked(tensors) | (self._marked if seen else set()))
        groups = [dims for dims in groups if all(example[at][dim] > 1 and all(example[at]) for at, dim in dims)]
        leading = next((dims for dims in groups if any(dim == 0 for _, dim in dims)), None)
        others = [dims for dims in groups if dims is not leading]
        named = {"length" if len(others) == 1 else "input{}_dim{}".format(*dims[0]): dims for dims in others}
        return OpenSizes(example, ({"batch": leading} if leading else {}) | named, seen)
