"""Runs a compiled step's sums over the ranks on `torch.distributed`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ampc._distributed.ranks import Comparison, Ranks
from ampc._errors import Error
from ampc._native.library import SUM_PHASE, CRanks
from ampc._native.runtime import Trainer

if TYPE_CHECKING:
    from torch.distributed import Work


class PathsDifferError(Exception):
    """The ranks have not recorded the same step, so their sums would not line up. The step has changed nothing."""


class Sums:
    """The callbacks through which a trainer sums over the ranks. Keep this alive while the trainer takes steps."""

    def __init__(self, ranks: Ranks, trainer: Trainer) -> None:
        self._ranks, self._trainer = ranks, trainer
        self._pending: dict[int, Work] = {}
        self._comparison: Comparison | None = None
        self._failure: BaseException | None = None
        self._callbacks = CRanks(None, self._callback(Sums._start), self._callback(Sums._finish))
        trainer.set_ranks(self._callbacks)

    def _callback(self, phase: Callable[["Sums", int, int], None]) -> Any:
        # A reference cycle would keep the trainer's memory until the next garbage collection.
        sums = weakref.proxy(self)

        def run(_context: None, request: Any) -> None:
            try:
                phase(sums, request[0].data, request[0].count)
                request[0].succeeded = 1
            except BaseException as failure:  # No exception can pass through the C API, not even Ctrl-C.
                sums._failure = failure

        return SUM_PHASE(run)

    def _start(self, address: int, count: int) -> None:
        # The first sum waits for the comparison. Between different programs, sums would mix unrelated numbers or hang.
        comparison, self._comparison = self._comparison, None
        if comparison is not None and not comparison.finish():
            raise PathsDifferError
        self._pending[address] = self._ranks.start_sum(self._trainer.floats_at(address, count))

    def _finish(self, address: int, _count: int) -> None:
        self._ranks.finish(self._pending.pop(address))

    @contextlib.contextmanager
    def serving(self, comparison: Comparison) -> Iterator[None]:
        """Wrap one step in this. It re-raises what a callback raised, and waits for the sums that are still pending."""
        self._comparison = comparison
        try:
            yield
        except Error:
            failure, self._failure = self._failure, None
            if failure is None:
                raise
            raise failure from failure.__cause__
        finally:
            # A sum that was left running would write to the arena during the next step.
            while self._pending:
                with contextlib.suppress(Error):
                    self._ranks.finish(self._pending.popitem()[1])
