"""The processes that train one model together, and what they tell one another outside a compiled step."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ampc._errors import Error, error_at_user_line
from ampc._runtime import dense_copy
from ampc._settings import require

_T = TypeVar("_T")


@contextlib.contextmanager
def _reaching_others() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except RuntimeError as cause:
        raise error_at_user_line(f"cannot reach the other ranks, one of which may have died: {cause}") from cause


class Ranks:
    """Every rank must make the same calls, in the same order."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        is_group = dist.is_available() and isinstance(group, dist.ProcessGroup)
        require(is_group, "process_group", "a torch.distributed.ProcessGroup that holds this process", group)
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def gather(self, own: _T, device: torch.device) -> list[_T]:
        found: list[Any] = [None] * self.size
        # NCCL sends objects through the current device.
        with _reaching_others(), torch.cuda.device(device if device.type == "cuda" else -1):
            dist.all_gather_object(found, own, self.group)
        return found

    def maximum(self, own: Tensor) -> Tensor:
        """Overwrites `own`."""
        with _reaching_others():
            dist.all_reduce(own, dist.ReduceOp.MAX, self.group)
        return own

    def start_sum(self, own: Tensor) -> "dist.Work":
        with _reaching_others():
            work: dist.Work = dist.all_reduce(own, group=self.group, async_op=True)
        return work

    def finish(self, work: "dist.Work") -> None:
        with _reaching_others():
            work.wait()

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """In one message. It leaves the tensors' versions alone."""
        if not tensors:
            return
        # Wide elements go first, so that each tensor's bytes are aligned.
        targets = sorted((tensor.data for tensor in tensors), key=Tensor.element_size, reverse=True)
        message = torch.cat([target.flatten().contiguous().view(torch.uint8) for target in targets])
        with _reaching_others():
            dist.broadcast(message, group=self.group, group_src=0)
        for target, part in zip(targets, message.split([target.nbytes for target in targets]), strict=True):
            target.copy_(part.view(target.dtype).view(target.shape))

    def require_same(self, facts: Mapping[str, object], device: torch.device) -> None:
        """Each key says what it means if its value differs."""
        first, *others = self.gather(facts, device)
        for rank, other in enumerate(others, 1):
            for meaning in first:
                if other[meaning] != first[meaning]:
                    raise error_at_user_line(f"ranks 0 and {rank} {meaning}")


class Comparison:
    """As `require_same`, but cheap enough for every step. The device goes on with its work until `finish`."""

    def __init__(self, ranks: Ranks, facts: Mapping[str, object], device: torch.device) -> None:
        self._ranks, self._facts, self._device = ranks, facts, device
        mark = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest())
        marks = dense_copy(torch.tensor([mark, -mark], device="cpu"), torch.int64, device)
        self._extremes = ranks.maximum(marks).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(device).record_event() if marks.is_cuda else None

    def finish(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()
        if self._extremes.sum():
            self._ranks.require_same(self._facts, self._device)
