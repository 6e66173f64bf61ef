"""The performance page says what the record says."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from onepass.bench import report
from onepass.bench.engines import tables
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


@pytest.mark.parametrize(("hash_digit", "sources"), [("0", "the same"), ("1", "other")])
def test_a_second_gpu_has_its_own_floors(record, hash_digit, sources):
    record["cases"]["masked-sweep/q1-s1"] = record["cases"]["mtp-norm/t1"]
    second = record | {"gpu": "NVIDIA H200", "source_hash": hash_digit * 64}
    second["ceilings"] = {"launch_us": 1.0, "bytes_per_us": 4e6}
    second["cases"] = {
        name: record["cases"][name] | {"us": 100.0}
        for name in ("gqa-decode/b8-l8192", "masked-sweep/q1-s1")
    }
    page = report.render(record, second)[report.PAGE]
    assert f"from {sources} sources" in page.replace("\n", " ")
    assert "| Speed-up | H200 (floor) |\n" in page
    assert "| **0.80, a loss** | 100.0 (75.00) |\n" in page
    assert "| 1.50 | - |\n" in page
    assert "| 1 query | 2.00 (100.0) |\n" in page


def test_the_chart_has_a_dot_for_each_case_against_its_fastest_peer(record):
    chart = ElementTree.fromstring(report.render(record)[report.RECORD.with_suffix(".svg")])
    labels = {text.text: float(text.get("x")) for text in chart.findall("{*}text")}
    assert {"gqa-decode", "0.80 to 1.50", "FlashAttention 3, cuDNN"} <= labels.keys()
    win, loss = chart.findall("{*}circle")
    assert labels["0.5"] < float(loss.get("cx")) < labels["1"] < float(win.get("cx")) < labels["2"]
    assert win.get("fill") != loss.get("fill")


def test_a_record_without_peers_renders(record):
    for figures in record["cases"].values():
        figures["peers"] = {}
    ElementTree.fromstring(report.render(record)[report.RECORD.with_suffix(".svg")])


@pytest.mark.skipif(not (ROOT / report.RECORD).exists(), reason="there is no record yet")
def test_the_committed_page_matches_the_committed_record():
    paths = (ROOT / report.RECORD, ROOT / report.SECOND_RECORD)
    records = map(load, filter(Path.exists, paths))
    texts = report.render(*records, engines=tables.sections(ROOT)) | tables.charts(ROOT)
    for path, text in texts.items():
        assert (ROOT / path).read_text(encoding="utf-8") == text, "run `onepass bench --report`"
