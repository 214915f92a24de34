"""Forms of calls that take a tensor for a number, so that a number which keeps changing can be an input."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ampc._capture.norms import follow
from ampc._lazy.effects import Effect, effect_of
from ampc._lazy.functions import ARITHMETIC, Function, named
from ampc._lazy.meta import meta_of
from ampc._lazy.tape import Tape
from ampc._lazy.tree import Node

Number = Tensor | float
_FORMS: dict[Function, Function] = {}


def _form_of(*functions: Function) -> Callable[[Function], Function]:
    def register(form: Function) -> Function:
        _FORMS.update(dict.fromkeys(functions, form))
        return form

    return register


def _result(x: Tensor, y: Tensor, inplace: bool) -> Tensor:
    return x.copy_(y) if inplace else y


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


def _dropping(sharing_dims: int) -> Function:
    """The last so many dimensions share one draw."""

    def drop(x: Tensor, p: Tensor, training: bool = True, inplace: bool = False) -> Tensor:
        shape = [*x.shape[: x.dim() - sharing_dims], *[1] * sharing_dims]
        factor = torch.where(p < 1, 1 / (1 - p), 0)
        return _result(x, x * ((torch.rand(shape, device=x.device) >= p) * factor), inplace)

    return drop


_FORMS.update({F.dropout: _dropping(0), torch.dropout: _dropping(0)})
_FORMS.update({F.dropout1d: _dropping(1), F.dropout2d: _dropping(2), F.dropout3d: _dropping(3)})


def _scaling_by_alpha(function: Function) -> Function:
    return lambda x, other, *, alpha=1: function(x, other * alpha)


_FORMS.update({function: _scaling_by_alpha(function) for function in named("add add_ sub sub_")})


def _bounding(function: Function) -> Function:
    def clamp(x: Tensor, min: Number | None = None, max: Number | None = None) -> Any:
        low, high = (b if b is None or isinstance(b, Tensor) else torch.tensor(b, device=x.device) for b in (min, max))
        return function(x, low, high)

    return clamp


_FORMS.update({function: _bounding(function) for function in named("clamp clamp_ clip clip_")})


@_form_of(torch.tensor, torch.as_tensor, torch.scalar_tensor)
def _tensor(number: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
    return number.to(dtype or number.dtype).clone()


@_form_of(torch.full)
def _full(size: Any, fill_value: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
    return fill_value.to(dtype or fill_value.dtype).expand(size).clone()


@_form_of(torch.full_like)
def _full_like(x: Tensor, fill_value: Tensor, dtype: Any = None, device: Any = None) -> Any:
    return _full(x.shape, fill_value, dtype or x.dtype)


@_form_of(Tensor.new_full)
def _new_full(x: Tensor, size: Any, fill_value: Tensor, dtype: Any = None, device: Any = None) -> Any:
    return _full(size, fill_value, dtype or x.dtype)


@_form_of(F.leaky_relu)
def _leaky_relu(x: Tensor, negative_slope: Tensor, inplace: bool = False) -> Tensor:
    return _result(x, torch.where(x > 0, x, x * negative_slope), inplace)


@_form_of(F.elu)
def _elu(x: Tensor, alpha: Tensor, inplace: bool = False) -> Tensor:
    return _result(x, torch.where(x > 0, x, x.clamp(max=0).expm1() * alpha), inplace)


@_form_of(F.softplus)
def _softplus(x: Tensor, beta: Number = 1.0, threshold: float = 20.0) -> Tensor:
    return F.softplus(x * beta, threshold=threshold) / beta


@_form_of(F.huber_loss)
def _huber(x: Tensor, target: Tensor, reduction: str, delta: Tensor, weight: Tensor | None = None) -> Any:
    distance = (x - target).abs()
    losses = torch.where(distance < delta, distance.square() / 2, delta * (distance - delta / 2))
    return _reduced(losses, reduction) if weight is None else NotImplemented


@_form_of(F.smooth_l1_loss)
def _smooth_l1(x: Tensor, target: Tensor, size_average: Any, reduce: Any, reduction: str, beta: Tensor) -> Any:
    distance = (x - target).abs()
    losses = torch.where(distance < beta, distance.square() / (2 * torch.where(beta > 0, beta, 1)), distance - beta / 2)
    return _reduced(losses, reduction) if size_average is None and reduce is None else NotImplemented


@_form_of(F.cross_entropy)
def _cross_entropy(x: Tensor, target: Tensor, label_smoothing: Tensor, **options: Any) -> Tensor:
    """The loss is linear in the smoothing."""
    sharp, flat = (F.cross_entropy(x, target, label_smoothing=share, **options) for share in (0.0, 1.0))
    return sharp * (1 - label_smoothing) + torch.where(label_smoothing > 0, flat, 0) * label_smoothing


@_form_of(F.batch_norm)
def _batch_norm(x: Tensor, mean: Tensor | None, variance: Tensor | None, momentum: Tensor, **options: Any) -> Tensor:
    if not options["training"] or mean is None or variance is None:
        return F.batch_norm(x, mean, variance, **options)
    latest = mean.clone(), variance.clone()
    y = F.batch_norm(x, *latest, momentum=1.0, **options)
    follow((mean, variance), latest, momentum)
    return y


@_form_of(F.scaled_dot_product_attention)
def _attention(query: Tensor, *args: Any, scale: Tensor, **options: Any) -> Tensor:
    options["scale"] = 1.0
    return F.scaled_dot_product_attention(query * scale, *args, **options)


def scalar_dtype(number: float) -> torch.dtype:
    return torch.float32 if type(number) is float else torch.int64


def tensor_form(tape: Tape, node: Node, chosen: Collection[int], device: torch.device) -> Function | None:
    """A function that does what the node does when those of the tape's numbers are tensors, if there is one."""
    positions = iter(range(node.numbers.start, node.numbers.stop))
    operands, tokens = iter(node.operands), []
    slots: list[int] = []
    metas, numbers = [], []
    for token in node.tokens:
        if token is Tensor:
            slots.append(next(operands))
            metas.append(tape.metas[slots[-1]])
        elif token is int or token is float:
            position = next(positions)
            if position in chosen:
                # An integer that turns into a tensor may select another overload, as in `max(x, 1)`.
                if token is int and node.function not in ARITHMETIC and node.function not in _FORMS:
                    return None
                scalar = torch.zeros((), dtype=scalar_dtype(tape.numbers[position]), device=device)
                slots.append(-1 - position)
                metas.append(meta_of(scalar))
                token = Tensor
            else:
                numbers.append(tape.numbers[position])
        tokens.append(token)
    shapes = [tape.metas[slot].shape for slot in node.results if slot is not None]
    for form in filter(None, (_FORMS.get(node.function), node.function)):
        found = effect_of(form, tuple(tokens), metas, slots, numbers, node.site.tracks_gradients, device, is_own=True)
        if (
            isinstance(found, Effect)
            and [meta.shape for meta in found.metas] == shapes
            and [source.kind for source in found.outline.sources] == [source.kind for source in node.outline.sources]
        ):
            return form
    return None
