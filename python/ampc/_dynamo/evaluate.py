"""Runs a graph's nodes, either in PyTorch or under ampc's tracer."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ampc._capture.calls import autocast_type
from ampc._capture.sites import within_module
from ampc._capture.tracer import rounding_casts
from ampc._dynamo import nodes
from ampc._dynamo.classify import Role
from ampc._dynamo.normalize import Normalized, mode
from ampc._torch_private.autograd import set_grad_enabled
from ampc._torch_private.tensors import is_alias_of, tree_leaves

Values = dict[Node, Any]


class Evaluator:
    def __init__(self, normalized: Normalized, roles: Mapping[Node, Role]) -> None:
        self.roles = roles
        self.device = normalized.device
        self.written: set[object] = set().union(*(role.writes for role in roles.values()))
        self._functions = {node: nodes.function_of(node) for node in roles if node.op != "placeholder"}
        self._dtypes = {node: x.dtype for node in roles if isinstance(x := nodes.example(node), Tensor)}
        self._logits = {node: self._dtypes[node] for node, role in roles.items() if role.is_logits}
        self._views_of_logits = {
            (source, user)
            for source in self._logits
            for user in source.users
            if user in self._logits and nodes.storages(user) == nodes.storages(source)
        }
        self._unshared: set[Node] = set()
        for node in roles:
            own, operands = nodes.storages(node), node.all_input_nodes
            read = set().union(*map(nodes.storages, operands))
            if isinstance(nodes.example(node), Tensor) and not own & read and (own | read) & self.written:
                # When Dynamo traced it, this node made a copy. With other types or strides it might return a view,
                # which a write would then show.
                self._unshared.add(node)

    def value(self, node: Node, values: Values, traced: bool = False) -> Any:
        if node not in values:
            values[node] = self._call(node, values, traced)
        return values[node]

    def _trace(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Traces one node. Its result gets PyTorch's type for it, though the compiler may store it in another."""
        role, dtype = self.roles[node], self._dtypes.get(node)
        set_grad_enabled(mode(node).grad)
        torch.set_autocast_enabled(self.device.type, role.dtype != torch.float32)
        with within_module(nodes.module_of(node)), autocast_type(self.device.type, role.dtype):
            with rounding_casts(role.rounds):
                result = self._functions[node](*args, **kwargs)
            return result if dtype is None or result.dtype == dtype else result.to(dtype)

    def _operand(self, user: Node, source: Node, values: Values, traced: bool) -> Any:
        """An op sees the type that Dynamo saw, unless it only makes a view of logits."""
        value = self.value(source, values, traced)
        if source not in self._logits or (source, user) in self._views_of_logits:
            return value
        with rounding_casts(False):
            return value.to(self._logits[source])

    def _call(self, node: Node, values: Values, traced: bool) -> Any:
        args, kwargs = nodes.arguments(node, lambda source: self._operand(node, source, values, traced))
        if traced:
            result = self._trace(node, args, kwargs)
        else:
            mode(node).switches.set_flags()
            result = self._functions[node](*args, **kwargs)
        if node in self._unshared:
            operands = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
            if traced or any(is_alias_of(result, tensor) for tensor in operands):
                return result.clone()
        return result

    def run(self, sequence: Iterable[Node], values: Values, traced: bool = False) -> None:
        """Runs the nodes. Grad mode and autocast are left as the last node set them."""
        for node in sequence:
            self.value(node, values, traced)
