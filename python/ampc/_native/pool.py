"""Lends PyTorch's memory to a trainer."""

from collections.abc import Callable

import torch
from torch import Tensor

from ampc._native.library import ALLOCATE, RELEASE, CAllocator


class Pool:
    """Must live for as long as a trainer that has its `allocator`."""

    def __init__(self, allocate: Callable[[int], Tensor]) -> None:
        self._allocate_tensor = allocate
        self._lent: dict[int, Tensor] = {}
        self._failure: BaseException | None = None
        self.allocator = CAllocator(None, ALLOCATE(self._allocate), RELEASE(self._release))

    def _allocate(self, _context: None, size: int) -> int | None:
        try:
            tensor = self._allocate_tensor(size)
            self._lent[tensor.data_ptr()] = tensor
            return tensor.data_ptr()
        except BaseException as failure:  # No exception can pass through the C API, not even Ctrl-C.
            self._failure = failure
            return None

    def _release(self, _context: None, address: int) -> None:
        del self._lent[address]

    def bytes_at(self, address: int, size: int) -> Tensor:
        """A view of lent memory."""
        start = max(start for start in self._lent if start <= address)
        return self._lent[start].narrow(0, address - start, size)

    def explain(self, error: Exception) -> None:
        """Takes the error of a load, which calls any failure to allocate a lack of memory, and gives it its cause."""
        failure, self._failure = self._failure, None
        if isinstance(failure, torch.OutOfMemoryError):
            raise error from failure
        if failure is not None:
            raise failure from None

    def forgive(self) -> None:
        """After a load that has worked. It may have asked for more than there is, to learn if it needs a budget."""
        failure, self._failure = self._failure, None
        if failure is not None and not isinstance(failure, torch.OutOfMemoryError):
            raise failure from None
