"""One run of an optimizer's `step` on stand-ins, and what it has changed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ampc._capture.calls import Calls, autocast_flag
from ampc._capture.ir.value import Value
from ampc._capture.sites import Sites
from ampc._lazy.assertions import may_be_caught
from ampc._update.calls import RuleCalls
from ampc._update.faults import Cause, Faults
from ampc._update.functions import ARITHMETIC_ERRORS
from ampc._update.layout import Layout, layout_of, moments_in
from ampc._update.paths import MOST_RUNS, Results
from ampc._update.refusal import Untraceable
from ampc._update.scalars import Scalars
from ampc._update.stand_ins import StandIns
from ampc._update.subject import Subject
from ampc._update.surroundings import Surroundings, is_constant
from ampc._update.tracer import RuleInference, RuleTracer


class WritesToGroupsError(Exception):
    """The trace must start again, for `subject`, whose groups hold state."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject


def _identities(value: Any) -> Any:
    return [*map(_identities, value)] if type(value) is list else id(value)


class _Snapshot:
    """Tells which keys of a dict have been written."""

    def __init__(self, table: dict[str, Any]) -> None:
        # The copy keeps the identities from being used again.
        self._table, self._copy, self._marks = table, dict(table), {key: _identities(x) for key, x in table.items()}

    def changed(self) -> list[str]:
        marks = {key: _identities(value) for key, value in self._table.items()}
        return [key for key in self._marks | marks if self._marks.get(key) != marks.get(key)]


class Run:
    def __init__(
        self,
        subject: Subject,
        layouts: Mapping[str, Layout],
        scalars: Scalars,
        faults: Faults,
        surroundings: Surroundings,
        inference: RuleInference,
    ) -> None:
        self._subject, self._scalars, self._surroundings = subject, scalars, surroundings
        self._faults = faults
        # By holder, the conditions under which the step would raise, each with its cause's number.
        self._errors: dict[str, list[tuple[Value, int]]] = {name: [] for name in layouts if not subject.is_idle(name)}
        # The holder on whose values the step has last branched.
        self._deciding = next(iter(self._errors), "")
        scalars.graph.streams.clear()
        sites = Sites(nn.Module(), {}, subject.device.type, self.step.__code__)
        self._tracer = RuleTracer(scalars.graph, sites, inference)
        self._stand_ins = StandIns(subject, layouts, self._tracer, scalars, surroundings)

    def _holder_of(self, condition: Value) -> str:
        """A condition that is no one holder's goes with the latest branch, since it may lie on one side of that."""
        owner = self._scalars.graph.owner_of(condition.name)
        return owner if owner is not None and owner in self._errors else self._deciding

    def _fail_if(self, condition: Value, cause: Cause) -> None:
        self._errors.setdefault(self._holder_of(condition), []).append((condition, self._faults.number(cause)))

    def step(self, sides: Mapping[str, bool]) -> dict[str, bool]:
        """Takes those sides of its branches, and otherwise the false one. Returns the sides that it took."""
        stand_ins, real, device = self._stand_ins, self._subject.optimizer, self._subject.device.type
        decisions: dict[str, bool] = {}

        def decide(condition: Value) -> bool:
            if len(decisions) > MOST_RUNS * len(stand_ins.parameters):
                raise Untraceable("loops for as long as a value that changes says")
            self._deciding = self._holder_of(condition)
            return decisions.setdefault(condition.name, sides.get(condition.name, False))

        self._scalars.decide, self._scalars.fail_if, self._scalars.as_tensor = (
            decide,
            self._fail_if,
            stand_ins.as_tensor,
        )
        self._scalars.handles_errors = lambda: may_be_caught(self.step.__code__, ARITHMETIC_ERRORS)
        optimizer = object.__new__(type(real))
        vars(optimizer).update(vars(real), state=stand_ins.states, param_groups=[*stand_ins.groups.values()])
        vars(optimizer).pop("step", None)
        owners = {"its attribute": optimizer, **{f"{name}'s attribute": x for name, x in stand_ins.parameters.items()}}
        attributes = {what: _Snapshot(vars(owner)) for what, owner in owners.items()}
        groups = {name: _Snapshot(group) for name, group in stand_ins.groups.items()}
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            autocast_flag(device, False),
            self._tracer,
            Calls(self._tracer, device),
            RuleCalls(self._tracer, self._scalars),
            self._surroundings.watching(),
        ):
            optimizer.step()
        for what, snapshot in attributes.items():
            if changed := snapshot.changed():
                raise Untraceable(f"sets {what} {changed[0]}")
        self._check_groups([(name, key) for name, snapshot in groups.items() for key in snapshot.changed()])
        self._require_separate_memory()
        return decisions

    def _check_groups(self, written: list[tuple[str, str]]) -> None:
        tensors = self._stand_ins.setting_tensors
        written += [(name, key) for tensor, first, name, key in tensors if self._tracer.read(tensor) is not first]
        for name, key in written:
            value = self._stand_ins.groups[name].get(key, [])
            if key == "lr" or not (isinstance(value, Tensor) or is_constant(value)):
                raise Untraceable(f"writes {key!r} in its groups")
        if (subject := self._subject.writing(written)).written_keys != self._subject.written_keys:
            raise WritesToGroupsError(subject)

    def _require_separate_memory(self) -> None:
        states, parameters = self._stand_ins.states, self._stand_ins.parameters.values()
        if not {*map(id, states)} <= {*map(id, parameters)}:
            raise Untraceable("keeps state that belongs to no parameter")
        held = [x for holder in self._subject.holders for x in self._state(holder).values() if isinstance(x, Tensor)]
        blocks = [id(self._tracer.alias(x).block) for x in (*parameters, *held)]
        if len(set(blocks)) < len(blocks):
            raise Untraceable("keeps tensors in its state that share memory, with each other or with a parameter")

    def _state(self, holder: str) -> dict[str, Any]:
        if keys := self._subject.written_keys.get(holder):
            return {key: value for key, value in self._stand_ins.groups[holder].items() if key in keys}
        state: dict[str, Any] = self._stand_ins.states.get(self._stand_ins.parameters[holder], {})
        return state

    def layout(self, holder: str) -> Layout:
        """After the step."""
        return layout_of(self._state(holder))

    def results(self, holder: str, layout: Layout) -> Results:
        """A parameter's new value, and then those of the holder's moments."""
        stand_ins, state = self._stand_ins, self._state(holder)
        weight = [self._tracer.read(stand_ins.parameters[holder])] if holder in stand_ins.parameters else []
        weight = [stand_ins.stored_weight(holder, value) for value in weight]
        moments = (stand_ins.stored(state[key], moment) for key, moment in moments_in(layout))
        return tuple((value.name, value.type) for value in (*weight, *moments))

    def fault(self, holder: str) -> tuple[str, str]:
        """Its name and type. It covers the results that have been taken."""
        value = self._faults.first(self._errors[holder])
        return value.name, value.type

    def is_untouched(self, name: str, layout: Layout) -> bool:
        """Whether the step has left a parameter and its state alone."""
        if self.layout(name) != layout:
            return False
        stand_ins = self._stand_ins
        first = (stand_ins.stored(stand_ins.entry(name, key, moment), moment) for key, moment in moments_in(layout))
        weight = stand_ins.stored_weight(name, stand_ins.weight(name))
        return self.results(name, layout) == tuple((x.name, x.type) for x in (weight, *first))
