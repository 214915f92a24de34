"""One run of a compiled tape, as a node of PyTorch's autograd graph."""

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture.calls import autocast_flag
from ampc._capture.region import Captured
from ampc._capture.replayed_random import same_random_numbers
from ampc._lazy.derivatives import Links, Replica
from ampc._lazy.overwrites import is_saved
from ampc._lazy.tape import Tape, Values
from ampc._model.overlap import storage_of
from ampc._native.pairs import from_pairs
from ampc._region.region import device_of
from ampc._region.watch import Call

Gradients = Sequence[Tensor | None]
# Runs a call's backward pass, given what its forward pass kept, its outputs' gradients, and whether it is the last.
Backward = Callable[[Call, list[Any], Gradients, bool], Gradients]
_FREED = (
    "Trying to backward through the graph a second time, or through that of an earlier step. Pass retain_graph=True "
    "the first time, or detach what you keep from a step"
)


class Piece:
    def __init__(
        self,
        tape: Tape,
        results: Sequence[int],
        captured: Captured,
        call: Call,
        kept: list[Any],
        links: Links,
        backward: Backward,
    ) -> None:
        """`results` has the slot of each of the program's outputs. With nothing `kept`, the forward pass runs twice."""
        self.tape, self.call, self.links = tape, call, links
        self._results, self._captured, self._kept, self._backward = results, captured, kept, backward
        slots = list(tape.externals)
        # The slot of each of the program's inputs that is an external.
        self._input_slots = [slots[position] if position < len(slots) else None for position in captured.positions]
        self._input_slots += [None] * len(captured.outside)
        self._versions = dict(enumerate(map(_torch_private.tensors.version_of, call.inputs)))
        # Whether its inputs must outlive its backward pass.
        self.is_examined_later = False
        self._outputs = weakref.WeakValueDictionary[int, Tensor]()
        # The inputs and outputs that have been written since, with their versions before that.
        self._written: dict[int, tuple[Tensor, int]] = {}
        # By the backward pass that is running.
        self._replicas: dict[int, Replica | None] = {}

    def attach(self, outputs: list[Tensor]) -> list[Tensor]:
        """Gives the outputs their `grad_fn`."""
        READERS.add(self, [*self.call.inputs, *outputs])
        return list(_Node.apply(self, outputs, self._captured.differentiable_outputs, *self.call.inputs))

    def note_outputs(self, values: Values) -> None:
        self._outputs.update(values)

    def _inputs(self) -> Values:
        return {slot: x for slot, x in zip(self._input_slots, self.call.inputs, strict=True) if slot is not None}

    def spare(self, storages: Collection[int]) -> None:
        """Before a write. PyTorch would not have kept all that a piece keeps, so the piece takes copies."""
        for slot, tensor in (*self._inputs().items(), *self._outputs.items()):
            if storage_of(tensor) in storages:
                source = self.tape.outdated.get(slot, tensor)
                self._written.setdefault(slot, (source.detach(), _torch_private.tensors.version_of(source)))
        self._copy_inputs([index for index, x in enumerate(self.call.inputs) if storage_of(x) in storages])

    def _copy_inputs(self, indices: Iterable[int]) -> None:
        inputs = list(self.call.inputs)
        for index in indices:
            with torch.enable_grad():
                old, inputs[index] = inputs[index], inputs[index].clone()
            self._kept = [inputs[index].detach() if tensor is old else tensor for tensor in self._kept]
            self._versions.pop(index, None)
        self.call = dataclasses.replace(self.call, inputs=inputs)

    def copy_unsaved_inputs(self) -> None:
        """The compiler may read an input again where PyTorch would keep, say, its clone. So the user may write it."""
        kept, inputs = set(map(id, self._kept)), zip(self._input_slots, self.call.inputs, strict=True)
        read = {index: slot for index, (slot, x) in enumerate(inputs) if id(x) in kept and type(x) is Tensor}

        def unsaved() -> list[int]:
            return [i for i, slot in read.items() if slot is not None and not is_saved(self.tape, slot, self._results)]

        if read:
            self._copy_inputs(self.tape.remembered(("unsaved", tuple(read.items()), *self._results), unsaved))

    def _require_unwritten(self, needed: Iterable[Any], outputs: Collection[int]) -> None:
        identities = set(map(id, needed))
        for index, version in self._versions.items():
            tensor, slot = self.call.inputs[index], self._input_slots[index]
            is_written = id(tensor) in identities and _torch_private.tensors.version_of(tensor) != version
            if is_written and slot in self.tape.cone(outputs)[1]:
                raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")

    def _has_work_apart_from(self, used: Collection[int]) -> bool:
        """Whether an output shares no product with the used ones, so that PyTorch would allow it a pass of its own."""
        tape, tracked = self.tape, zip(self._results, self._captured.differentiable_outputs, strict=True)
        others = [slot for slot, is_tracked in tracked if is_tracked and slot not in used]

        def products(slots: Collection[int]) -> set[int]:
            return {at for at in tape.cone(slots, by_gradient=True)[0] if tape.nodes[at].outline.is_matrix}

        def answer() -> bool:
            freed = products(used)
            return any(freed.isdisjoint(products([slot])) for slot in others)

        return bool(others) and self.tape.remembered(("apart", tuple(used), tuple(others)), answer)

    def _overwritten(self) -> Values:
        """The new values of what PyTorch would have saved, where autograd has not seen the write."""
        unseen = {
            slot: x for slot, (x, version) in self._written.items() if _torch_private.tensors.version_of(x) == version
        }
        before = self._inputs() if unseen else {}
        changed = {slot: x for slot, x in unseen.items() if slot not in before or not torch.equal(x, before[slot])}
        return {slot: x for slot, x in changed.items() if is_saved(self.tape, slot, self._results)}

    def _replicate(self, overwritten: Values) -> Replica:
        self._require_unwritten(self.call.inputs, self._results)
        tape, device = self.tape, device_of(self.call.inputs)
        numbers = same_random_numbers(int(self.call.seed or 0), 0, self._captured.streams)
        with torch.enable_grad(), autocast_flag(device.type, False), numbers:
            inputs = {slot: tensor[...] for slot, tensor in (tape.inputs() | self._inputs()).items()}
            copies = {slot: inputs[slot].clone() for slot in (*tape.written, *overwritten) if slot in inputs}
            replica = Replica(inputs, *self.links.replicate(tape, inputs | copies))
        for slot, tensor in overwritten.items():
            replica.values[slot].data.copy_(tensor)
        return replica

    def replica(self, gradients: Gradients) -> Replica | None:
        """That of the running backward pass, if it needs more than the compiled one gives."""
        if not vars(self):
            raise RuntimeError(_FREED)
        replicas, current = self._replicas, _torch_private.autograd.current_backward_pass()
        if current not in replicas:
            overwritten = self._overwritten()
            is_batched = any(x is not None and _torch_private.tensors.is_batched(x) for x in gradients)
            is_needed = overwritten or is_batched or torch.is_grad_enabled() or self.links.are_watched()
            replicas[current] = self._replicate(overwritten) if is_needed else None
            _torch_private.autograd.after_backward_pass(lambda: replicas.pop(current))
        return replicas[current]

    def backward(self, gradients: Gradients) -> Gradients:
        if all(gradient is None for gradient in gradients):
            return ()
        replica, kept, call = self.replica(gradients), self._kept, self.call
        given = {slot: g for slot, g in zip(self._results, gradients, strict=True) if g is not None}
        is_last = not _torch_private.autograd.backward_pass_keeps_graph() and not self._has_work_apart_from(
            given.keys()
        )
        try:
            if replica is None:
                return self._compiled_backward(call, kept, gradients, given.keys(), is_last)
            given = {slot: self.tape.as_in_pytorch(slot, gradient) for slot, gradient in given.items()}
            inputs = [None if slot is None else replica.inputs[slot] for slot in self._input_slots]
            return replica.differentiate(given, inputs)
        finally:
            if is_last:
                self._kept = []
                if not self.is_examined_later:
                    self.finish()

    def _compiled_backward(
        self, call: Call, kept: list[Any], gradients: Gradients, used: Collection[int], is_last: bool
    ) -> Gradients:
        self._require_unwritten(kept or call.inputs, used)
        found = self._backward(
            call, kept or call.passes.forward(call.inputs, call.seed)[1], gradients, is_last or not kept
        )
        pairs = zip(found, call.inputs, strict=True)
        return [None if g is None else from_pairs(g, x.dtype).to(x.device) for g, x in pairs]

    def finish(self) -> None:
        """Frees all that a backward pass would need."""
        vars(self).clear()


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Piece, outputs: list[Tensor], tracked: list[bool], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.piece = piece
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, is_tracked in zip(outputs, tracked, strict=True) if not is_tracked))
        return tuple(outputs)

    @staticmethod
    @_torch_private.dynamo.hidden_from_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        found = ctx.piece.backward(gradients)
        return (None, None, None, *found) if found else (None,) * len(ctx.needs_input_grad)


class _Readers:
    """The pieces whose backward pass may be yet to run, by the storages of their tensors."""

    def __init__(self) -> None:
        self._pieces: defaultdict[int, set[weakref.ref[Piece]]] = defaultdict(set)

    def add(self, piece: Piece, tensors: Iterable[Tensor]) -> None:
        reference, storages = weakref.ref(piece), set(map(storage_of, tensors))
        for storage in storages:
            self._pieces[storage].add(reference)
        weakref.finalize(piece, self._drop, reference, storages).atexit = False

    def _drop(self, reference: weakref.ref[Piece], storages: Iterable[int]) -> None:
        for storage in storages:
            readers = self._pieces.get(storage, set())
            readers.discard(reference)
            if not readers:
                self._pieces.pop(storage, None)

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._pieces

    def spare(self, targets: Iterable[Tensor]) -> None:
        """Before writes to those."""
        storages = set(map(storage_of, targets)) if self._pieces else set()
        for reference in set().union(*(self._pieces.pop(storage, ()) for storage in storages)):
            if (piece := reference()) is not None and vars(piece):
                piece.spare(storages)


READERS = _Readers()
