"""Finds the routers that the compiler cannot, as a piece ends between their scores and their choice."""

import operator
from collections.abc import Iterator, Mapping

from torch.fx import Node

from ampc._dynamo import nodes
from ampc._dynamo.classify import Role

_RANKINGS = {"topk", "sort", "max", "min"}
_POSITIONS = {"argmax", "argmin", "argsort"}
# Enough for a cast, a view, a softmax and a bias between the product and the ranking.
_MOST_STEPS = 6


def _routes(ranking: Node) -> bool:
    """Whether both the first values and their positions are used, as gates and as experts."""
    used = {user.args[1] for user in ranking.users if user.target is operator.getitem and user.users}
    siblings = (user for operand in ranking.all_input_nodes for user in operand.users)
    return 0 in used and (1 in used or any(nodes.name(user) in _POSITIONS for user in siblings))


def _products_behind(node: Node, roles: Mapping[Node, Role], steps: int, is_cut: bool) -> Iterator[Node]:
    is_cut |= roles[node].is_returned
    if roles[node].multiplies_matrices:
        if is_cut:
            yield node
    elif steps:
        for operand in filter(nodes.requires_grad, node.all_input_nodes):
            yield from _products_behind(operand, roles, steps - 1, is_cut)


def _has_few_columns(product: Node) -> bool:
    """False for a head over a vocabulary."""
    shapes = [x.shape for x in (*nodes.tensors(product), *nodes.operand_tensors(product)) if x.dim() > 1]
    widths = [nodes.hint(shape[-1]) or 0 for shape in shapes]
    return len(widths) > 1 and widths[0] <= widths[1]


def routers_cut_off(roles: Mapping[Node, Role]) -> set[Node]:
    """The products whose scores the graph returns, and also routes by."""
    rankings = [node for node in roles if nodes.name(node) in _RANKINGS and _routes(node)]
    products = {product for node in rankings for product in _products_behind(node, roles, _MOST_STEPS, False)}
    return set(filter(_has_few_columns, products))
