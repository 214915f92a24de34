"""Rewrites a copy of Dynamo's graph so that its nodes depend on one another only through their operands."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ampc import _torch_private
from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._dynamo import nodes, scalars
from ampc._dynamo.nodes import symbol_of
from ampc._dynamo.options import Options

DEVICE_TYPES = ("cpu", "cuda")
_SWITCHES = _torch_private.dynamo.MODE_SWITCHES | {torch.set_autocast_enabled, torch.set_autocast_dtype}
_ARITHMETIC = {
    f"{prefix}{name}{suffix}"
    for name in ("add", "sub", "mul", "div", "truediv")
    for prefix, suffix in (("", ""), ("i", ""), ("", "_"))
}


@dataclass(frozen=True)
class Switches:
    """The state of PyTorch's switches for gradients and autocast."""

    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]
    nesting: int

    @classmethod
    def current(cls) -> "Switches":
        autocast = tuple((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in DEVICE_TYPES)
        torch.autocast_increment_nesting()
        return cls(torch.is_grad_enabled(), autocast, torch.autocast_decrement_nesting())

    def without_autocast(self) -> "Switches":
        return Switches(self.grad, tuple((False, dtype) for _, dtype in self.autocast), self.nesting)

    def set_flags(self) -> None:
        _torch_private.autograd.set_grad_enabled(self.grad)
        for kind, (enabled, dtype) in zip(DEVICE_TYPES, self.autocast, strict=True):
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)

    def set(self) -> None:
        self.set_flags()
        while torch.autocast_increment_nesting() <= self.nesting:
            pass
        while torch.autocast_decrement_nesting() > self.nesting:
            pass

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Switches.current()
        self.set()
        try:
            yield
        finally:
            before.set()


@dataclass(frozen=True)
class Mode:
    """The grad mode and the autocast state in which a node runs."""

    switches: Switches
    # The type that autocast or the options give a matrix op's operands.
    dtype: torch.dtype

    @property
    def grad(self) -> bool:
        return self.switches.grad


def mode(node: Node) -> Mode:
    found: Mode = node.meta["mode"]
    return found


@dataclass(frozen=True)
class Normalized:
    graph: Graph
    device: torch.device
    # The switches after the graph has run, or None if it leaves them unchanged.
    final_switches: Switches | None


def data(x: Tensor) -> Tensor:
    return x.data


def _copy(module: GraphModule) -> Graph:
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta["owner"] = module
        if node.target is _torch_private.dynamo.get_data:
            node.target = data
    return graph


def _main_device(graph: Graph) -> torch.device:
    devices = (tensor.device for node in graph.nodes for tensor in nodes.tensors(node))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _record_modes(graph: Graph, options: Options, device_type: str) -> None:
    """Notes each node's mode, by running the nodes that set grad mode or autocast. Then removes those nodes."""
    contexts: dict[Node, Any] = {}
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _SWITCHES:
            args, kwargs = nodes.arguments(node, contexts.__getitem__)
            contexts[node] = node.target(*args, **kwargs)
        node.meta["mode"] = Mode(Switches.current(), options.current_dtype(device_type))
    for node in reversed(contexts):
        graph.erase_node(node)


def _evaluate(expression: Any, symbols: tuple[Any, ...], *values: Any) -> Any:
    return _torch_private.dynamo.evaluate_size(expression, dict(zip(symbols, values, strict=True)))


def _detach_sizes(graph: Graph) -> None:
    """Computes sizes from the graph's integer inputs, so that no tensor leaves a piece only to be measured."""
    inputs = {symbol_of(nodes.example(node)): node for node in graph.find_nodes(op="placeholder")}
    inputs |= scalars.size_symbols(graph)
    for node in graph.nodes:
        number = nodes.example(node)
        if not nodes.is_number(node) or all(map(nodes.is_number, node.all_input_nodes)):
            continue
        if isinstance(number, torch.SymInt) and number.node.expr.free_symbols <= inputs.keys():
            symbols = tuple(sorted(number.node.expr.free_symbols, key=str))
            node.op, node.target = "call_function", functools.partial(_evaluate, number.node.expr, symbols)
            node.args, node.kwargs = tuple(inputs[symbol] for symbol in symbols), {}


def _remove_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        measures = isinstance(nodes.example(node), torch.Size) or (
            nodes.is_number(node) and all(map(nodes.is_number, node.all_input_nodes))
        )
        is_idle = measures or node.target in (_torch_private.dynamo.log_api_usage, operator.getitem, scalars.number)
        if is_idle and not node.users and node.op != "placeholder":
            graph.erase_node(node)


def _pass_numbers_as_tensors(graph: Graph) -> None:
    """Turns numbers that change from call to call, such as an annealed weight, into scalar tensors.

    Otherwise each value would be compiled into a piece as a constant.
    """
    sizes = {symbol_of(size) for node in graph.nodes for tensor in nodes.tensors(node) for size in tensor.shape}
    for node in graph.nodes:
        result = nodes.example(node)
        if nodes.name(node) not in _ARITHMETIC or not isinstance(result, Tensor) or not nodes.is_plain(result):
            continue
        for position, operand in enumerate(node.args[:2]):
            number = nodes.example(operand) if isinstance(operand, Node) else None
            varies = isinstance(number, nodes.SYMBOLIC) and not number.node.expr.free_symbols <= sizes
            # A 16-bit scalar result is left out: next to another scalar, the f32 tensor would promote its type.
            if varies and (result.dtype == torch.float32 or (result.dtype in SIXTEEN_BITS and result.dim())):
                options: dict[str, Any] = {"dtype": torch.float32, "device": result.device}
                with graph.inserting_before(node):
                    scalar = graph.call_function(torch.full, ((), operand), options)
                with _torch_private.tensors.FakeTensorMode():
                    scalar.meta = node.meta | {"example_value": torch.full((), 0.0, **options), "stays_eager": True}
                node.update_arg(position, scalar)


def normalize(module: GraphModule, options: Options, inputs: Sequence[Any]) -> Normalized:
    """Call this with the grad mode, autocast state and inputs of a real call of the graph."""
    graph = _copy(module)
    device = _main_device(graph)
    initial = Switches.current()
    with initial.applied():
        _record_modes(graph, options, device.type)
        final = Switches.current()
    scalars.find_host_scalars(graph, inputs)
    _detach_sizes(graph)
    _remove_unused(graph)
    _pass_numbers_as_tensors(graph)
    return Normalized(graph, device, None if final == initial else final)
