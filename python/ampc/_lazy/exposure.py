"""NumPy reads and writes a tensor's memory at once, where a tape would do so later."""

from collections.abc import Iterable

from torch import Tensor, nn

from ampc._lazy.catalog import Catalog
from ampc._lazy.holders import Search
from ampc._torch_private.tensors import storage_users

REASON = "a tensor whose memory a NumPy array may share"
# A larger tensor is copied only if an array shares it, since it may be a file of which a call reads little.
MOST_BYTES_COPIED = 2**28


class Exposure:
    """Serves one call. A tape *guards* an exposed tensor: it keeps its values, and compares them at each use.

    PyTorch makes the writes to such a tensor, so that an array sees them at once.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._search = catalog, Search()
        self._batch: set[int] = set()
        # The addresses of the storages that the function has asked for.
        self._handed_out: set[int] = set()

    def note_batch(self, tensors: Iterable[Tensor]) -> None:
        self._batch.update(map(id, tensors))

    def note_handed_out(self, tensors: Iterable[Tensor]) -> None:
        self._handed_out.update(tensor.untyped_storage().data_ptr() for tensor in tensors)

    def is_exposed(self, tensor: Tensor) -> bool:
        storage, catalog = tensor.untyped_storage(), self._catalog
        if storage.resizable() or id(tensor) in catalog.steady:
            return False
        if (address := storage.data_ptr()) in catalog.storages:
            return address in catalog.exposed or (address in self._handed_out and storage_users(storage) > 1)
        if isinstance(tensor, nn.Parameter):
            return self._search.may_find_array(tensor)
        if tensor.nbytes > MOST_BYTES_COPIED:
            # Its array may be younger than the call's search.
            return Search().may_find_array(tensor)
        # A loader's workers put their batches in shared memory, which is not that of `from_numpy`.
        return not storage.is_shared() or storage_users(storage) > 1

    def is_left_to_pytorch(self, tensor: Tensor) -> bool:
        """Whether PyTorch runs the calls that take this tensor alone, so that a slice costs no copy of the whole."""
        return not (id(tensor) in self._batch or tensor.requires_grad or isinstance(tensor, nn.Parameter))

    def end_call(self) -> None:
        """The search holds the tensors that it has found."""
        self._search = Search()
