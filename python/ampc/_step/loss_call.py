"""One run of the user's loss function, from its recording to its results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ampc._errors import Error, error_at_user_line
from ampc._lazy.catalog import Catalog
from ampc._lazy.listener import Listener
from ampc._lazy.placeholder import Placeholder, held_value
from ampc._lazy.recorder import Recorder
from ampc._lazy.tape import Tape
from ampc._lazy.tree import Tree
from ampc._model import pytree
from ampc._model.backups import Backups
from ampc._model.dry_run import dry_run
from ampc._model.inventory import Inventory
from ampc._model.overlap import storage_of
from ampc._step.scaled_run import ScaledRun

# A result is the slot of the tape that will hold it, or a tensor.
Result = int | Tensor


def _split_result(result: Any) -> tuple[Tensor, Any]:
    loss, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor):
        raise error_at_user_line(f"loss_fn must return a loss or (loss, extras), but gave a {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise error_at_user_line(f"the loss must be one float, but is {loss.dtype} of shape {tuple(loss.shape)}")
    if not loss.requires_grad:
        raise error_at_user_line("the loss does not depend on any parameter that the optimizer trains")
    return loss, extras


class LossCall(Listener):
    def __init__(
        self,
        inventory: Inventory,
        catalog: Catalog,
        tree: Tree,
        pieces: ScaledRun,
        fullgraph: bool = False,
        counts_flops: bool = False,
        gradient_so_far: Callable[[Tensor], Tensor | None] = lambda _: None,
    ) -> None:
        self._gradient_so_far = gradient_so_far
        self.inventory, self.pieces, self._fullgraph = inventory, pieces, fullgraph
        self.recorder = Recorder(tree, catalog, pieces, self, counts_flops)
        self.recorder.records_autograd = fullgraph or not (tree.autograd.is_in_pytorch or tree.cuts_at_forks)
        pieces.heeds_checkpoints = not self.recorder.records_autograd
        self.backups = Backups()
        self.has_run_backward = False
        # The reasons for which Python has read values.
        self._reads: set[str] = set()
        # The names of the buffers that have been given other tensors.
        self.assigned: set[str] = set()
        # In a dry run, each tensor that PyTorch has written, with its earlier values.
        self._overwritten: list[tuple[Tensor, Tensor]] | None = None
        self._has_copied_weights = False

    def _uncopied_weights(self) -> list[Tensor]:
        """One copy of each serves the whole dry run."""
        weights = () if self._has_copied_weights else self.inventory.model.parameters()
        self._has_copied_weights = True
        return [x for x in weights if type(x) is nn.Parameter and x.layout == torch.strided and 0 not in x.stride()]

    def before_write(self, targets: Sequence[Tensor] | None) -> None:
        if self._overwritten is not None:
            written = self._uncopied_weights() if targets is None else targets
            self._overwritten += [(tensor.data, tensor.detach().clone()) for tensor in written]
        storages = None if targets is None else set(map(storage_of, targets))
        for buffer in self.inventory.buffers:
            tensor = buffer.tensor
            if tensor is None or type(tensor) is Placeholder or tensor.layout != torch.strided or is_lazy(tensor):
                continue
            if storages is None or storage_of(tensor) in storages:
                self.backups.before_write(buffer, tensor)

    def before_read(self, tape: Tape, operands: Sequence[Tensor] | None, reason: str) -> None:
        self._reads.add(reason)

    @property
    def has_left_the_tape(self) -> bool:
        """Whether the function has asked more of PyTorch than one tape holds."""
        recorder = self.recorder
        return bool(self._reads or self.assigned or recorder.has_touched_model or recorder.tape_count > 1)

    @property
    def has_only_computed_extras(self) -> bool:
        return len(self.extra_slots) == len(self._extras)

    def earlier_gradient(self, parameter: Tensor) -> Tensor | None:
        return self._gradient_so_far(parameter)

    def before_backward(self) -> None:
        self.has_run_backward = True

    def before_split(self, cause: Error) -> None:
        if self._fullgraph:
            raise cause

    def _result(self, tensor: Tensor) -> Result:
        tape = self.recorder.tape
        slot = tape.slot_of(tensor)
        is_pending = slot is not None and (slot not in tape.externals or slot in tape.written)
        # Packed rows have another size in a program, which only a placeholder that is kept makes up for.
        return slot if slot is not None and is_pending and slot not in tape.packed else held_value(tensor)

    def record(self, loss_fn: Callable[..., Any], batch: tuple[Any, ...]) -> None:
        """Afterwards the only placeholders alive are those that the user's code has kept."""
        self.batch = batch
        tensors: list[Tensor] = []
        pytree.flatten(batch, tensors)
        self.recorder.exposure.note_batch(tensors)
        buffers = self.inventory.buffers
        before = [buffer.tensor for buffer in buffers]
        try:
            loss, extras = _split_result(self.recorder.call(loss_fn, self.inventory.model, *batch))
        finally:
            for buffer, old in zip(buffers, before, strict=True):
                if buffer.tensor is not old:
                    self.backups.note_assignment(buffer, old)
                    self.assigned.add(buffer.name)
        if not self.recorder.records_autograd:
            self.recorder.tree.autograd.note_reads(self._reads)
        tensors = []
        self.extras_structure = pytree.flatten(extras, tensors)
        self.loss, self._extras = self._result(loss), [self._spared(self._result(tensor)) for tensor in tensors]
        self.extra_slots = [result for result in self._extras if isinstance(result, int)]

    def _spared(self, result: Result) -> Result:
        """An extra must stay as it is through the update."""
        if isinstance(result, int) or type(result) is Placeholder or result.layout != torch.strided:
            return result
        is_models = storage_of(result) in self.inventory.storages or id(result) in self.inventory.names()
        return result.detach().clone() if is_models else result

    def extras(self, values: Sequence[Tensor]) -> Any:
        """Given the values of `extra_slots`, once no placeholder is left."""
        remaining = iter(values)
        tensors = (next(remaining) if isinstance(x, int) else x.detach() for x in self._extras)
        return pytree.unflatten(self.extras_structure, tensors)

    def run_rest(self) -> tuple[Tensor, Any]:
        """Runs what is left of the tape as a piece. Returns the loss, with autograd's graph, and the extras."""
        values = self.recorder.flush([*self.extra_slots, *([self.loss] if isinstance(self.loss, int) else ())])
        extras = [self._spared(values[slot]).detach() for slot in self.extra_slots]  # type: ignore[union-attr]
        return values[self.loss] if isinstance(self.loss, int) else self.loss, self.extras(extras)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            self.undo()
        self.finish()

    def undo(self) -> None:
        self.backups.restore(self.inventory.buffers)
        self.recorder.tape.abandon()

    def finish(self) -> None:
        """Frees the activations at once, which the cycle with the recorder would leave to the garbage collector."""
        self.pieces.finish()
        self.recorder.tape.guarded.clear()
        self.recorder.listener = Listener()

    @contextlib.contextmanager
    def changing_nothing(self) -> Iterator[None]:
        """Surrounds `record`, and whatever is done with the recording."""
        self._overwritten = []
        held = [(parameter, parameter.grad) for parameter in self.inventory.trained.values()]
        try:
            with torch.inference_mode(False), torch.enable_grad(), dry_run(self.inventory.model, self.inventory.device):
                for parameter, _ in held:
                    parameter.grad = None
                yield
        finally:
            for tensor, values in reversed(self._overwritten):
                tensor.copy_(values)
            for parameter, gradient in held:
                parameter.grad = gradient
            self.undo()
            self.finish()
