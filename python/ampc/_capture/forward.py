"""Captures a loss function as the states and the function of a step's IR."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ampc import _tree
from ampc._capture.calls import autocast_flag
from ampc._capture.memory import Block
from ampc._capture.parallel import synchronized_norms
from ampc._capture.recording import Recording, Results
from ampc._capture.symbols import Symbols
from ampc._errors import error_at_user_line
from ampc._inventory import Inventory, State
from ampc._ir import text
from ampc._ir.text import Shape
from ampc._ir.value import Value, leaf, working_dtype
from ampc._ranks import Ranks
from ampc._snapshot import Snapshot


@dataclass(frozen=True)
class Forward:
    # The declarations of the states, and the function.
    lines: list[str]
    # The batch's tensors that are arguments. The others are empty, or are states.
    positions: list[int]
    # Tensors that are neither in the batch nor states, such as a loss's class weights. They follow the batch.
    captured: list[Tensor]
    extras: Results
    streams: list[int]
    outside_modules: list[nn.Module]
    origins: Mapping[str, set[str]]

    def inputs(self, batch: Sequence[Tensor]) -> list[Tensor]:
        return [batch[position] for position in self.positions] + self.captured

    def input_names(self, structure: _tree.Structure) -> list[str]:
        paths = _tree.tensor_paths(structure, "batch")
        return [paths[position] for position in self.positions] + ["a tensor from outside the batch"] * len(
            self.captured
        )

    def computes_the_same_as(self, other: "Forward") -> bool:
        mine, theirs = ([line.partition(' loc("')[0] for line in forward.lines] for forward in (self, other))
        pairs = zip(self.captured, other.captured, strict=True)
        return mine == theirs and all(a is b or torch.equal(a.cpu(), b.cpu()) for a, b in pairs)


def split_result(result: Any) -> tuple[Tensor, Any]:
    """The loss and the extras in what a loss function returned."""
    loss, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor):
        raise error_at_user_line(f"loss_fn must return a loss or (loss, extras), but gave a {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise error_at_user_line(f"the loss must be one float, but is {loss.dtype} of shape {tuple(loss.shape)}")
    return loss, extras


class _Capture:
    def __init__(self, inventory: Inventory, pinned_globs: Iterable[str], symbols: Symbols) -> None:
        self.inventory, self.symbols = inventory, symbols
        self.recording = Recording(inventory.model, inventory.device, pinned_globs, symbols, self._adopt)
        self.graph, self.tracer = self.recording.graph, self.recording.tracer
        # By their positions among the batch's tensors.
        self.arguments: dict[int, Value] = {}
        self.captured: dict[int, tuple[Tensor, Value]] = {}
        # For each state that the forward pass touched: the result of its load, and its block as it began.
        self.loaded: dict[State, tuple[Value, Value]] = {}
        self.stored: set[State] = set()

    def _argument(self, name: str, tensor: Tensor, shape: Shape, what: str) -> Value:
        if tensor.grad_fn is not None:
            raise error_at_user_line(f"{what} has a grad_fn, but no gradient can leave a step. Detach it")
        return self.recording.argument(name, tensor, shape, what)

    def _batch_tensor(self, position: int, tensor: Tensor) -> Tensor:
        if not tensor.numel() or self.inventory.state_of(tensor):
            return tensor
        self.recording.check_device(tensor)
        name, shape = f"%batch{len(self.arguments)}", self.symbols.shape(position)
        self.arguments[position] = self._argument(name, tensor, shape, "a tensor of the batch")
        return self.tracer.new_input(tensor, self.arguments[position])

    def _adopt(self, tensor: Tensor) -> Block:
        state = self.inventory.state_of(tensor)
        if state is None:
            name = f"%captured{len(self.captured)}"
            value = self._argument(name, tensor, tuple(tensor.shape), "a tensor from outside the step")
            self.captured[id(tensor)] = tensor, value
            buffer = "a float32, integer or boolean buffer with memory of its own"
            remedy = "If it is another module's, give the step a model that holds both, such as an nn.ModuleList"
            return Block(value, f"a tensor from outside the step that is not {buffer}. {remedy}")
        load = leaf(self.graph, f"amp.load {text.symbol(state.name)}", tensor.shape, tensor.dtype)
        value = load if load.dtype == working_dtype(load.dtype) else load.convert("extf", torch.float32)
        value = Value(self.graph, value.name, value.shape, value.dtype, differentiable=state.group is not None)
        self.loaded[state] = load, value
        return Block(value, f"the parameter {state.name}, which only the optimizer may change" * state.is_parameter)

    def _assigned_buffers(self, snapshot: Snapshot) -> dict[int, Tensor]:
        """Handles `self.name = tensor` in a forward pass. Returns the new tensors by their buffers' identities."""
        assigned = {}
        for name, old, new in snapshot.reassigned():
            state = self.inventory.state_of(old)
            is_carried = state or id(old) in self.captured or id(old) in self.inventory.unbound_identities
            if state and not state.is_parameter and (new.shape, new.dtype) == (old.shape, old.dtype):
                other = snapshot.other_holder(old, new)
                if self.tracer.read(old) is not self.tracer.read(new) and other:
                    raise self.tracer.error_at_birth(
                        new,
                        f"the forward pass assigns to {name}, whose tensor is also {other}. "
                        "Write to it in place, or give each its own clone",
                    )
                assigned[id(old)] = new
            elif self.tracer.is_traced(new) and is_carried:
                raise self.tracer.error_at_birth(
                    new,
                    f"the forward pass assigns to {name}. To carry a tensor from step to step, "
                    "register it as a buffer with memory of its own, and keep its shape and type",
                )
        return assigned

    def _store_buffers(self, snapshot: Snapshot) -> None:
        assigned = self._assigned_buffers(snapshot)
        for state, (load, initial) in list(self.loaded.items()):
            final = self.tracer.read(assigned.get(id(state.tensor), state.tensor))
            if final is not initial:
                final = final.detach() if final.dtype == load.dtype else final.detach().convert("truncf", load.dtype)
                self.graph.add_effect(f"amp.store {text.symbol(state.name)}, {final} : {final.type}", [final.name])
                self.stored.add(state)

    def run(self, loss_fn: Callable[..., Any], structure: _tree.Structure, tensors: Sequence[Tensor]) -> Forward:
        batch = _tree.unflatten(structure, iter([self._batch_tensor(*item) for item in enumerate(tensors)]))
        with Snapshot(self.inventory.model) as snapshot, torch.inference_mode(False), torch.enable_grad():
            result = self.recording.call(loss_fn, self.inventory.model, *batch)
            with autocast_flag(self.inventory.device.type, False):
                self._store_buffers(snapshot)
                return self._finish(*split_result(result), tensors)

    def _why_nothing_trains(self, batch: Sequence[Tensor]) -> str:
        if empty := [tuple(tensor.shape) for tensor in batch if not tensor.numel()]:
            return f": the batch is empty, with a tensor of shape {empty[0]}"
        if left_out := [state.name for state in self.loaded if state.tensor.requires_grad and state.group is None]:
            return (
                f": it reads {left_out[0]}, which the optimizer does not hold. If the parameters were replaced, "
                "as by load_state_dict(assign=True), make a new optimizer and a new step"
            )
        return ""

    def _finish(self, loss: Tensor, extras: Any, batch: Sequence[Tensor]) -> Forward:
        described, extra_values = self.recording.results(extras)
        results = [self.tracer.read(loss).reshape(()), *extra_values]
        if not results[0].differentiable:
            cause = self._why_nothing_trains(batch)
            raise error_at_user_line(f"the loss does not depend on any parameter that the optimizer trains{cause}")
        body, used = self.graph.print(result.name for result in results)
        captured = [(tensor, value) for tensor, value in self.captured.values() if value.name in used]
        arguments = [f"{x}: {x.type}" for x in [*self.arguments.values(), *(value for _, value in captured)]]
        states = [state for state, (load, _) in self.loaded.items() if load.name in used or state in self.stored]
        lines = [
            *self.symbols.declarations(),
            *(state.declaration() for state in states),
            *self.recording.function("train", arguments, body, results),
        ]
        return Forward(
            lines=lines,
            positions=list(self.arguments),
            captured=[tensor for tensor, _ in captured],
            extras=described,
            streams=self.graph.streams,
            outside_modules=self.recording.sites.outside_modules(),
            origins=self.recording.sites.origins,
        )


def capture(
    loss_fn: Callable[..., Any],
    inventory: Inventory,
    pinned_globs: Iterable[str],
    structure: _tree.Structure,
    tensors: Sequence[Tensor],
    symbols: Symbols,
    ranks: Ranks | None = None,
) -> Forward:
    """Leaves the model and PyTorch's random generators as they were."""
    with synchronized_norms(inventory.modules, ranks.group) if ranks else contextlib.nullcontext():
        return _Capture(inventory, pinned_globs, symbols).run(loss_fn, structure, tensors)
