"""Records a function's PyTorch calls on a tape, and lets PyTorch run those that cannot be recorded.

A recorded call returns placeholders at once. Where Python needs a value that took real work, the tape is *cut*: it
runs, its live placeholders become real, and a new tape begins.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampc import _torch_private
from ampc._capture.calls import autocast_flag, autocast_type
from ampc._capture.nested import map_tensors
from ampc._capture.sites import DATA_DEPENDENT_NUMBER, DATA_DEPENDENT_SHAPE, is_autocast_narrow
from ampc._errors import Error, error_at_user_line
from ampc._lazy import exposure, fallback, functions, interception, overwrites, packed, preparation, special
from ampc._lazy.aliases import Aliases
from ampc._lazy.arguments import UnrecordableError, tensors_within
from ampc._lazy.backward import BackwardRecording, record_backwards
from ampc._lazy.catalog import Catalog
from ampc._lazy.checkpoints import Checkpoints
from ampc._lazy.custom import CustomCalls
from ampc._lazy.effects import Effect, Refusal
from ampc._lazy.flops import FlopCounter
from ampc._lazy.functions import FACTORIES, METADATA, Function
from ampc._lazy.keys import describe
from ampc._lazy.listener import Listener
from ampc._lazy.loops import NEXT_ITERATION
from ampc._lazy.matching import Matcher
from ampc._lazy.meta import meta_of
from ampc._lazy.piece import READERS
from ampc._lazy.pieces import NotCompiledError, PieceRun
from ampc._lazy.placeholder import Placeholder, held_value
from ampc._lazy.reentrant import FirstRun
from ampc._lazy.tape import Tape, Values
from ampc._lazy.tree import Node, Tree

_MOST_MATCHES = 64
Options = dict[str, Any]


class Recorder(TorchFunctionMode):
    """Serves one call of one function."""

    def __init__(
        self, tree: Tree, catalog: Catalog, pieces: PieceRun, listener: Listener, counts_flops: bool = False
    ) -> None:
        super().__init__()
        self.tree, self.catalog, self.pieces, self.listener = tree, catalog, pieces, listener
        self._device_type = catalog.device.type
        self.is_calling = self.is_suspended = False
        # Whether a region that keeps matrix ops in f32 is open around the whole call, and around the opaque code.
        self.starts_pinned = self.is_opaque_pinned = False
        self._autocast_depth = _torch_private.autograd.autocast_depth()
        self.tape_count = 0
        # Whether PyTorch runs all the rest of the call.
        self.has_given_up = False
        # Set once the user's code has seeded or saved a default generator, whose numbers only PyTorch can repeat.
        self.draws_in_pytorch, self._seed = False, torch.default_generator.initial_seed()
        # Whether PyTorch has been given a tensor of the model to change.
        self.has_touched_model, self._state_metas = False, catalog.metas
        # The first thing that took a gradient or matrix work out of the tape.
        self.cause: Error | None = None
        # The first that took matrix work to PyTorch, if FLOPs are counted.
        self.cause_of_flops: Error | None = None
        self.exposure = exposure.Exposure(catalog)
        self.counter = FlopCounter() if counts_flops else None
        # Whether checkpoints, custom Functions and `autograd.grad` go on the tape, as only a whole step allows.
        self.records_autograd = self.is_exporting = False
        # Whether PyTorch has had to run a tape with a custom Function or `autograd.grad` after all.
        self.has_given_autograd_back = False
        # What the loss is divided by before its backward pass, which shows in a `backward` that is not linear.
        self.loss_divisor = pieces.pieces.settings.accumulate
        # The `Site.checkpoint` of the next call, and the custom Function's `backward` that is being recorded.
        self.checkpoint = 0
        self.backward: BackwardRecording | None = None
        # That of the reentrant checkpoint whose function PyTorch is running.
        self.first_run: FirstRun | None = None
        self.checkpoints, self.customs = Checkpoints(self), CustomCalls(self)
        self.begin_tape()

    def begin_tape(self) -> None:
        self.tape, self.aliases = Tape(self.tree.root), Aliases(self.catalog)
        self._match = Matcher(self.tree, self.catalog, self.tape)
        self.packings = packed.Packings(self)
        self.tape_count += 1

    def call(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """The user's code sees autocast on, as libraries ask before they mark an f32 region. No op does."""
        outer, kind, settings = interception.THREAD.recorder, self._device_type, self.pieces.pieces.settings
        with (
            interception.aside("another compiled function"),
            autocast_flag(kind, settings.opt_level != "O0" and not self.starts_pinned),
            autocast_type(kind, settings.dtype),
            interception.PATCHES,
            self,
        ):
            interception.THREAD.recorder, self.is_calling = self, True
            try:
                result = function(*args, **options)
                self._prepare_backward_pass(result)
                self._heed_numpy()
                return result
            except Exception as error:
                if not isinstance(error, Error):
                    self._finish_writes()
                raise
            finally:
                self.is_calling, self.is_suspended = False, True
                self.customs.restore_outputs()
                interception.THREAD.recorder, self.packings = outer, None  # type: ignore[assignment]
                self.exposure.end_call()

    def _prepare_backward_pass(self, result: Any) -> None:
        """Records what Python would do in the backward pass of the loss, which is the result's first tensor."""
        self.customs.restore_outputs()
        tape = self.tape
        if not tape.nodes or not tape.has_autograd_call:
            return
        loss = [slot for slot in map(tape.slot_of, tensors_within(result)[:1]) if slot is not None]
        reached = tape.remembered(("reached", *loss), lambda: {tape.bases[x] for x in tape.cone(loss, True)[1]})
        if tape.leaves and not tape.leaves.isdisjoint(tape.live()):
            self.cut("Python keeps a new leaf of autograd's graph, whose gradient it may read")
        elif tape.customs and (cause := record_backwards(self, reached)):
            self.cause = self.cause or cause
            self.listener.before_split(self.cause)
            self.flush()

    def can_differentiate(self, tensor: Tensor) -> bool:
        """Whether a program can give the tensor a gradient."""
        is_plain = tensor.layout == torch.strided and tensor.device == self.catalog.device and tensor.numel() > 0
        return is_plain and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)

    def _heed_numpy(self) -> None:
        """One program cannot read a tensor's old values in its forward pass, and its new ones after that."""
        tape, self.is_suspended = self.tape, True
        tape.heed_numpy(tape.guarded)
        if any(tape.metas[slot].requires_grad or overwrites.is_saved(tape, slot) for slot in tape.outdated):
            self.cut("a write through NumPy to a weight, or to a tensor that the backward pass will read")

    def _finish_writes(self) -> None:
        """Those that PyTorch would have made before an error. Other ranks would not join in a sum."""
        if self.tape.written and not any(node.outline.sums_ranks for node in self.tape.nodes):
            # No backward pass follows, and the error is no reason to run later calls in pieces.
            self.checkpoints, self.tape.has_autograd_call = Checkpoints(self), False
            with contextlib.suppress(Exception):
                self.flush(compiles=False)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Options | None = None) -> Any:
        if self.customs.detached:
            self.customs.restore_outputs()
        if function in METADATA or self.is_suspended:
            if self.first_run:
                self.first_run.before_call(function, args, kwargs or {})
            return function(*args, **kwargs) if kwargs else function(*args)
        self.is_suspended = True
        try:
            is_observed = _torch_private.autograd.is_observed() or self.customs.needs_real_tensors
            handler = special.observed if is_observed else special.HANDLERS.get(function)
            return (handler or Recorder.record)(self, function, args, kwargs or {})
        finally:
            self.is_suspended = self.has_given_up

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        before, self.is_suspended = self.is_suspended, True
        try:
            with autocast_flag(self._device_type, False):
                yield
        finally:
            self.is_suspended = before

    def counting(self, reason: str | None = None) -> contextlib.AbstractContextManager[None]:
        return self._counting(self.counter, reason) if self.counter else contextlib.nullcontext()

    @contextlib.contextmanager
    def _counting(self, counter: FlopCounter, reason: str | None) -> Iterator[None]:
        before = counter.flops
        with counter:
            yield
        if counter.flops > before:
            self.cause_of_flops = self.cause_of_flops or (error_at_user_line(reason) if reason else self.cause)
            self.cause = self.cause or self.cause_of_flops

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        """Surrounds the function of a checkpoint. Its Python runs once, and so moves a norm's statistics once."""
        run = self.pieces
        if self.records_autograd:
            with self.checkpoints.block():
                yield
            return
        if not run.heeds_checkpoints or run.recomputes:
            yield
            return
        run.recomputes = True
        try:
            yield
            self.flush()
        finally:
            run.recomputes = False

    @contextlib.contextmanager
    def opaque(self, reason: str) -> Iterator[None]:
        """Surrounds code that PyTorch runs unseen, on any tensor that Python holds."""
        self.cut(reason)
        self.listener.before_read(self.tape, None, reason)
        # A copy that was recorded would be made only after the write.
        with self.suspended():
            self.listener.before_write(None)
        self.note_cause(reason)
        self.note_touched_model()
        self.is_opaque_pinned = not is_autocast_narrow(self._device_type)
        is_users = _torch_private.autograd.autocast_depth() > self._autocast_depth and not self.is_opaque_pinned
        with self.suspended(), autocast_flag(self._device_type, is_users), self.counting(reason):
            yield

    def note_cause(self, reason: str) -> Error:
        self.cause = self.cause or error_at_user_line(reason)
        return self.cause

    # Recording

    def _meet(self, tensor: Tensor) -> tuple[Any, ...]:
        """Makes it an external, unless it is one. Gives its part of the call's key."""
        tape, identity = self.tape, id(tensor)
        slot = tape.slots.get(identity)
        if slot is not None:
            return tape.metas[slot], slot
        meta = self._state_metas.get(identity)
        if meta is None:
            if identity not in self.catalog.metas:
                self._admit(tensor)
            if self.exposure.is_exposed(tensor):
                tape.guarded[len(tape.metas)] = None
            meta = meta_of(tensor)
        return meta, tape.bind(tensor, meta), self.catalog.names.get(identity)

    def note_touched_model(self) -> None:
        self.has_touched_model, self._state_metas = True, {}

    def _admit(self, tensor: Tensor) -> None:
        """Checks that a tensor which is no state can be an external as it is."""
        if type(tensor) is Placeholder:
            raise UnrecordableError("a tensor of another call")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            reason = f"ampc needs dense tensors with data, and this one is {tensor.layout} on {tensor.device}"
            raise UnrecordableError(reason)
        if self.aliases.is_outdated(tensor):
            raise UnrecordableError("two tensors share memory, and one of them is written")
        self.aliases.note_loose(tensor)

    def record(self, function: Function, args: Any, options: Options, effect: Effect | None = None) -> Any:
        """`effect` is for a call that cannot be probed."""
        may_prepare = self.tree.prepares_in_pytorch and effect is None
        if may_prepare and preparation.is_preparation(function, args, options, self.catalog):
            return self.run_in_pytorch(function, args, options, preparation.REASON)
        tape = self.tape
        first_new = len(tape.metas)
        tensors: list[Tensor] = []
        key = [function, torch.is_grad_enabled(), is_autocast_narrow(self._device_type), len(args), len(options)]
        key.append(self.checkpoint)
        try:
            describe(args, key, tensors, tape, self._meet)
            if options:
                key += options
                describe(options.values(), key, tensors, tape, self._meet)
        except UnrecordableError as obstacle:
            tape.unbind_from(first_new)
            if not (operands := tensors_within((args, options))):
                return function(*args, **options)
            if any(held_value(tensor) is not tensor for tensor in operands):
                args, options = map_tensors(held_value, (tuple(args), options))
                return self.record(function, args, options, effect)
            return self.run_in_pytorch(function, args, options, obstacle.reason(functions.name_of(function)))
        if not tensors and function not in FACTORIES:
            return function(*args, **options)
        if tape.guarded:
            is_alone = len(tensors) == 1 and first_new in tape.guarded and effect is None
            if is_alone and self.exposure.is_left_to_pytorch(tensors[0]):
                tape.unbind_from(first_new)
                return self.run_in_pytorch(function, args, options, exposure.REASON)
            if tape.heed_numpy_in(tensors):
                tape.unbind_from(first_new)
                return self.record(function, args, options, effect)
        if effect is not None:
            key += effect.metas
        end = tape.end
        if key != end.latest_key:
            frozen = tuple(key)
            if frozen not in end.matches:
                if len(end.matches) > _MOST_MATCHES:
                    end.matches.clear()
                end.matches[frozen] = self._match(function, args, options, effect, first_new, self.checkpoint)
            end.latest_key, end.latest_match = key, end.matches[frozen]
        found, node, numbers = end.latest_match
        if node is not None and not (node.needs_care or tape.packed or self.tree.cuts_at_forks):
            return tape.append(node, found, numbers, tensors)  # type: ignore[arg-type]

        refusal = found if type(found) is Refusal else node and self._obstacle(node, args, options)
        if refusal and refusal is not NEXT_ITERATION:
            tape.unbind_from(first_new)
            return special.refused(self, function, args, options, refusal)
        if refusal or (node and self.tree.cuts_at_forks and end.branches > 1 and tape.nodes):
            tape.unbind_from(first_new)
            self.cut(refusal.reason if refusal else "the function takes too many paths to compile each of them whole")
            return self.record(function, args, options) if effect is None else function(*args, **options)
        assert type(found) is Effect
        if node is None:
            tape.unbind_from(first_new)
            results = [tensors[operand] if kind == "same" else None for kind, operand in found.outline.sources]
            return found.outline.container(results) if found.outline.container else results[0]
        for index in node.outline.written:
            base = tape.bases[node.operands[index]]
            if base in tape.externals and base not in tape.written:
                tape.written.append(base)
                self.aliases.note_write(tape.externals[base])
        if tape.packed and effect is None:
            packed.carry_marks(tape, node)
        return tape.append(node, found, numbers, tensors)

    def _obstacle(self, node: Node, args: Any, options: Options) -> Refusal | None:
        """What keeps a call off this tape, though it could be traced."""
        tape, outline = self.tape, node.outline
        if self.backward:
            self.backward.admit(node)
        if node.edge.refusal:
            return node.edge.refusal
        if outline.is_random:
            # A seed that is set on the generator itself shows only the first time.
            self.tree.sets_seed |= torch.default_generator.initial_seed() != self._seed
        if outline.is_random and (self.draws_in_pytorch or self.tree.sets_seed):
            return Refusal("the function seeds or restores a generator, whose numbers only PyTorch can repeat")
        for index in outline.written:
            base = tape.bases[node.operands[index]]
            target = tape.externals.get(base)
            if target is None:
                continue
            if base in tape.guarded:
                return Refusal(exposure.REASON)
            if base not in tape.written and not self.aliases.may_write(target):
                return Refusal("a write to a parameter, or to a tensor that shares memory with another")
            # A compiled write would count as a new version of what an earlier op has saved.
            if node.operands[index] in node.data_aliases and (self.cause or target.requires_grad or target in READERS):
                return Refusal("a write through .data")
        if tape.packed and not packed.is_recordable(tape, node, args, options):
            return Refusal(packed.REASON)
        return None

    # Running in PyTorch

    run_in_pytorch = fallback.run_in_pytorch

    def cut(self, reason: str, compiles: bool = True) -> None:
        if self.backward:
            self.backward.stop(f"cannot be compiled: {reason}")
        tape = self.tape
        if tape.has_matrix_op or any(tape.metas[slot].requires_grad for slot in tape.live()):
            self.note_cause(reason)
        if tape.has_matrix_op:
            self.listener.before_split(self.note_cause(reason))
        is_read = reason in (DATA_DEPENDENT_NUMBER, DATA_DEPENDENT_SHAPE) and self.is_calling
        self.flush(
            compiles=compiles, read=reason if is_read and not (self.checkpoint or self.customs.running) else None
        )

    def flush(self, wanted: Collection[int] = (), compiles: bool = True, read: str | None = None) -> Values:
        """Runs the tape, for the sake of `read` if that is given. The values have the `wanted` slots."""
        if self.is_calling:
            self.customs.restore_outputs()
        tape, values, reason = self.tape, None, None
        # PyTorch will run each `backward` again.
        while tape.backward_changes:
            tape.backward_changes.pop().undo()
        if tape.has_autograd_call or self.checkpoints.are_on(tape):
            self.tree.autograd.leave_to_pytorch(read)
            compiles &= not tape.has_autograd_call
            self.has_given_autograd_back |= tape.has_autograd_call
        if not tape.nodes:
            self.begin_tape()
            return tape.externals
        # What `Packings` holds would count as kept.
        self.packings = None  # type: ignore[assignment]
        with self.suspended(), torch.inference_mode(False), _torch_private.autograd.unobserved():
            if self.is_calling:
                tape.heed_numpy(tape.guarded)
            if tape.written:
                self.listener.before_write([tape.externals[slot] for slot in tape.written])
            if compiles and tape.has_matrix_op and not any(node.outline.sums_ranks for node in tape.nodes):
                try:
                    if tape.end.data_writes and overwrites.overwrites_saved(tape, [*tape.live(), *wanted]):
                        raise NotCompiledError(overwrites.REASON)
                    values = self.pieces.run(tape, self.tree, wanted)
                except NotCompiledError as failure:
                    self.listener.before_split(self.note_cause(reason := str(failure)))
            if values is None:
                READERS.spare(tape.externals[slot] for slot in tape.written)
                with self.counting(reason), tape.saving_what_numpy_writes(), tape.differentiable_twice():
                    values = tape.run(range(tape.forward_length or len(tape.nodes)), tape.inputs(), tape.live())
            # A write through NumPy will come unannounced.
            READERS.spare(tape.externals[slot] for slot in (*tape.guarded, *tape.outdated))
            tape.guarded.clear()
        self.begin_tape()
        return values
