"""Has PyTorch run a step's recorded calls: as they are, under a dispatch mode, or under autocast."""

import contextlib
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ampc._capture.replayed_random import same_random_numbers
from ampc._check.unrounded import Unrounded
from ampc._lazy.recorder import Recorder
from ampc._lazy.scripts import Scripts
from ampc._lazy.tape import Tape, Values, outputs_of_draw
from ampc._lazy.tree import Tree
from ampc._step.loss_call import LossCall
from ampc._step.scaled_run import ScaledRun


def _constants(tape: Tape) -> Iterator[bool]:
    """Whether each call's results follow from numbers alone."""
    varying = set(tape.externals)
    for node in tape.nodes:
        varies = node.outline.is_random or any(tape.bases[slot] in varying for slot in node.operands)
        if varies:
            varying.update(tape.bases[slot] for slot in outputs_of_draw(node))
        yield not varies


@dataclass(frozen=True)
class Arithmetic:
    """How PyTorch computes one pass."""

    unrounded: Unrounded | None = None
    autocast: torch.dtype | None = None
    scale: float = 1

    @property
    def mode(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds all of its work, in both directions."""
        return self.unrounded or contextlib.nullcontext()

    def _positions(self, tape: Tape, device_type: str) -> Generator[int, None, None]:
        """Sets the types for each call while it is taken. A constant is computed as written, as a capture does."""
        unrounded = self.unrounded or Unrounded()
        try:
            for position, (node, is_constant) in enumerate(zip(tape.nodes, _constants(tape), strict=True)):
                if position == tape.forward_length:
                    break
                unrounded.is_paused = is_constant
                is_on = self.autocast is not None and not node.site.pinned
                with torch.autocast(device_type, self.autocast, enabled=is_on, cache_enabled=False):
                    yield position
        finally:
            unrounded.is_paused = False

    def run(
        self, tape: Tape, inputs: Values, device: torch.device, key: tuple[int, int, Sequence[int]], fills: bool = False
    ) -> Values:
        """`key` has the seed, the counter and the streams of the program. `fills` makes the placeholders real."""
        live = tape.live() if fills else None
        with self.mode, same_random_numbers(*key), contextlib.closing(self._positions(tape, device.type)) as positions:
            return tape.run(positions, inputs, live)


class _EagerPieces(ScaledRun):
    """Cuts the call where a step does, and gives each piece the numbers that its program would draw."""

    arithmetic: Arithmetic

    def run(self, tape: Tape, tree: Tree, wanted: Collection[int]) -> Values:
        scripts, inputs = Scripts.of(tape, tree, self.pieces.device), tape.inputs()
        bases = {tape.bases[slot] for slot in (*tape.live(), *wanted)} - tape.externals.keys()
        script, others = scripts.script_for(tape, tuple(scripts.ever_kept(bases)))
        captured, passes = self.pieces.compile(script, scripts, [*inputs.values(), *others])
        key = int(self._seed(len(self.programs))), 0, captured.streams
        self.programs.append(passes.program)
        return self.arithmetic.run(tape, inputs, self.pieces.device, key, fills=True)


class _EagerRecorder(Recorder):
    pieces: _EagerPieces

    def counting(self, reason: str | None = None) -> contextlib.AbstractContextManager[Any]:
        """A recorder enters this around all that PyTorch runs between pieces."""
        return self.pieces.arithmetic.mode


def leave_to_pytorch(call: LossCall, arithmetic: Arithmetic) -> None:
    """For a call that has not been recorded yet."""
    run, recorder = call.pieces, call.recorder
    call.pieces = pieces = _EagerPieces(run.pieces, run.probes, run._seed, run.scale)
    pieces.arithmetic = arithmetic
    call.recorder = _EagerRecorder(recorder.tree, recorder.catalog, pieces, call)
