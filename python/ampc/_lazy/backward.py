"""Records the `backward` of each custom autograd Function, once the loss is known.

It runs on placeholders for the gradients, and is stopped before its first read, or its first effect that cannot be
undone. The others are then undone, and PyTorch runs the tape, and with it the `backward`, whose effects so happen once.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from ampc._capture import derivatives
from ampc._capture.calls import autocast_flag
from ampc._errors import Error, error_at_user_line
from ampc._lazy import custom, watcher
from ampc._lazy.arguments import decode
from ampc._lazy.effects import FRESH, TRACED_FORMS, Effect, Outline, Source
from ampc._lazy.listener import Listener
from ampc._lazy.meta import dense_meta
from ampc._lazy.placeholder import new_placeholder
from ampc._lazy.shared import IrreversibleError, SharedObjects
from ampc._lazy.tape import Tape
from ampc._lazy.tree import Node

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder


def _incoming(_: str, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    raise RuntimeError("a gradient has no value before the backward pass")


def _outgoing(_: str, gradients: Sequence[Tensor | None]) -> None:
    """Only a trace uses them."""


TRACED_FORMS.update({_incoming: derivatives.incoming, _outgoing: derivatives.outgoing})
_OUTGOING = Effect(Outline(None, (Source("none"),), ends_backward=True), ())


class _StoppedError(BaseException):
    """The user's `except Exception` must not catch it."""


class BackwardRecording(Listener):
    """Stands in for the recorder's listener meanwhile."""

    def __init__(self, recorder: "Recorder", position: int) -> None:
        self._recorder, self._tape = recorder, recorder.tape
        self._node, self._call = self._tape.nodes[position], self._tape.customs[position]
        self._position, self._first_slot = position, len(self._tape.metas)
        self._lent: list[weakref.ref[Tensor]] = []
        self._shared = SharedObjects()
        self._tape.backward_changes.append(self._shared)
        self._is_running = False
        self._cause: Error | None = None

    def stop(self, why: str = "needs PyTorch to run it") -> NoReturn:
        message = f"the backward of {custom.name_of(self._call.function)} {why}"
        site = self._node.site
        self._cause = self._cause or (
            error_at_user_line(message) if self._is_running else Error(f"{site.file}:{site.line}: {message}")
        )
        raise _StoppedError

    def before_read(self, tape: Tape, operands: Sequence[Tensor] | None, reason: str) -> None:
        self.stop(f"cannot be compiled: {reason}")

    def before_split(self, cause: Error) -> None:
        self.stop()

    def admit(self, node: Node) -> None:
        """Before a call that writes or draws is recorded."""
        bases = (self._tape.bases[node.operands[index]] for index in node.outline.written)
        if any(base < self._first_slot or base in self._tape.externals for base in bases):
            self.stop("writes to a tensor that it has not made")
        if node.outline.is_random:
            self.stop("draws random numbers")

    def _search(self, search: Callable[[Any], None], start: Any) -> None:
        try:
            search(start)
        except IrreversibleError as error:
            self.stop(f"may have an effect: it can reach an object of the type {error}")

    def _judge(self, called: Any) -> None:
        if type(called) is FrameType:
            if watcher.stores_outside(called.f_code):
                self.stop("may have an effect: it assigns to more than its local names")
            self._search(self._shared.before_function, called)
        elif type(called.__self__) is list and called.__name__ in ("append", "extend"):
            self._shared.before_append(called.__self__)
        elif not watcher.is_pure(called):
            self.stop(f"may have an effect: it calls {called.__name__}")

    def _tensor(self, slot: int) -> Tensor:
        tape = self._tape
        if slot in tape.externals:
            return tape.externals[slot]
        tensor = new_placeholder(tape.metas[slot], tape, slot)
        self._lent.append(weakref.ref(tensor))
        return tensor

    def _record(self, function: Any, args: tuple[Any, ...], effect: Effect) -> Any:
        with self._recorder.suspended():
            return self._recorder.record(function, args, {}, effect)

    def _fitted(self, gradient: Any, like: Tensor | None) -> Tensor | None:
        if gradient is not None and (like is None or not isinstance(gradient, Tensor)):
            self.stop("returns a gradient that does not suit its input")
        if gradient is None or like is None or not like.requires_grad or not like.numel():
            return None
        if not self._recorder.can_differentiate(like) or not self._recorder.can_differentiate(gradient):
            self.stop(f"returns a gradient in {gradient.dtype} on {gradient.device}")
        fitted: Tensor = gradient if gradient.shape == like.shape else gradient.sum_to_size(like.shape)
        # The program sums the window's gradients, and divides them later.
        return fitted if self._recorder.loss_divisor == 1 else fitted * self._recorder.loss_divisor

    def _run(self, reached: Collection[int], last_writes: dict[int, int]) -> None:
        tape, node, function = self._tape, self._node, self._call.function
        (label, inputs, outputs, tracked, saved), _ = decode(node.tokens, map(self._tensor, node.operands), ())
        divisor = self._recorder.loss_divisor
        slots = [slot for slot in node.results if slot is not None]
        results = list(map(self._tensor, slots))
        with self._recorder.suspended():
            metas = tuple(dense_meta(tape.metas[slot].shape, tape.metas[slot], False) for slot in slots)
        found = self._record(_incoming, (label, tuple(results)), Effect(Outline(tuple, (FRESH,) * len(slots)), metas))
        remaining = iter(zip(slots, results, found, strict=True))
        parts = [next(remaining) if has else (None, x, None) for x, has in zip(outputs, tracked, strict=True)]
        context = self._call.context([x for _, x, _ in parts], saved)
        for slot in (tape.slot_of(x) for x in context.saved_tensors if x is not None):
            if slot is not None and last_writes.get(tape.bases[slot], -1) > self._position:
                self.stop("reads a tensor that has been written since")

        def gradient_of(slot: int | None, output: Tensor | None, gradient: Tensor | None) -> Tensor | None:
            if slot in reached:
                return gradient if gradient is None or divisor == 1 else gradient / divisor
            return torch.zeros_like(output) if output is not None and context.materialize_grads else None

        gradients = [gradient_of(*part) for part in parts]
        backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
        self._search(self._shared.follow, (backward, context, context.saved_tensors))
        self._is_running = True
        with watcher.watching(self._recorder, self._judge):
            returned = backward(context, gradients) if custom.is_boxed(function) else backward(context, *gradients)
        self._is_running = False
        returned = returned if isinstance(returned, tuple) else (returned,)
        if len(returned) < len(inputs) or any(x is not None for x in returned[len(inputs) :]):
            self.stop("returns a wrong number of gradients")
        self._record(_outgoing, (label, tuple(map(self._fitted, returned, inputs))), _OUTGOING)

    def run(self, reached: Collection[int], last_writes: dict[int, int]) -> Error | None:
        """Gives the cause if it has been stopped."""
        tape, first = self._tape, len(self._tape.nodes)
        try:
            try:
                self._run(reached, last_writes)
            except Exception as error:  # PyTorch will raise it again, if it has the same cause.
                self._is_running = False
                self.stop(f"fails on tensors without data: {error}")
            if any(node.outline.has_assertion or node.outline.sums_ranks for node in tape.nodes[first:]):
                self.stop("checks a tensor's values")
            self._shared.finish()
            if any(slot >= self._first_slot for slot in tape.live()) or any(x() is not None for x in self._lent):
                self.stop("keeps a tensor")
        except _StoppedError:
            pass
        return self._cause


def record_backwards(recorder: "Recorder", reached: Collection[int]) -> Error | None:
    """`reached` has the bases that get a gradient. Gives the cause if PyTorch must run the tape."""
    tape, listener, settings = recorder.tape, recorder.listener, recorder.pieces.pieces.settings
    writes = enumerate(tape.nodes)
    last_writes = {tape.bases[node.operands[index]]: at for at, node in writes for index in node.outline.written}
    tape.forward_length = len(tape.nodes)
    try:
        for position, call in reversed(tape.customs.items()):
            if any(slot in reached for slot in tape.nodes[position].results):
                recorder.listener = recorder.backward = recording = BackwardRecording(recorder, position)
                # A true gradient may be too small for f16.
                is_mixed = call.is_autocast_on and settings.dtype != torch.float16
                with torch.no_grad(), autocast_flag(recorder.catalog.device.type, is_mixed):
                    cause = recording.run(reached, last_writes)
                if cause:
                    return cause
            recorder.tree.watched.add(custom.code_of(call.function))
    finally:
        recorder.listener, recorder.backward = listener, None
    return None
