"""Charts as SVG: one engine's GPU time by stage, and every engine's speed-ups."""

from collections.abc import Iterator, Mapping

from onepass.bench import svg
from onepass.bench.engines import ENGINES
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.profile import STAGES
from onepass.bench.engines.record import Figures, Record, cases_in

_WIDTH = 880
_TOP = 72
_FIRST_ENGINE = 42
_BAR = 18
_ROW = _BAR + 3
_GAP = 14
_LEFT = 190
_LONGEST = 600
_HEADLINES = {
    "prefill-8k": "Prefill of 8192 tokens",
    "prefill-32k": "Prefill of 32,768 tokens",
    "decode-b1": "Decode of one request",
    "decode-b32": "Decode of 32 requests",
}
_COLOURS = dict(
    zip(
        STAGES,
        ("#8e5fb5", "#2a78b5", "#5fb0d9", "#2e9e6b", "#9bcf6a", "#d1603d", "#e9b44c", "#b6bec7"),
        strict=True,
    )
)


def stage_chart(title: str, peer: str, cases: Mapping[str, Figures]) -> str:
    """Draw the cases. Each has its own scale, on which the longer bar fills the width."""
    shapes, y = list(_legend()), _TOP
    for name, case in cases.items():
        if not case["stage_us"]:
            continue
        sides = {peer: case["peers_stage_us"][peer], "onepass": case["stage_us"]}
        if "floor_stage_us" in case:
            sides["floor"] = case["floor_stage_us"]
        scale = _LONGEST / max(sum(times.values()) for times in sides.values())
        shapes.append(svg.text(12, y + _BAR + 5, name, "start", svg.BOLD))
        for side, times in sides.items():
            shapes += _bar(y, side, times, scale)
            y += _ROW
        y += _GAP
    return svg.picture(_WIDTH, y, title, shapes)


def speedup_chart(record: Record) -> str:
    """Draw a bar for each case that all engines have, on one scale, with a mark at 1."""
    speedups = {
        engine: {
            _HEADLINES[case]: min(figures["peers"].values()) / figures["us"]
            for case in _HEADLINES
            if (figures := cases_in(record, engine).get(case))
        }
        for engine in record["engines"]
    }
    scale = _LONGEST / max([1, *(x for each in speedups.values() for x in each.values())])
    shapes, y = [], _FIRST_ENGINE
    for engine, run in record["engines"].items():
        shapes.append(svg.text(12, y + 13, ENGINES[engine].plugin.title, "start", svg.BOLD))
        shapes.append(
            svg.text(_LEFT, y + 13, f"{MODELS[run['model']].title}, {run['gpu']}", "start")
        )
        for title, speedup in speedups[engine].items():
            y += _ROW
            shapes += [
                svg.text(_LEFT - 8, y + 13, title, "end"),
                svg.box(_LEFT, y, speedup * scale, _BAR, svg.WIN if speedup >= 1 else svg.LOSS),
                svg.box(_LEFT + scale - 0.5, y, 1, _ROW, svg.INK),
                svg.text(_LEFT + max(speedup, 1) * scale + 6, y + 13, f"{speedup:.2f}", "start"),
            ]
        y += _ROW + _GAP
    legend = "A bar is the stock engine's time over its time with onepass. The line is at 1."
    shapes.append(svg.text(_LEFT, y + 4, legend, "start"))
    return svg.picture(_WIDTH, y + _GAP + 4, "Speed-up of whole steps with onepass", shapes)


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
