"""The blocks that the generated page is made of."""

import textwrap
from collections.abc import Iterable, Sequence


def paragraph(text: str) -> str:
    """Wrap prose as the written pages are."""
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, align: str) -> str:
    """Return a table. ``align`` is the rule below each heading but the first."""
    lines = [header, ["---", *[align] * (len(header) - 1)], *rows]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def verdict(speedup: float) -> str:
    """Return a speed-up, in bold if it is a loss."""
    return f"{speedup:.2f}" if speedup >= 1 else f"**{speedup:.2f}, a loss**"
