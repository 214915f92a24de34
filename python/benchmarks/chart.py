"""Draws a run's step times as SVG."""

from collections.abc import Sequence
from html import escape

from benchmarks.results import Result

_WIDTH, _LEFT, _SPAN, _BAR, _GAP, _TOP = 720, 90, 440, 16, 14, 44
_PEER, _BACKEND, _AMPC = "#9aa3ad", "#8db8e8", "#1f66c1"


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'


def chart(results: Sequence[Result], hardware: str) -> str:
    """Each workload has its own scale, on which its longest bar fills the width."""
    parts, y = [], _TOP
    for result in results:
        shown = (result.best(), _PEER), (result.find("ampc-backend"), _BACKEND), (result.find("ampc"), _AMPC)
        bars = [(timing, colour) for timing, colour in shown if timing]
        scale = _SPAN / max((timing.median_ms for timing, _ in bars), default=1)
        parts.append(_text(_LEFT - 10, y + len(bars) * _BAR / 2 + 4, result.workload, 'text-anchor="end"'))
        top = y
        for timing, colour in bars:
            length = timing.median_ms * scale
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="{_BAR - 2}" fill="{colour}"/>')
            parts.append(_text(_LEFT + length + 6, y + _BAR - 4, f"{timing.median_ms:.3g} ms, {timing.contender}"))
            y += _BAR
        parts.append(f'<path d="M{_LEFT + result.floor_ms * scale:.0f} {top - 2}v{_BAR + 2}" stroke="#000"/>')
        y += _GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" font-family="sans-serif" '
            'font-size="12"><rect width="100%" height="100%" fill="#fff"/>',
            _text(10, 18, f"One training step on {hardware}. Shorter is better.", 'font-weight="bold"'),
            _text(10, 33, "Grey is the fastest PyTorch peer. The tick is the plain matrix work at the machine's peak."),
            *parts,
            "</svg>\n",
        ]
    )
