"""Finds out whether a NumPy array shares a tensor's memory.

`numpy` and `from_numpy` leave a storage that cannot be resized, but so do files, and PyTorch does not tell them apart.
An array of `numpy` shows in the storage's use count, as a user that is none of Python's tensors. One that was given to
`from_numpy` is older than the storage, so that one search of the heap finds it.
"""

import contextlib
import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, filterfalse
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from ampc._errors import frames
from ampc._torch_private.autograd import without_function_modes
from ampc._torch_private.tensors import base_of, storage_users

# By the identity of their storage.
Tensors = defaultdict[int, list[Tensor]]


@dataclass
class _Holders:
    """What is known of one storage."""

    arrays: list[ref[Any]]
    tensors: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)
    # The users that the whole heap did not account for. It is searched again only once there are more.
    unexplained: int = 0


_KNOWN: WeakKeyDictionary[UntypedStorage, _Holders] = WeakKeyDictionary()


def needs_search(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return not storage.resizable() and storage not in _KNOWN


def _local_values() -> list[Any]:
    values: list[Any] = []
    for frame in frames():
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_globals is not globals():
            names = frame.f_locals
            values += names.values()
            # Before Python 3.13 the frame keeps this copy, which would keep alive what the function deletes later.
            if type(names) is dict and sys.getrefcount(names) <= 3 and not sys.gettrace():
                names.clear()
    return values


def _instances(objects: list[Any], kind: type) -> Iterator[Any]:
    """There are millions, and `isinstance` would run the code of proxies."""
    return compress(objects, map(kind.__subclasscheck__, map(type, objects)))


def _held_tensors(objects: list[Any]) -> Tensors:
    """Those that the objects or the running functions hold. That of a `numpy` array is held by the array alone."""
    found: Tensors = defaultdict(list)
    with without_function_modes():
        for tensor in _instances(gc.get_referents(_local_values(), *objects), Tensor):
            with contextlib.suppress(RuntimeError):  # Not every tensor has a storage.
                is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
                if is_plain and not (storage := tensor.untyped_storage()).resizable():
                    found[id(storage)].append(tensor)
    return found


def _instances_in_heap(kind: type) -> Iterator[Any]:
    """The garbage collector lists neither plain arrays, nor the tuples and dicts that hold nothing but such objects."""
    layer = gc.get_objects() + _local_values()
    while layer:
        yield from _instances(layer, kind)
        layer = list(filterfalse(gc.is_tracked, gc.get_referents(*layer)))


class Search:
    """Looks at the heap at most once, for any number of tensors."""

    @cached_property
    def _young_tensors(self) -> Tensors:
        return _held_tensors(gc.get_objects(0) + gc.get_objects(1))

    @cached_property
    def _all_tensors(self) -> Tensors:
        return _held_tensors(gc.get_objects())

    @cached_property
    def _arrays(self) -> list[tuple[ref[Any], tuple[int, int]]]:
        """Those that are no views of others and can be written, each with the bounds of its addresses."""
        if (numpy := sys.modules.get("numpy")) is None:
            return []
        roots, bounds = {}, getattr(numpy.lib, "array_utils", numpy).byte_bounds
        for array in _instances_in_heap(numpy.ndarray):
            while isinstance(array.base, numpy.ndarray):
                array = array.base
            roots[id(array)] = array
        return [(ref(array), bounds(numpy.asarray(array))) for array in roots.values() if array.flags.writeable]

    @cached_property
    def _read_only(self) -> list[range]:
        """The addresses that this process cannot write, where the system lists them."""
        try:
            rows = [line.split(b" ", 2) for line in Path("/proc/self/maps").read_bytes().splitlines()]
        except OSError:
            return []
        return [range(*(int(end, 16) for end in span.split(b"-"))) for span, access, _ in rows if b"w" not in access]

    def _arrays_over(self, storage: UntypedStorage) -> list[ref[Any]]:
        start = storage.data_ptr()
        if storage.is_shared() or any(start in span for span in self._read_only):
            return []
        return [array for array, (low, high) in self._arrays if low < start + storage.nbytes() and start < high]

    def may_find_array(self, tensor: Tensor) -> bool:
        """A user of the storage that nothing accounts for is taken for an array."""
        storage = tensor.untyped_storage()
        if storage.resizable() or not tensor.is_cpu:
            return False
        known = _KNOWN.get(storage)
        if known is None:
            known = _KNOWN[storage] = _Holders(self._arrays_over(storage))
        if known.arrays and any(array() is not None for array in known.arrays):
            return True
        if storage_users(storage) == 1:
            return False

        def unexplained(found: Iterable[Tensor] = ()) -> int:
            known.tensors.update({id(x): x for x in found if x is not tensor})
            tensors = [tensor, *known.tensors.values()]
            tensors += [base for base in map(base_of, tensors) if base is not None]
            users = {id(x) for x in tensors if x.layout == torch.strided and x.untyped_storage() is storage}
            return storage_users(storage) - len(users)

        # A `state_dict` that is taken anew for each call is among the young objects, which are few.
        count = unexplained() and unexplained(self._young_tensors[id(storage)])
        if count > known.unexplained:
            count = known.unexplained = unexplained(self._all_tensors[id(storage)])
        return count > 0
