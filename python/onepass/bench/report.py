"""The performance page, generated from a record."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onepass.bench.case import COVERED_BYTES, MAX_SETS, MIN_SETS, Case
from onepass.bench.cases import CASES
from onepass.bench.chart import Row, speedup_chart
from onepass.bench.markdown import paragraph, table, verdict
from onepass.bench.record import (
    PORTABLE,
    PORTABLE_PREFIX,
    Ceilings,
    Figures,
    Outcomes,
    Record,
    portable_id,
)
from onepass.bench.timing import REST_SECONDS, RESTED_FLOPS_PER_BYTE, TIMED_REPLAYS

RECORD = Path("docs/benchmarks/h100.json")
SECOND_RECORD = RECORD.with_stem("h200")
PAGE = Path("docs/performance.md")


def floor_us(figures: Figures, ceilings: Ceilings) -> float:
    """Return the time of the smallest kernel, or of the case's work at peak rate if longer."""
    products_us = 0.0
    if "flops" in figures:
        is_fp8 = figures.get("fp8_products")
        products_us = figures["flops"] / ceilings["fp8_flops_per_us" if is_fp8 else "flops_per_us"]
    return max(ceilings["launch_us"], figures["bytes"] / ceilings["bytes_per_us"], products_us)


def rates(figures: Figures) -> dict[str, str]:
    """Return the rates that onepass achieved, and any peak memory, rounded, by unit."""
    by_unit = {"TB/s": f"{figures['bytes'] / figures['us'] / 1e6:.2f}"}
    if "flops" in figures:
        by_unit["TFLOP/s"] = f"{figures['flops'] / figures['us'] / 1e6:.0f}"
    if "peak_bytes" in figures:
        by_unit["GiB at peak"] = f"{figures['peak_bytes'] / 2**30:.2f}"
    return by_unit


def speedup(figures: Figures) -> tuple[float, str] | None:
    """Return the fastest peer's time over ours, and its name, if any peer was measured."""
    return min(((us / figures["us"], peer) for peer, us in figures["peers"].items()), default=None)


def render(
    record: Record,
    second: Record | None = None,
    engines: Iterable[str] = (),
    *,
    source: Path = RECORD,
) -> dict[Path, str]:
    """Return the text of the page and of its chart, by path.

    ``second`` is from another GPU, and ``engines`` are the blocks of the sections on whole engines.
    The page of any ``source`` but the published record lies beside it.
    """
    page, chart = (
        PAGE if source == RECORD else source.with_suffix(".md"),
        source.with_suffix(".svg"),
    )
    title = f"Speed-up over the fastest peer measured, {record['gpu']}"
    blocks = [
        "# Performance",
        f"<!-- Generated from {source} by `onepass bench --report`. Do not edit. -->",
        *_summary(record, second),
        f"![{title}]({chart.relative_to(page.parent)})",
        *_families(record, second),
        *_kept(record),
        *_not_measured(record),
        *_method(record["ceilings"]),
        *engines,
    ]
    return {
        page: "\n\n".join(blocks) + "\n",
        chart: speedup_chart(title, list(_chart_rows(record))),
    }


def _chart_rows(record: Record) -> Iterator[Row]:
    for family, cases in _by_family(record):
        if bests := [best for case in cases if (best := speedup(record["cases"][case.id]))]:
            peers = dict.fromkeys(peer.partition(",")[0] for _, peer in bests)  # Without variants.
            yield Row(family, [factor for factor, _ in bests], ", ".join(peers))


def _by_family(record: Record) -> Iterator[tuple[str, list[Case[Any]]]]:
    cases = (case for case in CASES.values() if case.id in record["cases"])
    for family, members in itertools.groupby(cases, lambda case: case.family):
        yield family, list(members)


def _summary(record: Record, second: Record | None) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    tests = record["tests"]
    yield paragraph(
        f"Measured on an {record['gpu']} on {record['date']}, with {versions}, from the sources "
        f"with hash `{record['source_hash'][:12]}`."
        + (f" With those, {_outcomes(tests)}." if any(tests.values()) else "")
    )
    yield paragraph(
        "Times are microseconds per call. The speed-up is the fastest measured peer's time over "
        "ours, so below 1 is a loss. Some strong peers were [not measured](#peers-not-measured)."
    )
    if any("kept_from" in figures for figures in record["cases"].values()):
        yield "Some peers' times are [kept from earlier runs](#peers-timed-earlier)."
    if second:
        yield paragraph(_second_summary(record, second))
    if simulated := record.get("simulated_tests"):
        yield paragraph(
            f"The columns marked sm_{PORTABLE} are the kernels for that chip, within its limits "
            f"but on this {_model(record)}. They show what those kernels cost here, and not how "
            "fast any other GPU is. "
            + " ".join(f"As sm_{name}, {_outcomes(each)}." for name, each in simulated.items())
        )


def _outcomes(tests: Outcomes) -> str:
    return f"{tests['passed']} CUDA tests passed and {tests['failed']} failed"


def _second_summary(record: Record, second: Record) -> str:
    sources = "the same sources"
    if second["source_hash"] != record["source_hash"]:
        sources = f"other sources, with hash `{second['source_hash'][:12]}`"
    ceilings = second["ceilings"]
    return (
        f"The figures marked {_model(second)} are onepass alone on one {second['gpu']}, on "
        f"{second['date']}, from {sources}. There {_outcomes(second['tests'])}. "
        f"Its floors come from its own limits, such as "
        f"{ceilings['bytes_per_us'] / 1e6:.2f} TB/s, and its record is "
        f"[`{SECOND_RECORD.name}`]({SECOND_RECORD.relative_to(PAGE.parent)})."
    )


def _model(record: Record) -> str:
    """Shorten a name such as "NVIDIA H100 80GB HBM3" to "H100"."""
    return record["gpu"].removeprefix("NVIDIA ").split()[0]


def _families(record: Record, second: Record | None) -> Iterator[str]:
    for family, cases in _by_family(record):
        yield f"## {family}"
        yield paragraph(cases[0].work)
        if not cases[0].cell:
            yield _comparison(cases, record, second)
            continue
        yield _grid(cases, record, second)
        portable = {
            case.cell: _time(figures["us"])
            for case in cases
            if case.cell and (figures := record["cases"].get(portable_id(case)))
        }
        if portable:
            yield _cells(f"sm_{PORTABLE}", portable)


def _grid(cases: Sequence[Case[Any]], record: Record, second: Record | None) -> str:
    cells = {case.cell: _time(record["cases"][case.id]["us"]) for case in cases if case.cell}
    for case in cases:
        if second and case.cell and case.id in second["cases"]:
            cells[case.cell] += f" ({_time(second['cases'][case.id]['us'])})"
    return _cells(f"({_model(second)})" if second else "", cells)


def _cells(corner: str, cells: Mapping[tuple[str, str], str]) -> str:
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    lines = ([row, *(cells.get((row, column), "-") for column in columns)] for row in rows)
    return table([corner, *columns], lines, align="--:")


def _comparison(cases: Sequence[Case[Any]], record: Record, second: Record | None) -> str:
    figures = {case: record["cases"][case.id] for case in cases}
    peers = list(
        dict.fromkeys(
            peer for case in cases for peer in case.peers() if peer in figures[case]["peers"]
        )
    )
    header = ["Case", "onepass", "Floor", *rates(figures[cases[0]]), *peers, "Speed-up"]
    lines = [_row(case.variant, figures[case], peers, record["ceilings"]) for case in cases]
    portable = [record["cases"].get(portable_id(case)) for case in cases]
    if any(portable):
        header.append(f"sm_{PORTABLE}")
        for each, line in zip(portable, lines, strict=True):
            line.append(_time(each["us"] if each else None))
    if second:
        header.append(f"{_model(second)} (floor)")
        for case, line in zip(cases, lines, strict=True):
            line.append(_time_and_floor(second["cases"].get(case.id), second["ceilings"]))
    return table(header, lines, align="--:")


def _time_and_floor(figures: Figures | None, ceilings: Ceilings) -> str:
    return f"{_time(figures['us'])} ({_time(floor_us(figures, ceilings))})" if figures else "-"


def _row(name: str, figures: Figures, peers: Sequence[str], ceilings: Ceilings) -> list[str]:
    best = speedup(figures)
    return [
        f"`{name}`",
        _time(figures["us"]),
        _time(floor_us(figures, ceilings)),
        *rates(figures).values(),
        *(_time(figures["peers"].get(peer)) for peer in peers),
        verdict(best[0]) if best else "-",
    ]


def _kept(record: Record) -> Iterator[str]:
    places: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, figures in record["cases"].items():
        for peer, date in figures.get("kept_from", {}).items():
            places[peer, date].append(name)
    if places:
        yield "## Peers timed earlier"
        yield paragraph(
            "These times are from earlier runs of the same cases, with the same model of GPU and "
            "the same versions. Cards differ by a few percent. A chain that includes an operation "
            "of ours has it as it was then."
        )
        yield _peer_table("Timed on", places)


def _not_measured(record: Record) -> Iterator[str]:
    places: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, figures in record["cases"].items():
        if name.startswith(PORTABLE_PREFIX):
            continue
        case = CASES[name]
        for peer in case.peers():
            if peer not in figures["peers"]:
                places[peer, figures["not_measured"].get(peer, "not run")].append(name)
        for peer, reason in case.absent_peers.items():
            places[peer, reason].append(name)
    yield "## Peers not measured"
    yield "Any of these may be faster than every peer above, and than onepass."
    yield _peer_table("Why", places)


def _peer_table(heading: str, places: Mapping[tuple[str, str], Sequence[str]]) -> str:
    """Give a row to each peer and remark, with the cases that it is true of."""
    rows = ([peer, _abbreviate(names), remark] for (peer, remark), names in places.items())
    return table(["Peer", "Cases", heading], rows, align="---")


def _abbreviate(names: Sequence[str]) -> str:
    """List cases, naming a whole family once."""
    partial = {case.family for case in CASES.values() if case.id not in names}
    labels = (name if CASES[name].family in partial else CASES[name].family for name in names)
    return ", ".join(f"`{label}`" for label in dict.fromkeys(labels))


def _method(ceilings: Ceilings) -> Iterator[str]:
    yield "## Method"
    yield paragraph(
        "Inputs are random normal, in bfloat16 unless stated. A case gets enough independent input "
        f"sets for the bytes that it touches to cover {COVERED_BYTES // 10**6} MB, at least "
        f"{MIN_SETS} and at most {MAX_SETS}, so all but the smallest cases miss L2. One CUDA graph "
        f"makes the call on each set in turn. The figure is the median of {TIMED_REPLAYS} replays "
        "after a warm-up, per call; replays are queued ahead, so no host time is in it. A case "
        "fails if one of its kernels reports a bad value. A case with at least "
        f"{RESTED_FLOPS_PER_BYTE} operations for each byte starts after {REST_SECONDS} s of rest, "
        "since it is slower straight after another such case. A record that was resumed may be of "
        "several cards, which differ by a few percent."
    )
    yield paragraph(
        "Peers get equal inputs and the same method, after their results are checked against ours. "
        "`torch.compile` is the operation in plain PyTorch, compiled for each shape in the default "
        "mode. cuDNN is called through PyTorch's `scaled_dot_product_attention`. FLA is "
        "flash-linear-attention, tuned for each case over all its configurations, with the GPU to "
        "itself. `torch.compile` tunes beside other processes, so its times move more between "
        "runs. vLLM's and SGLang's kernels are called from their wheels as their models call them, "
        "but on the versions of their dependencies above, which need not be those that they pin."
    )
    yield paragraph(
        "TB/s counts the fewest bytes that the operation must read and write. The floor is the "
        f"time of those bytes at the memory's rated {ceilings['bytes_per_us'] / 1e6:.2f} TB/s, "
        "which no kernel quite reaches, or that of a one-element kernel, "
        f"{ceilings['launch_us']:.2f} µs, if that is longer."
    )
    if "flops_per_us" in ceilings:
        yield paragraph(
            "TFLOP/s counts attention's two matrix products, over the scores that the mask leaves. "
            "Where it is given, the floor is also at least their time at the tensor cores' "
            f"{ceilings['flops_per_us'] / 1e6:.0f} TFLOP/s. That rate is for the highest clock, "
            "which the GPU need not hold under load."
        )
    if "fp8_flops_per_us" in ceilings:
        yield paragraph(
            "A projection counts two operations for each weight and token. Where its operands are "
            f"FP8, the floor takes their rate, {ceilings['fp8_flops_per_us'] / 1e6:.0f} TFLOP/s."
        )
    yield (
        "```sh\n"
        f"onepass bench --record {RECORD}  # on the GPU, at the root of a checkout\n"
        f"onepass bench --record {RECORD} --resume  # adds what that run did not reach\n"
        f"onepass bench --record new.json --keep-peers {RECORD}  # times only new peers\n"
        "onepass bench --report  # anywhere: writes this page\n"
        "onepass bench --json mine.json && onepass bench --report --json mine.json  # for any GPU\n"
        "onepass bench gqa-decode --no-peers  # a quick look at some cases\n"
        "onepass bench --sweep gqa-decode  # series of sizes, and their cliffs\n"
        "```"
    )


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.2f}" if us < 100 else f"{us:.1f}"
