"""Turns the ATen ops of a forward pass into IR.

A tensor that depends on the batch, on state, on random numbers or on a size that varies is *traced*: it is a fake
tensor, with a `Value` behind it. Any other is a constant, and is computed for real, so that the model may branch on it.
"""

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ampc._capture.decompositions import DECOMPOSITIONS, TRACED_DECOMPOSITIONS
from ampc._capture.inference import Inference
from ampc._capture.ir.graph import CustomGradient, Graph, Site
from ampc._capture.ir.pairs import ir_type
from ampc._capture.ir.sizes import example, is_symbolic, plain
from ampc._capture.ir.text import SIXTEEN_BITS
from ampc._capture.ir.value import Value, with_gradient
from ampc._capture.memory import Alias, Block
from ampc._capture.nested import map_tensors, tensors_in
from ampc._capture.ops import RULES, SHAPED
from ampc._capture.ops.complex import COMPLEX_RULES, DECOMPOSABLE, has_complex, lower_complex, operand_of
from ampc._capture.ops.creation import CREATORS
from ampc._capture.ops.views import VIEWS
from ampc._capture.sites import Sites, data_dependence_error
from ampc._capture.strides import dense_strides
from ampc._capture.trusted import TRUSTED
from ampc._errors import Error, UnsupportedError, error_at_user_line
from ampc._torch_private.autograd import (
    TorchDispatchMode,
    decomposition_of,
    heeding_lazy_signs,
    is_cast_by_autocast,
    without_function_modes,
)
from ampc._torch_private.tensors import FakeTensor

aten = torch.ops.aten
Op = Any
Options = dict[str, Any]

# Composite ops that have a rule, but whose overloads differ in their arguments until PyTorch has lowered them.
_LOWER_FIRST = {"var", "std", "var_mean", "std_mean", "where", "max", "min"}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ROUNDS_CASTS = ContextVar("rounds_casts", default=False)
# Their rules give the gradient as a constant slope. For a weight norm it is PyTorch that takes the norm for constant.
_FIRST_ORDER = {"binary_cross_entropy", "atan2", "atan", "asin", "acos", "angle", "_weight_norm"}
RUNNING = ContextVar["Tracer"]("tracer")


@contextlib.contextmanager
def rounding_casts(enabled: bool) -> Iterator[None]:
    """Within this, a cast to 16 bits rounds. Elsewhere it changes only the type that Python sees."""
    token = _ROUNDS_CASTS.set(enabled)
    try:
        yield
    finally:
        _ROUNDS_CASTS.reset(token)


def _mixes_types_under_autocast(op: Op, operands: Sequence[Tensor]) -> bool:
    dtypes = {x.dtype for x in operands if x.is_floating_point()}
    return len(dtypes) > 1 and torch.float64 not in dtypes and is_cast_by_autocast(op, operands[0].device.type)


def _widened(operands: Any) -> Any:
    return map_tensors(lambda x: x.float() if x.dtype in SIXTEEN_BITS else x, operands)


def _varies(value: Any) -> bool:
    return any(map(_varies, value)) if type(value) in (tuple, list) else is_symbolic(value)


def _without_bound_sizes(value: Any) -> Any:
    """A size that the model has turned into a plain number makes constants again."""
    if type(value) in (tuple, list):
        return type(value)(map(_without_bound_sizes, value))
    return plain(value) if is_symbolic(value) and value.node.expr.is_number else value


def _name(op: Op) -> str:
    return str(op.overloadpacket.__name__) if op.namespace == "aten" else str(op.overloadpacket)


def _out_of_place(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


def _takes_only_shape(name: str) -> bool:
    return name == "detach" or name.startswith("new_") or name.endswith("_like")


def _may_decompose(name: str, args: Any, options: Options) -> bool:
    return name in DECOMPOSABLE or not has_complex((args, *options.values()))


def _fit(value: Value, like: Tensor) -> Value:
    """Gives a rule's result the shape and type that PyTorch's has."""
    shape, dtype = ir_type(like.shape, like.dtype)
    if example(value.count) != example(math.prod(shape)):
        raise UnsupportedError("in this form, for which PyTorch infers another shape")
    value = value.to(dtype).reshape(shape)
    if like.dtype in (torch.uint8, torch.int8, torch.int16):
        limits = torch.iinfo(like.dtype)
        return ((value - limits.min) & (limits.max - limits.min)) + limits.min
    return value


class Tracer(TorchDispatchMode):
    def __init__(self, graph: Graph, sites: Sites, adopt: Callable[[Tensor], Block], sizes: ShapeEnv | None) -> None:
        """`adopt` gives the block of a tensor that existed before the forward pass began."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        # An error raised beneath TorchScript, which drops the message on the way out.
        self.refusal: Error | None = None
        # The calls of custom autograd Functions, by the labels that a script gives them.
        self.labels: dict[str, CustomGradient] = {}
        self._sites = sites
        self._adopt = adopt
        self._inference = Inference(sizes)
        # By identity. Each entry holds its tensor, so that no identity is used twice.
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._site: Site | None = None
        self._ordinals: Counter[str] = Counter()
        self._open_ops: list[Op] = []

    def _register(self, tensor: Tensor, alias: Alias) -> Tensor:
        self._aliases[id(tensor)] = tensor, alias
        return tensor

    def alias(self, tensor: Tensor) -> Alias:
        if id(tensor) not in self._aliases:
            if isinstance(tensor, FakeTensor):
                raise error_at_user_line("this tensor was kept from an earlier capture of the step, and has no data")
            self._name_next_op()
            self._register(tensor, Alias(self._adopt(tensor) if tensor.numel() else Block(None), tensor))
        return self._aliases[id(tensor)][1]

    def is_traced(self, tensor: Tensor) -> bool:
        return self.alias(tensor).block.value is not None

    def read(self, tensor: Tensor) -> Value:
        return self.alias(tensor).read(self.graph)

    def new_input(self, like: Tensor, value: Value, strides: Sequence[int] | None = None) -> Tensor:
        shape = value.shape[:-1] if like.dtype.is_complex else value.shape
        fake = self._inference.fake(shape, dense_strides(shape) if strides is None else strides, like)
        return self._register(fake, Alias(Block(value), fake))

    def new_empty_input(self, like: Tensor, value: Value) -> Tensor:
        """A constant, whose results require a gradient if `value` does."""
        tensor = self._empty_constant(like)
        self.alias(tensor).origins = (value,) if value.differentiable else ()
        return tensor

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A fake tensor that means the same as this one."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            with self._paused():
                fake = self._inference.fake(tensor.shape, tensor.stride(), tensor)
            self._stand_ins[id(tensor)] = self._register(fake, self.alias(tensor))
        return self._stand_ins[id(tensor)]

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._open_ops.append(None)
        try:
            yield
        finally:
            self._open_ops.pop()

    @contextlib.contextmanager
    def building_directly(self) -> Iterator[None]:
        """Surrounds code that adds ops to the graph by itself."""
        with self.at_current_site(), without_function_modes(), self._paused():
            self._name_next_op()
            yield

    @contextlib.contextmanager
    def at_current_site(self) -> Iterator[None]:
        outer = self._site
        self._site = outer or self._sites.current()
        try:
            yield
        finally:
            self._site = outer

    def _name_next_op(self) -> None:
        site = self._site or self._sites.current()
        name = f"{site.name}/{self._ordinals[site.name]}"
        self.graph.site = dataclasses.replace(site, name=name, tracks_gradients=self._tracks_gradients())

    def _tracks_gradients(self) -> bool:
        """A composite op may turn gradients off for some of its parts, as `cosine_similarity` does."""
        return (self._site is None or self._site.tracks_gradients) and torch.is_grad_enabled()

    def _connect(self, result: Any, args: Any, options: Options) -> Any:
        """As in autograd, an op's first result leads to each operand, even to one that its value does not need."""
        operands, results = tensors_in((args, options)), tensors_in(result)
        if results and (results[0].is_floating_point() or results[0].is_complex()) and self._tracks_gradients():
            targets = [value for tensor in operands for value in self.alias(tensor).gradient_targets(self.graph)]
            if targets:
                self.alias(results[0]).depend_on(self.graph, targets)
        return result

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Options | None = None) -> Any:
        options = kwargs or {}
        if op is torch.ops.prim.device.default or self._open_ops[-1:] == [None]:
            return op(*args, **options)
        is_native_call = self._site is None
        self._open_ops.append(op)
        try:
            # An op that TorchScript calls arrives with the function mode still on.
            with self.at_current_site(), without_function_modes():
                if is_native_call:
                    self._refuse_native_gradient(tensors_in((args, options)))
                return self._dispatch(op, args, options)
        except UnsupportedError as form:
            if len(self._open_ops) > 1:
                raise
            message = f"ampc does not support {op.overloadpacket} {form}".rstrip()
            raise error_at_user_line(message) from None
        finally:
            self._open_ops.pop()

    def _dispatch(self, op: Op, args: Any, options: Options) -> Any:
        name = _name(op)
        if name == "lift_fresh" and id(args[0]) not in self._aliases:
            return self._register(args[0], Alias(Block(None), args[0]))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if is_random and any(isinstance(value, torch.Generator) for value in (*args, *options.values())):
            raise UnsupportedError("with a generator of its own")
        traced = is_random or any(self.is_traced(tensor) for tensor in tensors_in((args, options)))
        if self._inference.has_sizes and not traced:
            args = _without_bound_sizes(args)
            traced = _varies([*args, *options.values()])
        if traced and options.get("out") is not None:
            return self._write(options.pop("out"), self._retrace(op.overloadpacket, args, options))
        if _mixes_types_under_autocast(op, tensors_in((args, options))):
            # Autocast would have given them one type, which PyTorch's checks insist on.
            args, options = self._retrace(_widened, [(args, options)], {})
        own = DECOMPOSITIONS.get(name) or (TRACED_DECOMPOSITIONS.get(name) if traced else None)
        own = own if _may_decompose(name, args, options) else None
        stays_whole = _out_of_place(name) in RULES and name not in _LOWER_FIRST
        for decomposition in (own, None if stays_whole else op.decompose):
            if decomposition and (result := self._retrace(decomposition, args, options)) is not NotImplemented:
                return result
        return self._trace(op, name, args, options) if traced else self._compute(op, args, options)

    def _trace(self, op: Op, name: str, args: Any, options: Options) -> Any:
        pure = _out_of_place(name)
        if name == "_assert_async":
            self._name_next_op()
            return self.read(args[0]).to(torch.bool).require(args[1] if len(args) > 1 else "an assertion failed")
        if pure in VIEWS and op is not aten.view.dtype:
            return self._view(op, pure, args, options)
        if pure != name and hasattr(aten, pure) and torch.Tag.inplace_view not in op.tags:
            return self._write(args[0], self._retrace(getattr(aten, pure), args, options))
        if name in RULES or name in CREATORS or name in COMPLEX_RULES:
            return self._lower(op, name, args, options)
        if _DATA_DEPENDENT.intersection(op.tags):
            raise data_dependence_error(shape=torch.Tag.dynamic_output_shape in op.tags)
        is_trusted = name in TRUSTED and _may_decompose(name, args, options)
        fallback = decomposition_of(op) if is_trusted else getattr(op, "impl_aten", None)
        # A few decompositions lead back to their own op, through a primitive that has no rule.
        is_circular = op in self._open_ops[:-1]
        result = self._retrace(fallback, args, options) if fallback and not is_circular else NotImplemented
        if result is NotImplemented:
            raise UnsupportedError
        return self._connect(result, args, options)

    def _retrace(self, function: Callable[..., Any], args: Any, options: Options) -> Any:
        with self:
            return function(*args, **options)

    def _compute(self, op: Op, args: Any, options: Options) -> Any:
        with heeding_lazy_signs():
            result = op(*args, **options)
        name = _name(op)
        for tensor in tensors_in(result):
            if torch.Tag.inplace_view in op.tags:
                self._stand_ins.pop(id(tensor), None)
                self._add_view(tensor, name[:-1], args, options)
            elif id(tensor) in self._aliases:
                continue
            elif op.is_view:
                self._add_view(tensor, name, args, options)
            else:
                if "empty" in name:
                    # Leftover bytes would make the IR differ from run to run.
                    tensor.zero_()
                self._register(tensor, Alias(Block(None), tensor))
        if not _takes_only_shape(name) and any(self.alias(x).origins for x in tensors_in((args, options))):
            self._name_next_op()
            self._connect(result, args, options)
            return map_tensors(lambda tensor: self.stand_in(tensor) if self.is_traced(tensor) else tensor, result)
        return result

    def _infer(self, op: Op, args: Any, options: Options) -> Any:
        return self._inference(op, *map_tensors(self.stand_in, (args, options)))

    def _empty_constant(self, like: Tensor) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        return self._register(tensor, Alias(Block(None), tensor))

    def _add_view(self, tensor: Tensor, name: str, args: Any, options: Options) -> Alias:
        source = self.alias(args[0])
        detached = name == "detach" or not self._tracks_gradients()
        alias = Alias(source.block, tensor, source, name, tuple(args[1:]), options, detached)
        self._register(tensor, alias)
        return alias

    def _view(self, op: Op, name: str, args: Any, options: Options) -> Tensor:
        self._name_next_op()
        self.alias(args[0]).start_tracing(self.graph)
        result: Tensor = self._infer(op, args, options)
        if not result.numel():
            result = self._empty_constant(result)
            return result if name == "detach" else cast(Tensor, self._connect(result, args, options))
        self._add_view(result, name, args, options).read(self.graph)
        return result

    def _lower(self, op: Op, name: str, args: Any, options: Options) -> Any:
        inferred = self._infer(op, args, options)
        results = tensors_in(inferred)
        if not all(result.numel() for result in results):
            return self._connect(map_tensors(self._empty_constant, inferred), args, options)
        self._name_next_op()
        self._ordinals[self.graph.site.name.rpartition("/")[0]] += 1
        operands = [self.read(tensor) for tensor in tensors_in((args, options)) if tensor.numel()]
        shape = tuple(results[0].shape)
        if len(operands) < len(tensors_in((args, options))) and name not in ("cat", "slice_scatter"):
            raise UnsupportedError("on an empty tensor")
        if has_complex((args, *options.values(), results)):
            given = map_tensors(lambda x: operand_of(x, self.read(x)) if x.numel() else None, args)
            values: Any = lower_complex(self.graph, name, results[0], given, options)
        elif name in CREATORS:
            values = CREATORS[name](self.graph, shape, results[0].dtype, *args)
        elif name not in RULES:
            raise UnsupportedError("for real numbers")
        else:
            remaining = iter(operands)
            given, named = map_tensors(lambda tensor: next(remaining) if tensor.numel() else None, (args, options))
            first = len(self.graph.ops)
            values = RULES[name](*[shape] * (name in SHAPED), *given, **named)
            if name in _FIRST_ORDER:
                self.graph.first_order |= {op.result: name for op in self.graph.ops[first:]}
        for result, value in zip(results, values if isinstance(values, tuple) else [values], strict=True):
            fitted = _fit(value, result)
            if name in ("_to_copy", "copy") and result.dtype in SIXTEEN_BITS and _ROUNDS_CASTS.get():
                rounded = fitted.detach().convert("truncf", result.dtype).convert("extf", torch.float32)
                fitted = with_gradient(rounded, fitted)
            if id(result) not in self._aliases:
                block = Block(fitted if self.graph.site.tracks_gradients else fitted.detach())
                self._register(result, Alias(block, result))
        return self._connect(inferred, args, options)

    def _refuse_native_gradient(self, operands: list[Tensor]) -> None:
        """TorchScript and C++ extensions may detach their operands and bring a backward pass of their own."""
        if any(self.is_traced(tensor) and self.read(tensor).differentiable for tensor in operands):
            self.refusal = error_at_user_line("ampc cannot differentiate TorchScript or a C++ extension. Use Python")
            raise self.refusal

    def _write(self, destination: Tensor, new: Tensor) -> Tensor:
        if new.shape != destination.shape:
            # PyTorch resizes the destination for some ops, and has its own error for the rest.
            raise UnsupportedError(f"for a result of shape {tuple(new.shape)} in one of {tuple(destination.shape)}")
        if destination.numel():
            self._name_next_op()
            self.alias(destination).write(_fit(self.read(new), destination), self.graph.site.tracks_gradients)
        return destination
