"""Records `torch.utils.checkpoint`. The compiler repeats the block, and not Python, so it writes a buffer once."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import check_backward_validity

from ampc._lazy.reentrant import ReentrantCheckpoint
from ampc._lazy.tape import Tape

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder


class Checkpoints:
    """Those of one recorder."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder: Recorder = weakref.proxy(recorder)
        self._count = 0

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Surrounds the function of a checkpoint, in a step that is one program."""
        recorder, outer = self._recorder, self._recorder.checkpoint
        if not outer:
            self._count += 1
            recorder.checkpoint = 1 + self._count % 2
        try:
            yield
        finally:
            recorder.checkpoint = outer

    def reentrant(self, function: Callable[..., Any], preserves_draws: bool, *args: Any) -> Any:
        """Only the tensors that it returns directly have a gradient, and only if one of its arguments has."""
        if not self._recorder.records_autograd:
            return ReentrantCheckpoint.apply(self._recorder, function, preserves_draws, *args)
        check_backward_validity(args)
        if not torch.is_grad_enabled() or not any(isinstance(x, Tensor) and x.requires_grad for x in args):
            with torch.no_grad():
                return function(*args)
        tape, first = self._recorder.tape, len(self._recorder.tape.metas)
        with self.block():
            result = function(*args)
        outputs = {*map(id, result if isinstance(result, tuple) else [result])}
        first, tape = first if tape is self._recorder.tape else 0, self._recorder.tape
        for slot, kept in sorted(tape.live().items()):
            if slot >= first and id(kept) not in outputs and kept.requires_grad:
                kept.detach_()
        return result

    def are_on(self, tape: Tape) -> bool:
        """Whether it has a block whose activations a piece would keep."""
        slots = (slot for node in tape.nodes if node.site.checkpoint for slot in node.results if slot is not None)
        return self._count > 0 and any(tape.metas[slot].requires_grad for slot in slots)
