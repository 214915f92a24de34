"""Large constants, which a function takes as its last arguments."""

import math
import struct

import torch
from torch import Tensor

from ampc._capture.ir import text
from ampc._capture.ir.graph import Graph, Table
from ampc._capture.ir.value import Value

# A table is measured in pieces of this many elements, so that no temporary is of its size.
_PIECE = 2**16
# The numbers were computed in f32, so they lie on a grid only roughly.
_GRID_TOLERANCE = 0.05


def table(graph: Graph, tensor: Tensor) -> Value:
    """Equal tensors share an argument."""
    shape = tuple(tensor.shape)
    found = next((each for each in graph.tables if _is_identical(each.tensor, tensor)), None)
    if found is None:
        name = f"%table{len(graph.tables)}"
        found = Table(name, tensor, f"{name}: {text.tensor_type(shape, tensor.dtype)}{_declared_range(tensor)}")
        graph.tables.append(found)
    return Value(graph, found.name, shape, tensor.dtype)


def _is_identical(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))


def _declared_range(tensor: Tensor) -> str:
    """What `Range::of` in the compiler would find in the elements."""
    flat = tensor.flatten()
    low, high = map(float, flat.aminmax())
    if math.isnan(low):
        return ""
    typical = max(float(piece.double().nan_to_num(0, 0, 0).abs().max()) for piece in flat.split(_PIECE))
    spacing = _spacing(flat, low, high)
    positions = round(typical / spacing) if spacing else 0
    # Only as bits can MLIR spell an infinity.
    numbers = (f"0x{struct.pack('>d', number).hex()}" for number in (low, high, typical, positions))
    return f" {{amp.range = array<f64: {', '.join(numbers)}>}}"


def _spacing(flat: Tensor, low: float, high: float) -> float:
    """The distance between neighbours if the numbers all lie on one even grid, and otherwise zero."""
    if not 0 < high - low < math.inf:
        return 0
    gaps = (flat[start : start + _PIECE + 1].double().diff().abs() for start in range(0, len(flat) - 1, _PIECE))
    steps = round((high - low) / min(float(gap.where(gap > 0, math.inf).min()) for gap in gaps))
    if steps >= len(flat):
        return 0
    places = ((piece.double() - low) * (steps / (high - low)) for piece in flat.split(_PIECE))
    return (high - low) / steps if all((x - x.round()).abs().max() < _GRID_TOLERANCE for x in places) else 0
