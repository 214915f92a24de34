"""How each ATen op becomes IR."""

from ampc._capture.ops import (
    angles,
    convolution,
    creation,
    division,
    elementwise,
    gamma,
    indexing,
    losses,
    network,
    norms,
    order,
    recurrent,
    reductions,
    scatter,
    structure,
    windows,
)
from ampc._capture.ops.table import RULES, SHAPED

__all__ = [
    "RULES",
    "SHAPED",
    "angles",
    "convolution",
    "creation",
    "division",
    "elementwise",
    "gamma",
    "indexing",
    "losses",
    "network",
    "norms",
    "order",
    "recurrent",
    "reductions",
    "scatter",
    "structure",
    "windows",
]
