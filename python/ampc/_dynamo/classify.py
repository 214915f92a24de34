"""Decides for each node whether ampc or PyTorch runs it, and finds the memory that it reads and writes."""

import dataclasses
import enum
import operator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._dynamo import nodes, report, scalars
from ampc._dynamo.normalize import Normalized, data, mode
from ampc._dynamo.options import Options
from ampc._dynamo.probe import Findings, Prober
from ampc._torch_private.dynamo import ASSIGN_TO_DATA, CUSTOM_FUNCTION_CALL
from ampc._torch_private.tensors import tree_leaves, version_of

# These calls watch the gradient of their first operand, so autograd must see every use of that operand.
_OBSERVERS = {"register_hook", "retain_grad"}


class Kind(enum.Enum):
    COMPILED = enum.auto()
    EAGER = enum.auto()
    # A view or a size. Each stage that needs it computes it again. So only whole tensors pass between pieces, and
    # tensors that share memory in PyTorch share it here too.
    DERIVED = enum.auto()
    # An eager node whose effect is unknown. Nothing moves across it.
    FENCE = enum.auto()


@dataclass
class Role:
    kind: Kind
    writes: set[object] = field(default_factory=set)
    multiplies_matrices: bool = False
    # The type of the operands of any matrix op of a compiled node.
    dtype: torch.dtype = torch.float32
    # Whether the node is a cast to 16 bits that must really round, since not only matrix ops of that type read it.
    rounds: bool = False
    is_observed: bool = False
    # Whether the graph returns the node's value, so that the caller may ask for its gradient.
    is_returned: bool = False
    # Whether the value leaves its piece and the graph as float32, though Dynamo saw 16 bits. See `heads.py`.
    is_logits: bool = False


def _changes_metadata(node: Node) -> bool:
    name = nodes.name(node).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.endswith("__") else None
    tags = [tag for overload in packet.overloads() for tag in getattr(packet, overload).tags] if packet else []
    return name in ("requires_grad_", ASSIGN_TO_DATA) or torch.Tag.inplace_view in tags


def _was_written(tensor: Tensor) -> bool:
    return tensor.is_inference() or version_of(tensor) > 0


def _subject(node: Node) -> str:
    if nodes.name(node) == CUSTOM_FUNCTION_CALL:
        return "a custom autograd function"
    return nodes.name(node).removesuffix(".default")


class _Classifier:
    def __init__(self, normalized: Normalized, options: Options) -> None:
        self._graph, self._device, self._options = normalized.graph, normalized.device, options
        self._prober = Prober()
        self.roles: dict[Node, Role] = {}
        # Dynamo's examples show only the last shape of a tensor whose shape changes in place.
        self._reshaped: set[object] = set()
        for node in filter(_changes_metadata, self._graph.nodes):
            self._reshaped |= nodes.storages(node.all_input_nodes[0])
            report.fallback(_subject(node), "it changes what a tensor is, in place", nodes.places(node))
        # Memory that is reached through `x.data`. A write to it must leave the version of `x` alone, and a piece's
        # write to its input would not.
        self._unversioned = set().union(*(nodes.storages(node) for node in self._graph.nodes if node.target is data))
        self._input_storages = set().union(*map(nodes.storages, self._graph.find_nodes(op="placeholder")))
        tracked = filter(nodes.requires_grad, self._graph.find_nodes(op="placeholder"))
        self._tracked_inputs = set().union(*map(nodes.storages, tracked))
        self._observed = {node.all_input_nodes[0] for node in self._graph.nodes if nodes.name(node) in _OBSERVERS}

    def _eager(self, node: Node, reason: str | None = None) -> Role:
        if reason is not None:
            report.fallback(_subject(node), reason, nodes.places(node))
        # The node has not been probed, so it may write to any operand, except one that nothing in the graph wrote to.
        changed = (x for x in node.all_input_nodes if any(map(_was_written, nodes.tensors(x))))
        return Role(Kind.EAGER, set().union(*map(nodes.storages, changed)))

    def _unfit(self, node: Node) -> Role | None:
        """The eager role, if the node has tensors that ampc cannot take whatever the op. Otherwise None."""
        results = nodes.tensors(node)
        tensors = results + nodes.operand_tensors(node)
        if not all(map(nodes.is_plain, tensors)):
            return self._eager(node, "ampc needs plain dense tensors")
        if kept := [x.dtype for x in results if x.dtype in (torch.float64, torch.complex128, torch.complex32)]:
            return self._eager(node, f"the model asks for {kept[0]}")
        leaves = tree_leaves([nodes.example(operand) for operand in (node, *node.all_input_nodes)])
        numbers = [n for x in leaves for n in (x.shape if isinstance(x, Tensor) else [x])]
        if any(isinstance(number, nodes.SYMBOLIC) and nodes.hint(number) is None for number in numbers):
            starts_here = "unbacked_bindings" in node.meta
            return self._eager(node, "the size of its result depends on the data" if starts_here else None)
        is_elsewhere = any(x.device != self._device and (x.dim() or not x.is_cpu) for x in tensors)
        is_elsewhere = is_elsewhere or any(x.device != self._device for x in results)
        # An empty operand does not become an input of a piece, so it would not get its gradient of zero.
        needed = [*results, *(x for x in tensors if x.requires_grad)]
        is_empty = any(nodes.hint(size) == 0 for x in needed for size in x.shape)
        # A float64 scalar, such as one of NumPy's, is fine: arithmetic rounds it to the type of the other operand.
        scales = [x for x in tensors if not x.dim() and not x.requires_grad and any(y.dim() for y in results)]
        is_double = any(x.dtype == torch.float64 and not any(x is scale for scale in scales) for x in tensors)
        if is_elsewhere or is_empty or is_double or node.meta.get("stays_eager"):
            return self._eager(node)
        touched = set().union(*map(nodes.storages, (node, *node.all_input_nodes)))
        return self._eager(node) if touched & self._reshaped else None

    def _probe(self, node: Node) -> Findings:
        """Probes the node. If that is refused, tries again with its scalar tensors as Python numbers, as sizes need."""
        findings, given = self._prober(node), (node.args, node.kwargs)
        candidates = [x for x in node.all_input_nodes if scalars.is_host_scalar(x) and node.args[:1] != (x,)]
        if findings.refusal is None or not candidates:
            return findings
        reads = [scalars.read_before(scalar, node) for scalar in candidates]
        for scalar, read in zip(candidates, reads, strict=True):
            node.replace_input_with(scalar, read)
        if (with_numbers := self._prober(node)).refusal is None:
            self.roles.update((read, Role(Kind.EAGER)) for read in reads)
            return with_numbers
        node.args, node.kwargs = given
        for read in reads:
            self._graph.erase_node(read)
        return findings

    def _dtype(self, node: Node, findings: Findings) -> torch.dtype:
        """The type of the node's matrix operands. Outside autocast, a 16-bit model keeps its own type."""
        narrow = [x.dtype for x in nodes.tensors(node) if x.dtype in SIXTEEN_BITS]
        is_own = mode(node).dtype == torch.float32 and findings.multiplies_matrices and self._options.opt_level != "O0"
        return narrow[0] if narrow and is_own else mode(node).dtype

    def _shields_an_input(self, node: Node) -> bool:
        """Whether the node clones an input, as a model does before it overwrites that input.

        The clone must stay eager. A piece might save the original for its backward pass instead.
        """
        if nodes.name(node).partition(".")[0] != "clone" or not mode(node).grad or nodes.requires_grad(node):
            return False
        return bool(nodes.storages(node.all_input_nodes[0]) & self._input_storages)

    def _keep_overwritten_reads_eager(self) -> None:
        """Leaves an op to PyTorch if a tensor that it saves is later written through `.data`.

        PyTorch's backward pass sees such a write, and a piece's would not.
        """
        later: set[object] = set()
        for node, role in reversed(self.roles.items()):
            if later and role.kind == Kind.COMPILED and nodes.requires_grad(node):
                # A matrix product never saves its result for the backward pass.
                saved = (*node.all_input_nodes, *(() if role.multiplies_matrices else (node,)))
                role.kind = Kind.EAGER if any(nodes.storages(each) & later for each in saved) else role.kind
            later |= role.writes & self._unversioned

    def _role(self, node: Node) -> Role:
        operands, results = node.all_input_nodes, nodes.tensors(node)
        if node.op in ("placeholder", "get_attr") or node.meta.get("is_body") or scalars.is_host_scalar(node):
            return Role(Kind.EAGER)
        if node.target is operator.getitem and not isinstance(nodes.example(operands[0]), Tensor):
            return Role(self.roles[operands[0]].kind)
        if nodes.is_number(node) and node.users and all(map(nodes.is_number, operands)):
            return Role(Kind.DERIVED)
        if nodes.is_number(node) or isinstance(nodes.example(node), torch.Size):
            return Role(Kind.EAGER)
        if _changes_metadata(node):
            return Role(Kind.FENCE)
        if self._shields_an_input(node):
            return Role(Kind.EAGER)
        if node.meta.get("compiles_itself") or nodes.name(node) in _OBSERVERS:
            return self._eager(node)
        if not results and not nodes.operand_tensors(node):
            return Role(Kind.EAGER if operands and all(map(nodes.is_number, operands)) else Kind.FENCE)
        if any(operand.meta.get("is_body") for operand in operands):
            return self._eager(node, "ampc compiles neither its body nor its backward pass")
        if unfit := self._unfit(node):
            return unfit
        findings, operands = self._probe(node), node.all_input_nodes
        writes = set().union(*(nodes.storages(operands[position]) for position in findings.written))
        if findings.refusal is not None:
            report.fallback(_subject(node), findings.refusal, nodes.places(node))
            return Role(Kind.EAGER if results or writes else Kind.FENCE, writes)
        # A piece writes to an input only at its end. That is wrong for an input that is written through `.data`, or
        # that requires a gradient: autograd would not see the uses after the write.
        if writes & (self._unversioned | self._tracked_inputs):
            return Role(Kind.EAGER, writes)
        if results and not writes and nodes.storages(node) <= set().union(*map(nodes.storages, operands)):
            return Role(Kind.EAGER if node in self._observed else Kind.DERIVED)
        return Role(Kind.COMPILED, writes, findings.multiplies_matrices, self._dtype(node, findings), findings.narrows)

    def _forward_same_tensor(self, node: Node) -> None:
        """If the node returns its own operand, as `relu_` or a no-op `to` does, makes later nodes use the operand."""
        result = nodes.example(node)
        same = next(
            (x for x in node.all_input_nodes if isinstance(result, Tensor) and nodes.example(x) is result), None
        )
        if same is not None:
            node.replace_all_uses_with(same)
            if node in self._observed:
                self._observed.add(same)

    def _is_rounded_anyway(self, node: Node, dtype: torch.dtype) -> bool:
        """Whether only matrix ops of that type read the cast, and so round it themselves.

        The cast is then left out, since it would keep the compiler from recognising attention.
        """

        def rounds(user: Node) -> bool:
            role = self.roles.get(user)
            if role is None or role.kind not in (Kind.COMPILED, Kind.DERIVED):
                return True  # What leaves a piece is cast.
            if role.kind == Kind.DERIVED or (nodes.name(user) in ("dropout", "contiguous") and not role.writes):
                return self._is_rounded_anyway(user, dtype)
            return role.multiplies_matrices and role.dtype == dtype

        return all(map(rounds, node.users))

    def run(self) -> dict[Node, Role]:
        for node in self._graph.nodes:
            if node.op != "output":
                self.roles[node] = self._role(node)
                self._forward_same_tensor(node)
        for node in self._observed:
            self.roles[node].is_observed = True
        self._keep_overwritten_reads_eager()
        _keep_shared_writes_eager(self.roles)
        for node, role in self.roles.items():
            if role.rounds and not role.writes and isinstance(result := nodes.example(node), Tensor):
                role.rounds = result.dtype not in SIXTEEN_BITS or not self._is_rounded_anyway(node, result.dtype)
        return self.roles


def _keep_shared_writes_eager(roles: dict[Node, Role]) -> None:
    """Leaves to PyTorch any write to memory that two tensors share. A piece assumes that its inputs are separate."""
    seen: set[object] = set()
    shared: set[object] = set()
    for node, role in roles.items():
        if role.kind != Kind.DERIVED and node.users and isinstance(nodes.example(node), Tensor):
            shared |= seen & nodes.storages(node)
            seen |= nodes.storages(node)
    for node, role in roles.items():
        is_part = node.target is operator.getitem and not isinstance(nodes.example(node.all_input_nodes[0]), Tensor)
        if role.kind == Kind.COMPILED and is_part:
            role.kind = roles[node.all_input_nodes[0]].kind
        elif role.kind == Kind.COMPILED and role.writes & shared:
            role.kind = Kind.EAGER


def classify(normalized: Normalized, options: Options) -> dict[Node, Role]:
    """The role of each node but the output, in order. Warns of the ops that ampc does not know."""
    return _Classifier(normalized, options).run()


def with_results_exposed(roles: dict[Node, Role], output: Node) -> dict[Node, Role]:
    """Marks the results that the graph also uses. Autograd must see those uses, to give their whole gradient."""
    roles = {node: dataclasses.replace(role) for node, role in roles.items()}
    for node in output.all_input_nodes:
        if nodes.requires_grad(node) and any(user is not output and nodes.requires_grad(user) for user in node.users):
            roles[node].is_returned = True
            if roles[node].kind == Kind.DERIVED:
                # Those uses must go through the very view that is returned.
                roles[node].kind = Kind.EAGER
    _keep_shared_writes_eager(roles)
    return roles
