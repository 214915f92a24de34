"""A stage that ampc compiles."""

import dataclasses
import functools
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ampc._capture.ir.value import inverse_permutation
from ampc._dynamo import nodes, report
from ampc._dynamo.evaluate import Evaluator, Values
from ampc._dynamo.nodes import symbol_of
from ampc._dynamo.normalize import Switches, mode
from ampc._dynamo.options import Options
from ampc._dynamo.partition import Stage, sources
from ampc._region.region import CaptureError
from ampc._torch_private.autograd import set_grad_enabled

# A piece with no matrix op gains too little to be compiled for more shapes than this, as in a loss over ragged boxes.
_SHAPES_WITHOUT_MATRICES = 4
# The names under which these ops enter `digest`. They must not change, as checkpoints store the digests.
_STORED_NAMES = {"half": "float", "bfloat16": "float"}
Order = tuple[int, ...] | None


def _order(node: Node) -> Order:
    value = nodes.example(node)
    return nodes.memory_order(value) if isinstance(value, Tensor) else None


def _to_memory_order(value: Any, order: Order) -> Any:
    return value if order is None else value.permute(order)


def _from_memory_order(value: Any, order: Order) -> Any:
    return value if order is None else value.permute(inverse_permutation(order))


def digest(stage: Stage) -> str:
    """A key for the stage that is the same in every run of one model, whatever the sizes of its batches."""
    ops = [
        (nodes.module_of(node), _STORED_NAMES.get(nodes.name(node), nodes.name(node)))
        for node in stage.nodes
        if node.op != "placeholder" and nodes.tensors(node)
    ]
    return hashlib.sha256(repr(ops).encode()).hexdigest()[:16]


class Piece:
    """Runs a stage as a compiled region.

    A region takes and gives contiguous tensors. So each tensor is permuted into its memory order on the way in, and
    back on the way out, which keeps the strides that PyTorch would give.
    """

    def __init__(
        self,
        stage: Stage,
        needed: set[Node],
        written_later: set[object],
        evaluator: Evaluator,
        options: Options,
        key: str,
    ) -> None:
        """`needed` and `written_later` are the nodes and the memory that later stages use. `key` names its repairs."""
        self.stage = stage
        self._evaluator = evaluator
        roles, members = evaluator.roles, set(stage.nodes)
        operands = (operand for node in stage.nodes for operand in node.all_input_nodes)
        inputs = [node for node in sources(operands, roles) if node not in members]
        # An integer that is the size of an input is read from that, so that one trace serves every size.
        sizes = {
            symbol_of(size): (node, dim)
            for node in inputs
            if isinstance(nodes.example(node), Tensor)
            for dim, size in enumerate(nodes.example(node).shape)
        }
        sizes.pop(None, None)
        self._sizes = {node: sizes[symbol] for node in inputs if (symbol := symbol_of(nodes.example(node))) in sizes}
        self._inputs = [(node, _order(node)) for node in inputs if node not in self._sizes]
        self._outputs = [(node, _order(node)) for node in stage.nodes if node in needed]
        writes = set().union(*(roles[node].writes for node in stage.nodes))
        # The inputs that a later stage overwrites. They are copied, since the backward pass may read any input again.
        self._copied = {node for node in inputs if nodes.storages(node) & (written_later - writes)}
        self._tracks_gradients = any(mode(node).grad for node in stage.nodes)
        self._switches = dataclasses.replace(Switches.current().without_autocast(), grad=self._tracks_gradients)
        self._multiplies_matrices = any(roles[node].multiplies_matrices for node in stage.nodes)
        self._shapes: set[Hashable] = set()
        self.region = options.region(
            functools.partial(self._run, True), functools.partial(self._run, False), stage.dtype, key
        )
        has_tensors = any(tensor.device == evaluator.device for node in inputs for tensor in nodes.tensors(node))
        self._is_compiled = has_tensors and bool(self._outputs or writes)

    def _run(self, traced: bool, *arguments: Any) -> list[Tensor]:
        with Switches.current().applied():
            pairs = zip(self._inputs, arguments, strict=True)
            values = {node: _from_memory_order(value, order) for (node, order), value in pairs}
            values |= {node: values[tensor].shape[dim] for node, (tensor, dim) in self._sizes.items()}
            self._evaluator.run(self.stage.nodes, values, traced)
            set_grad_enabled(self._tracks_gradients)
            values |= {node: values[node].float() for node, _ in self._outputs if self._evaluator.roles[node].is_logits}
            return [_to_memory_order(values[node], order) for node, order in self._outputs]

    def _is_worth_compiling(self, arguments: Sequence[Any]) -> bool:
        if self._multiplies_matrices:
            return True
        shapes = tuple(value.shape if isinstance(value, Tensor) else value for value in arguments)
        if len(self._shapes) < _SHAPES_WITHOUT_MATRICES:
            self._shapes.add(shapes)
        return shapes in self._shapes

    def _run_compiled(self, values: Values) -> bool:
        self._switches.set_flags()
        arguments = [_to_memory_order(values[node], order) for node, order in self._inputs]
        if not self._is_worth_compiling(arguments):
            return False
        if self._copied and self._tracks_gradients:
            pairs = zip(self._inputs, arguments, strict=True)
            arguments = [value.clone() if node in self._copied else value for (node, _), value in pairs]
        try:
            results = self.region(*arguments)
        except CaptureError as error:
            subject = f"a piece of {len(self.stage.nodes)} ops"
            report.fallback(subject, f"it could not be captured ({error})", nodes.places(self.stage.nodes[0]))
            self._is_compiled = False
            return False
        for (node, order), result in zip(self._outputs, results, strict=True):
            values[node] = _from_memory_order(result, order)
        return True

    def __call__(self, values: Values) -> None:
        if not (self._is_compiled and self._run_compiled(values)):
            self._evaluator.run(self.stage.nodes, values)
