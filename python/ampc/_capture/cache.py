"""The traces of a function, and the program that each gives for each shape.

The first shape is traced as it is, which gives the fastest code. Once a size has changed, one more trace leaves it
open, and a new value then only reruns the compiler's graph passes.
"""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from ampc._capture.ir.text import Shape
from ampc._capture.symbols import Conditions, Dim, Symbols
from ampc._errors import user_line
from ampc._native.runtime import Program
from ampc._torch_private.autograd import marked_dynamic

MAX_TRACES, MAX_PLANS = 32, 64
_T = TypeVar("_T")
# Gives what it captured, and the module's text.
Capture = Callable[[Symbols], tuple[_T, str]]


@dataclass(frozen=True, eq=False)
class Trace(Generic[_T]):
    # All that it depends on but sizes.
    key: object
    captured: _T
    source: str
    conditions: Conditions
    # The sizes that have been seen to change, and those of them that no trace can leave open.
    varying: frozenset[Dim]
    rigid: frozenset[Dim]


@dataclass(frozen=True, eq=False)
class Plan(Generic[_T]):
    trace: Trace[_T]
    # The option that gives the open sizes their values.
    sizes: str
    program: Program


def shapes_of(tensors: Sequence[Tensor]) -> tuple[Shape, ...]:
    return tuple(tensor.shape for tensor in tensors)


class Plans(Generic[_T]):
    def __init__(self, options: str, on_drop: Callable[[Program], None] = lambda _: None) -> None:
        self._options, self._on_drop = options, on_drop
        # The most recently used trace comes first, and the most recently used plan last.
        self.traces: list[Trace[_T]] = []
        self.plans: OrderedDict[tuple[Trace[_T], tuple[Shape, ...]], Plan[_T]] = OrderedDict()

    def set_options(self, options: str) -> None:
        """Keeps the traces, and drops the programs if they were compiled otherwise."""
        if options != self._options:
            self._options = options
            while self.plans:
                self._on_drop(self.plans.popitem()[1].program)

    def _family(self, key: object) -> list[Trace[_T]]:
        return [trace for trace in self.traces if trace.key == key]

    def find(self, key: object, shapes: tuple[Shape, ...]) -> Trace[_T] | None:
        family = self._family(key)
        planned = (trace for trace in family if (trace, shapes) in self.plans)
        return next(planned, None) or next((trace for trace in family if trace.conditions.admit(shapes)), None)

    def has_plan(self, shapes: tuple[Shape, ...]) -> bool:
        return any((trace, shapes) in self.plans for trace in self.traces)

    def _new_trace(
        self, key: object, tensors: Sequence[Tensor], capture: Capture[_T], open_dims: Collection[Dim]
    ) -> Trace[_T]:
        shapes, family = shapes_of(tensors), self._family(key)
        changed = (trace.varying | trace.conditions.differences(shapes) for trace in family)
        marked = ((position, dim) for position, tensor in enumerate(tensors) for dim in marked_dynamic(tensor))
        varying = frozenset(open_dims).union(marked, *changed)
        rigid = frozenset[Dim]().union(*(trace.rigid for trace in family))

        def attempt(dims: frozenset[Dim]) -> Trace[_T]:
            symbols = Symbols(shapes, dims)
            captured, source = capture(symbols)
            conditions = symbols.conditions()
            return Trace(key, captured, source, conditions, varying, (varying - dims) | conditions.bound)

        # Code that needs a plain number fails in many ways. If the fault lies elsewhere, it shows again below.
        if varying - rigid:
            with contextlib.suppress(Exception):
                return attempt(varying - rigid)
        return attempt(frozenset())

    def _drop_least_used(self) -> None:
        stale = []
        if len(self.traces) > MAX_TRACES:
            oldest = self.traces.pop()
            stale = [key for key in self.plans if key[0] is oldest]
            warnings.warn_explicit(
                f"ampc has traced this more than {MAX_TRACES} times, and now drops the least used trace. Each path "
                "through the code takes one, and so does each size that Python loops over: pad such sizes to a few "
                "values",
                UserWarning,
                *user_line(),
            )
        elif len(self.plans) > MAX_PLANS:
            stale = [next(iter(self.plans))]
        for key in stale:
            self._on_drop(self.plans.pop(key).program)

    def plan_of(self, trace: Trace[_T], shapes: tuple[Shape, ...]) -> Plan[_T]:
        if (trace, shapes) not in self.plans:
            sizes = trace.conditions.option(shapes)
            self.plans[trace, shapes] = Plan(trace, sizes, Program(trace.source, self._options, sizes))
        return self.plans[trace, shapes]

    def plan_for(
        self, key: object, tensors: Sequence[Tensor], capture: Capture[_T], open_dims: Collection[Dim] = ()
    ) -> Plan[_T]:
        """A new trace leaves `open_dims` open, beside the sizes that have changed under this key."""
        shapes = shapes_of(tensors)
        known = self.find(key, shapes)
        trace = known or self._new_trace(key, tensors, capture, open_dims)
        plan = self.plan_of(trace, shapes)
        if known:
            self.traces.remove(known)
        self.traces.insert(0, trace)
        self.plans.move_to_end((trace, shapes))
        self._drop_least_used()
        return plan
