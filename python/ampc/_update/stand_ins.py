"""The traced parameters, gradients, settings and state that one run of a step gets in place of the real ones."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampc import _torch_private
from ampc._capture.ir import text
from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._capture.ir.value import Value, splat
from ampc._capture.strides import strides_like
from ampc._model.optim import Group
from ampc._update import doubles, groups
from ampc._update.layout import Constant, Layout, Moment, is_large_integer
from ampc._update.scalars import Scalar, Scalars
from ampc._update.subject import Subject
from ampc._update.surroundings import Surroundings
from ampc._update.tracer import RuleTracer

# In PyTorch's own optimizers, these choose among kernels for one update.
_KERNEL_SWITCHES = ("foreach", "fused", "capturable")


def gradient_op(name: str, parameter: Tensor) -> str:
    """It stands in the graph for an argument of the rule."""
    return f"gradient {text.symbol(name)} : {text.tensor_type(tuple(parameter.shape), torch.float32)}"


@functools.cache
def _example(dtype: torch.dtype, device: torch.device | str) -> Tensor:
    with _torch_private.autograd.without_dispatch_modes():
        return torch.empty(0, dtype=dtype, device=device)


class _Table(dict[Any, Any]):
    def __init__(self, entries: Mapping[str, Any], adopt: Callable[[Any], Any]) -> None:
        super().__init__(entries)
        self._adopt = adopt

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, self._adopt(value))


class _States(dict[Any, Any]):
    def __init__(self, make: Callable[[Any], Any]) -> None:
        super().__init__()
        self._make = make

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, self._make(key))


class StandIns:
    def __init__(
        self,
        subject: Subject,
        layouts: Mapping[str, Layout],
        tracer: RuleTracer,
        scalars: Scalars,
        surroundings: Surroundings,
    ) -> None:
        self._subject, self._tracer, self._scalars, self._surroundings = subject, tracer, scalars, surroundings
        self._graph = scalars.graph
        # The settings that are tensors, each with its value, its group's name and its key.
        self.setting_tensors: list[tuple[Tensor, Value, str, str]] = []
        self.parameters = {name: self._parameter(name, tensor) for name, tensor in subject.parameters.items()}
        names = {id(tensor): name for name, tensor in self.parameters.items()}
        self.states = _States(lambda key: self._table(names[id(key)], {}) if id(key) in names else {})
        self.groups = self._groups()
        for holder, layout in layouts.items():
            entries = {key: self.entry(holder, key, entry) for key, entry in layout.items()}
            if holder in self.groups:
                self.groups[holder] = self._table(holder, self.groups[holder] | entries)
            elif entries:
                self.states[self.parameters[holder]] = self._table(holder, entries)

    def _tensor(self, value: Value, dtype: torch.dtype, device: torch.device | str, strides: Any = None) -> Tensor:
        with _torch_private.autograd.without_function_modes():
            return self._tracer.new_input(_example(dtype, device), value, strides)

    def as_tensor(self, scalar: Scalar) -> Tensor:
        value = self._scalars.operand(scalar)
        return self._tensor(value, value.dtype, "cpu")

    def _load(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, holder: str) -> Value:
        load = f"amp.load {text.symbol(name)} : {text.tensor_type(shape, dtype)}"
        owner = holder if holder in self._subject.parameters else None
        value = Value(self._graph, self._graph.intern(load, owner=owner), shape, dtype)
        return value.convert("extf", torch.float32) if dtype in SIXTEEN_BITS else value

    def weight(self, name: str) -> Value:
        """Before the step."""
        real = self._subject.parameters[name]
        return self._load(name, tuple(real.shape), real.dtype, name)

    def stored_weight(self, name: str, value: Value) -> Value:
        """The step sees a 16-bit parameter in f32. The compiler takes this cast and that of `weight` for its master."""
        dtype = self._subject.parameters[name].dtype
        return value if value.dtype == dtype else value.convert("truncf", dtype)

    def _parameter(self, name: str, real: Tensor) -> Tensor:
        shape = tuple(real.shape)
        strides = strides_like(real, shape)
        tensor = self._tensor(self.weight(name), torch.float32, real.device, strides)
        tensor.requires_grad = real.requires_grad
        if name in self._subject.trained:
            gradient = Value(self._graph, self._graph.intern(gradient_op(name, real), owner=name), shape, torch.float32)
            tensor.grad = self._tensor(gradient, torch.float32, real.device, strides)
        self._surroundings.admit(vars(real), f"an attribute of {name}")
        vars(tensor).update(vars(real))
        if isinstance(real, nn.Parameter):
            _torch_private.tensors.mark_as_parameter(tensor)
        return tensor

    def _setting(self, group_name: str, value: Any, path: groups.Path) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._setting(group_name, item, (*path, index)) for index, item in enumerate(value))
        if not groups.kind_of(value) and not groups.is_scalar_tensor(value):
            self._surroundings.admit(value, f"the setting {path[1]}")
            return value
        if path[1:] == ("lr",):
            # The program computes all that follows from the rate, which any host may set.
            scalar = self._scalars.rate(f"{group_name}:lr", self._scalars.host.setting(path))
        else:
            scalar = self._scalars.known(self._scalars.host.setting(path))
        if not isinstance(value, Tensor):
            return scalar
        first = scalar.double().to_f32().reshape(tuple(value.shape))
        self.setting_tensors.append((self._tensor(first, torch.float32, value.device), first, group_name, path[1]))
        return self.setting_tensors[-1][0]

    def _groups(self) -> dict[str, Group]:
        subject, made = self._subject, {}
        stand_ins = {id(real): self.parameters[name] for name, real in subject.parameters.items()}
        bases = (kind for kind in type(subject.optimizer).__mro__ if kind is not Optimizer)
        is_stock = any(kind.__module__.startswith("torch.optim.") for kind in bases)
        for index, (name, group) in enumerate(subject.groups.items()):
            settings = subject.settings_in(name, group)
            parameters = [stand_ins[id(real)] for real in settings.pop("params")]
            made[name] = {key: self._setting(name, value, (index, key)) for key, value in settings.items()}
            made[name] |= {key: False for key in _KERNEL_SWITCHES if is_stock and key in group} | {"params": parameters}
        return made

    def entry(self, holder: str, key: str, entry: Moment | Constant | None) -> Any:
        """What the state has under that key before the step."""
        if not isinstance(entry, Moment):
            return entry and entry.value
        value = self._load(entry.name(holder, key), entry.shape, entry.dtype, holder)
        if entry.kind is float:
            return self._scalars.of_double(doubles.with_bits(value))
        if entry.kind is int:
            return self._scalars.of_value(value)
        return self._tensor(value, entry.dtype, self._subject.device)

    def stored(self, held: Any, moment: Moment) -> Value:
        """The reverse of `entry`."""
        if moment.kind is Tensor:
            value = self._tracer.read(held)
            return value if value.dtype == moment.dtype else value.convert("truncf", moment.dtype)
        scalar = self._scalars.lift(held)
        return self._scalars.exact(scalar) if moment.kind is int else scalar.double().bits()

    def _table(self, holder: str, entries: Mapping[str, Any]) -> _Table:
        """A constant that enters it is traced from there on, so that a first step has the ops of later ones."""

        def owned(value: Value) -> Value:
            return self._graph.owned(value, holder) if holder in self.parameters else value

        def adopt(value: Any) -> Any:
            if isinstance(value, Tensor) and value.numel() and value.dtype in text.ELEMENTS:
                with _torch_private.autograd.without_modes():
                    alias = self._tracer.alias(value)
                    alias.start_tracing(self._graph)
                alias.block.value = alias.block.value and owned(alias.block.value)
            elif type(value) is int and not is_large_integer(value):
                return self._scalars.of_value(owned(splat(self._graph, value, (), torch.int64)))
            return value

        return _Table(entries, adopt)
