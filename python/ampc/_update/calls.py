"""Rewrites a step's calls of PyTorch into those that the tracer knows: without scalars, and one tensor at a time."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._capture.nested import map_tensors, tensors_in
from ampc._capture.tracer import Options
from ampc._update.scalars import Scalar, Scalars
from ampc._update.tracer import RuleTracer

_DATA: Any = Tensor.data
# These take a tensor of no dimensions wherever they take a number.
_TAKE_TENSORS = (
    "add sub rsub mul div true_divide multiply divide subtract truediv pow radd rmul rdiv rtruediv rpow iadd isub imul "
    "idiv itruediv ipow eq ne lt le gt ge where masked_fill fill copy setitem"
)
# These raise for a number that float32 cannot hold, as those with formulas do.
_FILLS = ("fill", "masked_fill", "setitem", "where", "full", "full_like", "new_full", "scalar_tensor")
_FACTORS = {"alpha", "beta", "value"}
_FOREACH_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _add(x: Tensor, other: Any, alpha: Any = 1) -> Any:
    return x + other * alpha


# Ops whose numbers cannot be tensors. Those that end in "_" when in place have the same forms.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda x, other, alpha=1: _add(x, other, -alpha),
    "addcmul": lambda x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, value=1: x + value * tensor1 / tensor2,
    "lerp": lambda x, end, weight: torch.lerp(x, end, weight),
    "addr": lambda x, vec1, vec2, beta=1, alpha=1: x * beta + torch.outer(vec1, vec2) * alpha,
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), lambda x, a, b, beta=1, alpha=1: x * beta + (a @ b) * alpha),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), lambda x, min=None, max=None: _clamp(x, min, max)),
    "clamp_max": lambda x, max: _clamp(x, None, max),
}


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else x.clamp(min=low)
    return x if high is None else x.clamp(max=high)


def _map_scalars(function: Callable[[Scalar], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_map_scalars(function, item) for item in value)
    if type(value) is dict:
        return {key: _map_scalars(function, item) for key, item in value.items()}
    return function(value) if type(value) is Scalar else value


class RuleCalls(TorchFunctionMode):
    def __init__(self, tracer: RuleTracer, scalars: Scalars) -> None:
        super().__init__()
        self._tracer, self._scalars = tracer, scalars

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # What PyTorch and the tracer run from here on is no part of the step's Python.
        watcher = sys.gettrace()
        sys.settrace(None)
        try:
            return self._call(function, getattr(function, "__name__", ""), tuple(args), dict(kwargs or {}))
        finally:
            sys.settrace(watcher)

    def _call(self, function: Any, name: str, args: tuple[Any, ...], options: Options) -> Any:
        if function == _DATA.__set__ and (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype):
            return self._tracer.rebind(*args)
        if name in ("item", "__bool__") and args[0].numel() == 1 and self._tracer.is_traced(args[0]):
            value = self._tracer.read(args[0]).reshape(())
            is_number = name == "item" and value.dtype != torch.bool
            return self._scalars.of_value(value) if is_number else self._scalars.decide(value.to(torch.bool))
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, options)
        # PyTorch would read such a tensor as a number.
        for key in options.keys() & _FACTORS if name.removesuffix("_") in _FORMULAS else ():
            options[key] = self._item(options[key])
        found: list[Scalar] = []
        _map_scalars(found.append, (args, options))
        return self._with_scalars(function, name, args, options) if found else function(*args, **options)

    def _item(self, value: Any) -> Any:
        return self._call(Tensor.item, "item", (value,), {}) if isinstance(value, Tensor) else value

    def _for_each(self, name: str, args: tuple[Any, ...], options: Options) -> Sequence[Tensor]:
        pure = name.removesuffix("_")
        name = name.replace(pure, _FOREACH_NAMES.get(pure, pure))
        if pure in ("addcmul", "addcdiv") and (len(args) == 4 or "scalars" in options):
            values = options.pop("scalars") if "scalars" in options else args[3]
            is_list = isinstance(values, Tensor) and values.dim() > 0
            args, options = args[:3], {"value": list(values) if is_list else values}
        function = {"norm": torch.linalg.vector_norm, "pow": torch.pow}.get(name) or getattr(Tensor, name)
        count = next(len(each) for each in args if isinstance(each, list | tuple))

        def item(value: Any, index: int) -> Any:
            return value[index] if isinstance(value, list | tuple) else value

        return tuple(
            self._call(function, name, tuple(item(x, at) for x in args), {k: item(x, at) for k, x in options.items()})
            for at in range(count)
        )

    def _tensors(self, value: Any) -> Any:
        return _map_scalars(self._scalars.as_tensor, value)

    def _stacked(self, numbers: Any) -> Tensor:
        """`torch.tensor` of a number or of nested lists."""
        if isinstance(numbers, list | tuple):
            return torch.stack([self._stacked(each) for each in numbers])
        return self._scalars.as_tensor(numbers) if type(numbers) is Scalar else torch.as_tensor(numbers)

    def _formula(self, name: str, args: tuple[Any, ...], options: Options) -> Tensor:
        pure = name.removesuffix("_")
        # PyTorch still takes the number before the tensors, as in `add_(alpha, other)`.
        if len(args) == {"add": 3, "sub": 3, "addcmul": 4, "addcdiv": 4}.get(pure):
            args = args[0], *args[2:], args[1]
        out = args[0] if name != pure else options.pop("out", None)
        # `add` and `sub` take their second argument as an operand.
        settings = args[2 if pure in ("add", "sub") else 1 :], [x for key, x in options.items() if key != "other"]
        _map_scalars(self._scalars.require_f32, settings)
        operands = tensors_in((args, options))
        dtype = operands[0].dtype
        for operand in operands[1:]:
            dtype = torch.promote_types(dtype, operand.dtype) if operand.dim() or not operands[0].dim() else dtype
        wide, named = self._tensors(map_tensors(lambda x: x.float() if x.dtype in SIXTEEN_BITS else x, (args, options)))
        result: Tensor = _FORMULAS[pure](*wide, **named)
        if out is not None:
            return Tensor.copy_(out, result)
        return result.to(dtype) if dtype in SIXTEEN_BITS else result

    def _with_scalars(self, function: Any, name: str, args: tuple[Any, ...], options: Options) -> Any:
        if name.removesuffix("_") in _FORMULAS:
            return self._formula(name, args, options)
        if name.strip("_") in _FILLS:
            _map_scalars(self._scalars.require_f32, (args, options))
        if name.strip("_") in _TAKE_TENSORS.split():
            args, options = self._tensors((args, options))
        elif name in ("tensor", "as_tensor", "scalar_tensor") and args:
            return self._stacked(args[0]).to(options.get("device"), options.get("dtype"))
        elif name in ("full", "full_like", "new_full"):
            number, args = (options.pop("fill_value"), args) if "fill_value" in options else (args[-1], args[:-1])
            if type(number) is Scalar:
                return self._call(function, name, (*args, number.kind(0)), options).copy_(self._tensors(number))
            args = *args, number
        args, options = _map_scalars(Scalar.fixed, (args, options))
        return function(*args, **options)
