"""The performance page's sections on whole engines, and their chart, from the two records."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onepass.bench.engines import ENGINES
from onepass.bench.engines.chart import speedup_chart
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.profile import STAGES
from onepass.bench.engines.record import Figures, Origin, Record, cases_in
from onepass.bench.engines.sglang import sweep
from onepass.bench.markdown import paragraph, table, verdict

STEPS_RECORD = Path("docs/benchmarks/engines.json")
SWEEP_RECORD = Path("docs/benchmarks/engines-sweep.json")

_ITEMISED_PREFILL = "prefill-8k"


def sections(root: Path) -> Iterator[str]:
    """Yield the blocks of the sections on each record that the checkout at ``root`` has."""
    if record := _load(root / STEPS_RECORD):
        for engine in record["engines"]:
            yield from prefill_section(record, engine)
            yield from stage_section(record, engine)
    if record := _load(root / SWEEP_RECORD):
        yield from sweep_section(record)


def charts(root: Path) -> dict[Path, str]:
    """Return the chart of each engine's speed-ups by its path, if the checkout has their record."""
    record = _load(root / STEPS_RECORD)
    return {STEPS_RECORD.with_suffix(".svg"): speedup_chart(record)} if record else {}


def prefill_section(record: Record, engine: str) -> Iterator[str]:
    """Yield a table of an engine's prefills, and one of them by stage and by kernel."""
    timed = {name: case for name, case in cases_in(record, engine).items() if case.get("kernel_us")}
    if not timed:
        return
    kind, run = ENGINES[engine], record["engines"][engine]
    peer = kind.plugin.title
    yield f"## Prefill in {peer}"
    yield paragraph(
        f"{_origin(run, run['model'], record['source_hash'])} Times are wall milliseconds of "
        f"[these cases]({engine}.md#speed). The last column compares only the time that kernels "
        "ran, in one profiled run."
    )
    rows = []
    for case in kind.cases_of(MODELS[run["model"]]).values():
        if figures := timed.get(case.name):
            stock, ours = figures["peers"][peer] / 1000, figures["us"] / 1000
            busy = sum(figures["peers_stage_us"][peer].values()) / sum(figures["stage_us"].values())
            label = f"`{case.name}`: {case.description}"
            rows.append([label, f"{stock:.1f}", f"{ours:.1f}", *map(verdict, (stock / ours, busy))])
    yield table(["Case", peer, "onepass", "Speed-up", "On the GPU"], rows, align="--:")
    if figures := timed.get(_ITEMISED_PREFILL):
        yield paragraph(
            f"These are `{_ITEMISED_PREFILL}`'s microseconds on the GPU by stage, and each side's "
            "longest kernels. A kernel goes to a stage by its name, and the instances of a "
            "template count as one kernel."
        )
        yield _stage_table(peer, _ITEMISED_PREFILL, figures)
        yield _kernel_table(peer, figures)


def stage_section(record: Record, engine: str) -> Iterator[str]:
    """Yield a table of stages for each of an engine's decode steps without drafts."""
    cases = {
        name: case
        for name, case in cases_in(record, engine).items()
        if name.startswith("decode-") and case["stage_us"]
    }
    if not cases:
        return
    peer, run = ENGINES[engine].plugin.title, record["engines"][engine]
    yield f"## A decode step in {peer}"
    yield paragraph(
        f"{_origin(run, run['model'], record['source_hash'])} Times are microseconds on the GPU in "
        f"one profiled step of [these cases]({engine}.md#speed). Each moment goes to the oldest "
        "running kernel, and a kernel goes to a stage by its name, so a fused one brings all its "
        "work to one stage. Launches are kernels, copies and memsets."
    )
    if any("floor_stage_us" in case for case in cases.values()):
        yield paragraph(
            "A floor is the time of the bytes that a stage must read, at the "
            f"{run['read_bytes_per_us'] / 1e6:.2f} TB/s that PyTorch's fastest read reached in "
            "the same run. Those are its weights, with as many experts as uniform routing is "
            "expected to touch, and each request's states, indexer keys and selected rows. "
            "Activations and writes do not count."
        )
    for name, case in cases.items():
        yield _stage_table(peer, name, case)
    resume = "" if engine == next(iter(record["engines"])) else " --resume"
    yield f"```sh\nonepass bench --engine {engine} --json {STEPS_RECORD}{resume}\n```"


def sweep_section(record: sweep.Record) -> Iterator[str]:
    """Yield a table with a row for each batch and three columns for each context."""
    points = {(each["context"], each["batch"]): each for each in record["points"].values()}
    if not points:
        return

    def cells(context: int, batch: int) -> list[str]:
        if not (point := points.get((context, batch))):
            return ["-"] * 3
        stock, ours = point["peers"][sweep.PEER] / 1000, point["us"] / 1000
        return [f"{stock:.2f}", f"{ours:.2f}", verdict(stock / ours)]

    yield "## Batches and contexts in SGLang"
    yield paragraph(
        f"{_origin(record, sweep.MODEL.name, record['source_hash'])} Times are wall "
        f"milliseconds: the median of {sweep.TIMED_STEPS} intervals between the scheduler's "
        "launches of decode steps that have the whole batch. With one or two requests, the host's "
        "speed can set them."
    )
    yield paragraph(
        "A batch's requests share their context through the prefix cache, and each has "
        f"{sweep.OWN_TOKENS} more tokens, and states, of its own. So on both sides they read the "
        "same indexer keys and select among the same rows, which L2 can then serve. Unrelated "
        "requests would take longer, and 256 of 128K tokens would not fit."
    )
    contexts, batches = (sorted(set(axis)) for axis in zip(*points, strict=True))
    header = ["Batch"]
    for context in contexts:
        header += [f"{context // 1024}K: {sweep.PEER}", "onepass", "Speed-up"]
    rows = (
        [str(batch), *(cell for context in contexts for cell in cells(context, batch))]
        for batch in batches
    )
    yield table(header, rows, align="--:")
    yield f"```sh\nonepass bench --engine sglang --sweep --json {SWEEP_RECORD}\n```"


def _stage_table(peer: str, name: str, case: Figures) -> str:
    columns: dict[str, Mapping[str, float]] = {
        peer: case["peers_stage_us"][peer],
        "onepass": case["stage_us"],
        **({"Floor": case["floor_stage_us"]} if "floor_stage_us" in case else {}),
        f"{peer}'s launches": case["peers_stage_launches"][peer],
        "onepass's launches": case["stage_launches"],
    }
    rows = [
        [stage, *(f"{each[stage]:.0f}" if stage in each else "-" for each in columns.values())]
        for stage in STAGES
    ]
    rows.append(["All", *(f"{sum(each.values()):.0f}" for each in columns.values())])
    return table([f"`{name}`", *columns], rows, align="--:")


def _kernel_table(peer: str, case: Figures) -> str:
    stock, ours = (
        [f"`{name}`: {us:.0f}" for name, us in times.items()]
        for times in (case["peers_kernel_us"][peer], case["kernel_us"])
    )
    return table([peer, "onepass"], itertools.zip_longest(stock, ours, fillvalue="-"), align="---")


def _origin(origin: Origin, model: str, source_hash: str) -> str:
    return (
        f"{MODELS[model].title}, {origin['layers']} layers with random weights, on one "
        f"{origin['gpu']} on {origin['date']}, from the sources with hash `{source_hash[:12]}`."
    )


def _load(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None
