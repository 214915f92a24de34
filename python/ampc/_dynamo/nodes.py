"""What Dynamo recorded about a node of its graph, and how to call one."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from ampc._errors import is_installed, is_users
from ampc._torch_private.modules import SUBMODULE_TABLE
from ampc._torch_private.tensors import FakeTensor, is_functorch_wrapper, tree_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Place = tuple[str, int]
_PATH_ROOT = re.compile(r"[LG]\['\w+'\]")
_PATH_STEP = re.compile(r"[^.,()\[\]' ]+")
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in ', re.MULTILINE)


def example(node: Node) -> Any:
    """The node's value while Dynamo traced it: fake tensors and symbolic numbers."""
    return node.meta.get("example_value")


def tensors(node: Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(example(node)) if isinstance(leaf, Tensor)]


def operand_tensors(node: Node) -> list[Tensor]:
    return [tensor for operand in node.all_input_nodes for tensor in tensors(operand)]


def requires_grad(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors(node))


def is_number(node: Node) -> bool:
    return isinstance(example(node), (int, float, *SYMBOLIC))


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense block of numbers, unlike a sparse, nested, batched or distributed tensor."""
    return (
        isinstance(tensor, FakeTensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not is_functorch_wrapper(tensor)
    )


def storages(node: Node) -> set[object]:
    return {StorageWeakRef(x.untyped_storage()) if is_plain(x) else id(x) for x in tensors(node)}


def hint(number: Any) -> Any:
    """The number's value in the call that Dynamo traced, or None if it depends on data. This adds no guard."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def symbol_of(number: Any) -> Any:
    """The symbol behind a SymInt that is a single symbol. None for any other number."""
    return number.node.expr if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol else None


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from the outermost in memory to the innermost, or None if that is their own order."""
    strides = [hint(stride) for stride in tensor.stride()]
    spread = [dim for dim, size in enumerate(tensor.shape) if hint(size) != 1 and strides[dim]]
    ranked = sorted(spread, key=lambda dim: -strides[dim])
    moved = dict(zip(spread, ranked, strict=True))
    return None if ranked == spread else tuple(moved.get(dim, dim) for dim in range(tensor.dim()))


def name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def module_of(node: Node) -> str:
    """The path of the node's module, such as `blocks.0.mlp`.

    Dynamo spells it from a local or global variable, as in `L['self'].blocks[0]._modules['mlp']`.
    """
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {"": ("", None)}).values()))
    steps = _PATH_STEP.findall(_PATH_ROOT.sub("", path))
    return ".".join(step for step in steps if step not in (SUBMODULE_TABLE, "getattr"))


def users_places(stack: list[Place]) -> list[Place]:
    """The innermost line of the user's own, then the line of an installed package that it led to, if any."""
    outside = [place for place in stack if is_users(place[0])]
    own = [place for place in outside if not is_installed(place[0])]
    return list(dict.fromkeys(own[-1:] + outside[-1:]))


@functools.lru_cache(maxsize=4096)
def _stack_in(trace: str) -> list[Place]:
    return [(file, int(line)) for file, line in _FRAME.findall(trace)]


def stack(node: Node) -> list[Place]:
    """The node's call stack, from the function that Dynamo traced down to the node's own line."""
    return _stack_in(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _places_in(trace: str) -> list[Place]:
    return users_places(_stack_in(trace))


def places(node: Node) -> list[Place]:
    return _places_in(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _caller_at(file: str, line: int) -> Callable[..., Any]:
    caller = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731
    caller.__code__ = caller.__code__.replace(co_filename=file, co_firstlineno=line, co_name="<compiled>")
    return caller


def function_of(node: Node) -> Callable[..., Any]:
    """A function that runs the node, within frames that have the user's lines.

    So tracebacks, ampc's errors and the IR all name those lines.
    """
    target: Any = node.target
    function: Callable[..., Any]
    if node.op == "call_method":
        function = lambda this, /, *args, **kwargs: getattr(this, target)(*args, **kwargs)  # noqa: E731
    elif node.op == "call_function":
        function = target
    else:
        found = functools.reduce(getattr, target.split("."), node.meta["owner"])
        function = found if node.op == "call_module" else lambda: found
    for place in reversed(places(node)):
        function = functools.partial(_caller_at(*place), function)
    return function


def _thawed(value: Any) -> Any:
    """Makes plain lists and dicts of FX's immutable subclasses."""
    if isinstance(value, list):
        return [_thawed(item) for item in value]
    if isinstance(value, dict):
        return {key: _thawed(item) for key, item in value.items()}
    return tuple(map(_thawed, value)) if type(value) is tuple else value


def arguments(node: Node, value_of: Callable[[Node], Any]) -> tuple[Any, Any]:
    return _thawed(map_arg(node.args, value_of)), _thawed(map_arg(node.kwargs, value_of))
