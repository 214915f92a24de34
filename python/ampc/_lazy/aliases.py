"""A trace takes its inputs for separate tensors, so a tape must not write one that shares memory with another."""

from collections import defaultdict

from torch import Tensor, nn

from ampc._lazy.catalog import Catalog
from ampc._model.overlap import share_memory, storage_of


class Aliases:
    """Follows the externals of one tape."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # By the addresses of their storages: the externals that are no states, and those that the tape writes.
        self._loose: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._written: defaultdict[int, list[Tensor]] = defaultdict(list)

    def note_loose(self, tensor: Tensor) -> None:
        self._loose[storage_of(tensor)].append(tensor)

    def note_write(self, tensor: Tensor) -> None:
        self._written[storage_of(tensor)].append(tensor)

    def is_outdated(self, tensor: Tensor) -> bool:
        """Whether a recorded write has yet to reach the tensor's memory."""
        return bool(self._written) and any(share_memory(x, tensor) for x in self._written.get(storage_of(tensor), ()))

    def may_write(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            return False
        storage = storage_of(tensor)
        if id(tensor) not in self._catalog.metas and storage in self._catalog.storages:
            return False
        return not any(x is not tensor and share_memory(x, tensor) for x in self._loose.get(storage, ()))
