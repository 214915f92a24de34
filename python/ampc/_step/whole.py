"""Compiles the tape of a loss function, with its backward pass and the update, as one program."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor

from ampc import _torch_private
from ampc._capture.cache import MAX_TRACES, Plan, Plans, shapes_of
from ampc._capture.forward import Forward, capture
from ampc._capture.ir.graph import Site
from ampc._capture.module_text import module_text
from ampc._capture.symbols import Symbols
from ampc._errors import BudgetError, Error, error_at_user_line
from ampc._lazy import overwrites
from ampc._lazy.scripts import Script, Scripts
from ampc._lazy.tape import Tape
from ampc._model import optim, pytree
from ampc._model.inventory import Inventory, State
from ampc._settings import Settings
from ampc._step.loss_call import LossCall
from ampc._step.session import Session
from ampc._update.cache import Rules
from ampc._update.rule import Rule


def obstacle(call: LossCall) -> Error | None:
    """Why no one program can run the rest of this call, if that shows without compiling it."""
    recorder, inventory = call.recorder, call.inventory
    tape = recorder.tape
    reason = optim.refusal(inventory.optimizers) or inventory.refusal
    if reason is None:
        loose = (slot for slot, tensor in tape.externals.items() if id(tensor) not in inventory.by_identity)
        if not isinstance(call.loss, int) or call.has_run_backward or call.pieces.has_overflowed:
            reason = "PyTorch has computed the loss"
        elif any(tape.metas[slot].requires_grad and not tape.externals[slot].is_leaf for slot in loose):
            reason = "a tensor from outside the step has a grad_fn, through which the gradient goes on"
        elif overwrites.overwrites_saved(tape, [call.loss]):
            reason = overwrites.REASON
    return None if reason is None else recorder.cause or error_at_user_line(reason)


@dataclass(frozen=True)
class Operands:
    """A tape's script, with this call's tensors."""

    script: Script
    scripts: Scripts
    # For each external, its state if it is one.
    states: list[State | None]
    # The other externals, which the script's own inputs follow, and their slots.
    loose: list[Tensor]
    slots: list[int]

    @staticmethod
    def of(call: LossCall, outputs: Sequence[int]) -> "Operands":
        """The script gives the loss, the extras, and then `outputs`."""
        tape, inventory = call.recorder.tape, call.inventory
        assert isinstance(call.loss, int)
        scripts = Scripts.of(tape, call.recorder.tree, inventory.device)
        script, others = scripts.script_for(tape, (call.loss, *call.extra_slots, *outputs))
        states = list(map(inventory.by_identity.get, map(id, tape.externals.values())))
        externals = zip(tape.externals.items(), tape.external_metas, states, strict=True)
        loose = {
            slot: tensor if meta.requires_grad or not tensor.requires_grad else tensor.detach()
            for (slot, tensor), meta, state in externals
            if state is None
        }
        return Operands(script, scripts, states, [*loose.values(), *others], list(loose))

    def capture(
        self, inventory: Inventory, symbols: Symbols, assigned: Sequence[State] = (), batch_size: int | None = None
    ) -> Forward:
        loose = iter(self.loose)
        sites = {slot: node.site for node in reversed(self.script.nodes) for slot in node.operands}
        pairs = zip(self.script.externals, self.states, strict=True)
        inputs = [(state, sites.get(slot, Site())) if state else next(loose) for slot, state in pairs]
        with _torch_private.dynamo.tracing_lock():
            return capture(self.script, inventory.device, [*inputs, *loose], symbols, assigned, batch_size)


def kept_bases(call: LossCall) -> list[int]:
    """The slots in whose memory the placeholders lie that Python has kept, in this call or in an earlier one."""
    tape: Tape = call.recorder.tape
    scripts = Scripts.of(tape, call.recorder.tree, call.inventory.device)
    return scripts.ever_kept({tape.bases[slot] for slot in tape.live()} - tape.externals.keys())


@dataclass(frozen=True)
class Planned:
    """A program with its inputs, which is all that a replay needs."""

    plan: Plan[Forward]
    loose: list[Tensor]
    batch: tuple[object, ...]
    signature: str
    rules: tuple[Rule, ...]

    @property
    def inputs(self) -> list[Tensor]:
        return self.plan.trace.captured.inputs(self.loose)

    def input_names(self, inventory: Inventory) -> list[str]:
        tensors: list[Tensor] = []
        paths = pytree.tensor_paths(pytree.flatten(self.batch, tensors), "batch")
        names = inventory.names() | dict(zip(map(id, reversed(tensors)), reversed(paths), strict=True))
        return [names.get(id(tensor), "a tensor from outside the batch") for tensor in self.inputs]


class WholePrograms:
    def __init__(self, session: Session, options: str) -> None:
        self.plans = Plans[Forward](options, session.unload)
        # The text and the size option of the latest module that was traced or used, even if it did not compile.
        self.latest: tuple[str, str] | None = None
        self._failures: WeakKeyDictionary[Script, tuple[object, str]] = WeakKeyDictionary()
        self.rules = Rules()
        # The parameters to which a script gives gradients, for each key under which it has been captured.
        self._trained: WeakKeyDictionary[Script, list[tuple[object, frozenset[str]]]] = WeakKeyDictionary()

    def is_current(self, planned: Planned, inventory: Inventory) -> bool:
        """Whether the program still suits the model and the optimizers."""
        if planned.signature != inventory.signature:
            return False
        try:
            return not planned.rules or self.rules.find(inventory, planned.plan.trace.captured.trained) == planned.rules
        except Error:
            return False

    def plan(self, call: LossCall, operands: Operands, settings: Settings) -> Planned | Error:
        """Gives an error in place of raising it, since the call can still run in pieces."""
        inventory, script, loose = call.inventory, operands.script, operands.loose

        names = [state and state.name for state in operands.states]
        forward_key = inventory.signature, settings, names, [(type(x), x.requires_grad) for x in loose]
        # The rules depend on which parameters get gradients. For a new script, its capture fills them in.
        rules: list[Rule | None] = [None]
        key, known = (forward_key, rules), self._trained.setdefault(script, [])

        def trace(symbols: Symbols) -> tuple[Forward, str]:
            forward = operands.capture(inventory, symbols)
            known[:] = [(forward_key, forward.trained), *(x for x in known if x[0] != forward_key)][:MAX_TRACES]
            rules[:] = found = self.rules.find(inventory, forward.trained)
            source = module_text(forward.lines, inventory.optimizers, found, settings)
            self.latest = source, symbols.conditions().option(shapes_of(loose))
            return forward, source

        if trained := next((names for earlier, names in known if earlier == forward_key), None):
            try:
                rules[:] = self.rules.find(inventory, trained)
            except Error as error:
                return Error(str(error))
        if (failure := self._failures.get(script)) and failure[0] == (key, shapes_of(loose)):
            return Error(failure[1])
        varying = [
            (operands.slots.index(slot), dim) for slot, dim in operands.scripts.varying if slot in operands.slots
        ]
        try:
            plan = self.plans.plan_for((script, key), loose, trace, varying)
        except (Warning, BudgetError):
            raise
        except Exception as error:  # Whatever it is, the tape may run in pieces or in PyTorch.
            optim.check_groups(inventory.optimizers)
            cause = error if isinstance(error, Error) else error_at_user_line(f"the step could not be traced: {error}")
            self._failures[script] = (key, shapes_of(loose)), str(cause)
            return Error(str(cause))
        self.latest = plan.trace.source, plan.sizes
        return Planned(plan, loose, call.batch, inventory.signature, tuple(filter(None, rules)))
