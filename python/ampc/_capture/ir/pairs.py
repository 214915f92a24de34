"""Complex tensors in the IR. Each is an f32 `Value` with one more dimension, of its real and imaginary parts."""

from dataclasses import dataclass

import torch

from ampc._capture.ir.text import Shape
from ampc._capture.ir.value import Value, concat, working_dtype


def ir_type(shape: Shape, dtype: torch.dtype) -> tuple[Shape, torch.dtype]:
    """The shape and type of the value that holds such a tensor."""
    return ((*shape, 2), torch.float32) if dtype == torch.complex64 else (shape, working_dtype(dtype))


@dataclass(frozen=True, eq=False)
class _Joined(Value):
    """It remembers its parts, so that a chain of complex ops interleaves them only at its end."""

    parts: tuple[Value, Value] | None = None


def join_parts(real: Value, imag: Value) -> Value:
    pairs = concat([part.reshape((*part.shape, 1)) for part in (real, imag)], real.rank)
    return _Joined(**vars(pairs), parts=(real, imag))


def split_parts(pairs: Value) -> tuple[Value, Value]:
    if isinstance(pairs, _Joined) and pairs.parts:
        return pairs.parts
    real, imag = (pairs.slice(pairs.rank - 1, index, 1).reshape(pairs.shape[:-1]) for index in (0, 1))
    return real, imag
