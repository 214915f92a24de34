"""Convolutions. PyTorch has turned named padding and unbatched input into the general form by now."""

from collections.abc import Sequence

from ampc._capture.ir import text
from ampc._capture.ir.value import Value, emit
from ampc._capture.ops.structure import pad
from ampc._capture.ops.table import rule
from ampc._errors import UnsupportedError


def _channels_last(x: Value) -> Value:
    return x.permute([0, *range(2, x.rank), 1])


@rule("convolution", "_convolution", shaped=True)
def _convolution(
    shape: text.Shape,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: bool,
) -> Value:
    if not (x.dtype.is_floating_point and weight.dtype.is_floating_point):
        raise UnsupportedError("for integers")
    axes = x.rank - 2
    # One number stands for all the dimensions.
    strides, padding, dilations, output_padding = (
        list(numbers) * (axes // len(numbers)) for numbers in (strides, padding, dilations, output_padding)
    )
    for axis, (stride, extra) in enumerate(zip(strides, output_padding, strict=True)):
        if transposed and extra >= stride:
            # cuDNN takes less than a stride of it, and a whole stride is one more position of zeros.
            x, output_padding[axis] = pad(x, 2 + axis, 0, extra // stride), extra % stride
    end_padding = [before - extra * transposed for before, extra in zip(padding, output_padding, strict=True)]

    x, weight = _channels_last(x), _channels_last(weight)
    body = (
        f"amp.convolution {'transposed' if transposed else 'direct'} {x}, {weight} strides {text.integers(strides)}"
        f" dilations {text.integers(dilations)} padding {text.integers(padding)} {text.integers(end_padding)}"
        f"{text.attributes({'groups': groups, 'pinned': x.graph.site.pinned})} : {x.type}, {weight.type} -> {{type}}"
    )
    y = emit(body, [x, weight], (shape[0], *shape[2:], shape[1]), x.dtype)
    return (y if bias is None else y + bias).permute([0, axes + 1, *range(1, axes + 1)])
