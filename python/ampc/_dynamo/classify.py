"""Decides for each node whether ampc or PyTorch runs it, and finds the memory that it reads and writes."""

import enum
import operator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from ampc._dynamo import nodes, report
from ampc._dynamo.normalize import Normalized
from ampc._dynamo.options import SIXTEEN_BITS
from ampc._dynamo.probe import Prober
from ampc._torch_private import CUSTOM_FUNCTION_CALL, tree_leaves, version_of

# These watch the gradient of their first operand, so autograd must see every use of it.
_OBSERVERS = {"register_hook", "retain_grad"}


class Kind(enum.Enum):
    COMPILED = enum.auto()
    EAGER = enum.auto()
    # A view or a size. Whoever needs it works it out again, so only whole tensors pass between pieces, and whatever
    # shares memory in PyTorch shares it here.
    DERIVED = enum.auto()
    # An eager node whose effect is unknown. Nothing moves across it.
    FENCE = enum.auto()


@dataclass
class Role:
    kind: Kind
    writes: set[object] = field(default_factory=set)
    multiplies_matrices: bool = False
    is_observed: bool = False


def _changes_metadata(node: Node) -> bool:
    name = nodes.name(node)
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.endswith("__") else None
    tags = [tag for overload in packet.overloads() for tag in getattr(packet, overload).tags] if packet else []
    return name == "requires_grad_" or torch.Tag.inplace_view in tags


def _was_written(tensor: Tensor) -> bool:
    return tensor.is_inference() or version_of(tensor) > 0


def _subject(node: Node) -> str:
    if nodes.name(node) == CUSTOM_FUNCTION_CALL:
        return "a custom autograd function"
    return nodes.name(node).removesuffix(".default")


class _Classifier:
    def __init__(self, normalized: Normalized) -> None:
        self._graph, self._device, self._mixed = normalized.graph, normalized.device, normalized.mixed
        self._prober = Prober()
        self.roles: dict[Node, Role] = {}
        # Dynamo's examples show only the last shape of a tensor whose shape changes in place.
        self._reshaped: set[object] = set()
        for node in filter(_changes_metadata, self._graph.nodes):
            self._reshaped |= nodes.storages(node.all_input_nodes[0])
            report.fallback(_subject(node), "it changes what a tensor is, in place", nodes.places(node), self._mixed)
        self._observed = {node.all_input_nodes[0] for node in self._graph.nodes if nodes.name(node) in _OBSERVERS}

    def _eager(self, node: Node, reason: str | None = None, in_f32: bool = True) -> Role:
        if reason is not None:
            report.fallback(_subject(node), reason, nodes.places(node), in_f32)
        # It has not been tried, so it may write to any operand. Those that nothing wrote to are known to be safe.
        changed = (x for x in node.all_input_nodes if any(map(_was_written, nodes.tensors(x))))
        return Role(Kind.EAGER, set().union(*map(nodes.storages, changed)))

    def _unfit(self, node: Node) -> Role | None:
        """The role of a node whose tensors are not for ampc, whatever its op."""
        results = nodes.tensors(node)
        tensors = results + nodes.operand_tensors(node)
        if not all(map(nodes.is_plain, tensors)):
            return self._eager(node, "ampc needs plain dense tensors", in_f32=False)
        foreign = {torch.float64, *(() if self._mixed else SIXTEEN_BITS)}
        if kept := [x.dtype for x in results if x.dtype in foreign or x.is_complex()]:
            return self._eager(node, f"the model asks for {kept[0]}", in_f32=False)
        leaves = tree_leaves([nodes.example(operand) for operand in (node, *node.all_input_nodes)])
        numbers = [n for x in leaves for n in (x.shape if isinstance(x, Tensor) else [x])]
        if any(isinstance(number, nodes.SYMBOLIC) and nodes.hint(number) is None for number in numbers):
            starts_here = "unbacked_bindings" in node.meta
            return self._eager(node, "the size of its result depends on the data" if starts_here else None)
        is_elsewhere = any(x.device != self._device and (x.dim() or not x.is_cpu) for x in tensors)
        is_elsewhere = is_elsewhere or any(x.device != self._device for x in results)
        # An empty operand is no input of a piece, so it would miss its gradient of zero.
        needed = [*results, *(x for x in tensors if x.requires_grad)]
        is_empty = any(nodes.hint(size) == 0 for x in needed for size in x.shape)
        if is_elsewhere or is_empty or any(x.dtype in foreign for x in tensors) or node.meta.get("exact_types"):
            return self._eager(node)
        touched = set().union(*map(nodes.storages, (node, *node.all_input_nodes)))
        return self._eager(node) if touched & self._reshaped else None

    def _role(self, node: Node) -> Role:
        operands, results = node.all_input_nodes, nodes.tensors(node)
        if node.op in ("placeholder", "get_attr") or node.meta.get("is_body"):
            return Role(Kind.EAGER)
        if node.target is operator.getitem and not isinstance(nodes.example(operands[0]), Tensor):
            return Role(self.roles[operands[0]].kind)
        if nodes.is_number(node) and node.users and all(map(nodes.is_number, operands)):
            return Role(Kind.DERIVED)
        if nodes.is_number(node) or isinstance(nodes.example(node), torch.Size):
            return Role(Kind.EAGER)
        if node.meta.get("compiles_itself") or nodes.name(node) in _OBSERVERS:
            return self._eager(node)
        if not results and not nodes.operand_tensors(node):
            return Role(Kind.EAGER if operands and all(map(nodes.is_number, operands)) else Kind.FENCE)
        if any(operand.meta.get("is_body") for operand in operands):
            return self._eager(node, "ampc compiles neither its body nor its backward pass")
        if unfit := self._unfit(node):
            return unfit
        findings = self._prober(node)
        writes = set().union(*(nodes.storages(operands[position]) for position in findings.written))
        if findings.refusal is not None:
            report.fallback(_subject(node), findings.refusal, nodes.places(node))
            return Role(Kind.EAGER if results or writes else Kind.FENCE, writes)
        if results and not writes and nodes.storages(node) <= set().union(*map(nodes.storages, operands)):
            return Role(Kind.EAGER if node in self._observed else Kind.DERIVED)
        return Role(Kind.COMPILED, writes, findings.multiplies_matrices)

    def _forward_same_tensor(self, node: Node) -> None:
        """Later nodes refer to the operand itself, if the node returns it, as `relu_` or an idle `to` does."""
        result = nodes.example(node)
        same = next(
            (x for x in node.all_input_nodes if isinstance(result, Tensor) and nodes.example(x) is result), None
        )
        if same is not None:
            node.replace_all_uses_with(same)
            if node in self._observed:
                self._observed.add(same)

    def _keep_shared_writes_eager(self) -> None:
        """A piece takes its inputs for separate tensors, so it must not write to memory that two of them may share."""
        seen: set[object] = set()
        shared: set[object] = set()
        for node, role in self.roles.items():
            if role.kind != Kind.DERIVED and node.users and isinstance(nodes.example(node), Tensor):
                shared |= seen & nodes.storages(node)
                seen |= nodes.storages(node)
        for node, role in self.roles.items():
            is_part = node.target is operator.getitem and not isinstance(nodes.example(node.all_input_nodes[0]), Tensor)
            if role.kind == Kind.COMPILED and is_part:
                role.kind = self.roles[node.all_input_nodes[0]].kind
            elif role.kind == Kind.COMPILED and role.writes & shared:
                role.kind = Kind.EAGER

    def run(self) -> dict[Node, Role]:
        for node in self._graph.nodes:
            if node.op != "output":
                self.roles[node] = self._role(node)
                self._forward_same_tensor(node)
        for node in self._observed:
            self.roles[node].is_observed = True
        self._keep_shared_writes_eager()
        return self.roles


def classify(normalized: Normalized) -> dict[Node, Role]:
    """The role of each node but the output, in order. Warns of the ops that ampc does not know."""
    return _Classifier(normalized).run()
