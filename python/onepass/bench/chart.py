"""A bar chart of speed-ups, as SVG."""

import math
from collections.abc import Mapping
from html import escape

_WIDTH = 760
_ROW = 20
_TOP = 36
_BOTTOM = 28
_PLOT_LEFT = 230
_PLOT_RIGHT = 540
_WIN, _LOSS, _GRID, _INK = "#2a78b5", "#d1603d", "#d8dee4", "#1f2328"


def speedup_chart(title: str, bars: Mapping[str, tuple[float, str]]) -> str:
    """Draw each label's speed-up and the peer it is over.

    The axis is logarithmic and bars start at 1, so a loss points left, as far as an equal win
    points right.
    """
    octaves = [math.log2(speedup) for speedup, _ in bars.values()]
    low, high = math.floor(min([0, *octaves])), math.ceil(max([1, *octaves]))
    bottom = _TOP + _ROW * len(bars)

    def x_of(octave: float) -> float:
        return _PLOT_LEFT + (_PLOT_RIGHT - _PLOT_LEFT) * (octave - low) / (high - low)

    shapes = [_text(_WIDTH / 2, 22, title, "middle")]
    for tick in range(low, high + 1):
        shapes.append(_box(x_of(tick) - 0.5, _TOP, 1, bottom - _TOP, _GRID if tick else _INK))
        shapes.append(_text(x_of(tick), bottom + 16, f"{2.0**tick:g}", "middle"))
    for row, (label, (speedup, peer)) in enumerate(bars.items()):
        y = _TOP + _ROW * row
        left, right = sorted((x_of(0), x_of(math.log2(speedup))))
        shapes.append(_text(_PLOT_LEFT - 8, y + 14, label, "end"))
        shapes.append(_box(left, y + 3, right - left, _ROW - 6, _WIN if speedup >= 1 else _LOSS))
        shapes.append(_text(_PLOT_RIGHT + 44, y + 14, f"{speedup:.2f}", "end"))
        shapes.append(_text(_PLOT_RIGHT + 52, y + 14, peer, "start"))

    height = bottom + _BOTTOM
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12" fill="{_INK}">'
    )
    background = _box(0, 0, _WIDTH, height, "#fff")  # Keeps the text legible on a dark page.
    return "\n".join([opening, background, *shapes, "</svg>", ""])


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
