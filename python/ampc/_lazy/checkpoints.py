"""Records `torch.utils.checkpoint`, for a step that is one program. The compiler repeats the block, and not Python."""

import contextlib
import dataclasses
import weakref
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import check_backward_validity

from ampc._capture.norms import cumulative_averages
from ampc._capture.sites import given_site
from ampc._lazy.arguments import decode
from ampc._lazy.overwrites import saved_slots
from ampc._lazy.tape import Tape, results_of
from ampc._lazy.tree import Node

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder


@dataclass
class _Block:
    """The positions of its calls on the tape."""

    start: int
    # Whether PyTorch's second run would end with the last call that saves a tensor.
    stops_early: bool
    stop: int | None = None


def _repeated_calls(tape: Tape, block: _Block, buffers: Collection[int]) -> list[int]:
    """Those that write a buffer when the block runs again, and those that give them other operands then."""
    positions = list(range(block.start, len(tape.nodes) if block.stop is None else block.stop))

    def writes(node: Node) -> bool:
        return any(tape.bases[node.operands[index]] in buffers for index in node.outline.written)

    def saves(node: Node) -> bool:
        is_tracked = node.site.tracks_gradients and any(tape.metas[slot].requires_grad for slot in node.operands)
        return is_tracked and bool(saved_slots(tape, node))

    if not any(writes(tape.nodes[position]) for position in positions):
        return []
    while block.stops_early and positions and not saves(tape.nodes[positions[-1]]):
        positions.pop()
    changed, affected = set(buffers), []
    for position in positions:
        node = tape.nodes[position]
        if not node.outline.is_random and any(tape.bases[slot] in changed for slot in node.operands):
            affected.append(position)
            # A norm's result does not depend on the statistics that it writes.
            changed.update(() if writes(node) else (tape.bases[slot] for slot in node.results if slot is not None))
    needed, repeated = set[int](), []
    for position in reversed(affected):
        node = tape.nodes[position]
        targets = (*node.results, *(node.operands[index] for index in node.outline.written))
        if writes(node) or any(slot is not None and tape.bases[slot] in needed for slot in targets):
            repeated.append(position)
            needed.update(tape.bases[slot] for slot in node.operands if tape.bases[slot] in changed)
    return repeated[::-1]


class Checkpoints:
    """Those of one recorder."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder: Recorder = weakref.proxy(recorder)
        self._count = 0
        self._blocks: list[_Block] = []

    @contextlib.contextmanager
    def block(self, stops_early: bool) -> Iterator[None]:
        recorder, outer = self._recorder, self._recorder.checkpoint
        if not outer:
            self._count += 1
            recorder.checkpoint = 1 + self._count % 2
        self._blocks.append(block := _Block(len(recorder.tape.nodes), stops_early))
        try:
            # With `momentum=None`, the second run's factor follows from the count that it has raised again.
            with cumulative_averages(recorder.catalog.modules):
                yield
        finally:
            recorder.checkpoint, block.stop = outer, len(recorder.tape.nodes)

    def reentrant(self, function: Callable[..., Any], _preserves_draws: bool, *args: Any) -> Any:
        """Only the tensors that it returns directly have a gradient, and only if one of its arguments has."""
        check_backward_validity(args)
        if not torch.is_grad_enabled() or not any(isinstance(x, Tensor) and x.requires_grad for x in args):
            with torch.no_grad():
                return function(*args)
        tape, first = self._recorder.tape, len(self._recorder.tape.metas)
        with self.block(stops_early=False):
            result = function(*args)
        outputs = {*map(id, result if isinstance(result, tuple) else [result])}
        first, tape = first if tape is self._recorder.tape else 0, self._recorder.tape
        for slot, kept in sorted(tape.live().items()):
            if slot >= first and id(kept) not in outputs and kept.requires_grad:
                kept.detach_()
        return result

    def _repeat(self, blocks: Sequence[_Block], buffers: Collection[int]) -> None:
        recorder, tape = self._recorder, self._recorder.tape
        key = "repeated", *map(dataclasses.astuple, blocks)
        runs = tape.remembered(key, lambda: [_repeated_calls(tape, block, buffers) for block in blocks])
        # All are taken now, since any of the calls may cut the tape.
        earlier = tape.tensors_of(slot for run in runs for position in run for slot in tape.nodes[position].operands)
        for run in runs:
            values = ChainMap[int, Tensor]({}, earlier)
            for node in (tape.nodes[position] for position in run):
                args, options = decode(
                    node.tokens, [values[slot] for slot in node.operands], tape.numbers[node.numbers]
                )
                with given_site(dataclasses.replace(node.site, tracks_gradients=False)):
                    returned = recorder.record(node.function, args, options)
                if not node.outline.written:
                    values.update({slot: result for slot, result, _ in results_of(node, returned)})

    def end_tape(self, reached: Collection[int] | None = None) -> None:
        """Makes the writes to buffers that running the blocks again would, as of a norm's statistics.

        `reached` has the bases that get a gradient, if those are known.
        """
        recorder, tape, blocks, outer = self._recorder, self._recorder.tape, self._blocks, self._recorder.checkpoint

        def gets_gradient(block: _Block) -> bool:
            slots = (slot for node in tape.nodes[block.start : block.stop] for slot in node.results if slot is not None)
            return any(tape.metas[slot].requires_grad and (reached is None or slot in reached) for slot in slots)

        self._blocks, recorder.checkpoint = [], 0
        if repeated := list(filter(gets_gradient, reversed(blocks))):
            tape.has_checkpoint = True
            if buffers := {slot for slot in tape.written if id(tape.externals[slot]) in recorder.catalog.names}:
                with recorder.suspended(), torch.no_grad():
                    self._repeat(repeated, buffers)
        self._blocks, recorder.checkpoint = [block for block in blocks if block.stop is None], outer
        for block in self._blocks:
            block.start = 0

    def __bool__(self) -> bool:
        return bool(self._blocks)
