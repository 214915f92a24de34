"""NumPy reads and writes a tensor's memory at once, where a tape would do so later."""

from collections.abc import Iterable

from torch import Tensor, nn

from ampc._lazy.catalog import Catalog
from ampc._lazy.tree import Tree

# A larger tensor of the model or the batch may well be a mapped file, of which a call reads only a part.
_MOST_BYTES_COPIED = 2**28


def may_be_numpys(tensor: Tensor) -> bool:
    """`numpy` and `from_numpy` both leave a storage that cannot be resized. So do files and a loader's workers."""
    return not tensor.untyped_storage().resizable()


def is_worth_copying(tensor: Tensor) -> bool:
    return may_be_numpys(tensor) and tensor.nbytes <= _MOST_BYTES_COPIED


class Exposure:
    """A *volatile* tensor is copied for each call that reads it, and PyTorch makes its views and its writes.

    Most batches have such memory and no array that writes it. So a batch is only *guarded*: the tape keeps its values,
    and compares them. Once they have differed, the function's batches are volatile too.
    """

    def __init__(self, catalog: Catalog, tree: Tree) -> None:
        self._catalog, self._tree = catalog, tree
        self._batch: set[int] = set()

    def note_batch(self, tensors: Iterable[Tensor]) -> None:
        if not self._tree.writes_through_numpy:
            self._batch.update(map(id, tensors))

    def note_handed_out(self, tensors: Iterable[Tensor]) -> None:
        self._batch.difference_update(map(id, tensors))

    def is_guarded(self, tensor: Tensor) -> bool:
        return id(tensor) in self._batch and not tensor.requires_grad and is_worth_copying(tensor)

    def is_volatile(self, tensor: Tensor) -> bool:
        is_steady = id(tensor) in self._batch or id(tensor) in self._catalog.steady or isinstance(tensor, nn.Parameter)
        is_exposed = is_worth_copying if id(tensor) in self._catalog.names else may_be_numpys
        return not is_steady and not tensor.requires_grad and is_exposed(tensor)
