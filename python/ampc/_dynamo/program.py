"""One graph of Dynamo's, as a sequence of compiled pieces and of ops that PyTorch runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from ampc._dynamo import nodes, report
from ampc._dynamo.classify import classify, with_results_exposed
from ampc._dynamo.evaluate import Evaluator, Values
from ampc._dynamo.heads import returned_logits
from ampc._dynamo.normalize import Normalized, Switches, mode, normalize
from ampc._dynamo.options import Options
from ampc._dynamo.partition import Stage, partition, sources
from ampc._dynamo.piece import Piece, digest
from ampc._dynamo.routers import routers_cut_off
from ampc._model.overlap import overlapping_pairs
from ampc._torch_private.dynamo import CHECKPOINT_CALLS, TRANSFORM_ENTRIES, tracing_lock


class _CheckpointedBody:
    def __init__(self, module: GraphModule, options: Options, switches: Switches) -> None:
        self._module, self._options, self._switches = module, options, switches
        self._program: Program | None = None

    def __call__(self, *inputs: Any, preserve_rng_state: bool = True, **_: object) -> Any:
        """The recomputation starts from copies of what the body writes, so batch norm counts a batch once."""
        if self._program is None:
            with tracing_lock(), self._switches.applied():
                self._program = Program(self._module, self._options, inputs)
        program = self._program
        written = {index: inputs[index] for index in program.written_inputs}
        before = {index: tensor.clone() for index, tensor in written.items()}

        def run(*others: Any) -> Any:
            targets = {index: written.pop(index) if index in written else before[index].clone() for index in before}
            return program(*(targets.get(index, value) for index, value in enumerate(others)))

        others = (None if index in written else value for index, value in enumerate(inputs))
        return checkpoint(run, *others, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _prepare_bodies(normalized: Normalized, options: Options) -> None:
    """Handles the nodes that hold a graph or a region of their own."""
    for node in normalized.graph.nodes:
        if node.op == "get_attr" and isinstance(body := nodes.function_of(node)(), GraphModule):
            if any(nodes.name(user) in CHECKPOINT_CALLS for user in node.users):
                body = _CheckpointedBody(body, options, mode(node).switches)
            node.op, node.target, node.meta["is_body"] = "call_function", lambda body=body: body, True
        elif nodes.name(node) in CHECKPOINT_CALLS:
            node.target, node.meta["compiles_itself"] = _CheckpointedBody.__call__, True


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Turns off autocast's cache of casts. Leaving an autocast block would empty it, but those blocks are removed."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _describe(stage: Stage) -> str:
    members = [node for node in stage.nodes if node.op not in ("placeholder", "get_attr") and nodes.tensors(node)]
    places = [f"{place[0]}:{place[1]}" for node in members for place in nodes.places(node)[:1]]
    span = f", from {places[0]} to {places[-1]}" if places else ""
    if stage.is_compiled:
        return f"  ampc, {str(stage.dtype).removeprefix('torch.')}: {len(members)} ops{span}\n"
    return f"  PyTorch: {', '.join(map(nodes.name, members))}{span}\n" if members else ""


class Program:
    def __init__(self, module: GraphModule, options: Options, inputs: Sequence[Any]) -> None:
        """The program computes in the types that autocast asks for now, whatever its state in later calls."""
        self._module, self._switches = module, Switches.current()
        self._steps: list[Callable[[Values], None]] | None = None
        self.written_inputs: list[int] = []
        if transform := next((node for node in module.graph.nodes if nodes.name(node) in TRANSFORM_ENTRIES), None):
            report.fallback("this graph", "ampc does not support torch.func", nodes.places(transform))
            return
        normalized = normalize(module, options, inputs)
        _prepare_bodies(normalized, options)
        self._output = normalized.graph.output_node()
        roles = classify(normalized, options)
        # The keys of repairs come from the partition without exposed results, so they do not depend on what is
        # returned.
        keys = {node: key for stage in partition(roles) for key in [digest(stage)] for node in stage.nodes}
        roles = with_results_exposed(roles, self._output)
        for router in routers_cut_off(roles):
            roles[router].dtype = torch.float32
        stages = partition(roles)
        for logits in returned_logits(roles, stages, self._output):
            roles[logits].is_logits = True
        self._evaluator = Evaluator(normalized, roles)
        self._final_switches = normalized.final_switches
        self._inputs: list[Node] = list(normalized.graph.find_nodes(op="placeholder"))
        self.written_inputs = [
            i for i, node in enumerate(self._inputs) if nodes.storages(node) & self._evaluator.written
        ]
        written = set().union(*(roles[node].writes for stage in stages if stage.is_compiled for node in stage.nodes))
        self._written_by_pieces = [index for index, node in enumerate(self._inputs) if nodes.storages(node) & written]

        self._steps = []
        needed, written_later = set(sources(self._output.all_input_nodes, roles)), set[object]()
        for stage in reversed(stages):
            if stage.is_compiled:
                key = keys[max(stage.nodes, key=lambda node: roles[node].multiplies_matrices)]
                self._steps.insert(0, Piece(stage, needed, written_later, self._evaluator, options, key))
            else:
                self._steps.insert(0, functools.partial(self._evaluator.run, stage.nodes))
            needed.update(sources((operand for node in stage.nodes for operand in node.all_input_nodes), roles))
            written_later.update(*(roles[node].writes for node in stage.nodes))
        if options.verbose:
            print("ampc: a graph runs as\n", *map(_describe, stages), sep="", end="")

    def _writes_to_shared_memory(self, inputs: Sequence[Any]) -> bool:
        """Whether a piece would write to an input that overlaps another. Dynamo has no guard against new aliasing."""
        if not self._written_by_pieces:
            return False
        tensors = {index: x for index, x in enumerate(inputs) if type(x) in (Tensor, torch.nn.Parameter)}
        bases = {index: x.untyped_storage().data_ptr() for index, x in tensors.items() if x.layout == torch.strided}
        written = {bases.get(index) for index in self._written_by_pieces}
        suspects = {str(index): tensors[index] for index, base in bases.items() if base in written}
        return len(suspects) > len(written) and any(
            int(index) in self._written_by_pieces for pair in overlapping_pairs(suspects) for index in pair
        )

    def __call__(self, *inputs: Any) -> Any:
        if self._steps is None:
            return self._module(*inputs)
        if self._writes_to_shared_memory(inputs):
            report.fallback("this graph", "it writes to an input that overlaps another", [])
            with self._switches.applied():
                return self._module(*inputs)
        values: Values = dict(zip(self._inputs, inputs, strict=True))
        with Switches.current().applied(), _without_autocast_cache():
            for step in self._steps:
                step(values)
            (results,), _ = nodes.arguments(self._output, lambda node: self._evaluator.value(node, values))
        if self._final_switches is not None:
            self._final_switches.set()
        return results
