"""Tensors computed during capture, in the IR form that costs least to store and read."""

import dataclasses

import torch
from torch import Tensor

from ampc._capture.ir.graph import Graph
from ampc._capture.ir.pairs import join_parts
from ampc._capture.ir.tables import table
from ampc._capture.ir.value import Value, iota, leaf, select, splat, working_dtype

# Text costs about 16 times this on its way through the compiler.
_MOST_BYTES_IN_TEXT = 2**20
# A mask hides a score with a number as low as this.
_HIDING = -1e4


def constant(graph: Graph, tensor: Tensor) -> Value:
    if tensor.dtype == torch.complex64:
        return join_parts(*(constant(graph, part) for part in torch.view_as_real(tensor.resolve_conj()).unbind(-1)))
    # A copy, because the model may go on to change the tensor in place.
    core = without_repeats(tensor).to("cpu", working_dtype(tensor.dtype), copy=True).contiguous()
    if core.numel() == 1:
        value = splat(graph, core.item(), tensor.shape, core.dtype)
    else:
        stored = _as_argument if graph.takes_tables and core.nbytes > _MOST_BYTES_IN_TEXT else _as_text
        value = (_as_range(graph, core) or _as_band(graph, core) or stored(graph, core)).broadcast(tensor.shape)
    return dataclasses.replace(value, known=core.expand(tensor.shape), core=core)


def without_repeats(tensor: Tensor) -> Tensor:
    """The smallest tensor that broadcasts to this one."""
    for dim in range(tensor.dim()):
        first = tensor.narrow(dim, 0, 1)
        if tensor.stride(dim) == 0 or torch.equal(first.expand_as(tensor), tensor):
            tensor = first
    return tensor


def range_start(tensor: Tensor) -> int | None:
    """The first element, if the tensor holds consecutive integers."""
    if tensor.dtype not in (torch.int64, torch.int32):
        return None
    flat = tensor.flatten()
    return int(flat[0]) if bool((flat.diff() == 1).all()) else None


def _as_range(graph: Graph, core: Tensor) -> Value | None:
    start = range_start(core)
    if start is None:
        return None
    positions = iota(graph, (core.numel(),), 0)
    return (positions + start if start else positions).to(core.dtype).reshape(core.shape)


def _as_band(graph: Graph, core: Tensor) -> Value | None:
    """Causal masks and sliding windows: one number on a run of diagonals, and another beyond them."""
    if core.dim() < 2 or min(core.shape[-2:]) < 2 or core.shape[:-2].numel() > 1:
        return None
    matrix = core.reshape(core.shape[-2:])
    outside = matrix[0, -1]
    by_diagonal = torch.cat([matrix[1:, 0].flip(0), matrix[0]])
    within = (by_diagonal != outside).nonzero().flatten().tolist()
    if not within:
        return None
    inside, first, last = by_diagonal[within[0]], within[0] - len(matrix) + 1, within[-1] - len(matrix) + 1
    band = torch.ones_like(matrix, dtype=torch.bool).tril(last).triu(first)
    if not torch.equal(matrix, torch.where(band, inside, outside)):
        return None
    return select(_on_diagonals(graph, core.shape, first, last), inside.item(), outside.item()).to(core.dtype)


def _on_diagonals(graph: Graph, shape: torch.Size, first: int, last: int) -> Value:
    rows, columns = iota(graph, shape, len(shape) - 2), iota(graph, shape, len(shape) - 1)
    is_inside = columns <= (rows + last if last else rows)
    return is_inside & (columns >= rows + first) if first > 1 - shape[-2] else is_inside


def _as_argument(graph: Graph, core: Tensor) -> Value:
    """The compiler cannot read an argument. So the diagonals that a mask hides, or always shows, stay arithmetic."""
    is_boolean, outside = core.dtype == torch.bool, core[(0,) * (core.dim() - 1) + (-1,)]
    if core.dim() < 2 or not (is_boolean or (core.is_floating_point() and outside <= _HIDING)):
        return table(graph, core)
    is_shown = (core != outside).reshape(-1, *core.shape[-2:]).any(0)
    shown = [diagonal for diagonal in range(1 - core.shape[-2], core.shape[-1]) if is_shown.diagonal(diagonal).any()]
    if not shown:
        return splat(graph, outside.item(), core.shape, core.dtype)
    first, last = shown[0], shown[-1]
    # An element from within the band adds nothing to the table's range.
    elements = torch.where(torch.ones_like(is_shown).tril(last).triu(first), core, core.diagonal(first, -2, -1).max())
    inside, middle = table(graph, elements), core.diagonal(0, -2, -1)
    if is_boolean and middle.all() == middle.any():
        inside = select(_on_diagonals(graph, core.shape, 0, 0), bool(middle.all()), inside)
    return select(_on_diagonals(graph, core.shape, first, last), inside, outside.item())


def _as_text(graph: Graph, core: Tensor) -> Value:
    if core.dtype == torch.bool:
        # How MLIR packs the bits of i1 differs between its versions.
        return _as_text(graph, core.to(torch.int32)).to(torch.bool)
    memory = bytearray(core.nbytes)
    torch.frombuffer(memory, dtype=core.dtype).copy_(core.flatten())
    return leaf(graph, f'arith.constant dense<"0x{memory.hex()}">', core.shape, core.dtype)
