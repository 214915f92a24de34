"""What a trace runs for autograd's own calls: new leaves, gradients within the loss, and custom gradients."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from ampc._capture.ir.graph import CustomGradient, Graph, Op, defining_name, needed_ops
from ampc._capture.ir.value import Value, emit_several
from ampc._capture.tracer import RUNNING, Tracer
from ampc._errors import Error, UnsupportedError

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _on_the_graph(function: Callable[Concatenate[Tracer, _P], _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def call(*args: _P.args, **options: _P.kwargs) -> _R:
        tracer = RUNNING.get()
        with tracer.building_directly():
            return function(tracer, *args, **options)

    return call


def _several(body: str, operands: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    results = emit_several(body, operands, [value.shape for value in like])
    return [dataclasses.replace(x, name=defining_name(x.name)) if len(like) == 1 else x for x in results]


def leaf_value(value: Value) -> Value:
    """The same elements, as a new source of gradients."""
    return Value(value.graph, value.apply("amp.detach").name, value.shape, value.dtype, differentiable=True)


@_on_the_graph
def _replace_value(tracer: Tracer, tensor: Tensor, change: Callable[[Value], Value]) -> None:
    tracer.alias(tensor).replace_value(tracer.graph, change)


def new_leaf(tensor: Tensor) -> Tensor:
    leaf = tensor.detach()
    _replace_value(leaf, leaf_value)
    return leaf


def distinguish(tensor: Tensor) -> None:
    """Gives it a value of its own. A clone shares its source's, though their gradients differ."""
    _replace_value(tensor, lambda value: value * 1.0)


def _ops_between(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Iterator[Op]:
    active = {defining_name(x.name) for x in inputs}
    for op in needed_ops(graph.ops, [x.name for x in outputs])[0]:
        if (
            op.result
            and not op.body.startswith("amp.detach")
            and not active.isdisjoint(map(defining_name, op.operands))
        ):
            active.add(op.result)
            yield op


def _require_derivatives(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    if not all(x.differentiable for x in inputs):
        raise UnsupportedError("torch.autograd.grad is asked for the gradient of a parameter that is not trained")
    for op in _ops_between(graph, inputs, outputs):
        name = "a custom autograd function" if op.result in graph.custom_gradients else None
        if name := name or (graph.first_order.get(op.result) if graph.site.tracks_gradients else None):
            raise Error(f"{op.site.file}:{op.site.line}: ampc has no second derivative of {name}")


@_on_the_graph
def gradients(
    tracer: Tracer, outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    ends, given, starts = ([tracer.read(x) for x in tensors] for tensors in (outputs, seeds, inputs))
    _require_derivatives(tracer.graph, starts, ends)
    operands, names = [*ends, *given, *starts], [", ".join(x.name for x in part) for part in (ends, given, starts)]
    types = f"({', '.join(x.type for x in operands)}) -> ({{type}})"
    results = _several(f"amp.gradient ({names[0]}) with ({names[1]}) to ({names[2]}) : {types}", operands, starts)
    results = results if tracer.graph.site.tracks_gradients else [x.detach() for x in results]
    return tuple(map(tracer.new_input, inputs, results))


@_on_the_graph
def attach(
    tracer: Tracer, label: str, inputs: Sequence[Any], outputs: Sequence[Any], tracked: Sequence[bool], _: object
) -> tuple[Tensor, ...]:
    """The tracked outputs again. Their gradient is what lies between `incoming` and `outgoing` with the same label."""
    graph, tensors = tracer.graph, [x for x, is_tracked in zip(outputs, tracked, strict=True) if is_tracked]
    given = [tracer.read(x) if x is not None and x.numel() else None for x in inputs]
    sources = [x if x is not None and x.differentiable else None for x in given]
    values = [tracer.read(x).detach() for x in tensors]
    results = _several("amp.call", [*values, *filter(None, sources)], values)
    custom = CustomGradient([x.name if x else None for x in sources], [x.name for x in values])
    graph.custom_gradients[defining_name(results[0].name)] = tracer.labels[label] = custom
    return tuple(tracer.new_input(x, value, x.stride()) for x, value in zip(tensors, results, strict=True))


@_on_the_graph
def incoming(tracer: Tracer, label: str, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    values = [
        Value(tracer.graph, f"%gradient{label}_{i}", tuple(x.shape), torch.float32) for i, x in enumerate(results)
    ]
    tracer.labels[label].incoming = [value.name for value in values]
    return tuple(map(tracer.new_input, results, values))


@_on_the_graph
def outgoing(tracer: Tracer, label: str, found: Sequence[Tensor | None]) -> None:
    custom = tracer.labels[label]
    pairs = zip(custom.inputs, found, strict=True)
    custom.outgoing = [(name, tracer.read(x).to(torch.float32).name) for name, x in pairs if name and x is not None]
