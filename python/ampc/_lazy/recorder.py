"""Records a function's PyTorch calls on a tape, and lets PyTorch run those that cannot be recorded.

A recorded call returns placeholders at once. Where Python needs a value that took real work, the tape is *cut*: it
runs, its live placeholders become real, and a new tape begins.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ampc import _torch_private
from ampc._capture.calls import autocast_flag
from ampc._capture.nested import map_tensors
from ampc._errors import Error, error_at_user_line
from ampc._lazy import functions, interception, packed, special
from ampc._lazy.aliases import Aliases
from ampc._lazy.arguments import UnrecordableError, encode, tensors_within
from ampc._lazy.catalog import Catalog
from ampc._lazy.derivatives import InnerUses
from ampc._lazy.effects import Effect, Refusal, effect_of
from ampc._lazy.flops import FlopCounter
from ampc._lazy.functions import ARITHMETIC, FACTORIES, METADATA, Function
from ampc._lazy.keys import describe
from ampc._lazy.meta import meta_of
from ampc._lazy.pieces import NotCompiledError, PieceRun
from ampc._lazy.placeholder import Placeholder, held_value
from ampc._lazy.tape import Tape, Values
from ampc._lazy.tree import Edge, Match, Node, Tree
from ampc._overlap import share_memory, storage_of

_MOST_MATCHES, _MOST_OUTCOMES = 64, 256
Options = dict[str, Any]


class _VolatileError(Exception):
    """NumPy may write an operand's memory before the tape runs."""


class Listener:
    """Hears what a recorder does outside its tape."""

    def before_write(self, targets: Sequence[Tensor] | None) -> None:
        """None stands for any tensor."""

    def before_read(self, tape: Tape, operands: Sequence[Tensor] | None, reason: str) -> None:
        """Before PyTorch runs a call on the values of those. None stands for any tensor."""

    def before_backward(self) -> None:
        """Before the user's own backward pass."""

    def before_split(self, cause: Error) -> None:
        """Before matrix work is cut off from the rest."""


class Recorder(TorchFunctionMode):
    """Serves one call of one function."""

    def __init__(
        self, tree: Tree, catalog: Catalog, pieces: PieceRun, listener: Listener, counts_flops: bool = False
    ) -> None:
        super().__init__()
        self.tree, self.catalog, self.pieces, self.listener = tree, catalog, pieces, listener
        self._device_type = catalog.device.type
        self.is_calling = self.is_suspended = False
        self.tape_count = 0
        # Whether PyTorch runs all the rest of the call.
        self.has_given_up = False
        # Set once the user's code has seeded or saved a default generator, whose numbers only PyTorch can repeat.
        self.draws_in_pytorch, self._seed = False, torch.default_generator.initial_seed()
        # Whether PyTorch has been given a tensor of the model to change.
        self.has_touched_model, self._state_metas = False, catalog.metas
        # The first thing that took a gradient or matrix work out of the tape.
        self.cause: Error | None = None
        # Tensors whose memory Python cannot write behind PyTorch's back, though NumPy may own it.
        self.steady: set[int] = set()
        self.inner_uses = InnerUses()
        self.counter = FlopCounter() if counts_flops else None
        self._begin_tape()

    def _begin_tape(self) -> None:
        self.tape, self._aliases = Tape(self.tree.root), Aliases(self.catalog)
        self.packings = packed.Packings(self)
        self.tape_count += 1

    def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """The user's code runs with autocast on, so that a region that turns it off shows. No op does."""
        outer, kind = interception.THREAD.recorder, self._device_type
        with outer.opaque("another compiled function") if interception.listening() else contextlib.nullcontext():  # type: ignore[union-attr]
            was_autocast = torch.is_autocast_enabled(kind)
            with interception.PATCHES, self:
                interception.THREAD.recorder = self
                torch.set_autocast_enabled(kind, True)
                try:
                    self.is_calling = True
                    return function(*args, **options)
                except Exception as error:
                    if not isinstance(error, Error):
                        self._finish_writes()
                    raise
                finally:
                    self.is_calling = False
                    torch.set_autocast_enabled(kind, was_autocast)
                    interception.THREAD.recorder, self.packings = outer, None  # type: ignore[assignment]

    def _finish_writes(self) -> None:
        """Those that PyTorch would have made before an error. Other ranks would not join in a sum."""
        if self.tape.written and not any(node.outline.sums_ranks for node in self.tape.nodes):
            with contextlib.suppress(Exception):
                self.flush(compiles=False)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Options | None = None) -> Any:
        if function in METADATA or self.is_suspended:
            return function(*args, **kwargs) if kwargs else function(*args)
        self.is_suspended = True
        try:
            handler = special.observed if _torch_private.is_observed() else special.HANDLERS.get(function)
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

    def counting(self) -> contextlib.AbstractContextManager[Any]:
        return self.counter or contextlib.nullcontext()

    @contextlib.contextmanager
    def opaque(self, reason: str) -> Iterator[None]:
        """Surrounds code that PyTorch runs unseen, on any tensor that Python holds."""
        self.cut(reason)
        self.listener.before_read(self.tape, None, reason)
        self.listener.before_write(None)
        self.note_cause(reason)
        self.note_touched_model()
        is_users = _torch_private.is_within_autocast() and torch.is_autocast_enabled(self._device_type)
        with self.suspended(), autocast_flag(self._device_type, is_users), self.counting():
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
        if self._aliases.is_outdated(tensor):
            raise UnrecordableError("two tensors share memory, and one of them is written")
        self._aliases.note_loose(tensor)
        if self._is_volatile(tensor):
            raise _VolatileError

    def _is_volatile(self, tensor: Tensor) -> bool:
        """Whether NumPy may write its memory before the tape runs."""
        is_steady = id(tensor) in self.steady or id(tensor) in self.catalog.names or isinstance(tensor, nn.Parameter)
        return not is_steady and not tensor.requires_grad and not tensor.untyped_storage().resizable()

    def record(self, function: Function, args: Any, options: Options, effect: Effect | None = None) -> Any:
        """`effect` is for a call that cannot be probed."""
        tape = self.tape
        first_new = len(tape.metas)
        tensors: list[Tensor] = []
        key = [function, torch.is_grad_enabled(), torch.is_autocast_enabled(self._device_type), len(args), len(options)]
        try:
            describe(args, key, tensors, tape, self._meet)
            if options:
                key += options
                describe(options.values(), key, tensors, tape, self._meet)
        except _VolatileError:
            tape.unbind_from(first_new)
            return self._record_on_copies(function, args, options, effect)
        except UnrecordableError as obstacle:
            tape.unbind_from(first_new)
            if not tensors_within((args, options)):
                return function(*args, **options)
            return self.run_in_pytorch(function, args, options, obstacle.reason(functions.name_of(function)))
        if not tensors and function not in FACTORIES:
            return function(*args, **options)
        if effect is not None:
            key += effect.metas
        end = tape.end
        if key != end.latest_key:
            frozen = tuple(key)
            if frozen not in end.matches:
                if len(end.matches) > _MOST_MATCHES:
                    end.matches.clear()
                end.matches[frozen] = self._match(function, args, options, effect, first_new)
            end.latest_key, end.latest_match = key, end.matches[frozen]
        found, node, numbers = end.latest_match
        if node is not None and not (node.needs_care or tape.packed or self.tree.cuts_at_forks):
            return tape.append(node, found, numbers, tensors)  # type: ignore[arg-type]

        refusal = found if type(found) is Refusal else node and self._obstacle(node, args, options)
        if refusal:
            tape.unbind_from(first_new)
            return special.refused(self, function, args, options, refusal)
        assert type(found) is Effect
        if node is None:
            tape.unbind_from(first_new)
            results = [tensors[operand] if kind == "same" else None for kind, operand in found.outline.sources]
            return found.outline.container(results) if found.outline.container else results[0]
        if self.tree.cuts_at_forks and end.branches > 1 and tape.nodes:
            tape.unbind_from(first_new)
            self.cut("the function takes too many paths to compile each of them whole")
            return self.record(function, args, options) if effect is None else function(*args, **options)
        for index in node.outline.written:
            base = tape.bases[node.operands[index]]
            if base in tape.externals and base not in tape.written:
                tape.written.append(base)
                self._aliases.note_write(tape.externals[base])
        if tape.packed and effect is None:
            packed.carry_marks(tape, node)
        return tape.append(node, found, numbers, tensors)

    def _match(self, function: Function, args: Any, options: Options, effect: Effect | None, first_new: int) -> Match:
        """Finds the call's node, or adds one. Its externals are bound already, and `first_new` is their first slot."""
        tokens: list[Any] = []
        tensors: list[Any] = []
        numbers: list[Any] = []
        encode((args, options), tokens, tensors, numbers)
        tape, tracks_gradients = self.tape, torch.is_grad_enabled()
        slots = [slot for slot in map(tape.slot_of, tensors) if slot is not None]
        names = [self.catalog.names.get(id(tape.externals[slot])) for slot in range(first_new, len(tape.metas))]
        key = function, tracks_gradients, torch.is_autocast_enabled(self._device_type), *tokens, *slots, *names
        edge = tape.end.edges.get(key) or tape.end.add_edge(key, function, len(slots))
        if edge is None:
            return Match(Refusal("a list of tensors keeps changing its length"), None, numbers)
        metas = [tape.metas[slot] for slot in slots]
        case = (*metas,) if function in ARITHMETIC else (*metas, *numbers, *(effect.metas if effect else ()))
        if case not in edge.outcomes:
            found = effect or self._probe(function, tuple(tokens), options, metas, slots, numbers, tracks_gradients)
            node = self._node_for(edge, found, function, tuple(tokens), slots, len(numbers))
            if len(edge.outcomes) > _MOST_OUTCOMES:
                edge.outcomes.clear()
            edge.outcomes[case] = found, node
        return Match(*edge.outcomes[case], numbers)

    def _probe(
        self,
        function: Function,
        tokens: tuple[Any, ...],
        options: Options,
        metas: Any,
        slots: list[int],
        numbers: list[Any],
        tracks_gradients: bool,
    ) -> Effect | Refusal:
        if self.catalog.keeps_sparse and (options.get("sparse") or options.get("sparse_grad")):
            return Refusal("the optimizer takes sparse gradients")
        if options.get("requires_grad") or options.get("pin_memory"):
            return Refusal("a new leaf of autograd's graph, or pinned memory")
        return effect_of(function, tokens, metas, slots, numbers, tracks_gradients, self.catalog.device)

    def _node_for(
        self, edge: Edge, effect: Effect | Refusal, function: Function, tokens: Any, slots: list[int], count: int
    ) -> Node | None:
        if isinstance(effect, Refusal) or effect.outline.is_idle:
            return None
        if effect.outline not in edge.nodes:
            tape = self.tape
            free = iter(range(len(tape.metas), len(tape.metas) + len(effect.metas)))
            results = tuple(next(free) if s.kind in ("fresh", "view") else None for s in effect.outline.sources)
            numbers, site = slice(len(tape.numbers), len(tape.numbers) + count), self.catalog.sites.current()
            node = Node(edge, function, tokens, tuple(slots), results, numbers, effect.outline, site)
            edge.nodes[effect.outline] = node
            tape.end.branches += 1
            self.tree.size += 1
        return edge.nodes[effect.outline]

    def _obstacle(self, node: Node, args: Any, options: Options) -> Refusal | None:
        """What keeps a call off this tape, though it could be traced."""
        tape, outline = self.tape, node.outline
        if node.edge.refusal:
            return node.edge.refusal
        if outline.is_random:
            # A seed that is set on the generator itself shows only the first time.
            self.tree.sets_seed |= torch.default_generator.initial_seed() != self._seed
        if outline.is_random and (self.draws_in_pytorch or self.tree.sets_seed):
            return Refusal("the function seeds or restores a generator, whose numbers only PyTorch can repeat")
        for index in outline.written:
            base = tape.bases[node.operands[index]]
            if (
                base in tape.externals
                and base not in tape.written
                and not self._aliases.may_write(tape.externals[base])
            ):
                return Refusal("a write to a parameter, or to a tensor that shares memory with another")
        if tape.packed and not packed.is_recordable(tape, node, args, options):
            return Refusal(packed.REASON)
        return None

    def _record_on_copies(self, function: Function, args: Any, options: Options, effect: Effect | None) -> Any:
        """A view of memory that NumPy can write, and a write to it, must be real. Other calls read it as it is now."""
        operands = tensors_within((args, options))
        shared = operands if len(operands) == 1 else functions.write_targets(function, args, options)
        if effect is None and any(type(x) is not Placeholder and self._is_volatile(x) for x in shared):
            return self.run_in_pytorch(function, args, options, "a tensor whose memory NumPy can write")

        def steadied(tensor: Tensor) -> Tensor:
            return tensor.clone() if type(tensor) is not Placeholder and self._is_volatile(tensor) else tensor

        args, options = map_tensors(steadied, (tuple(args), options))
        return self.record(function, args, options, effect)

    # Running in PyTorch

    def _make_real(self, operands: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
        """Gives the operands their values and leaves the tape pending, if that is light work with no gradient."""
        tape = self.tape
        slots = [slot for slot in map(tape.slot_of, operands) if slot is not None]
        bases = {tape.bases[slot] for slot in slots}
        if not bases.isdisjoint(tape.written) or not tape.packed.keys().isdisjoint(slots):
            return False
        real = [x for x in operands if type(x) is not Placeholder and x.layout == torch.strided]
        if any(map(self._aliases.is_outdated, real)):
            return False
        written = [tape.externals.get(tape.bases[slot]) for slot in map(tape.slot_of, targets) if slot is not None]
        written += [x for x in targets if type(x) is not Placeholder and x.layout == torch.strided]
        storages = {storage_of(x) for x in written if x is not None}
        doomed = [
            slot
            for slot, x in (tape.externals.items() if storages else ())
            if storage_of(x) in storages and any(y is x or (y is not None and share_memory(x, y)) for y in written)
        ]
        if any(id(tape.externals[s]) in self.catalog.metas or tape.metas[s].requires_grad for s in doomed):
            return False
        bases.update(doomed)
        pending = len(real) < len(operands) or doomed
        live = {slot: x for slot, x in tape.live().items() if tape.bases[slot] in bases} if pending else {}
        if live:
            if any(tape.metas[slot].requires_grad for slot in live) or not tape.is_light(list(live)):
                return False
            tape.evaluate(list(live), live)
        for slot in doomed:
            tape.snapshot(slot)
        return True

    def run_in_pytorch(self, function: Function, args: Any, options: Options, why: str | Refusal) -> Any:
        refusal = why if isinstance(why, Refusal) else Refusal(why)
        if function in functions.TAKING_A_TEMPLATE and args and type(args[0]) is Placeholder:
            meta = meta_of(args[0])
            args = meta.blank() if function.__name__.startswith("new_") else meta.empty(), *args[1:]
        operands, targets = tensors_within((args, options)), functions.write_targets(function, args, options)
        self.listener.before_read(self.tape, operands, refusal.reason)
        with autocast_flag(self._device_type, False):
            if not self.tape.nodes:
                self._begin_tape()
            elif not self._make_real(operands, targets):
                self.cut(refusal.reason, compiles=not refusal.is_doubtful)
            args, options = map_tensors(held_value, (tuple(args), options))
            if targets := [x for x in map(held_value, targets) if x.layout == torch.strided]:
                self._before_write(targets)
                self.steady.difference_update(map(id, targets))
            counted = self.counter.flops if self.counter else 0
            with self.counting():
                result = functions.call_in_pytorch(function, args, options)
        refusal.is_doubtful = False
        has_gradient = any(x.grad_fn is not None for x in tensors_within(result)) and torch.is_grad_enabled()
        if has_gradient or (self.counter and self.counter.flops > counted):
            self.note_cause(refusal.reason)
        return result

    def _before_write(self, targets: Sequence[Tensor]) -> None:
        if any(storage_of(tensor) in self.catalog.storages for tensor in targets):
            self.note_touched_model()
        self.listener.before_write(targets)
        self.pieces.spare(targets)

    def cut(self, reason: str, compiles: bool = True) -> None:
        tape = self.tape
        if tape.has_matrix_op or any(tape.metas[slot].requires_grad for slot in tape.live()):
            self.note_cause(reason)
        if tape.has_matrix_op:
            self.listener.before_split(self.note_cause(reason))
        self.flush(compiles=compiles)

    def flush(self, wanted: Collection[int] = (), compiles: bool = True) -> Values:
        """Runs the tape. The values have the `wanted` slots."""
        tape, values = self.tape, None
        if not tape.nodes:
            self._begin_tape()
            return tape.externals
        # What `Packings` holds would count as kept.
        self.packings = None  # type: ignore[assignment]
        with self.suspended(), torch.inference_mode(False), _torch_private.unobserved():
            if tape.written:
                self.listener.before_write([tape.externals[slot] for slot in tape.written])
            if compiles and tape.has_matrix_op and not any(node.outline.sums_ranks for node in tape.nodes):
                try:
                    values, piece = self.pieces.run(tape, self.tree, wanted)
                    if piece is not None:
                        self.inner_uses.note(piece, values)
                except NotCompiledError as failure:
                    self.listener.before_split(self.note_cause(str(failure)))
            if values is None:
                self.pieces.spare(tape.externals[slot] for slot in tape.written)
                with self.counting():
                    values = tape.run(range(len(tape.nodes)), tape.inputs(), tape.live())
        self._begin_tape()
        return values
