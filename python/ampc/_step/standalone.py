"""Captures a step as one module that needs no Python, for `export` and `check`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture.cache import shapes_of
from ampc._capture.forward import Forward
from ampc._capture.module_text import module_text
from ampc._capture.norms import cumulative_averages
from ampc._capture.symbols import Symbols
from ampc._errors import Error, error_at_user_line
from ampc._lazy.meta import meta_of
from ampc._lazy.pieces import Pieces
from ampc._lazy.placeholder import Placeholder
from ampc._lazy.tape import Tape
from ampc._lazy.tree import Tree
from ampc._model import pytree
from ampc._model.inventory import Inventory, State
from ampc._native.runtime import dense_copy
from ampc._overflows.policy import OverflowPolicy, new_log
from ampc._region.probing import Round
from ampc._step.loop import Loop, piece_seed
from ampc._step.loss_call import LossCall
from ampc._step.scaled_run import ScaledRun
from ampc._step.whole import Operands, obstacle
from ampc._update.rule import Rule


@dataclass(frozen=True)
class Standalone:
    forward: Forward
    loose: list[Tensor]
    # The buffers that the forward pass assigns, each with the slot of its new value.
    assigned: dict[State, int]


def lone_policy(loop: Loop, may_repair: bool = False) -> OverflowPolicy:
    """A copy of the step's, whose repairs and messages go no further."""
    policy, own = OverflowPolicy(new_log(), may_repair, is_quiet=True), loop.statuses.policy
    policy.restart(own.repairs, own.schedule.probed)
    return policy


def lone_call(
    loop: Loop,
    kind: type[LossCall] = LossCall,
    scale: float = 1,
    tree: Tree | None = None,
    policy: OverflowPolicy | None = None,
) -> LossCall:
    """A call that shares no recording, program or repair with the step's own."""
    inventory = Inventory(loop.model.inventory.model, loop.model.inventory.optimizers, gives_gradients=False)
    policy = policy or lone_policy(loop)
    seed = functools.partial(piece_seed, loop.model.session.controls, 0)
    run = ScaledRun(Pieces(loop.settings, inventory.device, policy), Round(policy, 0, None), seed, lambda: scale)
    return kind(inventory, loop.model.catalog(inventory, is_trial=True), tree or Tree(), run)


def lone_operands(call: LossCall) -> tuple[Operands, dict[State, int]]:
    """Also gives the buffers that are assigned. They are stored, and no gradient leaves the program."""
    tape, assigned = call.recorder.tape, {}
    for buffer in (buffer for buffer in call.inventory.buffers if buffer.name in call.assigned):
        state, new = call.inventory.states.get(buffer.name), buffer.tensor
        slot = None if new is None else tape.slot_of(new)
        if (
            state
            and new is not None
            and slot is not None
            and (new.shape, new.dtype) == (state.tensor.shape, state.tensor.dtype)
        ):
            assigned[state] = slot
    operands = Operands.of(call, list(assigned.values()))
    return replace(operands, loose=[x.detach().requires_grad_(x.requires_grad) for x in operands.loose]), assigned


def capture_alone(call: LossCall, batch_size: int = 0) -> Standalone:
    operands, assigned = lone_operands(call)
    forward = operands.capture(call.inventory, Symbols(shapes_of(operands.loose)), list(assigned), batch_size)
    return Standalone(forward, operands.loose, assigned)


class ExportedCall(LossCall):
    """Python may read only what is the same for every batch and in every step."""

    changing: set[int]
    # Among the batch's tensors, those that are the program's first inputs.
    positions: list[int]
    # Each tensor that a module held before the call, with the module's path, its table and its key.
    held: list[tuple[str, Any, str, Any]]

    def before_read(self, tape: Tape, operands: Sequence[Tensor] | None, reason: str) -> None:
        if operands is None:
            raise error_at_user_line(reason)
        slots = [slot for slot in map(tape.slot_of, operands) if slot is not None]
        positions, met = tape.cone(slots)
        sources = [*operands, *(tape.externals[slot] for slot in met if slot in tape.externals)]
        is_random = any(tape.nodes[position].outline.is_random for position in positions)
        if is_random or any(id(tensor) in self.changing or tensor.requires_grad for tensor in sources):
            raise error_at_user_line(reason)

    def before_split(self, cause: Error) -> None:
        raise cause


def _require_no_carried_tensor(call: ExportedCall, standalone: Standalone) -> None:
    tape, stored = call.recorder.tape, {id(state.tensor) for state in standalone.assigned}
    remedy = "Only a buffer with memory of its own, which keeps its shape and type, is carried from step to step"
    if standalone.forward.written:
        raise error_at_user_line(f"the forward pass writes to a tensor from outside the batch. {remedy}")
    for path, table, key, old in call.held:
        if type(table.get(key)) is Placeholder and id(old) in tape.slots and id(old) not in stored:
            raise error_at_user_line(f"the forward pass assigns to {f'{path}.{key}'.lstrip('.')}. {remedy}")


@contextlib.contextmanager
def _for_export() -> Iterator[None]:
    """Libraries ask `is_compiling` before they look at a tensor's values, as at those of a padding mask."""
    try:
        with mock.patch.object(torch.compiler, "is_compiling", return_value=True):
            yield
    except Error as error:
        raise Error(f"{error}. An exported step must be one program, which runs without Python") from None


@contextlib.contextmanager
def exported_call(loop: Loop, batch: tuple[Any, ...], tree: Tree | None = None) -> Iterator[ExportedCall]:
    """Records the loss function as a trial, which is undone at the end."""
    call = lone_call(loop, ExportedCall, tree=tree)
    assert isinstance(call, ExportedCall)
    call.recorder.is_exporting = True
    inventory, tensors = call.inventory, list[Tensor]()
    structure = pytree.flatten(batch, tensors)
    arguments = {
        position: dense_copy(x, torch.float32 if x.dtype == torch.float64 else x.dtype, x.device)
        for position, x in enumerate(tensors)
        if x.numel() and id(x) not in inventory.by_identity
    }
    for position, tensor in arguments.items():
        call.recorder.tape.bind(tensor, meta_of(tensor.requires_grad_(tensors[position].requires_grad)))
    call.changing = {*map(id, arguments.values()), *map(id, inventory.tensors.values())}
    call.positions = list(arguments)
    call.held = [
        (path, table, key, value)
        for path, module in inventory.model.named_modules()
        for table in (vars(module), _torch_private.modules.module_members(module)[2])
        if isinstance(table, dict)
        for key, value in table.items()
        if isinstance(value, Tensor)
    ]
    with call.changing_nothing(), _for_export(), loop.peers.norms(), cumulative_averages(inventory.modules):
        call.record(loop.loss_fn, pytree.unflatten(structure, (arguments.get(*each) for each in enumerate(tensors))))
        if cause := obstacle(call):
            raise cause
        yield call


class Exported(NamedTuple):
    source: str
    # The values of the inputs that follow the batch's.
    outside: list[Tensor]
    rules: tuple[Rule, ...]

    @staticmethod
    def of(loop: Loop, call: ExportedCall, forward: Forward, loose: list[Tensor]) -> "Exported":
        rules = loop.whole.rules.find(call.inventory, forward.trained)
        source = module_text(forward.lines, call.inventory.optimizers, rules, loop.settings)
        return Exported(source, forward.inputs(loose)[len(call.positions) :], rules)


def exported_module(loop: Loop, batch: tuple[Any, ...]) -> Exported:
    """For just these shapes."""
    with exported_call(loop, batch) as call:
        standalone = capture_alone(call, len(call.positions))
        _require_no_carried_tensor(call, standalone)
    return Exported.of(loop, call, standalone.forward, standalone.loose)
