"""One trainer, kept in step with the user's model and optimizers."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from ampc import _torch_private
from ampc._distributed.shards import GATHER_FIRST, Shards
from ampc._errors import error_at_user_line
from ampc._model import optim
from ampc._model.inventory import Inventory
from ampc._model.overlap import Extents
from ampc._native.library import Role
from ampc._native.runtime import Program, Slot, Timing, Trainer, dense_copy, is_dense
from ampc._step.controls import Controls
from ampc._torch_private.distributed import is_dtensor, local_of
from ampc._update.rule import BoundRule, Rule

ACCUMULATED, MASTER = ":accumulated", "master"
# Surrounds a step that nothing can refuse any more.
Around = Callable[[], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class Bindings:
    """The user's tensors that one program uses."""

    written: list[Tensor]
    written_buffers: list[Tensor]
    extents: Extents
    # Tensors that kernels cannot use where they lie, each with its dense stand-in, and whether that is written.
    shadows: list[tuple[Tensor, Tensor, bool]]
    # The names of the parameters that it gives a gradient.
    trained: frozenset[str]
    # The moments that the optimizer is yet to have, each with its parameter and its key.
    unpublished: list[tuple[Tensor, str, Tensor]]
    rules: list[BoundRule]

    @property
    def has_news(self) -> bool:
        """Whether an applied update leaves something to put into an optimizer's state."""
        return bool(self.unpublished) or any(rule.is_first or rule.numbers for rule in self.rules)


class Session:
    def __init__(
        self,
        device: torch.device,
        controls: Mapping[str, Tensor],
        initial_scale: float = 1,
        shards: Shards | None = None,
    ) -> None:
        self.trainer, self.shards = Trainer(device), shards
        self.controls = Controls(self.trainer, controls, initial_scale)
        # By the parameter's name, the sum of its gradients in the accumulation window. Between windows it is zero.
        self.sums: dict[str, Tensor] = {}
        # By the name of a 16-bit parameter, its f32 master weight.
        self.masters: dict[str, Tensor] = {}
        # By name: each bound address, the tensor's shape and type, and its storage, which keeps the memory from being
        # reused. An alias would look like a NumPy array's.
        self._bound: dict[str, tuple[int, tuple[torch.Size, torch.dtype], UntypedStorage]] = {}
        # By name, the shadows, and the moments that the optimizer does not hold.
        self._own: dict[str, Tensor] = {}
        self._prepared: WeakKeyDictionary[Program, Bindings] = WeakKeyDictionary()
        self._moment_marks: list[Any] = []
        # Counts the times that the model or the moments were found to be others.
        self.changes = 0
        self._program: Program | None = None
        # The numbers that `_program` has been given, under the prefix that makes their keys the states' names.
        self._hyperparameters: dict[str, dict[str, float]] = {}

    def fits(self, inventory: Inventory) -> bool:
        """Whether the trainer can serve this model: a state of a trainer never changes its shape or type."""
        return inventory.device == self.trainer.device and all(
            (state.tensor.shape, state.tensor.dtype) == self._bound[name][1]
            for name, state in inventory.states.items()
            if name in self._bound
        )

    def unsharded(self) -> "Session":
        """One that holds the same state, for a program of one rank."""
        if self.shards is None:
            return self
        session = Session(self.trainer.device, self.controls.read_all(), self.controls.scale)
        session.sums, session.masters = dict(self.sums), dict(self.masters)
        return session

    def split_state(self, inventory: Inventory) -> None:
        """Cuts this rank's part out of whatever has been loaded or gathered."""
        if self.shards and self.shards.split_state(inventory, self.masters, self.sums):
            self.forget_bindings()

    def forget_bindings(self) -> None:
        self.changes += 1
        self._prepared.clear()
        self._own.clear()

    def _bind(self, name: str, tensor: Tensor) -> None:
        # The address is kept apart, since `share_memory_` moves the memory of every alias.
        if name not in self._bound or self._bound[name][0] != tensor.data_ptr():
            self.trainer.bind(name, tensor)
            self._bound[name] = tensor.data_ptr(), (tensor.shape, tensor.dtype), tensor.untyped_storage()

    def zeros(self, optimizer: Optimizer, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """For a moment, a master weight or a sum, of which the ranks may each hold a part."""
        if self.shards and self.shards.splits(optimizer):
            return self.shards.zeros(shape, dtype, self.trainer.device)
        return torch.zeros(shape, dtype=dtype, device=self.trainer.device)

    def _moment(self, slot: Slot, inventory: Inventory, unpublished: list[tuple[Tensor, str, Tensor]]) -> Tensor:
        name, _, key = slot.name.rpartition(":")
        parameter = inventory.states[name].tensor
        optimizer, shape = inventory.optimizer_of[id(parameter)], tuple(parameter.shape) if slot.shape else ()
        if key == MASTER:
            held = self.masters.get(name)
            self.masters[name] = self.zeros(optimizer, shape) if held is None else held.to(inventory.device)
            return self.masters[name]
        state = optimizer.state.get(parameter, {})
        if state.get(key) is not None:
            state[key] = moment = optim.moment(state[key], slot, shape, inventory.device)
            return moment
        if slot.name not in self._own:
            self._own[slot.name] = self.zeros(optimizer, shape)
            if key == "step" and state.get("momentum_buffer") is not None:
                self._own[slot.name].fill_(1)
        if not optim.is_private_moment(optimizer, key):
            unpublished.append((parameter, key, self._own[slot.name]))
        return self._own[slot.name]

    def _sum(self, slot: Slot, inventory: Inventory) -> Tensor:
        name, device = slot.name.removesuffix(ACCUMULATED), self.trainer.device
        held, parameter = self.sums.get(name), inventory.states[name].tensor
        if held is None:
            self.sums[name] = self.zeros(inventory.optimizer_of[id(parameter)], parameter.shape)
        elif held.is_sparse or held.device != device or not is_dense(local_of(held)):
            self.sums[name] = dense_copy(held.to_dense(), slot.dtype, device)
        return self.sums[name]

    def _load(self, program: Program, inventory: Inventory, rules: Sequence[Rule]) -> Bindings:
        for optimizer in inventory.optimizers:
            optim.drop_step_counts(optimizer)
        bound: dict[Slot, Tensor] = {}
        shadows = []
        for slot in program.slots[Role.PARAMETER] + program.slots[Role.BUFFER]:
            bound[slot] = tensor = inventory.states[slot.name].tensor
            if not is_dense(tensor):
                if slot.name not in self._own:
                    self._own[slot.name] = dense_copy(tensor, tensor.dtype, tensor.device)
                bound[slot] = self._own[slot.name]
                shadows.append((tensor.data, bound[slot], slot.written))
        written = {slot: inventory.states[slot.name].tensor for slot in bound if slot.written}
        unpublished: list[tuple[Tensor, str, Tensor]] = []
        bound_rules = [rule.bind(self._own, functools.partial(self.zeros, rule.subject.optimizer)) for rule in rules]
        traced = {name: tensor for rule in bound_rules for name, tensor in rule.tensors.items()}
        for slot in program.slots[Role.MOMENT]:
            bound[slot] = traced[slot.name] if slot.name in traced else self._moment(slot, inventory, unpublished)
        bound |= {
            slot: self._sum(slot, inventory) for slot in program.slots[Role.CONTROL] if slot.name.endswith(ACCUMULATED)
        }
        if not self.shards and any(map(is_dtensor, bound.values())):
            raise error_at_user_line(f"the optimizer holds only one rank's part of its state. {GATHER_FIRST}")
        bound = {slot: local_of(tensor) for slot, tensor in bound.items()}
        for slot, tensor in bound.items():
            self._bind(slot.name, tensor)
        self.trainer.load(program)
        self.controls.hand_over(program)
        self._program = None
        return Bindings(
            written=[*written.values(), *(bound[slot] for slot in program.slots[Role.MOMENT])],
            written_buffers=[tensor for slot, tensor in written.items() if slot.role is Role.BUFFER],
            extents=Extents({slot.name: tensor for slot, tensor in bound.items() if slot.written}),
            shadows=shadows,
            trained=frozenset(slot.name for slot in written if slot.role is Role.PARAMETER),
            unpublished=unpublished,
            rules=bound_rules,
        )

    def _marks_of_moments(self, inventory: Inventory, rules: Sequence[Rule]) -> list[Any]:
        """It runs in every call, so its loops are those of C, unless a state holds more than tensors."""
        states = [*(optimizer.state.values() for optimizer in inventory.optimizers), *map(Rule.state_in_groups, rules)]
        moments = list(chain.from_iterable(map(dict.values, chain.from_iterable(states))))
        if self.shards:
            moments = list(map(local_of, moments))
        try:
            return list(map(Tensor.data_ptr, moments))
        except TypeError:
            return [value.data_ptr() if isinstance(value, Tensor) else value for value in moments]

    def prepare(self, program: Program, inventory: Inventory, rules: Sequence[Rule] = ()) -> Bindings:
        """Loads the program, which holds those traced rules, and binds all that it needs, unless that still holds."""
        self.trainer.follow_stream()
        self.split_state(inventory)
        if self._marks_of_moments(inventory, rules) != self._moment_marks:
            self.forget_bindings()
        bindings = self._prepared.get(program)
        if bindings is None:
            with torch.inference_mode(False):
                bindings = self._prepared[program] = self._load(program, inventory, rules)
            self._moment_marks = self._marks_of_moments(inventory, rules)
        return bindings

    def publish_moments(self, bindings: Bindings, inventory: Inventory) -> None:
        """After an applied update. Before its first one, a parameter has no state in PyTorch either."""
        for parameter, key, moment in bindings.unpublished:
            inventory.optimizer_of[id(parameter)].state[parameter][key] = moment
        for rule in bindings.rules:
            rule.publish()
        if bindings.unpublished or any(rule.is_first for rule in bindings.rules):
            self.forget_bindings()
        elif bindings.has_news:
            self._moment_marks = self._marks_of_moments(inventory, [bound.rule for bound in bindings.rules])

    def unload(self, program: Program) -> None:
        self._prepared.pop(program, None)
        self.trainer.unload(program)

    def unload_all(self) -> None:
        for program in list(self.trainer.programs):
            self.unload(program)
        self.forget_bindings()

    def _write_hyperparameters(self, program: Program, inventory: Inventory) -> None:
        if program is not self._program:
            self._program, self._hyperparameters = program, {}
        rules = [bound.rule for bound in self._prepared[program].rules]
        traced = {id(rule.subject.optimizer) for rule in rules}
        for index, (optimizer, group) in enumerate(inventory.groups):
            if id(optimizer) not in traced:
                numbers, prefix = optim.hyperparameters(optimizer, group), f"{optim.group_name(index)}:"
                if numbers != self._hyperparameters.get(prefix):
                    optim.check_hyperparameters(index, numbers)
                    self._write_changes(program, prefix, numbers)
        self._write_changes(program, "", {name: x for rule in rules for name, x in rule.hyperparameters().items()})

    def _write_changes(self, program: Program, prefix: str, numbers: dict[str, float]) -> None:
        before = self._hyperparameters.get(prefix, {})
        for key, number in numbers.items():
            if number != before.get(key) and prefix + key in program.names[Role.HYPERPARAMETER]:
                self.trainer.write_float(prefix + key, number)
        self._hyperparameters[prefix] = numbers

    def fill_shadows(self, program: Program) -> None:
        for tensor, shadow, _ in self._prepared[program].shadows:
            shadow.copy_(tensor)

    def save(
        self,
        program: Program,
        inventory: Inventory,
        path: Path,
        inputs: Mapping[Slot, Tensor],
        backups: Mapping[str, Tensor],
    ) -> None:
        """For a prepared program that stages its buffers, and so keeps in each buffer the value of its backup."""
        self._write_hyperparameters(program, inventory)
        self.fill_shadows(program)
        try:
            for slot in program.slots[Role.CONTROL]:
                name, _, kind = slot.name.rpartition(":")
                if kind == "staged":
                    running = inventory.states[name].tensor
                    self.trainer.write(slot.name, dense_copy(running, slot.dtype, torch.device("cpu")))
                    self._bind(name, dense_copy(backups.get(name, running), slot.dtype, inventory.device))
            self.trainer.save(program, path, inputs)
        finally:
            self._prepared.clear()

    def rehearse(
        self, program: Program, inventory: Inventory, inputs: Sequence[Tensor], around: Around
    ) -> list[Timing]:
        """Times a step's commands, and puts back all that it wrote. The copies lie in the host's memory."""
        tensors = [*self._prepared[program].written, *(local_of(x) for x in self.sums.values() if not x.is_sparse)]
        written = [(tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        controls = self.controls.read_all()
        timings: list[Timing] = []
        try:
            self.step(program, inventory, inputs, around, timings)
        finally:
            for tensor, before in written:
                tensor.copy_(before)
            self.controls.write_all(controls)
        return timings

    def step(
        self,
        program: Program,
        inventory: Inventory,
        inputs: Sequence[Tensor],
        around: Around = contextlib.nullcontext,
        timings: list[Timing] | None = None,
    ) -> list[Tensor]:
        """The program must have been prepared."""
        bindings = self._prepared[program]
        self._write_hyperparameters(program, inventory)
        # An input may not change while the step runs.
        inputs = [dense_copy(x, x.dtype, x.device) if bindings.extents.touched_by(x) else x for x in inputs]
        if bindings.shadows:
            self.fill_shadows(program)
        outputs = self.trainer.step(program, inputs, timings, around)
        for tensor, shadow, is_written in bindings.shadows:
            if is_written:
                tensor.copy_(shadow)
        if timings is None:
            torch.autograd.graph.increment_version(bindings.written)
            for optimizer in inventory.optimizers:
                _torch_private.optimizers.note_optimizer_stepped(optimizer)
        return outputs
