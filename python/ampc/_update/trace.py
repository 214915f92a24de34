"""Traces an optimizer's `step` as a rule."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture.ir import text
from ampc._capture.ir.value import leaf, splat
from ampc._errors import Error
from ampc._model import optim
from ampc._model.overlap import overlapping_pairs
from ampc._torch_private.distributed import local_of
from ampc._update import groups, paths
from ampc._update.faults import Faults
from ampc._update.graph import RuleGraph
from ampc._update.layout import Layout, layout_of, moments_in
from ampc._update.refusal import Untraceable, refusal_for
from ampc._update.rule import Rule, started_flag
from ampc._update.run import Run, WritesToGroupsError
from ampc._update.scalars import Scalars
from ampc._update.stand_ins import gradient_op
from ampc._update.subject import Subject
from ampc._update.surroundings import Surroundings
from ampc._update.tracer import RuleInference


def _require_compilable(layouts: Mapping[str, Layout]) -> None:
    for key in (key for layout in layouts.values() for key, entry in layout.items() if entry is None):
        raise Untraceable(f"keeps {key!r} in its state, which is no number or tensor of a kind that ampc supports")


class _Trace:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._graph = subject, RuleGraph()
        host = groups.HostNumbers(subject.optimizer.param_groups)
        self._scalars = Scalars(self._graph, host, optim.group_name(subject.first_group))
        self._faults = Faults(self._graph)
        self._surroundings = Surroundings(subject.optimizer)
        self._inference = RuleInference()
        self._before = {name: layout_of(subject.state_of(name)) for name in subject.holders}
        # The first run finds these.
        self._after: dict[str, Layout] = {}
        self._lazy: dict[str, Layout] = {}
        self._started = ""

    def _require_plain_state(self) -> None:
        subject = self._subject
        if not {*map(id, subject.optimizer.state)} <= {*map(id, subject.parameters.values())}:
            raise Untraceable("keeps state that belongs to no parameter")
        _require_compilable(self._before)
        holders = (*subject.trained, *subject.written_keys)
        held = {f"{name}:{key}": x for name in holders for key, x in subject.state_of(name).items()}
        tensors = {name: local_of(x) for name, x in held.items() if isinstance(x, Tensor)}
        for names in overlapping_pairs(tensors | {name: subject.parameters[name] for name in subject.trained}):
            raise Untraceable(f"has {' and '.join(sorted(names))} in the same memory")

    def _note_layouts(self, run: Run) -> None:
        self._after = {name: run.layout(name) for name in self._before}
        _require_compilable(self._after)
        self._lazy = {name: layout for name, layout in self._before.items() if layout != self._after[name]}
        for name, layout in self._lazy.items():
            for key in (key for key, moment in moments_in(layout) if self._after[name].get(key) != moment):
                raise Untraceable(f"changes the type or the shape of {key!r} in its state")
        if self._lazy:
            flag = leaf(self._graph, f"amp.load {text.symbol(started_flag(self._lazy))}", (), torch.int64)
            self._started = flag.ne(0).name

    def _run(self, sides: Mapping[str, bool]) -> tuple[paths.Path, dict[str, paths.Results]]:
        has_started = sides.get(self._started, False)
        layouts = self._after if has_started else self._before
        run = Run(self._subject, layouts, self._scalars, self._faults, self._surroundings, self._inference)
        decisions = run.step(sides)
        if not self._after:
            self._note_layouts(run)
        for name, layout in self._after.items():
            if self._subject.is_idle(name) and not run.is_untouched(name, self._before[name]):
                raise Untraceable(f"changes {name} or its state, though it has no gradient")
            if run.layout(name) != layout:
                raise Untraceable("changes which entries its state has, or their types, after the first update")
        results = {name: run.results(name, x) for name, x in self._after.items() if not self._subject.is_idle(name)}
        results = {name: (*values, run.fault(name)) for name, values in results.items()}
        return (*[(self._started, has_started)] * bool(self._lazy), *decisions.items()), results

    def _function(
        self, symbol: str, stores: Mapping[str, tuple[str, str]], asserts: Mapping[str, str]
    ) -> Iterator[str]:
        subject, graph = self._subject, self._graph
        cone = graph.cone([*(value for value, _ in stores.values()), *asserts])
        for idle in sorted({graph.owner_of(op) or "" for op in cone} & subject.parameters.keys() - subject.trained):
            raise Untraceable(f"reads {idle} or its state, though it has no gradient")
        trained = ((name, tensor) for name, tensor in subject.parameters.items() if name in subject.trained)
        arguments = {graph.intern(gradient_op(name, x), owner=name): (name, x) for name, x in trained}
        declared = (
            f"{argument}: {text.tensor_type(tuple(x.shape), torch.float32)} {{amp.gradient_of = {text.symbol(name)}}}"
            for argument, (name, x) in arguments.items()
        )
        yield f"func.func private {symbol}({', '.join(declared)}) {{"
        yield from (f"  {graph.line(op)}" for op in cone if op not in arguments)
        yield from (f"  {line}" for line in asserts.values())
        yield from (f"  amp.store {text.symbol(state)}, {value} : {kind}" for state, (value, kind) in stores.items())
        yield from ("  return", "}")

    def _lines(self, results: Mapping[str, paths.Results]) -> Iterator[str]:
        stores: dict[str, tuple[str, str]] = {}
        for name, (*values, _) in results.items():
            moments = [moment.name(name, key) for key, moment in moments_in(self._after[name])]
            stores.update(zip([name] * (name in self._subject.parameters) + moments, values, strict=True))
        if self._lazy:
            one = splat(self._graph, 1, (), torch.int64)
            stores[started_flag(self._lazy)] = one.name, one.type
        name = optim.group_name(self._subject.first_group)
        function = text.symbol(f"{name}:rule")
        yield f"amp.optimizer {text.symbol(name)} custom rule {function}"
        yield from (
            f"amp.state moment {text.symbol(x)} : {kind}" for x, (_, kind) in stores.items() if x not in results
        )
        faults = (fault for *_, (fault, _) in results.values())
        yield from self._function(function, stores, dict(self._faults.assertions(faults)))

    def rule(self) -> Rule:
        self._require_plain_state()
        body = list(self._lines(paths.explore(self._graph, self._run)))
        forms = self._subject.forms()
        # A run may have lowered a number that no result needs.
        loaded = {line.split()[3] for line in body if " = amp.load " in line}
        inputs = {name: piece for name, piece in self._scalars.inputs.items() if text.symbol(name) in loaded}
        return Rule(self._subject, body, self._after, self._lazy, forms, self._surroundings, self._scalars.host, inputs)


def trace(subject: Subject) -> Rule | Error:
    """It changes nothing."""
    try:
        with _torch_private.dynamo.tracing_lock(), _torch_private.autograd.without_modes():
            while True:
                try:
                    return _Trace(subject).rule()
                except WritesToGroupsError as found:
                    subject = found.subject
    except (Untraceable, Exception) as error:
        refusal = refusal_for(error)
    file, line = refusal.place
    return Error(f"{file}:{line}: the step of {type(subject.optimizer).__name__} {refusal}")
