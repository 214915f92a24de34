"""The processes that train one model together, and what they tell one another outside a compiled step."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ampc import _torch_private
from ampc._errors import error_at_user_line
from ampc._native.runtime import dense_copy
from ampc._settings import require
from ampc._torch_private.distributed import is_dtensor

_T = TypeVar("_T")
# Values that must be equal on all ranks. Each key completes the error "ranks 0 and 1 ..." for its value.
Facts = Mapping[str, object]


def _without_repeats(tensor: Tensor) -> Tensor:
    """A view with one element along each expanded dimension, since an expanded tensor cannot be written."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


class Ranks:
    """Every rank must make the same calls, in the same order."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        is_group = dist.is_available() and isinstance(group, dist.ProcessGroup)
        require(is_group, "process_group", "a torch.distributed.ProcessGroup that holds this process", group)
        self.group, self.rank, self.size = group, group.rank(), group.size()

    @contextlib.contextmanager
    def _reaching_others(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as cause:
            self._hang_up()
            raise error_at_user_line(f"cannot reach the other ranks, one of which may have died: {cause}") from cause

    def _hang_up(self) -> None:
        """Closes this rank's Gloo connections, by letting a receive from each other rank time out.

        Only a dead rank's neighbours notice that it died. Without this, the other ranks would go on waiting for them.
        """
        if dist.get_backend(self.group) != "gloo":
            return
        for other in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self.group.recv([torch.zeros(1, device="cpu")], other, 0).wait(timedelta(milliseconds=1))

    def gather(self, own: _T, device: torch.device) -> list[_T]:
        found: list[Any] = [None] * self.size
        # NCCL sends objects through the current device.
        with self._reaching_others(), torch.cuda.device(device if device.type == "cuda" else -1):
            dist.all_gather_object(found, own, self.group)
        return found

    def maximum(self, own: Tensor) -> Tensor:
        """The elementwise maximum over all ranks. It overwrites `own`."""
        with self._reaching_others():
            dist.all_reduce(own, dist.ReduceOp.MAX, self.group)
        return own

    def start_sum(self, own: Tensor) -> "dist.Work":
        with self._reaching_others():
            work: dist.Work = dist.all_reduce(own, group=self.group, async_op=True)
        return work

    def start_exchange(self, pairs: Sequence[tuple[Tensor, Tensor]], gathers: bool) -> "dist.Work":
        """An all-gather or a reduce-scatter of flat tensors. Each pair is a whole, and this rank's part of it."""
        wholes, parts = map(list, zip(*pairs, strict=True))
        with self._reaching_others():
            if gathers:
                return _torch_private.distributed.start_all_gather(self.group, wholes, parts)
            return _torch_private.distributed.start_reduce_scatter(self.group, parts, wholes)

    def whole(self, tensor: Tensor) -> Tensor:
        """Gathers a DTensor. Any other tensor is whole already."""
        with self._reaching_others():
            return cast(Any, tensor).full_tensor() if is_dtensor(tensor) else tensor

    def finish(self, work: "dist.Work") -> None:
        with self._reaching_others():
            work.wait()

    def add_up(self, own: Tensor) -> Tensor:
        """The sum over all ranks. It overwrites `own`, which must be contiguous."""
        self.finish(self.start_sum(own))
        return own

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Broadcasts rank 0's values of the tensors, in one message. Their version counters do not change."""
        if not tensors:
            return
        # Wide elements go first, so that each tensor's bytes are aligned.
        targets = sorted((_without_repeats(tensor.data) for tensor in tensors), key=Tensor.element_size, reverse=True)
        message = torch.cat(
            [dense_copy(target, target.dtype, target.device).view(-1).view(torch.uint8) for target in targets]
        )
        with self._reaching_others():
            dist.broadcast(message, group=self.group, group_src=0)
        for target, part in zip(targets, message.split([target.nbytes for target in targets]), strict=True):
            target.copy_(part.view(target.dtype).view(target.shape))

    def require_same(self, facts: Facts, device: torch.device) -> None:
        first, *others = self.gather(facts, device)
        for rank, other in enumerate(others, 1):
            for meaning in first:
                if other[meaning] != first[meaning]:
                    raise error_at_user_line(f"ranks 0 and {rank} {meaning}")


class Comparison:
    """Does what `Ranks.require_same` does, but compares hashes, and so is cheap enough for every step.

    The device goes on with its work until `finish`. `costly_facts` are compared too if any rank has `doubts`. A
    difference in `path` is no error: `finish` reports it.
    """

    def __init__(
        self,
        ranks: Ranks,
        device: torch.device,
        facts: Facts,
        costly_facts: Callable[[], Facts] = dict,
        doubts: bool = False,
        path: object = None,
        probes: bool = False,
    ) -> None:
        self._ranks, self._device, self._facts, self._costly_facts = ranks, device, facts, costly_facts
        facts_hash, path_hash = (
            int.from_bytes(hashlib.blake2b(repr(x).encode(), digest_size=7).digest()) for x in (facts, path)
        )
        numbers = [facts_hash, -facts_hash, doubts, path_hash, -path_hash, probes]
        hashes = dense_copy(torch.tensor(numbers, device="cpu"), torch.int64, device)
        self._extremes = ranks.maximum(hashes).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(device).record_event() if hashes.is_cuda else None

    def finish(self) -> bool:
        """Returns whether all ranks take the same path."""
        if self._copied is not None:
            self._copied.synchronize()
        extremes = self._extremes.tolist()
        if sum(extremes[:3]):
            self._ranks.require_same({**self._facts, **self._costly_facts()}, self._device)
        return not sum(extremes[3:5])

    @property
    def has_prober(self) -> bool:
        """After `finish`: whether any rank `probes`."""
        return bool(self._extremes[5])
