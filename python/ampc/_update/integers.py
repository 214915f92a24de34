"""Bounds the size of a traced step's integers. Python's have no limit, and the f64 that holds one is exact to 53 bits.

The bounds start from the state's integers, which are checked before each call. A step that could lose a digit that
matters, as in `seed * 1103515245 % 2**31`, is not traced. One that only rounds, as in `1 / step**2`, is.
"""

import operator
from collections.abc import Callable
from typing import Any

from ampc._update.refusal import Untraceable

EXACT_BITS = 53
# The most that an integer in the state may have. One that comes from a float or a tensor is taken to have as many.
STATE_BITS = 32
# Settings up to this size share one trace.
_SETTING_BITS = 20
# Beyond this, an f64 overflows.
_MOST_BITS = 1023
_TOO_LARGE = f"computes with an integer that could need more than {EXACT_BITS} bits"

_BITS: dict[Any, Callable[..., int]] = {
    **dict.fromkeys((operator.add, operator.sub), lambda a, b: max(a, b) + 1),
    **dict.fromkeys((min, max), max),
    **dict.fromkeys((operator.neg, abs, operator.floordiv), lambda a, *_: a),
    operator.mul: operator.add,
    operator.mod: lambda _, b: b,
}


def bits_of_setting(number: int) -> int:
    return max(int(number).bit_length(), _SETTING_BITS)


def require_exact(bits: int) -> None:
    if bits > EXACT_BITS:
        raise Untraceable(_TOO_LARGE)


def in_range(bits: int) -> int:
    if bits > _MOST_BITS:
        raise Untraceable(_TOO_LARGE)
    return bits


def bits_of_result(function: Callable[..., Any], *operands: int) -> int | None:
    """Of a function of integers with so many bits. None if it gives no integer."""
    if function in (operator.floordiv, operator.mod):
        require_exact(max(operands))
    elif function in (operator.add, operator.sub, operator.lt, operator.le, operator.eq):
        # Their leading bits may cancel.
        require_exact(min(operands))
    return in_range(_BITS[function](*operands)) if function in _BITS else None
