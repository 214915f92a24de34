"""Rewrites a copy of Dynamo's graph so that its nodes depend on one another only through their operands."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from ampc import _torch_private
from ampc._dynamo import nodes
from ampc._dynamo.options import SIXTEEN_BITS, Options

DEVICE_TYPES = ("cpu", "cuda")
_SWITCHES = _torch_private.MODE_SWITCHES | {torch.set_autocast_enabled, torch.set_autocast_dtype}
_ARITHMETIC = {
    f"{prefix}{name}{suffix}"
    for name in ("add", "sub", "mul", "div", "truediv")
    for prefix, suffix in (("", ""), ("i", ""), ("", "_"))
}


@dataclass(frozen=True)
class Mode:
    """What surrounds a node."""

    grad: bool
    # The type of a matrix op's operands.
    dtype: torch.dtype


def mode(node: Node) -> Mode:
    found: Mode = node.meta["mode"]
    return found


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

    def set(self) -> None:
        _torch_private.set_grad_enabled(self.grad)
        for kind, (enabled, dtype) in zip(DEVICE_TYPES, self.autocast, strict=True):
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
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
class Normalized:
    graph: Graph
    device: torch.device
    # Whether ampc chooses the types, so that every float outside its kernels is f32.
    mixed: bool
    # How the graph leaves the switches, if not as it found them.
    final_switches: Switches | None


def _copy(module: GraphModule) -> Graph:
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta["owner"] = module
    return graph


def _main_device(graph: Graph) -> torch.device:
    devices = (tensor.device for node in graph.nodes for tensor in nodes.tensors(node))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _record_modes(graph: Graph, options: Options, device_type: str) -> bool:
    """Throws the graph's switches, in order, and removes them. Says whether autocast was ever on."""
    contexts: dict[Node, Any] = {}
    autocasts = False
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _SWITCHES:
            args, kwargs = nodes.arguments(node, contexts.__getitem__)
            contexts[node] = node.target(*args, **kwargs)
        node.meta["mode"] = Mode(torch.is_grad_enabled(), options.current_dtype(device_type))
        node.meta["switches"] = Switches.current()
        autocasts = autocasts or torch.is_autocast_enabled(device_type)
    for node in reversed(contexts):
        graph.erase_node(node)
    return autocasts


def _widen_types(graph: Graph) -> None:
    """Dynamo traced under autocast, and so wrote 16-bit types where the model has `other.dtype`."""

    def widen(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in SIXTEEN_BITS else value

    for node in graph.nodes:
        if node.op == "call_method" and node.target in ("half", "bfloat16"):
            node.target = "float"
        elif node.target is _torch_private.enter_autocast:
            node.update_arg(2, False)
        elif node.op == "call_method" and node.target == "view":
            if any(isinstance(value, torch.dtype) for value in (*node.args, *node.kwargs.values())):
                # The bits that the model reads are those of the type that it expects.
                source = node.all_input_nodes[0]
                with graph.inserting_before(node):
                    cast = graph.call_function(_as_type, (source, nodes.example(source).dtype))
                cast.meta, node.meta["exact_types"] = source.meta | {"exact_types": True}, True
                node.update_arg(0, cast)
        else:
            node.args, node.kwargs = map_aggregate(node.args, widen), map_aggregate(node.kwargs, widen)


def _as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def widened(module: GraphModule) -> GraphModule:
    """A body that PyTorch will run, such as the forward of a custom autograd function, in f32."""
    graph = _copy(module)
    _widen_types(graph)
    result = GraphModule(module, graph)
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, widened(child))
    return result


def _evaluate(expression: Any, symbols: tuple[Any, ...], *values: Any) -> Any:
    return _torch_private.evaluate_size(expression, dict(zip(symbols, values, strict=True)))


def symbol_of(number: Any) -> Any:
    """The symbol that the number is, if it is just that."""
    return number.node.expr if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol else None


def _detach_sizes(graph: Graph) -> None:
    """Computes sizes from the graph's integer inputs, so that no tensor leaves a piece only to be measured."""
    inputs = {symbol_of(nodes.example(node)): node for node in graph.find_nodes(op="placeholder")}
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
        is_idle = measures or node.target in (_torch_private.log_api_usage, operator.getitem)
        if is_idle and not node.users and node.op != "placeholder":
            graph.erase_node(node)


def _pass_numbers_as_tensors(graph: Graph) -> None:
    """A factor that changes from call to call, such as an annealed weight, must not be compiled into a piece."""
    sizes = {symbol_of(size) for node in graph.nodes for tensor in nodes.tensors(node) for size in tensor.shape}
    for node in graph.nodes:
        result = nodes.example(node)
        if nodes.name(node) not in _ARITHMETIC or not isinstance(result, Tensor) or not nodes.is_plain(result):
            continue
        for position, operand in enumerate(node.args[:2]):
            number = nodes.example(operand) if isinstance(operand, Node) else None
            varies = isinstance(number, nodes.SYMBOLIC) and not number.node.expr.free_symbols <= sizes
            if varies and result.dtype in (torch.float32, *SIXTEEN_BITS):
                options: dict[str, Any] = {"dtype": torch.float32, "device": result.device}
                with graph.inserting_before(node):
                    scalar = graph.call_function(torch.full, ((), operand), options)
                with _torch_private.FakeTensorMode():
                    scalar.meta = node.meta | {"example_value": torch.full((), 0.0, **options), "exact_types": True}
                node.update_arg(position, scalar)


def normalize(module: GraphModule, options: Options, mixed: bool = False) -> Normalized:
    """The switches must be as they are when the graph is called."""
    graph = _copy(module)
    device = _main_device(graph)
    initial = Switches.current()
    with initial.applied():
        mixed = _record_modes(graph, options, device.type) or mixed or options.overrides
        final = Switches.current()
    if mixed:
        _widen_types(graph)
    _detach_sizes(graph)
    _remove_unused(graph)
    _pass_numbers_as_tensors(graph)
    return Normalized(graph, device, mixed, None if final == initial else final)
