"""A chart of speed-ups, as SVG: a row for each family, and a dot for each of its cases."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from onepass.bench.svg import BOLD, INK, LOSS, WIN, box, picture, text

_WIDTH = 880
_ROW = 24
_TOP = 62
_BOTTOM = 50
_PLOT_LEFT = 130
_PLOT_RIGHT = 520
_PEER_CHARACTERS = 36
_GRID, _BAND = "#d8dee4", "#f6f8fa"


class Row(NamedTuple):
    """A family, the speed-up of each of its cases, and the peers that those are over."""

    label: str
    speedups: Sequence[float]
    peers: str


def speedup_chart(title: str, rows: Sequence[Row]) -> str:
    """Draw the rows. The axis is logarithmic, so a loss lies as far from 1 as an equal win."""
    octaves = [math.log2(speedup) for row in rows for speedup in row.speedups]
    low, high = min([-1, *octaves]) - 0.2, max([1, *octaves]) + 0.2
    bottom = _TOP + _ROW * len(rows)

    def x_of(octave: float) -> float:
        return _PLOT_LEFT + (_PLOT_RIGHT - _PLOT_LEFT) * (octave - low) / (high - low)

    shapes = [
        *_line(_TOP - 8, "Operation", "Range", "Fastest peer", BOLD),
        *(box(0, y, _WIDTH, _ROW, _BAND) for y in range(_TOP, bottom, 2 * _ROW)),
    ]
    for tick in range(math.ceil(low), math.floor(high) + 1):
        shapes.append(box(x_of(tick) - 0.5, _TOP, 1, bottom - _TOP, _GRID if tick else INK))
        shapes.append(text(x_of(tick), bottom + 17, f"{2.0**tick:g}", "middle"))
    for y, row in zip(range(_TOP, bottom, _ROW), rows, strict=True):
        ends = dict.fromkeys(f"{end(row.speedups):.2f}" for end in (min, max))
        peers = textwrap.shorten(row.peers, _PEER_CHARACTERS, placeholder=" …")
        shapes += _line(y + 16, row.label, " to ".join(ends), peers)
        shapes += (
            f'<circle cx="{x_of(math.log2(speedup)):.1f}" cy="{y + _ROW // 2}" r="5" '
            f'fill="{WIN if speedup >= 1 else LOSS}" fill-opacity="0.7"/>'
            for speedup in row.speedups
        )
    legend = "Each dot is a case: the peer's time over onepass's. Right of 1, onepass is faster."
    shapes.append(text(_PLOT_LEFT, bottom + 38, legend, "start"))

    return picture(_WIDTH, bottom + _BOTTOM, title, shapes)


def _line(y: float, label: str, extent: str, peers: str, style: str = "") -> list[str]:
    return [
        text(_PLOT_LEFT - 12, y, label, "end", style),
        text(_PLOT_RIGHT + 90, y, extent, "end", style),
        text(_PLOT_RIGHT + 106, y, peers, "start", style),
    ]
