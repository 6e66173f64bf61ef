"""The few shapes that the benchmark's charts are made of."""

from collections.abc import Iterable
from html import escape

INK, WIN, LOSS = "#1f2328", "#2a78b5", "#d1603d"
BOLD = ' font-weight="bold"'


def picture(width: int, height: int, title: str, shapes: Iterable[str]) -> str:
    """Return a whole SVG file. Its white background keeps the text legible on a dark page."""
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    heading = text(width / 2, 24, title, "middle", f' font-size="15"{BOLD}')
    return "\n".join([opening, box(0, 0, width, height, "#fff"), heading, *shapes, "</svg>", ""])


def box(x: float, y: float, width: float, height: float, fill: str) -> str:
    """Return a filled rectangle."""
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def text(x: float, y: float, content: str, anchor: str, style: str = "") -> str:
    """Return a line of text, whose ``anchor`` is its start, middle or end."""
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}"{style}>{escape(content)}</text>'
