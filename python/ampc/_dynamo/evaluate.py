"""Runs nodes, be it in PyTorch or under ampc's tracer."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ampc._capture.sites import within_module
from ampc._dynamo import nodes
from ampc._dynamo.classify import Kind, Role
from ampc._dynamo.normalize import Normalized, mode
from ampc._dynamo.options import SIXTEEN_BITS
from ampc._torch_private import is_alias_of, set_grad_enabled, tree_leaves

Values = dict[Node, Any]


def in_f32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in SIXTEEN_BITS else value


class Evaluator:
    def __init__(self, normalized: Normalized, roles: Mapping[Node, Role]) -> None:
        self.roles = roles
        self.device = normalized.device
        self.written: set[object] = set().union(*(role.writes for role in roles.values()))
        self._functions = {node: nodes.function_of(node) for node in roles if node.op != "placeholder"}
        self._widened: dict[Node, set[Node]] = {}
        self._unshared: set[Node] = set()
        for node, role in roles.items():
            own, operands = nodes.storages(node), node.all_input_nodes
            if normalized.mixed and role.kind != Kind.DERIVED and not node.meta.get("exact_types"):
                # A copy cannot stand in for a tensor that the node views or writes.
                kept = own | role.writes
                self._widened[node] = {operand for operand in operands if not nodes.storages(operand) & kept}
            read = set().union(*map(nodes.storages, operands))
            if isinstance(nodes.example(node), Tensor) and not own & read and (own | read) & self.written:
                # Dynamo saw a copy here, which other types or strides may turn into a view.
                self._unshared.add(node)

    def value(self, node: Node, values: Values, traced: bool = False) -> Any:
        if node not in values:
            values[node] = self._call(node, values, traced)
        return values[node]

    def _call(self, node: Node, values: Values, traced: bool) -> Any:
        widened = () if traced else self._widened.get(node, ())

        def operand(source: Node) -> Any:
            value = self.value(source, values, traced)
            set_grad_enabled(mode(node).grad)
            return in_f32(value) if source in widened else value

        args, kwargs = nodes.arguments(node, operand)
        set_grad_enabled(mode(node).grad)
        if traced:
            torch.set_autocast_enabled(self.device.type, mode(node).dtype != torch.float32)
            with within_module(nodes.module_of(node)):
                result = self._functions[node](*args, **kwargs)
        else:
            result = self._functions[node](*args, **kwargs)
        if node in self._unshared:
            operands = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
            if traced or any(is_alias_of(result, tensor) for tensor in operands):
                return result.clone()
        return result

    def run(self, sequence: Iterable[Node], values: Values, traced: bool = False) -> None:
        """Leaves the switches for gradients and autocast as the last node has them."""
        for node in sequence:
            self.value(node, values, traced)
