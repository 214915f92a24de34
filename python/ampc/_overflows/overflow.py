"""The record of one value that was not finite, or that 16 bits spoiled."""

import enum
from dataclasses import dataclass, field


class Cause(enum.StrEnum):
    """Why a value failed. The order is that of `ampc_cause`."""

    GRADIENT = "gradient overflow"
    FORWARD = "forward overflow"
    FP32 = "non-finite in fp32 too"
    UNDECIDED = "undecided"
    UNDERFLOW = "underflow"
    ROUNDING = "rounding"


@dataclass(frozen=True)
class Overflow:
    """What failed, where, and what was done about it.

    Attributes:
        step: The number of calls before the one that failed.
        op: Such as "matmul" or "log"; or "input", "parameter" or "buffer". Empty if none was found.
        name: That of the matrix op, the input or the state, if it is one.
        source: The op's "file:line".
        in_gradient: Whether the value belongs to the op's backward pass.
        magnitude: The value's largest in fp32, times the loss scale for a gradient that overflowed. For a
            gradient that underflowed, its mean likewise. For any other finding of a probe, the relative error.
        replayed: False if the batch was not examined, and is taken to have failed as the last one like it did.
        rank: The process whose batch showed it, if a step has several.
        place: The value in words, such as "the gradient of the matmul in head (model.py:41)".
    """

    step: int
    cause: Cause
    op: str
    name: str
    module: str
    source: str
    in_gradient: bool
    magnitude: float
    remedy: str
    replayed: bool = True
    rank: int | None = None
    place: str = field(default="", repr=False)
    _text: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self._text
