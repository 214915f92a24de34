"""The tensors of a model and its optimizer, under the names that they have in the IR."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampc import _optimizer
from ampc._errors import error_at_user_line
from ampc._ir import text
from ampc._marks import behaviour_marks, module_marks
from ampc._overlap import overlapping_pairs
from ampc._runtime import is_dense

# A colon marks the compiler's names, and a bracket those of parameter groups.
_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", "[": "%5B"})
_tensor_marks = attrgetter("shape", "dtype", "_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass(frozen=True, eq=False)
class State:
    name: str
    tensor: Tensor
    is_parameter: bool
    # The index of the parameter group that trains it, if any does.
    group: int | None = None

    def declaration(self) -> str:
        trainer = "" if self.group is None else f" trained_by {text.symbol(_optimizer.group_name(self.group))}"
        return (
            f"amp.state {'parameter' if self.is_parameter else 'buffer'} {text.symbol(self.name)}{trainer}"
            f" : {text.tensor_type(tuple(self.tensor.shape), self.tensor.dtype)}"
        )


def _check_trainable(state: State, device: torch.device) -> None:
    tensor = state.tensor
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        problem = f"is {tensor.dtype}, but ampc trains dense float32 parameters and makes their 16-bit copies itself"
    elif tensor.device != device:
        problem = f"is on {tensor.device}, but others are on {device}"
    elif tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        problem = "has a gradient hook, which a compiled step cannot call"
    else:
        return
    raise error_at_user_line(f"the parameter {state.name} {problem}")


def _check_module(module: nn.Module) -> None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise error_at_user_line(
            "a part of the model is a DistributedDataParallel. Wrap all of it, or none and pass process_group"
        )
    if module._backward_hooks or module._backward_pre_hooks:
        raise error_at_user_line(f"a {type(module).__name__} has a gradient hook, which a compiled step cannot call")


def _aliases(states: dict[str, State]) -> set[str]:
    """The states that share memory with another and are not trained. A step reads them as it does an input."""
    aliases: set[str] = set()
    for names in overlapping_pairs({name: state.tensor for name, state in states.items()}):
        trained = [states[name].tensor for name in names if states[name].group is not None]
        # A trained parameter that is not dense moves to new memory, which would untie it.
        if len(trained) == 2 or not all(map(is_dense, trained)):
            raise error_at_user_line(f"{' and '.join(sorted(names))} share memory. To tie them, use one Parameter")
        aliases.update(name for name in names if states[name].group is None)
    return aliases


class Inventory:
    """Holds until `fingerprint()` changes."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer
        self.modules = list(model.modules())
        _optimizer.check_optimizer(optimizer)
        for module in self.modules:
            _check_module(module)
        states = self._find_states()
        trained = [state for state in states if state.group is not None]
        if not trained:
            raise error_at_user_line("the optimizer has no parameter that requires a gradient")
        self.device = trained[0].tensor.device
        for state in trained:
            _check_trainable(state, self.device)
        bindable = {state.name: state for state in states if self._is_bindable(state.tensor)}
        aliases = _aliases(bindable)
        self.states = {name: state for name, state in bindable.items() if name not in aliases}
        self._tensors = [state.tensor for state in bindable.values()]
        self._by_identity = {id(state.tensor): state for state in self.states.values()}
        # Those of the model's tensors that a step can only read, as inputs.
        self.unbound_identities = {id(state.tensor) for state in states if state.name not in self.states}
        self.parameters = [state.tensor for state in self.states.values() if state.is_parameter]
        # Equal signatures can share programs. A string, since its hash is computed only once.
        self.signature = repr(
            (
                [id(module) for module in self.modules],
                behaviour_marks(self.modules),
                [self._describe(state) for state in states],
                [_optimizer.structure(optimizer, group) for group in optimizer.param_groups],
            )
        )

    def _find_states(self) -> list[State]:
        names = {id(tensor): name.translate(_ESCAPES) for name, tensor in self.model.named_parameters()}
        found = {id(tensor): State(names[id(tensor)], tensor, True) for tensor in self.model.parameters()}
        for name, tensor in self.model.named_buffers():
            found.setdefault(id(tensor), State(name.translate(_ESCAPES), tensor, False))
        for state in found.values():
            if nn.parameter.is_lazy(state.tensor):
                raise error_at_user_line(f"{state.name} is uninitialized. Run the model once to give it a shape")
        for index, group in enumerate(self.optimizer.param_groups):
            for position, tensor in enumerate(group["params"]):
                name = names.get(id(tensor), f"{_optimizer.group_name(index)}[{position}]")
                found[id(tensor)] = State(name, tensor, True, index if tensor.requires_grad else None)
        return list(found.values())

    def _is_bindable(self, tensor: Tensor) -> bool:
        return tensor.dtype in text.ELEMENTS and tensor.device == self.device and tensor.layout == torch.strided

    def _describe(self, state: State) -> tuple[Any, ...]:
        # A program holds on to a tensor that it cannot bind, and converts it for each step.
        held = None if state.name in self.states else id(state.tensor)
        return state.name, state.tensor.shape, state.tensor.dtype, state.group, held

    def state_of(self, tensor: Tensor) -> State | None:
        return self._by_identity.get(id(tensor))

    def state_names(self, tensors: list[Tensor]) -> list[str | None]:
        return [state.name if state else None for state in map(self._by_identity.get, map(id, tensors))]

    def model_marks(self) -> list[Any]:
        """The part of the fingerprint that a scheduler has no way to change."""
        marks = module_marks(self.modules)
        for tensor in self._tensors:
            shape, dtype, hooks, late_hooks = _tensor_marks(tensor)
            marks += tensor.data_ptr(), tensor.stride(), shape, dtype, not (hooks or late_hooks)
        return marks

    def fingerprint(self, model_marks: list[Any] | None = None) -> list[Any]:
        """Changes when a module, mode, hook, tensor or update rule does. It runs in every step, so it is terse."""
        marks: list[Any] = [model_marks or self.model_marks(), _optimizer.has_hooks(self.optimizer)]
        for group in self.optimizer.param_groups:
            marks += _optimizer.structure(self.optimizer, group)
            marks += [id(tensor) if tensor.requires_grad else None for tensor in group["params"]]
        for moments in self.optimizer.state.values():
            marks += [value.data_ptr() if isinstance(value, Tensor) else value for value in moments.values()]
        return marks
