"""Runs a compiled step's sums and exchanges among the ranks on `torch.distributed`."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ampc._distributed.ranks import Comparison, Ranks
from ampc._errors import Error
from ampc._native.library import DTYPES, EXCHANGE_PHASE, SUM_PHASE, CExchange, CExchanges, CRanks, CSum
from ampc._native.runtime import Trainer

if TYPE_CHECKING:
    from torch.distributed import Work


class PathsDifferError(Exception):
    """The ranks have not recorded the same step, so their sums would not line up. The step has changed nothing."""


class ProbeWantedError(Exception):
    """Another rank is about to probe the same step, and waits for this one. The step has changed nothing."""


class Sums:
    """The callbacks through which a trainer sums over the ranks. Keep this alive while the trainer takes steps."""

    def __init__(self, ranks: Ranks, trainer: Trainer) -> None:
        self._ranks, self._trainer = ranks, trainer
        self._pending: dict[int, Work] = {}
        self._exchanges: deque[list[Work]] = deque()
        self._comparison: Comparison | None = None
        self._failure: BaseException | None = None
        sums = (SUM_PHASE(self._callback(phase)) for phase in (Sums._start_sum, Sums._finish_sum))
        exchanges = (EXCHANGE_PHASE(self._callback(phase)) for phase in (Sums._start_exchange, Sums._finish_exchange))
        self._callbacks = CRanks(None, *sums), CExchanges(None, *exchanges)
        trainer.set_ranks(*self._callbacks)

    def _callback(self, phase: Callable[["Sums", Any], None]) -> Callable[[None, Any], None]:
        # A reference cycle would keep the trainer's memory until the next garbage collection.
        sums = weakref.proxy(self)

        def run(_context: None, request: Any) -> None:
            try:
                phase(sums, request[0])
                request[0].succeeded = 1
            except BaseException as failure:  # No exception can pass through the C API, not even Ctrl-C.
                sums._failure = failure

        return run

    def _await_comparison(self) -> None:
        """Between different programs, collectives would mix unrelated numbers or hang."""
        comparison, self._comparison = self._comparison, None
        if comparison is not None and not comparison.finish():
            raise PathsDifferError
        if comparison is not None and comparison.has_prober:
            raise ProbeWantedError

    def _start_sum(self, request: CSum) -> None:
        self._await_comparison()
        numbers = self._trainer.tensor_at(request.data, request.count, torch.float32)
        self._pending[request.data] = self._ranks.start_sum(numbers)

    def _finish_sum(self, request: CSum) -> None:
        self._ranks.finish(self._pending.pop(request.data))

    def _start_exchange(self, request: CExchange) -> None:
        self._await_comparison()
        # One collective takes tensors of one type.
        by_type: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for shard in request.shards[: request.shard_count]:
            whole = self._trainer.tensor_at(shard.whole, shard.count * self._ranks.size, DTYPES[shard.type])
            part = self._trainer.tensor_at(shard.part, shard.count, DTYPES[shard.type])
            by_type.setdefault(shard.type, []).append((whole, part))
        works: list[Work] = []
        self._exchanges.append(works)
        works.extend(self._ranks.start_exchange(pairs, bool(request.gathers)) for pairs in by_type.values())

    def _finish_exchange(self, _request: CExchange) -> None:
        while self._exchanges[0]:
            self._ranks.finish(self._exchanges[0].pop(0))
        self._exchanges.popleft()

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
            # One that was left running would write to the arena during the next step.
            works = [*self._pending.values(), *(work for works in self._exchanges for work in works)]
            self._pending.clear()
            self._exchanges.clear()
            for work in works:
                with contextlib.suppress(Error):
                    self._ranks.finish(work)
