"""Compiles tapes as pieces, and runs them."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ampc import _torch_private
from ampc._capture.cache import MAX_PLANS, Plan, Plans, shapes_of
from ampc._capture.module_text import bare_module_text
from ampc._capture.region import Captured, capture_region
from ampc._capture.symbols import Symbols
from ampc._errors import BudgetError, Error, as_assertion
from ampc._lazy.derivatives import Dependencies, Links, find_dependencies
from ampc._lazy.piece import READERS, Gradients, Piece
from ampc._lazy.placeholder import make_real
from ampc._lazy.scripts import Script, Scripts
from ampc._lazy.tape import Tape, Values
from ampc._lazy.tree import Tree
from ampc._model import pytree
from ampc._native.pairs import from_pairs
from ampc._native.runtime import Program, explain, target_of
from ampc._overflows.overflow import Cause
from ampc._overflows.policy import OverflowPolicy
from ampc._region.executor import Passes
from ampc._region.probing import Round
from ampc._region.region import write_back
from ampc._region.watch import PROCESS, Call
from ampc._settings import Settings

_MOST_SCRIPTS, _MOST_DEPENDENCIES = 1024, 16
_FLOPS: WeakKeyDictionary[Program, int] = WeakKeyDictionary()


class NotCompiledError(Exception):
    """The tape is left to PyTorch, for the reason that this holds. Nothing has run."""


def matrix_flops(program: Program) -> int:
    if program not in _FLOPS:
        _FLOPS[program] = sum(op["flops"] for op in explain(program.source, program.options)["matrix_ops"])
    return _FLOPS[program]


class Pieces:
    """The programs of one function's pieces."""

    def __init__(
        self, settings: Settings, device: torch.device, policy: OverflowPolicy, has_status: bool = True
    ) -> None:
        """`has_status` says that a backward pass follows, whose gradients the caller judges."""
        self.device, self.policy, self.settings, self.has_status = device, policy, settings, has_status
        self._dependencies: WeakKeyDictionary[Script, dict[Hashable, Dependencies]] = WeakKeyDictionary()
        self.is_watched = settings.can_overflow
        self._plans: WeakKeyDictionary[Script, Plans[Captured] | str] = WeakKeyDictionary()
        self._passes: WeakKeyDictionary[Plan[Captured], Passes] = WeakKeyDictionary()

    def _plans_of(self, script: Script) -> Plans[Captured]:
        options = self.settings.pipeline_options(target_of(self.device)) + self.policy.options
        if script not in self._plans and len(self._plans) >= _MOST_SCRIPTS:
            raise NotCompiledError(f"the function has more than {_MOST_SCRIPTS} pieces")
        plans = self._plans.setdefault(script, Plans(options))
        if isinstance(plans, str):
            raise NotCompiledError(plans)
        plans.set_options(options)
        return plans

    def compile(self, script: Script, scripts: Scripts, tensors: list[Tensor]) -> tuple[Captured, Passes]:
        def capture(symbols: Symbols) -> tuple[Captured, str]:
            structure = pytree.flatten(tensors, [])
            with _torch_private.dynamo.tracing_lock(), torch.enable_grad():
                captured = capture_region(script, self.device, structure, tensors, symbols, keeps_order=True)
            return captured, bare_module_text(captured.lines)

        plans, positions = self._plans_of(script), {slot: index for index, slot in enumerate(script.externals)}
        # Sizes that follow from the data may never come back, and PyTorch is quicker than the compiler.
        if len(plans.plans) >= MAX_PLANS and not plans.has_plan(shapes_of(tensors)):
            raise NotCompiledError(f"a piece has met more than {MAX_PLANS} shapes")
        key = [isinstance(tensor, nn.Parameter) for tensor in tensors]
        try:
            plan = plans.plan_for(key, tensors, capture, {(positions[slot], dim) for slot, dim in scripts.varying})
        except BudgetError:
            raise
        except Exception as error:  # Whatever it is, PyTorch can run the tape instead.
            self._plans[script] = reason = f"a piece could not be compiled: {error}"
            raise NotCompiledError(reason) from None
        if plan not in self._passes:
            self._passes[plan] = Passes(plan.program, self.device)
        return plan.trace.captured, self._passes[plan]

    def may_keep(self, passes: Passes, kept_so_far: int) -> bool:
        """Whether the budget has room for what this piece saves, while the backward pass of any other one runs."""
        budget = self.settings.memory_budget
        if budget is None:
            return True
        others = (each.saved_bytes for each in self._passes.values() if each is not passes)
        return kept_so_far + passes.saved_bytes + max(others, default=0) <= budget

    def dependencies(self, script: Script, tape: Tape, outputs: list[int], live: Collection[int]) -> Dependencies:
        known, key = self._dependencies.setdefault(script, {}), (tuple(outputs), tuple(live))
        if key not in known:
            if len(known) > _MOST_DEPENDENCIES:
                known.clear()
            known[key] = find_dependencies(tape, outputs, live)
        return known[key]


def default_seed(_: int) -> Tensor:
    """From PyTorch's generator, so that `manual_seed` repeats the numbers."""
    return torch.randint(2**63 - 1, (), device="cpu")


class PieceRun(abc.ABC):
    """The pieces of one call."""

    # Whether the pieces within `torch.utils.checkpoint` are cut off from the rest, and keep no activations.
    heeds_checkpoints = False

    def __init__(self, pieces: Pieces, number: int, seed: Callable[[int], Tensor] = default_seed) -> None:
        """`seed` is given the number of the piece within the call."""
        self.pieces, self.number, self._seed = pieces, number, seed
        self.programs: list[Program] = []
        # Whether a forward pass has failed where f32 would not have, and could not be repaired.
        self.has_overflowed = False
        # Whether the next piece runs its forward pass again in its backward pass.
        self.recomputes = False
        self._kept_bytes = 0

    @abc.abstractmethod
    def round_of(self, program: Program, has_gradients: bool) -> Round:
        """The probes to which a piece belongs."""

    @abc.abstractmethod
    def note_piece(self, piece: Piece, outputs: Sequence[Tensor]) -> None:
        """Hears of each piece that has a backward pass."""

    def backward(self, call: Call, kept: list[Any], gradients: Gradients, is_last: bool) -> Gradients:
        PROCESS.observe(call, gradients)
        return call.backward(kept, gradients, PROCESS.is_at_floor() if call.probe else None, is_last)

    def _forward(self, script: Script, scripts: Scripts, tensors: list[Tensor]) -> tuple[Captured, Call, Any, Any]:
        """After each repair it runs again."""
        captured, passes = self.pieces.compile(script, scripts, tensors)
        seed, inputs = self._seed(len(self.programs)) if captured.streams else None, captured.inputs(tensors)

        def current() -> Passes:
            return self.pieces.compile(script, scripts, tensors)[1]

        has_gradients = any(captured.differentiable_outputs)
        probes = self.round_of(passes.program, has_gradients)
        probed = probes.probe_forward(passes, inputs, seed, has_gradients, self.number)
        passes = current() if probed else passes
        while True:
            fault = None
            try:
                outputs, kept, is_finite = passes.forward(inputs, seed)
            except Error as error:
                fault, outputs, kept, is_finite = as_assertion(error), [], [], False
            call = Call(self.number, passes, inputs, seed, is_finite)
            if not is_finite and self.pieces.is_watched:
                # What is not finite in f32 too matters only if it reaches a gradient, and is reported then.
                report = call.handle_forward(self.pieces.policy, outputs, is_quiet_about_fp32=self.pieces.has_status)
                report.show()
                if report.is_repaired:
                    passes = current()
                    continue
                self.has_overflowed |= fault is None and report.cause is not Cause.FP32
            if fault is not None:
                raise fault
            if has_gradients and (self.pieces.is_watched or passes.program.fp8_ops):
                call = dataclasses.replace(call, probe=probes.watch_gradients(probed, passes, current, inputs))
            return captured, call, outputs, kept

    def run(self, tape: Tape, tree: Tree, wanted: Collection[int]) -> Values:
        """Runs the tape, with its writes, and makes its live placeholders real. The values have the `wanted` slots."""
        scripts, live = Scripts.of(tape, tree, self.pieces.device), tape.live()
        bases = {tape.bases[slot] for slot in (*live, *wanted)} - tape.externals.keys()
        script, others = scripts.script_for(tape, tuple(scripts.ever_kept(bases)))
        slots, values = list(tape.externals), tape.inputs()
        captured, call, outputs, kept = self._forward(script, scripts, [*values.values(), *others])
        self.programs.append(call.passes.program)
        PROCESS.observe(call)
        written = [slots[captured.positions[index]] for index in captured.written]
        piece = None
        with torch.enable_grad():
            if any(captured.differentiable_outputs):
                present = [slot for slot in script.outputs if tape.metas[slot].shape.numel()]
                links = Links(self.pieces.dependencies(script, tape, [*sorted(bases), *written], live))
                keeps = not self.recomputes and self.pieces.may_keep(call.passes, self._kept_bytes)
                self._kept_bytes += keeps * call.passes.saved_bytes
                parts = call, kept if keeps else [], links, self.backward
                piece = Piece(tape, [*present, *written], captured, *parts)
                outputs = piece.attach(outputs)
                self.note_piece(piece, outputs)
            READERS.spare(values[slot] for slot in written)
            results = dict(zip(script.outputs, captured.results.rebuild(outputs), strict=True))
            results = {slot: results[slot] for slot in sorted(bases)}
            dtypes = (tape.metas[slot].dtype for slot in written)
            results |= zip(written, map(from_pairs, outputs[len(outputs) - len(written) :], dtypes), strict=True)
            del outputs
            _settle(tape, piece, results, values, wanted)
        return values


def _settle(tape: Tape, piece: Piece | None, results: Values, values: Values, wanted: Collection[int]) -> None:
    """Moves the results into the externals and the placeholders, and into `values`, which has the externals."""
    live, sources = tape.live(), piece.links.dependencies.sources if piece else dict.fromkeys(results, ())
    unlinked = [slot for slot in results if slot in tape.externals and not sources[slot]]
    write_back([values[slot] for slot in unlinked], [results.pop(slot) for slot in unlinked])
    for slot in [slot for slot in sources if slot in results]:
        value = results.pop(slot) if slot in tape.externals else tape.as_in_pytorch(slot, results.pop(slot))
        if piece and sources[slot]:
            tape.derive_views(values, sources[slot], live)
            value = piece.links.attach(slot, value, values, piece.replica)
        if slot in tape.externals:
            write_back([values[slot]], [value])
        else:
            values[slot] = make_real(live[slot], value) if slot in live else value
    tape.derive_views(values, [*live, *wanted], live)
    if piece:
        piece.note_outputs({slot: values[slot] for slot in sources if slot in live})
