"""Runs a tape as a compiled piece: one node of PyTorch's autograd graph."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ampc import _torch_private, _tree
from ampc._capture.region import Captured, capture_region
from ampc._capture.symbols import Symbols
from ampc._errors import Error, as_assertion
from ampc._lazy.scripts import Script, Scripts
from ampc._lazy.tape import Tape, Values
from ampc._lazy.tree import Tree
from ampc._overflow import Cause
from ampc._overlap import storage_of
from ampc._passes import Passes
from ampc._plans import MAX_PLANS, Plan, Plans, shapes_of
from ampc._reference import same_random_numbers
from ampc._region import write_back
from ampc._region_watch import PROCESS, Call
from ampc._runtime import Program, explain, target_of
from ampc._settings import Settings
from ampc._source import bare_module_text
from ampc._triage import Triage

_MOST_SCRIPTS = 1024
_FLOPS: WeakKeyDictionary[Program, int] = WeakKeyDictionary()


class NotCompiledError(Exception):
    """The tape is left to PyTorch, for the reason that this holds. Nothing has run."""


def matrix_flops(program: Program) -> int:
    if program not in _FLOPS:
        _FLOPS[program] = sum(op["flops"] for op in explain(program.source, program.options)["matrix_ops"])
    return _FLOPS[program]


class Pieces:
    """The programs of one function's pieces."""

    def __init__(self, settings: Settings, device: torch.device, triage: Triage, has_verdict: bool = True) -> None:
        """`has_verdict` says that a backward pass follows, whose gradients the caller judges."""
        self.device, self.triage, self._settings, self.has_verdict = device, triage, settings, has_verdict
        self.is_watched = settings.can_overflow
        self._plans: WeakKeyDictionary[Script, Plans[Captured] | str] = WeakKeyDictionary()
        self._passes: WeakKeyDictionary[Plan[Captured], Passes] = WeakKeyDictionary()

    def _plans_of(self, script: Script) -> Plans[Captured]:
        options = self._settings.pipeline_options(target_of(self.device)) + self.triage.repairs.options()
        if script not in self._plans and len(self._plans) >= _MOST_SCRIPTS:
            raise NotCompiledError(f"the function has more than {_MOST_SCRIPTS} pieces")
        plans = self._plans.setdefault(script, Plans(options))
        if isinstance(plans, str):
            raise NotCompiledError(plans)
        plans.set_options(options)
        return plans

    def compile(self, script: Script, scripts: Scripts, tensors: list[Tensor]) -> tuple[Captured, Passes]:
        def capture(symbols: Symbols) -> tuple[Captured, str]:
            structure = _tree.flatten(tensors, [])
            with _torch_private.tracing_lock(), torch.enable_grad():
                captured = capture_region(script, self.device, structure, tensors, symbols, keeps_order=True)
            return captured, bare_module_text(captured.lines)

        plans, positions = self._plans_of(script), {slot: index for index, slot in enumerate(script.externals)}
        # Sizes that follow from the data may never come back, and PyTorch is quicker than the compiler.
        if len(plans.plans) >= MAX_PLANS and not plans.has_plan(shapes_of(tensors)):
            raise NotCompiledError(f"a piece has met more than {MAX_PLANS} shapes")
        key = [isinstance(tensor, nn.Parameter) for tensor in tensors]
        try:
            plan = plans.plan_for(key, tensors, capture, {(positions[slot], dim) for slot, dim in scripts.varying})
        except Exception as error:  # Whatever it is, PyTorch can run the tape instead.
            self._plans[script] = reason = f"a piece could not be compiled: {error}"
            raise NotCompiledError(reason) from None
        if plan not in self._passes:
            self._passes[plan] = Passes(plan.program, self.device)
        return plan.trace.captured, self._passes[plan]


def _total_norm(tensors: Sequence[Tensor | None]) -> Tensor:
    return torch.nn.utils.get_total_norm([tensor for tensor in tensors if tensor is not None])


@dataclass(eq=False)
class Piece:
    """One run of a compiled tape."""

    run: "PieceRun"
    tape: Tape
    outputs: tuple[int, ...]
    captured: Captured
    call: Call
    # The slot of each of the program's inputs that is an external.
    input_slots: list[int | None]
    kept: list[Any] = field(default_factory=list)
    # What its backward pass was given, and the norm of what that gave, both scaled.
    gradients: tuple[Sequence[Tensor | None], Tensor] | None = None
    # The same work in PyTorch, once autograd has needed more than the compiled backward pass.
    replica: tuple[Values, Values] | None = None

    def __post_init__(self) -> None:
        self._versions: dict[int, int] = {}

    def inputs(self) -> Values:
        return {slot: x for slot, x in zip(self.input_slots, self.call.inputs, strict=True) if slot is not None}

    def note_versions(self) -> None:
        self._versions = {
            index: _torch_private.version_of(x) for index, x in enumerate(self.call.inputs) if not x.is_inference()
        }

    def spare(self, storages: Collection[int]) -> None:
        inputs = list(self.call.inputs)
        for index, old in [(index, x) for index, x in enumerate(inputs) if storage_of(x) in storages]:
            with torch.enable_grad():
                inputs[index] = old.clone()
            self.kept = [inputs[index].detach() if tensor is old else tensor for tensor in self.kept]
            self._versions.pop(index, None)
        self.call = Call(self.call.number, self.call.passes, inputs, self.call.seed, self.call.is_finite)

    def _require_unwritten(self) -> None:
        for index, version in self._versions.items():
            tensor = self.call.inputs[index]
            if _torch_private.version_of(tensor) != version and any(tensor is kept for kept in self.kept):
                raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")

    def replicate(self) -> tuple[Values, Values]:
        """Aliases of the inputs, and every slot's value as PyTorch works it out from those."""
        if self.replica is None:
            with torch.enable_grad(), same_random_numbers(int(self.call.seed or 0), 0, self.captured.streams):
                sources = {slot: tensor[...] for slot, tensor in (self.tape.inputs() | self.inputs()).items()}
                values = sources | {slot: sources[slot].clone() for slot in self.tape.written}
                self.replica = sources, self.tape.run(range(len(self.tape.nodes)), values)
        return self.replica

    def _results(self) -> list[int]:
        """The slot of each of the program's outputs."""
        written = (self.input_slots[index] for index in self.captured.written)
        present = (slot for slot in self.outputs if self.tape.metas[slot].shape.numel())
        return [*present, *(slot for slot in written if slot is not None)]

    def note_node(self, outputs: Sequence[Tensor]) -> None:
        self._node = weakref.ref(next(output.grad_fn for output in outputs if output.grad_fn is not None))

    def output_edges(self) -> dict[int, GradientEdge]:
        """Where autograd hands each output's gradient to the piece, also if Python has dropped that output."""
        flags = zip(self._results(), self.captured.differentiable_outputs, strict=True)
        node = self._node()
        return {slot: GradientEdge(node, index) for index, (slot, has_one) in enumerate(flags) if has_one and node}

    def _backward_in_pytorch(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        sources, values = self.replicate()
        pairs = zip(self._results(), gradients, strict=True)
        given = {slot: gradient for slot, gradient in pairs if gradient is not None and values[slot].requires_grad}
        wanted = [slot for slot in self.input_slots if slot is not None and sources[slot].requires_grad]
        found = torch.autograd.grad(
            [values[slot] for slot in given],
            [sources[slot] for slot in wanted],
            [gradient.to(values[slot].dtype) for slot, gradient in given.items()],
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        by_slot = dict(zip(wanted, found, strict=True))
        return [None if slot is None else by_slot.get(slot) for slot in self.input_slots]

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The loss scale applies only in here, so hooks and custom Functions see true gradients."""
        if not vars(self):
            raise RuntimeError("Trying to backward through the graph of an earlier step. Detach what you keep from it")
        if all(gradient is None for gradient in gradients):
            return [None] * len(self.input_slots)
        self._require_unwritten()
        is_padded = not self.tape.packed.keys().isdisjoint(self.outputs)
        if not is_padded and (self.replica is not None or torch.is_grad_enabled()):
            return self._backward_in_pytorch(gradients)
        scale = self.run.scale() if self.run.is_final else 1
        given = [gradient if gradient is None or scale == 1 else gradient * scale for gradient in gradients]
        found = self.call.passes.backward(self.kept, given)
        if self.run.is_final:
            self.kept = []
            if self.run.pieces.is_watched or scale != 1:
                self.gradients = given, _total_norm(found)
        if scale != 1 and (present := [gradient for gradient in found if gradient is not None]):
            _torch_private.multiply_each(present, 1 / scale)
        pairs = zip(found, self.call.inputs, strict=True)
        return [None if gradient is None else gradient.to(tensor.device) for gradient, tensor in pairs]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Piece, outputs: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.piece = piece
        ctx.set_materialize_grads(False)
        flags = zip(outputs, piece.captured.differentiable_outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, is_differentiable in flags if not is_differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.piece.backward(gradients)


class PieceRun:
    """The pieces of one call."""

    def __init__(
        self, pieces: Pieces, number: int, seed: Callable[[int], Tensor], scale: Callable[[], float] = lambda: 1
    ) -> None:
        """`seed` is given the number of the piece within the call."""
        self.pieces, self.number, self._seed, self.scale = pieces, number, seed, functools.cache(scale)
        self.programs: list[Program] = []
        # Those that have a backward pass.
        self.done: list[Piece] = []
        self._readers: defaultdict[int, set[Piece]] = defaultdict(set)
        # Whether the backward pass of the whole loss is running, and not one that the user's code began.
        self.is_final = False
        # Whether a forward pass has failed where f32 would not have, and could not be repaired.
        self.has_overflowed = False
        # For `check`: runs each piece in PyTorch, with the numbers that its program would draw.
        self.is_reference = False

    @property
    def has_replicas(self) -> bool:
        """A backward pass may cross a replica's graph both by itself and through the piece, so it must retain it."""
        return any(piece.replica is not None for piece in self.done)

    def _forward(self, script: Script, scripts: Scripts, tensors: list[Tensor]) -> tuple[Captured, Call, Any, Any]:
        """After each repair it runs again."""
        seed = None
        while True:
            captured, passes = self.pieces.compile(script, scripts, tensors)
            seed = self._seed(len(self.programs)) if captured.streams and seed is None else seed
            inputs = captured.inputs(tensors)
            fault = None
            try:
                outputs, kept, is_finite = passes.forward(inputs, seed)
            except Error as error:
                fault, outputs, kept, is_finite = as_assertion(error), [], [], False
            call = Call(self.number, passes, inputs, seed, is_finite)
            if not is_finite and self.pieces.is_watched:
                ruling = self.pieces.triage.examine(call.case(outputs))
                if ruling.is_repaired or (fault is None and ruling.events[0].cause is not Cause.FP32):
                    self.pieces.triage.report(ruling)
                    self.has_overflowed |= not ruling.is_repaired
                elif self.pieces.has_verdict:
                    # What is not finite in f32 too matters only if it reaches a gradient, and is logged then.
                    self.pieces.triage.log.pop()
                elif fault is None:
                    self.pieces.triage.report(ruling)
                if ruling.is_repaired:
                    continue
            if fault is not None:
                raise fault
            return captured, call, outputs, kept

    def run(self, tape: Tape, tree: Tree, wanted: Collection[int]) -> tuple[Values, Piece | None]:
        """Runs the tape, with its writes, and makes its live placeholders real. The values have the `wanted` slots."""
        scripts = Scripts.of(tape, tree, self.pieces.device)
        bases = {tape.bases[slot] for slot in (*tape.live(), *wanted)} - tape.externals.keys()
        script, others = scripts.script_for(tape, tuple(scripts.ever_kept(bases)))
        slots, inputs = list(tape.externals), tape.inputs()
        captured, call, outputs, kept = self._forward(script, scripts, [*inputs.values(), *others])
        self.programs.append(call.passes.program)
        if self.is_reference:
            with same_random_numbers(int(call.seed or 0), 0, captured.streams):
                return tape.run(range(len(tape.nodes)), inputs, tape.live()), None
        PROCESS.observe(call)
        piece, targets = None, [call.inputs[index] for index in captured.written]
        with torch.enable_grad():
            if any(captured.differentiable_outputs):
                input_slots = [slots[position] if position < len(slots) else None for position in captured.positions]
                piece = Piece(self, tape, script.outputs, captured, call, input_slots, kept)
                outputs = list(_Node.apply(piece, outputs, *call.inputs))
                piece.note_versions()
                piece.note_node(outputs)
                self.done.append(piece)
                for tensor in piece.call.inputs:
                    self._readers[storage_of(tensor)].add(piece)
            self.spare(targets)
            write_back(targets, outputs[len(outputs) - len(targets) :])
            results = dict(zip(script.outputs, captured.results.rebuild(outputs), strict=True))
            del outputs
            return tape.settle({slot: results[slot] for slot in sorted(bases)}, wanted), piece

    def spare(self, targets: Iterable[Tensor]) -> None:
        """Before writes to those. PyTorch would not have kept all that a piece keeps, so the piece takes copies."""
        storages = set(map(storage_of, targets)) if self._readers else set()
        for piece in set[Piece]().union(*(self._readers.pop(storage, ()) for storage in storages)):
            piece.spare(storages)

    def overflowed_piece(self) -> tuple[Call, Sequence[Tensor | None]] | None:
        """The first backward pass that turned finite gradients into others, with what it was given."""
        for piece in reversed(self.done):
            if piece.gradients and not piece.gradients[1].isfinite() and _total_norm(piece.gradients[0]).isfinite():
                return piece.call, piece.gradients[0]
        return None

    def unsound_piece(self) -> tuple[Call, list[Tensor]] | None:
        """The first forward pass whose outputs were not finite, with those. It runs the passes again."""
        for piece in self.done:
            outputs = piece.call.passes.forward(piece.call.inputs, piece.call.seed)[0]
            if any(output.is_floating_point() and not output.isfinite().all() for output in outputs):
                return piece.call, outputs
        return None

    def finish(self) -> None:
        """Frees what the backward passes needed."""
        for piece in self.done:
            vars(piece).clear()
        self.done.clear()
        self._readers.clear()
