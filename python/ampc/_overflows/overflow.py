"""The record of one value that was not finite."""

import enum
import math
from dataclasses import dataclass


class Cause(enum.StrEnum):
    """Why a value was not finite. The order is that of `ampc_cause`."""

    GRADIENT = "gradient overflow"
    FORWARD = "forward overflow"
    FP32 = "non-finite in fp32 too"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Overflow:
    """What was not finite, where, and what was done about it.

    Attributes:
        step: The number of calls before the one that failed.
        op: Such as "matmul" or "log"; or "input", "parameter" or "buffer". Empty if none was found.
        name: That of the matrix op, the input or the state, if it is one.
        source: The op's "file:line".
        in_gradient: Whether the value belongs to the op's backward pass.
        magnitude: The value's largest in fp32, times the loss scale for a gradient that overflowed.
        replayed: False if the batch was not examined, and is taken to have failed as the last one like it did.
        rank: The process whose batch showed it, if a step has several.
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

    @property
    def place(self) -> str:
        if self.op in ("input", "parameter", "buffer"):
            subject = self.name if self.op == "input" else f"the {self.op} {self.name}"
        elif self.op == "output":
            subject = "an output, which comes from code that PyTorch runs"
        else:
            subject = f"the {self.op}" + (f" in {self.module}" if self.module else "")
        return f"{'the gradient of ' * self.in_gradient}{subject}" + (f" ({self.source})" if self.source else "")

    def __str__(self) -> str:
        if math.isfinite(self.magnitude):
            size = f"reaches {self.magnitude:.3g}" + ", whose square the gradient norm cannot hold" * (
                self.cause is Cause.FP32
            )
        else:
            size = "is NaN" if math.isnan(self.magnitude) else "is infinite"
        if self.cause is not Cause.UNDECIDED:
            evidence = f"{self.place} {size}"
        elif self.op:
            evidence = f"{self.place} {size} in 16 bits but not in fp32, and widening the ops before it does not help"
        else:
            evidence = "no replay of the batch showed the failure"
        assumed = "" if self.replayed else ", presumably"
        rank = "" if self.rank is None else f", rank {self.rank}"
        return f"step {self.step}{rank}: {self.cause}{assumed}: {evidence}. Remedy: {self.remedy}"
