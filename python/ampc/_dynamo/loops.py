"""Stops Dynamo from unrolling a loop whose length keeps changing, such as a decoder's over its frames, or one
over the examples of a ragged batch.

The function that holds the loop is left to Python. What it calls is then compiled once, whatever the length.
"""

import contextlib
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from torch import nn
from torch.fx import Graph, Node

from ampc import _torch_private
from ampc._dynamo import nodes, report
from ampc._errors import is_users

# A loop is unrolled for up to this many lengths. One over the batch has a second length at the end of an epoch.
_MOST_LENGTHS = 2
# A graph with more inputs and more distinct shapes than this is taken to pad a batch from its examples' tensors. Dynamo
# would give each size a symbol when the next batch comes, and take minutes over them. The limits are lower for a graph
# with no matrix op and no gradient, where compiling gains little.
_MOST_INPUTS_AND_SHAPES, _MOST_WITHOUT_WORK = (64, 16), (7, 2)
_MATRIX_CALL = re.compile(r"mm$|matmul|linear|conv|einsum|tensordot|attention|recurrent|_cell")


class _Site(NamedTuple):
    op: str
    stack: tuple[nodes.Place, ...]


# The numbers of times that each call site has appeared in one of a function's graphs. The key includes the number of
# weights, since with other weights the same function may be looping over another module's layers.
_repeats: dict[tuple[CodeType, int], dict[_Site, set[int]]] = defaultdict(functools.partial(defaultdict, set))
# The sites and counts of the graphs that were left to Python. Each is also listed without its outer frames, which is
# how the graph of a function that they call would show it.
_given_up: set[tuple[_Site, int]] = set()
_skipped: list[CodeType] = []


def forget() -> None:
    _repeats.clear()
    _given_up.clear()
    _skipped.clear()


@contextlib.contextmanager
def skipping() -> Iterator[None]:
    """Makes Dynamo skip the functions in `_skipped`, but only during ampc's calls.

    Other back ends must still compile them. Some are PyTorch's own functions, which serve every model.
    """
    for code in _skipped:
        _torch_private.dynamo.set_skipped(code, True)
    try:
        yield
    finally:
        for code in _skipped:
            _torch_private.dynamo.set_skipped(code, False)


def _site(node: Node) -> _Site:
    return _Site(nodes.name(node), tuple(place for place in nodes.stack(node) if is_users(place[0])))


def _variable_length_sites(code: CodeType, graph: Graph) -> dict[_Site, int]:
    inputs = graph.find_nodes(op="placeholder")
    history = _repeats[code, sum(isinstance(nodes.example(node), nn.Parameter) for node in inputs)]
    counts = Counter(_site(node) for node in graph.nodes if node.op != "placeholder" and nodes.tensors(node))
    # Ignore ops that have no line of the user's. They may belong to many models that one wrapper of PyTorch's calls.
    counts = Counter({site: count for site, count in counts.items() if site.stack})
    for site, count in counts.items():
        history[site].add(count)
    return {
        site: count
        for site, count in counts.items()
        if len(history[site]) > _MOST_LENGTHS or (count > 1 and (site, count) in _given_up)
    }


def _collates(graph: Graph) -> bool:
    inputs = (node for node in graph.find_nodes(op="placeholder") if not _torch_private.dynamo.is_module_state(node))
    shapes = [tuple(map(nodes.hint, tensor.shape)) for node in inputs for tensor in nodes.tensors(node)]
    calls = (nodes.name(node) for node in graph.nodes if node.op != "placeholder")
    has_work = any(map(nodes.requires_grad, graph.nodes)) or any(map(_MATRIX_CALL.search, calls))
    most_inputs, most_shapes = _MOST_INPUTS_AND_SHAPES if has_work else _MOST_WITHOUT_WORK
    return len(shapes) > most_inputs and len(set(shapes)) > most_shapes


def skip_if_shapes_vary(frame: _torch_private.dynamo.TracedFrame) -> None:
    """Leaves the function that Dynamo has just traced to Python, if its loop keeps changing or it pads a batch.

    Call this from the back end. It raises if the function is to be skipped.
    """
    if frame.is_fullgraph:
        return
    if varying := _variable_length_sites(frame.code, frame.graph):
        for site, count in varying.items():
            _given_up.update((_Site(site.op, site.stack[depth:]), count) for depth in range(len(site.stack)))
        subject, reason = "the loop around this line", "its length keeps changing"
        places = nodes.users_places(list(next(iter(varying)).stack))
    elif _collates(frame.graph):
        subject, reason = "this function", "it reads many tensors of different shapes"
        places = nodes.users_places([(frame.code.co_filename, frame.code.co_firstlineno)])
    else:
        return
    _skipped.append(frame.code)
    report.left_to_python(subject, reason, places)
    _torch_private.dynamo.skip_frame(reason)
