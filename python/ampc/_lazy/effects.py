"""Finds what one call of PyTorch would do, by tracing it alone."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ampc._capture.calls import Calls
from ampc._capture.ir.graph import Graph, Site
from ampc._capture.ir.pairs import ir_type
from ampc._capture.ir.value import Value
from ampc._capture.memory import Block
from ampc._capture.sites import Sites, given_site
from ampc._capture.tracer import Tracer
from ampc._errors import Error, UnsupportedError, without_place
from ampc._lazy.arguments import Tokens, decode
from ampc._lazy.functions import ARITHMETIC, Function, is_foreign, name_of, needs_real_tensors
from ampc._lazy.meta import Meta, meta_of
from ampc._torch_private.dynamo import tracing_lock

_MOST_KEPT = 2**14
_MATRIX_OPS = ("amp.matmul", "amp.convolution", "amp.attention", "amp.rnn")
# For functions of our own, what a trace runs in their place.
TRACED_FORMS: dict[Function, Function] = {}


class Source(NamedTuple):
    """Where a result lies: it is "fresh", a "view" of an operand, the "same" tensor as one, or "none"."""

    kind: str
    operand: int = -1


FRESH = Source("fresh")


class Outline(NamedTuple):
    """All of a call's effect but sizes. Calls that differ in it are different nodes of the tree."""

    # The type of the sequence that holds the results, if there is one.
    container: Any
    sources: tuple[Source, ...]
    # The operands that it writes.
    written: tuple[int, ...] = ()
    is_matrix: bool = False
    is_random: bool = False
    has_assertion: bool = False
    sums_ranks: bool = False
    # Whether it is `autograd.grad`, which needs the history of its operands.
    differentiates: bool = False
    # Whether it takes the gradients that a custom Function's `backward` returns.
    ends_backward: bool = False

    @property
    def is_idle(self) -> bool:
        """Whether it only hands back an operand, as `float()` of a float tensor does."""
        has_effect = self.written or self.has_assertion or self.ends_backward
        return not (has_effect or any(s.kind in ("fresh", "view") for s in self.sources))


@dataclass(frozen=True, eq=False)
class Effect:
    outline: Outline
    # Of each fresh result and view.
    metas: tuple[Meta, ...]
    # The written operands that require a gradient only now.
    gaining_gradient: tuple[int, ...] = ()


@dataclass(eq=False)
class Refusal:
    reason: str


def _adopt_nothing(_: Tensor) -> Block:
    raise UnsupportedError("with a tensor that is not among its arguments")


def _is_within_reach(meta: Meta, device: torch.device) -> bool:
    """A number, or a list of integers such as the lengths of sequences, may stay on the CPU."""
    may_stay = meta.device.type == "cpu" and len(meta.shape) <= (0 if meta.dtype.is_floating_point else 1)
    return meta.device == device or may_stay


def _works_in_float64(function: Function, metas: Sequence[Meta]) -> bool:
    """In arithmetic, a lone number takes the type of a tensor with dimensions."""
    wide = [meta for meta in metas if meta.dtype == torch.float64]
    narrows = function in ARITHMETIC and any(meta.dtype == torch.float32 and meta.shape for meta in metas)
    return bool(wide) and not (narrows and not any(meta.shape for meta in wide))


class _Probe:
    def __init__(self, device: torch.device) -> None:
        self._graph, self._device = Graph(), device
        self._tracer = Tracer(self._graph, Sites(nn.Module(), {}, device.type, self.run.__code__), _adopt_nothing, None)

    def _operand(self, meta: Meta, index: int) -> Tensor:
        if not _is_within_reach(meta, self._device):
            raise UnsupportedError(f"on {meta.device}, as the model is on {self._device}")
        value = Value(self._graph, f"%operand{index}", *ir_type(meta.shape, meta.dtype), meta.requires_grad)
        if not meta.shape.numel():
            return self._tracer.new_empty_input(meta.empty(), value)
        return self._tracer.new_input(meta.blank(), value, meta.strides)

    def _source(self, result: Any, operands: Sequence[Tensor]) -> Source:
        if result is None:
            return Source("none")
        if not isinstance(result, Tensor):
            raise UnsupportedError(f"that gives a {type(result).__name__}")
        for index, operand in enumerate(operands):
            if result is operand:
                return Source("same", index)
        ir_type(result.shape, result.dtype)
        if result.dtype == torch.float64:
            raise UnsupportedError("in float64")
        if result.device != self._device or result.layout != torch.strided:
            raise UnsupportedError(f"that gives a {result.layout} tensor on {result.device}")
        block = self._tracer.alias(result).block
        shared = (index for index, operand in enumerate(operands) if self._tracer.alias(operand).block is block)
        return next((Source("view", index) for index in shared), FRESH)

    def _meta(self, result: Tensor) -> Meta:
        return meta_of(result).with_gradient() if self._has_gradient(result) else meta_of(result)

    def _has_gradient(self, tensor: Tensor) -> bool:
        return bool(self._tracer.alias(tensor).gradient_targets(self._graph))

    def run(
        self, function: Function, tokens: Tokens, metas: Sequence[Meta], firsts: Sequence[int], numbers: Sequence[Any]
    ) -> Effect:
        tracer = self._tracer
        if _works_in_float64(function, metas):
            raise UnsupportedError("in float64")
        distinct = {index: self._operand(metas[index], index) for index in firsts}
        operands = [distinct[index] for index in firsts]
        before = {index: tracer.alias(x).block.value for index, x in distinct.items() if x.numel()}
        args, options = decode(tokens, operands, numbers)
        with tracer, Calls(tracer, self._device.type):
            returned = function(*args, **options)
        if any(x.shape != metas[index].shape for index, x in distinct.items()):
            raise UnsupportedError("that resizes a tensor")
        container = type(returned) if isinstance(returned, tuple | list) else None
        results = list(returned) if container else [returned]
        sources = tuple(self._source(result, operands) for result in results)
        written = tuple(index for index, old in before.items() if tracer.alias(operands[index]).block.value is not old)
        new = [result for result, source in zip(results, sources, strict=True) if source.kind in ("fresh", "view")]
        changed = [x for x in (*new, *(operands[index] for index in written)) if tracer.is_traced(x)]
        lines = [line.partition(' loc("')[0] for line in self._graph.print(tracer.read(x).name for x in changed)[0]]

        def has(*ops: str) -> bool:
            return any(op in line for line in lines for op in ops)

        traits = has(*_MATRIX_OPS), bool(self._graph.streams), has("amp.assert"), has("amp.sum_ranks")
        gaining = (index for index in written if self._has_gradient(operands[index]) and not metas[index].requires_grad)
        return Effect(Outline(container, sources, written, *traits), tuple(map(self._meta, new)), tuple(gaining))


@functools.lru_cache(_MOST_KEPT)
def _probe(
    function: Function,
    tokens: Tokens,
    metas: tuple[Meta, ...],
    firsts: tuple[int, ...],
    numbers: tuple[Any, ...],
    tracks_gradients: bool,
    device: torch.device,
    _default_dtype: torch.dtype,
) -> Effect | Refusal:
    try:
        site = given_site(Site(tracks_gradients=tracks_gradients))
        with tracing_lock(), site, torch.inference_mode(False), torch.set_grad_enabled(tracks_gradients):
            return _Probe(device).run(function, tokens, metas, firsts, numbers)
    except UnsupportedError as form:
        return Refusal(f"ampc does not support {name_of(function)} {form}".rstrip())
    except Error as error:
        return Refusal(without_place(error))
    except Exception as error:  # Whatever it is, PyTorch gets to run the call.
        return Refusal(f"ampc cannot trace {name_of(function)}: {error}")


def effect_of(
    function: Function,
    tokens: Tokens,
    metas: Sequence[Meta],
    slots: Sequence[int],
    numbers: Sequence[Any],
    tracks_gradients: bool,
    device: torch.device,
    is_own: bool = False,
) -> Effect | Refusal:
    """`slots` tell which operands are one tensor. A function that `is_own` is known to do nothing but compute."""
    if not is_own and function not in TRACED_FORMS and (is_foreign(function) or needs_real_tensors(function)):
        return Refusal(f"{name_of(function)} needs the values of a tensor")
    firsts, traced = tuple(map(slots.index, slots)), TRACED_FORMS.get(function, function)
    dtype = torch.get_default_dtype()
    return _probe(traced, tokens, tuple(metas), firsts, tuple(numbers), tracks_gradients, device, dtype)
