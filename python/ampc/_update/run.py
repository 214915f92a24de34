"""One run of an optimizer's `step`, on stand-ins for the optimizer, its parameters, their gradients and their state."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampc import _torch_private
from ampc._capture.calls import Calls, autocast_flag
from ampc._capture.ir import text
from ampc._capture.ir.value import Value, concat, leaf, splat
from ampc._capture.sites import Sites
from ampc._capture.strides import strides_like
from ampc._model import optim
from ampc._update import groups, pairs
from ampc._update.calls import RuleCalls
from ampc._update.layout import Constant, Layout, Moment, layout_of, moments_in
from ampc._update.pairs import Pair
from ampc._update.paths import MOST_RUNS, Results
from ampc._update.refusal import Untraceable
from ampc._update.scalars import Scalar, Scalars
from ampc._update.surroundings import Surroundings
from ampc._update.tracer import SIXTEEN_BITS, RuleInference, RuleTracer

# In PyTorch's own optimizers, these choose among kernels for one update.
_KERNEL_SWITCHES = ("foreach", "fused", "capturable")


@dataclass(frozen=True)
class Subject:
    """What is traced."""

    optimizer: Optimizer
    # Among the groups of all the step's optimizers, the index of its first.
    first_group: int
    # By name, all its parameters, and the names of those that get a gradient.
    parameters: dict[str, Tensor]
    trained: frozenset[str]
    device: torch.device

    def state_of(self, name: str) -> dict[str, Any]:
        state: dict[str, Any] = self.optimizer.state.get(self.parameters[name], {})
        return state

    def rate_name(self, index: int) -> str:
        return f"{optim.group_name(self.first_group + index)}:lr"


def gradient_op(name: str, parameter: Tensor) -> str:
    """It stands in the graph for an argument of the rule."""
    return f"gradient {text.symbol(name)} : {text.tensor_type(tuple(parameter.shape), torch.float32)}"


def _identities(value: Any) -> Any:
    if type(value) is dict:
        return [(key, _identities(item)) for key, item in value.items()]
    return [*map(_identities, value)] if type(value) is list else id(value)


class _State(dict[str, Any]):
    def __init__(self, entries: Mapping[str, Any], adopt: Callable[[Any], Any]) -> None:
        super().__init__(entries)
        self._adopt = adopt

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, self._adopt(value))


class Run:
    def __init__(
        self,
        subject: Subject,
        scalars: Scalars,
        surroundings: Surroundings,
        inference: RuleInference,
        sides: Mapping[str, bool],
    ) -> None:
        self._subject, self._scalars, self._surroundings, self._sides = subject, scalars, surroundings, sides
        self._graph = scalars.graph
        self._graph.streams.clear()
        sites = Sites(nn.Module(), (), subject.device.type, self.step.__code__)
        self._tracer = RuleTracer(self._graph, sites, inference)
        scalars.decide, scalars.as_tensor = self._decide, self._as_tensor
        self.decisions: dict[str, bool] = {}
        self._setting_tensors: list[tuple[Tensor, Value]] = []
        self._parameters = {name: self._parameter(name, tensor) for name, tensor in subject.parameters.items()}
        self._states: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)

    def _decide(self, condition: Value) -> bool:
        if len(self.decisions) > MOST_RUNS * len(self._parameters):
            raise Untraceable("loops for as long as a value that changes says")
        return self.decisions.setdefault(condition.name, self._sides.get(condition.name, False))

    def _input(self, value: Value, dtype: torch.dtype, device: torch.device | str, strides: Any = None) -> Tensor:
        # The tracer reads only these two.
        like: Any = SimpleNamespace(dtype=dtype, device=torch.device(device))
        with _torch_private.autograd.without_function_modes():
            return self._tracer.new_input(like, value, strides)

    def _as_tensor(self, scalar: Scalar) -> Tensor:
        value = pairs.to_integer(scalar.pair()) if scalar.kind is int else scalar.in_f32()
        return self._input(value, value.dtype, "cpu")

    def _load(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, owner: str) -> Value:
        load = f"amp.load {text.symbol(name)} : {text.tensor_type(shape, dtype)}"
        value = Value(self._graph, self._graph.intern(load, owner=owner), shape, dtype)
        return value.convert("extf", torch.float32) if dtype in SIXTEEN_BITS else value

    def _parameter(self, name: str, real: Tensor) -> Tensor:
        shape = tuple(real.shape)
        strides = strides_like(real, shape)
        tensor = self._input(self._load(name, shape, torch.float32, name), real.dtype, real.device, strides)
        tensor.requires_grad = real.requires_grad
        if name in self._subject.trained:
            gradient = Value(self._graph, self._graph.intern(gradient_op(name, real), owner=name), shape, torch.float32)
            tensor.grad = self._input(gradient, real.dtype, real.device, strides)
        self._surroundings.admit(vars(real), f"an attribute of {name}")
        vars(tensor).update(vars(real))
        if isinstance(real, nn.Parameter):
            _torch_private.tensors.mark_as_parameter(tensor)
        return tensor

    def _setting(self, value: Any, path: groups.Path) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._setting(item, (*path, index)) for index, item in enumerate(value))
        if not groups.kind_of(value) and not groups.is_scalar_tensor(value):
            self._surroundings.admit(value, f"the setting {path[1]}")
            return value
        if path[1:] == ("lr",):
            # The program computes all that follows from the rate, which any host may set.
            load = f"amp.load {text.symbol(self._subject.rate_name(path[0]))}"
            scalar = self._scalars.of_value(leaf(self._graph, load, (), torch.float32))
        else:
            scalar = self._scalars.known(self._scalars.host.setting(path))
        if not isinstance(value, Tensor):
            return scalar
        first = scalar.in_f32().reshape(tuple(value.shape))
        self._setting_tensors.append((self._input(first, torch.float32, value.device), first))
        return self._setting_tensors[-1][0]

    def _groups(self) -> list[optim.Group]:
        optimizer = self._subject.optimizer
        stand_ins = {id(real): self._parameters[name] for name, real in self._subject.parameters.items()}
        is_stock = any(
            kind is not Optimizer and kind.__module__.startswith("torch.optim.") for kind in type(optimizer).__mro__
        )
        return [
            {key: self._setting(value, (index, key)) for key, value in group.items() if key != "params"}
            | {key: False for key in _KERNEL_SWITCHES if is_stock and key in group}
            | {"params": [stand_ins[id(real)] for real in group["params"]]}
            for index, group in enumerate(optimizer.param_groups)
        ]

    def _entry(self, owner: str, key: str, entry: Moment | Constant | None) -> Any:
        if not isinstance(entry, Moment):
            return entry and entry.value
        value = self._load(entry.name(owner, key), entry.shape, entry.dtype, owner)
        if entry.kind is float:
            return self._scalars.of_pair(Pair(*(value.slice(0, at, 1).reshape(()) for at in (0, 1))))
        if entry.kind is int:
            return self._scalars.of_value(value)
        return self._input(value, entry.dtype, self._subject.device)

    def _traced(self, owner: str, value: Any) -> Any:
        """A constant that enters the state is traced from there on, so that a first step has the ops of later ones."""
        if isinstance(value, Tensor) and value.numel() and value.dtype in text.ELEMENTS:
            alias = self._tracer.alias(value)
            if alias.block.value is None:
                with _torch_private.autograd.without_modes():
                    alias.start_tracing(self._graph)
            assert alias.block.value is not None
            alias.block.value = self._graph.owned(alias.block.value, owner)
        elif type(value) is int:
            return self._scalars.of_value(self._graph.owned(splat(self._graph, value, (), torch.int64), owner))
        return value

    def step(self, layouts: Mapping[str, Layout]) -> None:
        for name, layout in layouts.items():
            entries = {key: self._entry(name, key, entry) for key, entry in layout.items()}
            self._states[self._parameters[name]] = _State(entries, lambda value, name=name: self._traced(name, value))  # type: ignore[misc]
        real, device = self._subject.optimizer, self._subject.device.type
        stand_in = object.__new__(type(real))
        vars(stand_in).update(vars(real), state=self._states, param_groups=self._groups())
        vars(stand_in).pop("step", None)
        # The copies keep the identities in `marks` from being used again.
        attributes, _copies = dict(vars(stand_in)), [dict(group) for group in stand_in.param_groups]
        marks = _identities(stand_in.param_groups), [_identities(vars(x)) for x in self._parameters.values()]
        with contextlib.ExitStack() as stack:
            for context in (
                torch.inference_mode(False),
                torch.enable_grad(),
                autocast_flag(device, False),
                self._tracer,
                Calls(self._tracer, device),
                RuleCalls(self._tracer, self._scalars),
            ):
                stack.enter_context(context)
            with self._surroundings.watching():
                stand_in.step()
        missing = object()
        for key in attributes.keys() | vars(stand_in).keys():
            if attributes.get(key, missing) is not vars(stand_in).get(key, missing):
                raise Untraceable(f"sets its attribute {key}")
        is_rewritten = any(self._tracer.read(tensor) is not first for tensor, first in self._setting_tensors)
        if is_rewritten or marks[0] != _identities(stand_in.param_groups):
            raise Untraceable("writes to its groups")
        if marks[1] != [_identities(vars(x)) for x in self._parameters.values()]:
            raise Untraceable("sets an attribute of a parameter")
        self._require_separate_memory()

    def _require_separate_memory(self) -> None:
        if len(self._states) != len(self._parameters):
            raise Untraceable("keeps state that belongs to no parameter")
        held = [x for state in self._states.values() for x in state.values() if isinstance(x, Tensor)]
        blocks = [id(self._tracer.alias(x).block) for x in (*self._parameters.values(), *held)]
        if len(set(blocks)) < len(blocks):
            raise Untraceable("keeps tensors in its state that share memory, with each other or with a parameter")

    def layout(self, name: str) -> Layout:
        """After the step."""
        return layout_of(self._states[self._parameters[name]])

    def _stored(self, held: Any, moment: Moment) -> Value:
        if moment.kind is Tensor:
            value = self._tracer.read(held)
            return value if value.dtype == moment.dtype else value.convert("truncf", moment.dtype)
        pair = self._scalars.lift(held).pair()
        if moment.kind is int:
            return pairs.to_integer(pair)
        return concat(
            [part.reshape((1,)) for part in (pair.high, pair.low or splat(self._graph, 0, (), torch.float32))], 0
        )

    def results(self, name: str, layout: Layout) -> Results:
        """The parameter's new value, and then those of its moments."""
        tensor = self._parameters[name]
        moments = (self._stored(self._states[tensor][key], moment) for key, moment in moments_in(layout))
        return tuple((value.name, value.type) for value in (self._tracer.read(tensor), *moments))

    def is_untouched(self, name: str, layout: Layout) -> bool:
        """Whether the step has left a parameter and its state alone."""
        if self.layout(name) != layout:
            return False
        first = [self._stored(self._entry(name, key, moment), moment).name for key, moment in moments_in(layout)]
        weight = self._load(name, tuple(self._parameters[name].shape), torch.float32, name)
        return [value for value, _ in self.results(name, layout)] == [weight.name, *first]
