"""One trainer, kept in step with the user's model and optimizer."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ampc import _optimizer
from ampc._errors import error_at_user_line
from ampc._inventory import Inventory
from ampc._library import Role
from ampc._overlap import Regions
from ampc._runtime import Program, Slot, Timing, Trainer, dense_copy, is_dense

SEED, COUNTER, SCALE, WINDOW = "amp:seed", "amp:counter", "amp:scale", "amp:window"

# Surrounds a step that nothing can refuse any more. It hears whether the user has touched weights or moments.
Around = Callable[[Program, bool], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class _Writes:
    """What a program writes."""

    tensors: list[Tensor]
    buffers: list[Tensor]
    regions: Regions
    # The buffers whose running values are kept elsewhere until an accumulation window ends.
    staged: dict[str, Tensor]


@functools.cache
def _sessions() -> "WeakSet[Session]":
    """Those that hear of eager optimizer steps, since a fused one changes weights but not their versions."""
    sessions: WeakSet[Session] = WeakSet()

    def announce(optimizer: Optimizer, *_: object) -> None:
        for session in list(sessions):
            session.note_eager_step(optimizer)

    register_optimizer_step_pre_hook(announce)
    return sessions


class Session:
    def __init__(self, device: torch.device, controls: Mapping[str, Tensor]) -> None:
        """`controls` are the values with which the scaler, the random counter and accumulation start."""
        self.trainer = Trainer(device)
        self._waiting = dict(controls)
        self._controls: dict[str, Slot] = {}
        # Aliases of the bound tensors, which keep their memory from being reused at the same address.
        self._bound: dict[str, Tensor] = {}
        self._program: Program | None = None
        # What each program writes, for those prepared since the model last changed.
        self._written: WeakKeyDictionary[Program, _Writes] = WeakKeyDictionary()
        self._inventory: Inventory | None = None
        # Those of the parameters when the 16-bit copies were last right, or None if new copies are due.
        self._versions: list[int] | None = None
        self._staged_versions: dict[str, tuple[Tensor, int]] = {}
        self._hyperparameters: list[dict[str, float]] = []
        _sessions().add(self)

    def fits(self, inventory: Inventory) -> bool:
        """Whether the trainer can serve this model: a state of a trainer never changes its shape or type."""
        return inventory.device == self.trainer.device and all(
            (state.tensor.shape, state.tensor.dtype) == (self._bound[name].shape, self._bound[name].dtype)
            for name, state in inventory.states.items()
            if name in self._bound
        )

    def read_controls(self) -> dict[str, Tensor]:
        self.trainer.follow_stream()
        waiting = {name: value.clone() for name, value in self._waiting.items()}
        return waiting | {name: self.trainer.read(slot) for name, slot in self._controls.items()}

    def read_control(self, name: str) -> Tensor | None:
        self.trainer.follow_stream()
        return self.trainer.read(self._controls[name]) if name in self._controls else self._waiting.get(name)

    def write_controls(self, controls: Mapping[str, Tensor], initial_scale: float) -> None:
        """Controls that are not given start afresh."""
        # The model's part of a checkpoint may be loaded before this or after, and must not replace staged values.
        self._staged_versions = {}
        self.trainer.follow_stream()
        for name, slot in self._controls.items():
            fresh = initial_scale if name == SCALE else 0
            self.trainer.write(name, controls[name] if name in controls else slot.zeros("cpu").fill_(fresh))
        self._waiting = {name: value for name, value in controls.items() if name not in self._controls}

    def _bind(self, name: str, tensor: Tensor) -> None:
        if name not in self._bound or self._bound[name].data_ptr() != tensor.data_ptr():
            self.trainer.bind(name, tensor)
            self._bound[name] = tensor.detach()

    def _check_window(self, program: Program) -> None:
        if self._program is None or self._program.names[Role.CONTROL] == program.names[Role.CONTROL]:
            return
        position = self.read_control(WINDOW)
        if position is not None and int(position):
            raise error_at_user_line(
                "this call trains other parameters or buffers than the earlier calls of its accumulation window. "
                "Make such a change right after an update"
            )

    def _switch_to(self, program: Program, inventory: Inventory) -> None:
        self._check_window(program)
        self._hyperparameters = [{} for _ in inventory.optimizer.param_groups]

    def prepare(self, program: Program, inventory: Inventory) -> None:
        """Loads the program and binds all that it needs. The optimizer gets new moments only if that succeeds."""
        self._switch_to(program, inventory)
        device, states = inventory.device, inventory.optimizer.state
        tensors: dict[Slot, Tensor] = {}
        for slot in program.slots[Role.PARAMETER] + program.slots[Role.BUFFER]:
            tensors[slot] = tensor = inventory.states[slot.name].tensor
            if not is_dense(tensor):
                tensor.data = dense_copy(tensor, tensor.dtype, device)
        moments = []
        for slot in program.slots[Role.MOMENT]:
            name, _, key = slot.name.rpartition(":")
            parameter = inventory.states[name].tensor
            tensors[slot] = _optimizer.moment(states.get(parameter, {}), key, slot, device)
            moments.append((parameter, key, tensors[slot]))
        for slot, tensor in tensors.items():
            self._bind(slot.name, tensor)
        self.trainer.load(program)

        for parameter, key, tensor in moments:
            states[parameter][key] = tensor
        for slot in program.slots[Role.CONTROL]:
            self._controls[slot.name] = slot
            if slot.name in self._waiting:
                self.trainer.write(slot.name, self._waiting.pop(slot.name))
        written = {slot.name: tensor for slot, tensor in tensors.items() if slot.written}
        staged = {
            name: tensor
            for name, tensor in written.items()
            if f"{name}:staged" in program.names[Role.CONTROL] and not tensor.is_inference()
        }
        buffers = [tensor for name, tensor in written.items() if name in program.names[Role.BUFFER]]
        self._written[program] = _Writes(list(written.values()), buffers, Regions(written), staged)
        self._inventory = inventory

    def unload(self, program: Program) -> None:
        self._written.pop(program, None)
        self.trainer.unload(program)

    def is_prepared_for(self, program: Program) -> bool:
        return program in self._written

    def written_buffers(self, program: Program) -> list[Tensor]:
        return self._written[program].buffers

    def note_model_change(self) -> None:
        self._written.clear()
        self.refresh()

    def refresh(self) -> None:
        self._versions = None

    def note_eager_step(self, optimizer: Optimizer) -> None:
        if self._inventory is None:
            return
        if optimizer is self._inventory.optimizer:
            _optimizer.drop_unused_momentum(optimizer)
        if any(self._inventory.state_of(tensor) for group in optimizer.param_groups for tensor in group["params"]):
            self.refresh()

    def _is_refresh_due(self, inventory: Inventory) -> bool:
        return [tensor._version for tensor in inventory.parameters] != self._versions

    def require_weights_fit_f16(self, inventory: Inventory) -> None:
        """Looks only at weights that the user has set."""
        if not self._is_refresh_due(inventory):
            return
        for state in inventory.states.values():
            if state.group is not None and (state.tensor.detach().half().isinf() & state.tensor.isfinite()).any():
                raise error_at_user_line(
                    f"{state.name} is beyond float16, in which O3 keeps weights. Use O2 or bfloat16"
                )

    def stale_copies(self, inventory: Inventory) -> list[str]:
        """The parameters whose 16-bit copies the next step would use, though they have other values."""
        if self._program is None or not self.is_prepared_for(self._program) or self._is_refresh_due(inventory):
            return []
        stale = []
        for slot in self._program.slots[Role.CACHE]:
            state = inventory.states[slot.name.rpartition(":")[0]]
            expected = state.tensor.detach().to(slot.dtype).cpu().float()
            # Some processors flush subnormal numbers when they round to bfloat16.
            tiny = torch.finfo(torch.float32).tiny
            if not torch.allclose(self.trainer.read(slot).float(), expected, rtol=0, atol=tiny, equal_nan=True):
                stale.append(state.name)
        return stale

    def stage_host_writes(self, inventory: Inventory) -> None:
        """Makes what the user has written to a buffer since the last step its running value."""
        for name, (tensor, version) in self._staged_versions.items():
            state = inventory.states.get(name)
            if state and (state.tensor is not tensor or tensor._version != version):
                self.trainer.follow_stream()
                self.trainer.write(f"{name}:staged", dense_copy(state.tensor, state.tensor.dtype, torch.device("cpu")))

    def _note_versions(self, staged: Mapping[str, Tensor]) -> None:
        self._staged_versions = {name: (tensor, tensor._version) for name, tensor in staged.items()}

    @contextlib.contextmanager
    def ignoring_writes(self, inventory: Inventory) -> Iterator[None]:
        """For code that writes to the buffers and then puts their values back."""
        self.stage_host_writes(inventory)
        try:
            yield
        finally:
            watched = self._staged_versions.keys() & inventory.states.keys()
            self._note_versions({name: inventory.states[name].tensor for name in watched})

    def _apart_from_writes(self, tensor: Tensor, program: Program, writes: _Writes) -> Tensor:
        """An input may not change while the step runs."""
        names = writes.regions.touched_by(tensor)
        if not names or tensor.device != self.trainer.device:
            return tensor
        if buffers := program.names[Role.BUFFER].intersection(names):
            raise error_at_user_line(
                f"a tensor that the step reads shares memory with the buffer {min(buffers)}, which the step writes. "
                "Take the view within the loss function, or clone it"
            )
        return dense_copy(tensor, tensor.dtype, tensor.device)

    def _write_hyperparameters(self, program: Program, inventory: Inventory) -> None:
        for index, group in enumerate(inventory.optimizer.param_groups):
            numbers, before = _optimizer.hyperparameters(inventory.optimizer, group), self._hyperparameters[index]
            if numbers != before:
                _optimizer.check_hyperparameters(index, numbers)
                for key, number in numbers.items():
                    name = f"{_optimizer.group_name(index)}:{key}"
                    if number != before.get(key) and name in program.names[Role.HYPERPARAMETER]:
                        self.trainer.write_float(name, number)
                self._hyperparameters[index] = numbers

    def save(self, program: Program, inventory: Inventory, path: Path, inputs: Mapping[Slot, Tensor]) -> None:
        self._use(program, inventory)
        self.stage_host_writes(inventory)
        self.trainer.save(program, path, inputs)

    def _use(self, program: Program, inventory: Inventory) -> None:
        if program is not self._program:
            self._switch_to(program, inventory)
            self._program = program
        self._write_hyperparameters(program, inventory)

    def rehearse(
        self, program: Program, inventory: Inventory, inputs: Sequence[Tensor], around: Around
    ) -> list[Timing]:
        """Times a step's commands, and puts back all that it wrote. The copies lie in the host's memory."""
        self.stage_host_writes(inventory)
        written = [(tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in self._written[program].tensors]
        controls = {slot.name: self.trainer.read(slot) for slot in program.slots[Role.CONTROL]}
        timings: list[Timing] = []
        try:
            self.step(program, inventory, inputs, around, timings)
        finally:
            for tensor, before in written:
                tensor.copy_(before)
            for name, before in controls.items():
                self.trainer.write(name, before)
            self.refresh()
        return timings

    def step(
        self,
        program: Program,
        inventory: Inventory,
        inputs: Sequence[Tensor],
        around: Around = lambda *_: contextlib.nullcontext(),
        timings: list[Timing] | None = None,
    ) -> list[Tensor]:
        self._use(program, inventory)
        writes = self._written[program]
        inputs = [self._apart_from_writes(tensor, program, writes) for tensor in inputs]
        if is_touched := self._is_refresh_due(inventory):
            self.trainer.refresh()
        self.stage_host_writes(inventory)
        outputs = self.trainer.step(program, inputs, timings, lambda: around(program, is_touched))
        torch.autograd.graph.increment_version(writes.tensors)
        self._versions = [tensor._version for tensor in inventory.parameters]
        self._note_versions(writes.staged)
        return outputs
