"""Packed sequences, whose size follows from their lengths.

Python sees the true sizes. In a trace the rows keep their padding, as `[time * batch, ...]` with zeros beyond each
length, so that one program serves all lengths. Only calls that work row by row can be recorded on them.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture.recurrent import CELLS, run_layers
from ampc._lazy.arguments import tensors_within
from ampc._lazy.effects import FRESH, TRACED_FORMS, Effect, Outline
from ampc._lazy.functions import Function, name_of
from ampc._lazy.meta import dense_meta, meta_of
from ampc._lazy.placeholder import Placeholder
from ampc._lazy.tape import Tape
from ampc._lazy.tree import Node

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder

LAYERS: dict[Function, str] = {getattr(torch, name): name for name in CELLS}
REASON = "the size of a packed sequence depends on its lengths, and this call does not work on it row by row"
# Their other operands are weights.
_ON_FIRST_OPERAND = {"linear", "embedding", "layer_norm", "rms_norm", "prelu"}
_ROW_BY_ROW = {
    *("dropout", "gelu", "leaky_relu", "elu", "to", "float", "contiguous", "clone", "detach", "data"),
    *("truediv", "rdiv", "iadd", "imul"),
}
# They take only a type and a device from their operand.
_MAKING_OTHERS = frozenset({Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty})


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _keeps_rows_apart(function: Function, args: Any, options: dict[str, Any], rows: Sequence[Tensor]) -> bool:
    """`rows` are the operands that are packed."""
    name, rank = name_of(function).strip("_"), rows[0].dim()
    others = [x for x in tensors_within((args, options)) if not any(x is packed for packed in rows)]
    if name in _ON_FIRST_OPERAND:
        return len(rows) == 1 and rows[0] is args[0] and (rank > 1 or name == "embedding")
    if any(x.dim() != rank for x in rows) or any(x.dim() > rank or (x.dim() == rank and len(x) > 1) for x in others):
        return False
    if name in ("cat", "softmax", "log_softmax"):
        dim = args[1] if len(args) > 1 else options.get("dim")
        return bool(dim and dim % rank)
    return name in _ROW_BY_ROW or _is_pointwise(name)


def is_recordable(tape: Tape, node: Node, args: Any, options: dict[str, Any]) -> bool:
    rows = [x for x in tensors_within((args, options)) if tape.slot_of(x) in tape.packed]
    if not rows or node.function in _MAKING_OTHERS or node.function in (_recur, _pad):
        return True
    is_one_sequence = len({id(tape.packed[slot]) for slot in node.operands if slot in tape.packed}) == 1
    writes_rows = all(node.operands[index] in tape.packed for index in node.outline.written)
    return is_one_sequence and writes_rows and _keeps_rows_apart(node.function, args, options, rows)


def carry_marks(tape: Tape, node: Node) -> None:
    """Marks the results of a call on packed rows as packed too."""
    lengths = next((tape.packed[slot] for slot in node.operands if slot in tape.packed), None)
    if lengths is not None and node.function not in _MAKING_OTHERS:
        tape.packed.update({slot: lengths for slot in node.results if slot is not None})


def _batch_sizes(lengths: Tensor, steps: int | None = None) -> Tensor:
    """PyTorch checks the lengths."""
    lengths = lengths.cpu()
    nothing = torch.empty(steps or int(lengths.max()), len(lengths), device="cpu")
    return _torch_private.modules.pack_padded(nothing, lengths, False)[1]


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> Tensor:
    return _torch_private.modules.pack_padded(x, lengths.cpu(), batch_first)[0]


def _recur(name: str, rows: Tensor, lengths: Tensor, *settings: Any) -> Any:
    return getattr(torch, name)(rows, _batch_sizes(lengths), *settings)


def _pad(rows: Tensor, lengths: Tensor, batch_first: bool, fill: float, total: int) -> Tensor:
    return _torch_private.modules.pad_packed(rows, _batch_sizes(lengths), batch_first, fill, total)[0]


def _within(lengths: Tensor, x: Tensor) -> Tensor:
    """Which elements of `[time, batch, ...]` lie within their sequence."""
    inside = torch.arange(x.shape[0], device=x.device)[:, None] < lengths.to(x.device)
    return inside.reshape(*inside.shape, *[1] * (x.dim() - 2))


def _by_time(rows: Tensor, lengths: Tensor) -> Tensor:
    return torch.unflatten(rows, 0, (rows.shape[0] // lengths.shape[0], lengths.shape[0]))


def _require_lengths(lengths: Tensor, most: int, what: str) -> None:
    """An exported step is given lengths that no Python has seen."""
    is_valid = ((lengths > 0) & (lengths <= most)).all()
    _torch_private.autograd.assert_async(is_valid, f"each packed sequence needs a length from 1 to {what}")


def _traced_pack(x: Tensor, lengths: Tensor, batch_first: bool) -> Tensor:
    x = x.transpose(0, 1) if batch_first else x
    _require_lengths(lengths, x.shape[0], "that of the padded tensor")
    return x.masked_fill(~_within(lengths, x), 0).flatten(0, 1)


def _traced_recur(name: str, rows: Tensor, lengths: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    output, *finals = run_layers(name, _by_time(rows, lengths), lengths.to(rows.device), *settings)
    return output.flatten(0, 1), *finals


def _traced_pad(rows: Tensor, lengths: Tensor, batch_first: bool, fill: float, total: int) -> Tensor:
    x = _by_time(rows, lengths)
    _require_lengths(lengths, total, "the total_length")
    x = torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1) + [0, total - x.shape[0]])
    x = x.masked_fill(~_within(lengths, x), fill)
    return x.transpose(0, 1) if batch_first else x


TRACED_FORMS.update({_pack: _traced_pack, _recur: _traced_recur, _pad: _traced_pad})


def _has_gradient(operands: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_within(operands))


class Packings:
    """Records the three kinds of call that take a sequence's `batch_sizes`. Each gives None if it cannot."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        # By the identity of each `batch_sizes`: itself, the lengths as the user gave them, and their values.
        self._known: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def _mark(self, rows: Any, lengths: Tensor) -> None:
        if type(rows) is Placeholder:
            self._recorder.tape.packed[rows.ampc_slot] = lengths

    def _lengths(self, rows: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor] | None:
        tape, known = self._recorder.tape, self._known.get(id(batch_sizes))
        return known[1:] if known and tape.packed.get(tape.slot_of(rows)) is known[2] else None  # type: ignore[arg-type]

    def pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
        tape = self._recorder.tape
        slot = tape.slot_of(lengths)
        if x.dim() < 2 or not x.numel() or x.dtype == torch.float64 or not (slot is None or tape.is_light([slot])):
            return None
        steps, count = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
        values = tape.peek([lengths])[0].to("cpu", copy=True)
        if values.shape != (count,) or values.max() > steps:
            return None
        batch_sizes = _batch_sizes(values, steps)
        meta = dense_meta((int(values.sum()), *x.shape[2:]), meta_of(x), _has_gradient(x))
        rows = self._recorder.record(_pack, (x, lengths, batch_first), {}, Effect(Outline(None, (FRESH,)), (meta,)))
        self._mark(rows, values)
        self._known[id(batch_sizes)] = batch_sizes, lengths, values
        return rows, batch_sizes

    def recur(self, name: str, rows: Tensor, batch_sizes: Tensor, initial: Any, *settings: Any) -> Any:
        lengths = self._lengths(rows, batch_sizes)
        if lengths is None:
            return None
        states, (_, _, layers, dropout, training, bidirectional) = tensors_within(initial), settings
        shapes = [(len(rows), states[0].shape[-1] * (1 + bidirectional)), *(state.shape for state in states)]
        metas = tuple(dense_meta(shape, meta_of(rows), _has_gradient((rows, states, settings))) for shape in shapes)
        is_random = bool(layers > 1 and dropout and training)
        effect = Effect(Outline(tuple, (FRESH,) * len(metas), is_matrix=True, is_random=is_random), metas)
        results = self._recorder.record(_recur, (name, rows, lengths[0], initial, *settings), {}, effect)
        self._mark(results[0], lengths[1])
        return results

    def pad(self, rows: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total: int) -> Any:
        lengths = self._lengths(rows, batch_sizes)
        if lengths is None:
            return None
        meta = dense_meta((total, len(lengths[1]), *rows.shape[1:]), meta_of(rows), _has_gradient(rows))
        if batch_first:
            turned = meta.empty("meta").transpose(0, 1)
            meta = meta.resized(turned.shape, turned.stride())
        arguments = rows, lengths[0], batch_first, fill, total
        padded = self._recorder.record(_pad, arguments, {}, Effect(Outline(None, (FRESH,)), (meta,)))
        return padded, self._recorder.record(Tensor.clone, (lengths[0],), {})
