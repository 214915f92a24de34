"""Orders a graph's nodes into stages, which alternate between PyTorch and ampc.

Each node goes to the earliest stage of its kind that its operands, and the writes to their memory, allow. So the number
of pieces follows from the longest chain of unknown ops, and not from how many there are.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from ampc._dynamo import nodes
from ampc._dynamo.classify import Kind, Role


@dataclass
class Stage:
    is_compiled: bool
    nodes: list[Node] = field(default_factory=list)
    # The one 16-bit type of its matrix ops, if any.
    dtype: torch.dtype = torch.float32

    def admits(self, is_compiled: bool, dtype: torch.dtype) -> bool:
        return self.is_compiled == is_compiled and (torch.float32 in (dtype, self.dtype) or dtype == self.dtype)


def sources(operands: Iterable[Node], roles: Mapping[Node, Role]) -> list[Node]:
    """The operands, with each view or size replaced by the nodes that it is derived from."""
    found: dict[Node, None] = {}
    seen, pending = set(), list(operands)[::-1]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if roles[node].kind == Kind.DERIVED:
                pending += node.all_input_nodes[::-1]
            else:
                found[node] = None
    return list(found)


def partition(roles: Mapping[Node, Role]) -> list[Stage]:
    stages = [Stage(is_compiled=False)]
    stage_of: dict[Node, int] = {}
    last_read: dict[object, int] = defaultdict(int)
    last_written: dict[object, int] = defaultdict(int)
    fence = 0
    last_writer = {storage: node for node, role in roles.items() for storage in role.writes}

    def after(source: Node, user: Node) -> int:
        """The earliest stage for that use. A returned tensor leaves its piece once it has its last value."""
        storages = nodes.storages(source)
        is_final = all(last_writer.get(storage, source) in stage_of for storage in storages)
        if roles[source].is_returned and is_final and (nodes.requires_grad(user) or roles[user].writes):
            latest = max(stage_of[source], *(last_written[storage] for storage in storages))
            return latest + stages[latest].is_compiled
        return stage_of[source] + roles[source].is_observed

    for node, role in roles.items():
        if role.kind == Kind.DERIVED:
            continue
        operands = node.all_input_nodes
        reads = set().union(*map(nodes.storages, operands))
        earliest = [
            len(stages) - 1 if role.kind == Kind.FENCE else fence,
            *(after(source, node) for source in sources(operands, roles)),
            *(last_written[storage] for storage in reads),
            *(last_read[storage] for storage in role.writes),
        ]
        is_compiled = role.kind == Kind.COMPILED
        dtype = role.dtype if is_compiled else torch.float32
        index = max(earliest)
        if (
            node.target is operator.getitem
            and operands[0] in stage_of
            and not isinstance(nodes.example(operands[0]), Tensor)
        ):
            # A tuple does not pass between stages.
            index = stage_of[operands[0]]
        else:
            while index == len(stages) or not stages[index].admits(is_compiled, dtype):
                if index == len(stages):
                    stages.append(Stage(is_compiled=not stages[-1].is_compiled))
                else:
                    index += 1
        stage_of[node] = index
        stages[index].nodes.append(node)
        if dtype != torch.float32:
            stages[index].dtype = dtype
        fence = index if role.kind == Kind.FENCE else fence
        last_read.update((storage, max(last_read[storage], index)) for storage in reads)
        last_written.update((storage, index) for storage in role.writes)
    return [stage for stage in stages if stage.nodes]
