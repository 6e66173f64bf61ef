"""The performance page says what the record says."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from onepass.bench import report
from onepass.bench.record import load

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "line",
    [
        "| Case | onepass | Floor | TB/s | cuDNN, attention alone | FlashAttention 3 | Speed-up |",
        "| `t1` | 2.00 | 1.00 | 0.05 | - |",
        "| `b1-l1024` | 4.00 | 2.00 | 1.00 | 8.00 | 6.00 | 1.50 |",
        "| `b8-l8192` | 200.0 | 150.0 | 1.50 | 160.0 | - | **0.80, a loss** |",
        r"| FlashAttention 3 | `gqa-decode/b8-l8192` | TypeError: int \| None |",
        "| torch.compile | `mtp-norm/t1` | not run |",
    ],
    ids=["header", "launch-bound", "fastest peer", "loss", "failed peer", "skipped peer"],
)
def test_the_page_has(record, line):
    assert line in report.render(record)[report.PAGE].splitlines()


def test_a_sweep_is_a_grid(record):
    times = {"q16-s64": 10.0, "q16-s8": 20.0, "q32-s8": 30.0}
    for variant, us in times.items():
        figures = {"us": us, "bytes": 1, "peers": {}, "not_measured": {}}
        record["cases"][f"masked-sweep/{variant}"] = figures
    lines = report.render(record)[report.PAGE].splitlines()
    assert any(line.endswith(" | 10.00 | 20.00 |") for line in lines)
    assert any(line.endswith(" | - | 30.00 |") for line in lines)


def test_in_the_chart_a_win_points_right_and_a_loss_left(record):
    chart = ElementTree.fromstring(report.render(record)[report.CHART])
    *_, win, loss = chart.findall("{*}rect")
    assert float(loss.get("x")) + float(loss.get("width")) == pytest.approx(float(win.get("x")))
    assert float(win.get("width")) > float(loss.get("width")) > 0
    assert win.get("fill") != loss.get("fill")


def test_a_record_without_peers_renders(record):
    for figures in record["cases"].values():
        figures["peers"] = {}
    ElementTree.fromstring(report.render(record)[report.CHART])


@pytest.mark.skipif(not (ROOT / report.RECORD).exists(), reason="there is no record yet")
def test_the_committed_page_matches_the_committed_record():
    for path, text in report.render(load(ROOT / report.RECORD)).items():
        assert (ROOT / path).read_text(encoding="utf-8") == text, "run `onepass bench --report`"
