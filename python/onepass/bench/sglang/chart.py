"""A chart of each case's GPU time by stage, as SVG: bars for stock, onepass and any floor."""

from collections.abc import Iterator, Mapping

from onepass.bench import svg
from onepass.bench.sglang.profile import STAGES
from onepass.bench.sglang.timing import PEER, Record

_WIDTH = 880
_TOP = 72
_BAR = 18
_ROW = _BAR + 3
_GAP = 14
_LEFT = 190
_LONGEST = 600
_COLOURS = dict(
    zip(
        STAGES,
        ("#8e5fb5", "#2a78b5", "#5fb0d9", "#2e9e6b", "#9bcf6a", "#d1603d", "#e9b44c", "#b6bec7"),
        strict=True,
    )
)


def stage_chart(title: str, record: Record) -> str:
    """Draw the record. Each case has its own scale, on which the longer bar fills the width."""
    shapes, y = list(_legend()), _TOP
    for name, case in record["cases"].items():
        sides = {PEER: case["peers_stage_us"][PEER], "onepass": case["stage_us"]}
        if "floor_stage_us" in case:
            sides["floor"] = case["floor_stage_us"]
        scale = _LONGEST / max(sum(times.values()) for times in sides.values())
        shapes.append(svg.text(12, y + _BAR + 5, name.rpartition("/")[2], "start", svg.BOLD))
        for side, times in sides.items():
            shapes += _bar(y, side, times, scale)
            y += _ROW
        y += _GAP
    return svg.picture(_WIDTH, y, title, shapes)


def _legend() -> Iterator[str]:
    x = 90.0
    for stage, colour in _COLOURS.items():
        yield svg.box(x, 41, 11, 11, colour)
        yield svg.text(x + 15, 51, stage, "start")
        x += 34 + 6.3 * len(stage)


def _bar(y: int, side: str, times: Mapping[str, float], scale: float) -> Iterator[str]:
    yield svg.text(_LEFT - 8, y + 13, side, "end")
    x: float = _LEFT
    for stage, us in times.items():
        yield svg.box(x, y, us * scale, _BAR, _COLOURS[stage])
        x += us * scale
    yield svg.text(x + 6, y + 13, f"{sum(times.values()) / 1000:.2f} ms", "start")
