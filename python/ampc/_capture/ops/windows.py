"""Pooling, resizing and padding. Each works on the last dimensions, so it needs no batch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ampc._capture.ir import text
from ampc._capture.ir.sizes import example
from ampc._capture.ir.text import Shape
from ampc._capture.ir.value import Value, concat, emit
from ampc._capture.ops.table import Rule, rule
from ampc._errors import UnsupportedError

Numbers = int | Sequence[int]


def _last(x: Value, count: int) -> range:
    return range(x.rank - count, x.rank)


def _spatial(
    op: str, x: Value, dims: Sequence[int], settings: str, shape: Shape, dtype: torch.dtype = torch.float32
) -> Value:
    # Nearest resizing takes no integers but bytes, which an f32 holds.
    if not x.dtype.is_floating_point and not op.startswith("resize nearest"):
        raise UnsupportedError("for integers")
    x = x.to(torch.float32)
    return emit(f"amp.{op} {x} {text.integers(dims)}{settings} : {x.type} -> {{type}}", [x], shape, dtype)


def _each(numbers: Numbers, axes: int) -> list[int]:
    """One number stands for all the dimensions."""
    given = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    return given * (axes // len(given))


def _windows(axes: int, window: Numbers, strides: Numbers = (), padding: Numbers = 0, dilation: Numbers = 1) -> str:
    settings = {"window": window, "strides": strides or window, "padding": padding, "dilation": dilation}
    return "".join(f" {name} {text.integers(_each(numbers, axes))}" for name, numbers in settings.items())


def _largest(axes: int, shape: Shape, x: Value, *settings: Any) -> tuple[Value, Value]:
    """With no settings, the pooling is adaptive."""
    dims, windows = _last(x, axes), _windows(axes, *settings[:4]) if settings else ""
    return _spatial("max_pool", x, dims, windows, shape), _spatial("argmax_pool", x, dims, windows, shape, torch.int64)


def _average(
    axes: int,
    shape: Shape,
    x: Value,
    window: Numbers,
    strides: Numbers = (),
    padding: Numbers = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    counting = text.attributes({"count_padding": count_padding and divisor is None, "divisor": divisor})
    return _spatial("avg_pool", x, _last(x, axes), _windows(axes, window, strides, padding) + counting, shape)


def _adaptive_average(axes: int, shape: Shape, x: Value, _: object) -> Value:
    dims = _last(x, axes)
    if all(size == 1 for size in shape[-axes:]):
        return x.reduce("sum", dims) / math.prod(x.shape[-axes:])
    return _spatial("avg_pool", x, dims, "", shape)


def _resize(sampling: str, axes: int, antialias: bool, shape: Shape, x: Value, _: object, *rest: Any) -> Value:
    """One overload takes a list of scales, and the other one scale for each dimension."""
    align_corners, *given = (False, *rest) if sampling.startswith("nearest") else rest
    scales = given[0] if given and isinstance(given[0], Sequence) else given
    settings = text.attributes({"align_corners": align_corners, "antialias": antialias})
    if any(scales):
        scales = [*scales, *[None] * (axes - len(scales))]
        sizes = list(zip(scales, shape[-axes:], x.shape[-axes:], strict=True))
        if any(scale and not -0.5 <= example(old) * scale - example(new) <= 1 for scale, new, old in sizes):
            raise UnsupportedError("with a scale that disagrees with the size")
        settings = f" scales [{', '.join(text.real(scale or new / old) for scale, new, old in sizes)}]{settings}"
    return _spatial(f"resize {sampling}", x, _last(x, axes), settings, shape)


def _reflect(shape: Shape, x: Value, amounts: Sequence[int]) -> Value:
    before = text.integers(amounts[-2::-2])
    body = f"amp.reflect_pad {x} {text.integers(_last(x, len(amounts) // 2))} before {before} : {x.type} -> {{type}}"
    return emit(body, [x], shape, x.dtype)


def _replicate(x: Value, amounts: Sequence[int]) -> Value:
    """Negative amounts cut."""
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = x.rank - 1 - index
        size = x.shape[dim]
        head, tail = (
            [x.slice(dim, edge, 1).broadcast(x.resized(dim, amount))] if amount > 0 else []
            for edge, amount in ((0, before), (size - 1, after))
        )
        x = concat([*head, x, *tail], dim)
        x = x.slice(dim, max(-before, 0), size + before + after)
    return x


def _patch_counts(sizes: Sequence[int], *settings: Numbers) -> list[int]:
    return [
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, dilation, padding, stride in zip(sizes, *(_each(each, 2) for each in settings), strict=True)
    ]


@rule("im2col")
def _patches(x: Value, window: Numbers, dilation: Numbers, padding: Numbers, strides: Numbers) -> Value:
    (down, across), (tall, wide) = _patch_counts(x.shape[-2:], window, dilation, padding, strides), _each(window, 2)
    x = x.reshape((math.prod(x.shape[:-2]), *x.shape[-2:]))
    windows = _windows(2, window, strides, padding, dilation)
    taken = _spatial("unfold", x, (1, 2), windows, (x.shape[0], down * tall, across * wide))
    return taken.reshape((x.shape[0], down, tall, across, wide)).permute((0, 2, 4, 1, 3))


@rule("col2im")
def _sum_patches(
    x: Value, sizes: Numbers, window: Numbers, dilation: Numbers, padding: Numbers, strides: Numbers
) -> Value:
    sizes = _each(sizes, 2)
    (down, across), (tall, wide) = _patch_counts(sizes, window, dilation, padding, strides), _each(window, 2)
    planes = math.prod(x.shape[:-1]) // (tall * wide)
    x = x.reshape((planes, tall, wide, down, across)).permute((0, 3, 1, 4, 2))
    x = x.reshape((planes, down * tall, across * wide))
    return _spatial("fold", x, (1, 2), _windows(2, window, strides, padding, dilation), (planes, *sizes))


def sliding_windows(x: Value, shape: Shape, dim: int, size: int, step: int) -> Value:
    """`Tensor.unfold`."""
    x = x.reshape(x.shape or [1])
    dim = x.axis(dim)
    count = (x.shape[dim] - size) // step + 1
    taken = _spatial("unfold", x, [dim], _windows(1, size, step), x.resized(dim, count * size))
    taken = taken.reshape((*x.shape[:dim], count, size, *x.shape[dim + 1 :]))
    return taken.permute([*range(dim + 1), *range(dim + 2, x.rank + 1), dim + 1]).reshape(shape)


def _register(axes: int) -> None:
    linear = ("linear", "bilinear", "trilinear")[axes - 1]
    rules: dict[str, Rule] = {
        "max_pool{}d": lambda *args: _largest(axes, *args)[0],
        "max_pool{}d_with_indices": functools.partial(_largest, axes),
        "adaptive_max_pool{}d": lambda shape, x, _: _largest(axes, shape, x),
        "avg_pool{}d": functools.partial(_average, axes),
        "adaptive_avg_pool{}d": functools.partial(_adaptive_average, axes),
        "upsample_nearest{}d": functools.partial(_resize, "nearest", axes, False),
        "_upsample_nearest_exact{}d": functools.partial(_resize, "nearest_exact", axes, False),
        f"upsample_{linear}{{}}d": functools.partial(_resize, "linear", axes, False),
        "reflection_pad{}d": _reflect,
        "replication_pad{}d": lambda _, x, amounts: _replicate(x, amounts),
    }
    for name, function in rules.items():
        rule(name.format(axes), shaped=True)(function)


for _axes in (1, 2, 3):
    _register(_axes)
rule("upsample_bicubic2d", shaped=True)(functools.partial(_resize, "cubic", 2, False))
rule("_upsample_bicubic2d_aa", shaped=True)(functools.partial(_resize, "cubic", 2, True))
rule("_upsample_bilinear2d_aa", shaped=True)(functools.partial(_resize, "linear", 2, True))
