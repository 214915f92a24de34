"""NumPy's numbers, which Dynamo passes as tensors of no dimensions even where an op takes a size."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ampc._dynamo import nodes
from ampc._torch_private.dynamo import is_numpy_call


def number(scalar: Tensor) -> Any:
    return scalar.item()


def _is_host_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and not value.dim() and not value.requires_grad


def find_host_scalars(graph: Graph, inputs: Sequence[Any]) -> None:
    """Notes this call's value on each scalar input, and on what NumPy computes from those and from sizes."""
    for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        if _is_host_scalar(value):
            node.meta["scalar"] = value.clone()
    for node in graph.nodes:
        if is_numpy_call(node.target):
            values = {x: x.meta.get("scalar", nodes.hint(nodes.example(x))) for x in node.all_input_nodes}
            if all(_is_host_scalar(x) or isinstance(x, int | float) for x in values.values()):
                args, kwargs = nodes.arguments(node, values.__getitem__)
                if _is_host_scalar(result := node.target(*args, **kwargs)):
                    node.meta["scalar"] = result


def is_host_scalar(node: Node) -> bool:
    return "scalar" in node.meta


def read_before(scalar: Node, user: Node) -> Node:
    """A new node for the scalar as a Python number."""
    with user.graph.inserting_before(user):
        read = user.graph.call_function(number, (scalar,))
    read.meta = {"mode": user.meta["mode"], "example_value": number(scalar.meta["scalar"])}
    return read


def size_symbols(graph: Graph) -> dict[Any, Node]:
    """Adds a node that reads each scalar input for which Dynamo has a symbol, and returns those nodes by symbol.

    Such a symbol may appear in the sizes of other tensors.
    """
    start = next(node for node in graph.nodes if node.op != "placeholder")
    symbols = {
        nodes.symbol_of(getattr(nodes.example(node), "item_memo", None)): node
        for node in filter(is_host_scalar, graph.find_nodes(op="placeholder"))
    }
    return {symbol: read_before(node, start) for symbol, node in symbols.items() if symbol is not None}
