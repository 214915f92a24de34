"""Finds the logits that a graph returns under autocast. They leave as float32, since 16 bits would round away all but
the offset that a vocabulary's logits share."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._dynamo import nodes
from ampc._dynamo.classify import Kind, Role
from ampc._dynamo.normalize import mode
from ampc._dynamo.partition import Stage

# What a bias, a temperature, a mask or a soft cap is made of, and what picks or joins rows.
_KEEPS_LOGITS = {
    *("add", "sub", "mul", "div", "truediv", "neg", "tanh", "masked_fill", "where"),
    *("contiguous", "clone", "reshape", "getitem", "index_select", "cat", "concat", "stack", "pad"),
}
# A cast that changes nothing under autocast still says which type the caller needs.
_CASTS = {"type", "type_as", "half", "bfloat16"}
# Code that mixes a narrower layer's result with other 16-bit tensors would fail on float32.
_SMALL_VOCABULARY = 4096
# A feed-forward layer is at most 8 times as wide as its input, and its result should keep autocast's type.
_WIDEST_LAYER = 8
# Only a very wide model's vocabulary is within that factor.
_LARGE_VOCABULARY = 32000


def _is_head(product: Node) -> bool:
    operands = [x for x in nodes.operand_tensors(product) if x.dim() > 1]
    if mode(product).dtype not in SIXTEEN_BITS or not operands or operands[-1].dim() != 2:
        return False
    classes, width = (nodes.hint(x.shape[-1]) or 0 for x in (nodes.example(product), operands[0]))
    return classes >= max(_WIDEST_LAYER * width + 1, _SMALL_VOCABULARY) or classes >= _LARGE_VOCABULARY


def _names_a_type(node: Node) -> bool:
    name = nodes.name(node)
    if name != "to":
        return name in _CASTS
    return any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))


def returned_logits(roles: Mapping[Node, Role], stages: Sequence[Stage], output: Node) -> set[Node]:
    """The nodes that compute such logits, and their views."""
    origins: dict[Node, Node] = {}
    cast = set[Node]()
    for node, role in roles.items():
        if not isinstance(x := nodes.example(node), Tensor) or x.dtype not in SIXTEEN_BITS or not x.dim():
            continue
        operand = next((each for each in node.all_input_nodes if each in origins), None)
        if role.multiplies_matrices:
            if role.kind == Kind.COMPILED and _is_head(node):
                origins[node] = node
        elif operand is None or nodes.example(operand).dtype != x.dtype:
            continue
        elif _names_a_type(node):
            cast.add(origins[operand])
        elif not role.writes and nodes.storages(node) == nodes.storages(operand):
            origins[node] = origins[operand]
        elif role.kind == Kind.COMPILED and nodes.name(node).partition(".")[0] in _KEEPS_LOGITS:
            origins[node] = node
    returned = {origins[node] for node in output.all_input_nodes if node in origins} - cast
    # A later stage could not both write to the float32 tensor and see the type that it expects.
    for stage in stages:
        written = set().union(*(roles[node].writes for node in stage.nodes))
        returned = {node for node in returned if not nodes.storages(node) & written or node in stage.nodes}
    return {node for node, origin in origins.items() if origin in returned}
