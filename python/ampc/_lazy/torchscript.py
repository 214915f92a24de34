"""Runs a TorchScript graph op by op from Python, so that a recorder sees it."""

import functools
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ampc._capture.calls import autocast_flag
from ampc._torch_private.hooks import inline_calls, script_op_of

# The values of a graph, by their numbers.
_Values = dict[int, Any]
_Step = Callable[[_Values], None]


class _UnsupportedError(Exception):
    """The graph is left to TorchScript's own interpreter."""


def _returning_first(method: Callable[..., object]) -> Callable[..., Any]:
    return lambda first, *others: (method(first, *others), first)[1]


def _fail(message: str, _: object = None) -> None:
    raise torch.jit.Error(message)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A trace holds the general form, which autocast passes over, with switches that only choose a kernel."""
    stride, padding, dilation, is_transposed, output_padding, groups = settings[:6]
    if is_transposed:
        convolve = getattr(torch, f"conv_transpose{len(stride)}d")
        return convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(torch, f"conv{len(stride)}d")(x, weight, bias, stride, padding, dilation, groups)


def _tensor(data: Any, code: int | None, device: Any, requires_grad: bool) -> Tensor:
    dtype = None if code is None else torch.ops.aten.empty([0], dtype=code).dtype
    return torch.tensor(data, dtype=dtype, device=device, requires_grad=requires_grad)


_ATTRIBUTES = "device", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_quantized", "requires_grad", "data"
# Through `torch.ops`, these would need the values of their tensors, or they are no ops at all.
_ANY_OPERANDS: dict[str, Callable[..., Any]] = {
    **{f"prim::{name}": operator.attrgetter(name) for name in _ATTRIBUTES},
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListUnpack": lambda items: items,
    "prim::TupleUnpack": lambda items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _fail,
    "prim::dtype": lambda x: torch.ops.prim.dtype(torch.empty(0, dtype=x.dtype, device="cpu")),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::len": len,
    "aten::format": str.format,
    "aten::warn": lambda message, _: warnings.warn(message, stacklevel=2),
    "aten::Bool": bool,
    "aten::dim": Tensor.dim,
    "aten::numel": Tensor.numel,
    "aten::size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    "aten::_convolution": _convolve,
    "aten::tensor": _tensor,
}
# `torch.ops` would work on a copy of the list or the dict.
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": _returning_first(operator.setitem),
    "aten::append": _returning_first(list.append),
    "aten::add_": operator.iadd,
    "aten::add": operator.add,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::reverse": list.reverse,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::list": list,
    "aten::items": lambda table: list(table.items()),
    "aten::keys": list,
    "aten::values": lambda table: list(table.values()),
}
# A recorder knows these only by their Python names.
_ABOUT_AUTOGRAD = {
    "prim::grad",
    *(f"aten::{name}" for name in ("grad", "backward", "set_grad_enabled", "requires_grad_", "retain_grad", "detach_")),
    "aten::manual_seed",
}
_CONTAINERS = "ListType", "DictType"
# A type in a schema that `torch.ops` cannot convert from Python.
_GENERIC = re.compile(r"(?<![:.])\b(t\d?|tVal|Any\w*|__torch__)\b")


def _op(node: Any) -> Callable[..., Any]:
    kind, inputs = node.kind(), list(node.inputs())
    if kind == "prim::Constant":
        value = node.output().toIValue() if node.output().type().kind() != "FunctionType" else None
        return lambda: list(value) if isinstance(value, list) else value
    if kind == "prim::GetAttr":
        return operator.attrgetter(node.s("name"))
    if kind in _ANY_OPERANDS:
        return _ANY_OPERANDS[kind]
    if kind in _ON_CONTAINERS and inputs[0].type().kind() in _CONTAINERS:
        return _ON_CONTAINERS[kind]
    op, arguments = script_op_of(node)
    if (
        op is None
        or _GENERIC.search(node.schema())
        or any(each.is_write and each.type.kind() != "TensorType" for each in arguments)
    ):
        raise _UnsupportedError
    names = [each.name for each in arguments if each.kwarg_only]
    count = len(inputs) - len(names)
    return lambda *args: op(*args[:count], **dict(zip(names, args[count:], strict=True)))


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


class _Block:
    def __init__(self, block: Any) -> None:
        self._inputs, self._outputs = _numbers(block.inputs()), _numbers(block.outputs())
        self._steps = [_step(node) for node in block.nodes()]

    def __call__(self, values: _Values, *args: Any) -> list[Any]:
        values.update(zip(self._inputs, args, strict=True))
        for step in self._steps:
            step(values)
        return [values[number] for number in self._outputs]


def _loop(body: _Block, values: _Values, most: int, goes_on: bool, *carried: Any) -> Sequence[Any]:
    for iteration in range(most):
        if not goes_on:
            break
        goes_on, *carried = body(values, iteration, *carried)  # type: ignore[assignment]
    return carried


def _is_named_tuple(value: Any) -> bool:
    return bool(value.type().kind() == "TupleType" and not value.type().annotation_str.startswith("Tuple["))


def _step(node: Any) -> _Step:
    kind, inputs, outputs = node.kind(), _numbers(node.inputs()), _numbers(node.outputs())
    # TorchScript's interpreter would give a named tuple its class, and would write a module's own list.
    if kind in _ABOUT_AUTOGRAD or any(map(_is_named_tuple, node.outputs())):
        raise _UnsupportedError
    if kind == "prim::GetAttr" and node.output().type().kind() in _CONTAINERS and _may_be_written(node.output()):
        raise _UnsupportedError
    blocks = [_Block(block) for block in node.blocks()]
    op = None if kind in ("prim::If", "prim::Loop") else _op(node)
    is_single = len(outputs) == 1 and not kind.endswith("Unpack")

    def step(values: _Values) -> None:
        args = [values[number] for number in inputs]
        if op is None:
            results = _loop(blocks[0], values, *args) if kind == "prim::Loop" else blocks[not args[0]](values)
        else:
            results = [op(*args)] if is_single else op(*args)
        values.update(zip(outputs, results if outputs else (), strict=True))

    return step


def _may_be_written(container: Any) -> bool:
    return any(use.user.schema() == "(no schema)" or "!" in use.user.schema() for use in container.uses())


@functools.lru_cache(256)
def _compiled(graph: Any) -> _Block | None:
    inlined = graph.copy()
    inline_calls(inlined)
    try:
        return _Block(inlined)
    except _UnsupportedError:
        return None


def _as_declared(value: Any, kind: Any) -> Any:
    """TorchScript converts its arguments, and so copies their lists."""
    if kind.kind() == "OptionalType":
        return None if value is None else _as_declared(value, kind.getElementType())
    if kind.kind() == "ListType" and isinstance(value, list | tuple):
        return [_as_declared(item, kind.getElementType()) for item in value]
    if kind.kind() == "DictType":
        return dict(value)
    plain = {"TensorType": Tensor, "IntType": int, "FloatType": float, "BoolType": bool, "StringType": str}
    if kind.kind() == "FloatType" and type(value) is int:
        return float(value)
    if not isinstance(value, plain.get(kind.kind(), tuple if kind.kind() == "TupleType" else ())):
        raise _UnsupportedError
    return value


def interpreted(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Callable[[], Any] | None:
    """The call of a script function or method. None if only TorchScript can make it, or should find it wrong."""
    # Under autocast, the graph would come with casts.
    with autocast_flag("cpu", False), autocast_flag("cuda", False):
        block, owner = _compiled(function.graph), [function.owner] if hasattr(function, "owner") else []
    declared = function.schema.arguments[len(owner) :]
    given = {each.name: each.default_value for each in declared if each.has_default_value()}
    given |= options | dict(zip((each.name for each in declared), args, strict=False))
    if block is None or len(args) + len(options) > len(declared) or given.keys() != {each.name for each in declared}:
        return None
    try:
        values = [_as_declared(given[each.name], each.type) for each in declared]
    except _UnsupportedError:
        return None
    return lambda: block({}, *owner, *values)[0]
