"""Tensors computed during capture, in the IR form that costs least to store and read."""

import dataclasses

import torch
from torch import Tensor

from ampc._capture.ir.graph import Graph
from ampc._capture.ir.pairs import join_parts
from ampc._capture.ir.value import Value, iota, leaf, select, splat, working_dtype


def constant(graph: Graph, tensor: Tensor) -> Value:
    if tensor.dtype == torch.complex64:
        return join_parts(*(constant(graph, part) for part in torch.view_as_real(tensor.resolve_conj()).unbind(-1)))
    # A copy, because the model may go on to change the tensor in place.
    core = without_repeats(tensor).to("cpu", working_dtype(tensor.dtype), copy=True).contiguous()
    if core.numel() == 1:
        value = splat(graph, core.item(), tensor.shape, core.dtype)
    else:
        value = (_as_range(graph, core) or _as_band(graph, core) or _as_table(graph, core)).broadcast(tensor.shape)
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
    rows, columns = iota(graph, core.shape, core.dim() - 2), iota(graph, core.shape, core.dim() - 1)
    is_inside = columns <= (rows + last if last else rows)
    if within[0] > 0:
        is_inside &= columns >= rows + first
    return select(is_inside, inside.item(), outside.item()).to(core.dtype)


def _as_table(graph: Graph, core: Tensor) -> Value:
    if core.dtype == torch.bool:
        # How MLIR packs the bits of i1 differs between its versions.
        return _as_table(graph, core.to(torch.int32)).to(torch.bool)
    memory = bytearray(core.nbytes)
    torch.frombuffer(memory, dtype=core.dtype).copy_(core.flatten())
    return leaf(graph, f'arith.constant dense<"0x{memory.hex()}">', core.shape, core.dtype)
