"""Ops that make a tensor from numbers. They are traced only if one of those varies; else the result is a constant."""

from collections.abc import Callable

import torch

from ampc._capture.ir.graph import Graph
from ampc._capture.ir.text import Shape
from ampc._capture.ir.value import Value, iota, leaf, splat, working_dtype


def _range(graph: Graph, shape: Shape, dtype: torch.dtype, *bounds: float) -> Value:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return iota(graph, shape, 0) * step + start


def _filled(graph: Graph, shape: Shape, dtype: torch.dtype, number: float) -> Value:
    return splat(graph, number, shape, working_dtype(dtype))


def _random(graph: Graph, shape: Shape, *_: object) -> Value:
    return leaf(graph, f"amp.random stream {graph.new_stream()}", shape, torch.float32)


# Each takes the graph, the result's shape and type, and the op's positional arguments.
CREATORS: dict[str, Callable[..., Value]] = {
    "arange": _range,
    "rand": _random,
    "scalar_tensor": _filled,
    "full": lambda graph, shape, dtype, _, number: _filled(graph, shape, dtype, number),
    "ones": lambda graph, shape, dtype, _: _filled(graph, shape, dtype, 1),
    "eye": lambda graph, shape, *_: iota(graph, shape, 0).eq(iota(graph, shape, 1)),
    **dict.fromkeys(
        ("zeros", "empty", "empty_strided", "empty_permuted"),
        lambda graph, shape, dtype, *_: _filled(graph, shape, dtype, 0),
    ),
}
