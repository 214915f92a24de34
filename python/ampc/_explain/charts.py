"""The page's charts, as SVG. `page.py` has their styles."""

import math
from collections.abc import Sequence
from html import escape

from ampc._explain.facts import Histogram
from ampc._overflows.history import Mark

_WIDTH = 1080
# Powers of two: f16's smallest number, its smallest normal one, and its overflow; and bf16's normal range.
_F16_SMALLEST, _F16_NORMAL, _F16_LIMIT, _BF16_NORMAL, _BF16_LIMIT = -24, -14, 16, -126, 128
_LONGEST_LABEL = 52


def _text(x: float, y: float, words: str, anchor: str = "middle", kind: str = "axis") -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _power(x: float, y: float, exponent: int, anchor: str = "middle") -> str:
    raised = f'<tspan dy="-4" font-size="9">{exponent}</tspan>'
    return f'<text class="axis" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">2{raised}</text>'


def _box(kind: str, left: float, right: float, top: float, height: float, more: str = "") -> str:
    return f'<rect class="{kind}" x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" height="{height}"{more}/>'


def _svg(height: float, label: str, parts: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def scale_chart(marks: Sequence[Mark], calls: int) -> str:
    left, right, top, bottom = 44, _WIDTH - 16, 12, 150
    exponents = [math.log2(mark.scale) for mark in marks]
    low, high, first = math.floor(min(exponents)) - 1, math.ceil(max(exponents)) + 1, marks[0].step

    def x(step: int) -> float:
        return left + (right - left) * (step - first) / (calls - first)

    def y(exponent: float) -> float:
        return bottom - (bottom - top) * (exponent - low) / (high - low)

    parts = []
    for exponent in range(low, high + 1, math.ceil((high - low) / 7)):
        parts.append(f'<path class="grid" d="M{left} {y(exponent):.1f}H{right}"/>')
        parts.append(_power(left - 8, y(exponent) + 4, exponent, "end"))
    parts += [
        _text(x(step), bottom + 18, str(step)) for step in range(first, calls + 1, math.ceil((calls - first) / 10))
    ]
    parts.append(_text((left + right) / 2, bottom + 36, "step"))
    path = "".join(f"H{x(mark.step):.1f}V{y(exponent):.1f}" for mark, exponent in zip(marks, exponents, strict=True))
    parts.append(f'<path class="scale" d="M{left} {y(exponents[0]):.1f}{path}H{right}"/>')
    parts += [
        f'<circle class="skip" cx="{x(mark.step):.1f}" cy="{y(exponent):.1f}" r="3.5">'
        f"<title>step {mark.step} was skipped at scale {mark.scale:g}</title></circle>"
        for mark, exponent in zip(marks, exponents, strict=True)
        if mark.skipped
    ]
    return _svg(bottom + 42, "The loss scale at each step", parts)


class _Panel:
    """One axis of exponents, with the limits of the 16-bit types behind its rows."""

    def __init__(self, left: float, right: float, histograms: Sequence[Histogram]) -> None:
        self.left, self.right = left, right
        tops = [histogram.top for histogram in histograms if histogram.top is not None]
        self.low = max(math.floor(min([_F16_SMALLEST, *tops])) - 12, -150)
        self.high = math.ceil(max([_F16_LIMIT, *tops])) + 8

    def x(self, exponent: float) -> float:
        share = (min(max(exponent, self.low), self.high) - self.low) / (self.high - self.low)
        return self.left + (self.right - self.left) * share

    def frame(self, title: str, top: float, height: float) -> list[str]:
        x = self.x
        parts = [
            _text((self.left + self.right) / 2, 14, title, kind="title"),
            _box("bf16", x(_BF16_NORMAL), x(_BF16_LIMIT), top, height),
            _box("subnormal", x(_F16_SMALLEST), x(_F16_NORMAL), top, height),
            _box("f16", x(_F16_NORMAL), x(_F16_LIMIT), top, height),
            f'<path class="limit" d="M{x(_F16_LIMIT):.1f} {top}v{height}"/>',
        ]
        stride = 8 * math.ceil((self.high - self.low) / 80)
        ticks = range(-(-self.low // stride) * stride, self.high, stride)
        return parts + [_power(x(tick), y, tick) for tick in ticks for y in (top - 6, top + height + 16)]

    def row(self, histogram: Histogram, top: float) -> list[str]:
        counts: dict[int, int] = {}
        for exponent, count in histogram.counts.items():
            shown = max(exponent, self.low)
            counts[shown] = counts.get(shown, 0) + count
        most = max(counts.values(), default=1)
        kind = "narrow" if histogram.is_narrow else "wide"
        parts = [
            _box(kind, self.x(exponent), self.x(exponent + 1), top + 2, 10, f' opacity="{(count / most) ** 0.5:.2f}"')
            for exponent, count in counts.items()
        ]
        if histogram.top is not None:
            tip = f"<title>largest: {2**histogram.top:.3g}</title>"
            parts.append(f'<path class="top" d="M{self.x(histogram.top):.1f} {top + 1}v12">{tip}</path>')
        return parts


def exponent_chart(histograms: Sequence[Histogram]) -> str:
    """A row for each matrix op. Each gradient follows its activation, in the order of a backward pass."""
    labels, errors, gap, top, row_height = 330, 380, 24, 40, 15
    middle = (errors + _WIDTH) / 2
    activations = [histogram for histogram in histograms if not histogram.is_gradient]
    gradients = [histogram for histogram in histograms if histogram.is_gradient]
    height = len(activations) * row_height
    forward, backward = _Panel(errors, middle - gap / 2, activations), _Panel(middle + gap / 2, _WIDTH - 8, gradients)
    parts = forward.frame("activations", top, height) + backward.frame("gradients, as scaled", top, height)
    parts.append(_text(errors - 8, 14, "error", "end", "title"))
    by_name = {gradient.name: gradient for gradient in gradients}
    for index, activation in enumerate(activations):
        y, label = top + index * row_height, f"{activation.module} {activation.op}".strip()
        shortened = label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"
        parts += [_text(labels - 8, y + 11, shortened, "end", "label"), *forward.row(activation, y)]
        if activation.error is not None:
            parts.append(_text(errors - 8, y + 11, f"{100 * activation.error:.2g}%", "end", "error"))
        if activation.name in by_name:
            parts += backward.row(by_name[activation.name], y)
    return _svg(top + height + 24, "The exponents of each layer's activations and gradients", parts)
