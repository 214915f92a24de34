"""MLIR's spelling of strings, numbers and types."""

import ctypes
import math
from collections.abc import Iterable, Mapping

import torch

from ampc._capture.ir import sizes

Shape = tuple[int, ...]

SIXTEEN_BITS = (torch.float16, torch.bfloat16)
ELEMENTS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "i1",
}
# Only an update rule's scalars may be f64.
_SPELLINGS = ELEMENTS | {torch.float64: "f64"}


def string(text: str) -> str:
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in encoded) + '"'


def symbol(name: str) -> str:
    return "@" + string(name)


def integer(number: int) -> str:
    return str(number) if type(number) is int else sizes.formula(number) or str(int(sizes.plain(number)))


def tensor_type(shape: Shape, dtype: torch.dtype) -> str:
    return f"tensor<{''.join(f'{integer(size)}x' for size in shape)}{_SPELLINGS[dtype]}>"


def integers(numbers: Iterable[int]) -> str:
    return f"[{', '.join(map(integer, numbers))}]"


def real(number: float) -> str:
    """A finite number, with the decimal point that MLIR requires."""
    if found := sizes.formula(number, real=True):
        return found
    digits, mark, exponent = repr(float(number)).partition("e")
    return (digits if "." in digits else digits + ".0") + mark + exponent


def literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        return integer(number if isinstance(number, torch.SymInt) else int(number))
    if found := sizes.formula(number, real=True):
        return found
    number = sizes.plain(number)
    rounded = ctypes.c_float(number)
    return real(number) if math.isfinite(rounded.value) else f"0x{ctypes.c_uint32.from_buffer(rounded).value:08X}"


def _number(value: float) -> str:
    return integer(value) if isinstance(value, int | torch.SymInt) else real(value)


def attributes(values: Mapping[str, float | bool | None]) -> str:
    """An attribute dictionary and the space before it. `True` is a unit attribute; `False` and `None` are absent."""
    entries = [
        name if value is True else f"{name} = {_number(value)}"
        for name, value in values.items()
        if value is not None and value is not False
    ]
    return f" {{{', '.join(entries)}}}" if entries else ""
