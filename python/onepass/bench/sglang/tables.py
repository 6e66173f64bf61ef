"""The performance page's sections on SGLang, generated from the engine's two records."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from onepass.bench.markdown import paragraph, table, verdict
from onepass.bench.sglang import sweep, timing
from onepass.bench.sglang.cases import cases_of
from onepass.bench.sglang.models import MODELS
from onepass.bench.sglang.profile import STAGES
from onepass.bench.sglang.timing import PEER

STEPS_RECORD = Path("docs/benchmarks/engines.json")
SWEEP_RECORD = Path("docs/benchmarks/engines-sweep.json")

_ITEMISED_PREFILL = "prefill-8k"


def sections(root: Path) -> Iterator[str]:
    """Yield the blocks of the sections on each record that the checkout at ``root`` has."""
    for path, section in (
        (STEPS_RECORD, prefill_section),
        (STEPS_RECORD, stage_section),
        (SWEEP_RECORD, sweep_section),
    ):
        if (root / path).is_file():
            yield from section(json.loads((root / path).read_text(encoding="utf-8")))


def prefill_section(record: timing.Record) -> Iterator[str]:
    """Yield a table of the prefills, and one of them by stage and by kernel."""
    timed = {name: case for name, case in record["cases"].items() if "kernel_us" in case}
    if not timed:
        return
    model = next(iter(timed)).split("/")[1]
    yield "## Prefill in SGLang"
    yield paragraph(
        f"{_origin(record, model)} Times are wall milliseconds of "
        "[these cases](sglang.md#speed). The last column compares only the time that kernels ran, "
        "in one profiled run."
    )
    rows = []
    for name, case in cases_of(MODELS[model]).items():
        if figures := timed.get(name):
            stock, ours = figures["peers"][PEER] / 1000, figures["us"] / 1000
            busy = sum(figures["peers_stage_us"][PEER].values()) / sum(figures["stage_us"].values())
            label = f"`{case.name}`: {case.description}"
            rows.append([label, f"{stock:.1f}", f"{ours:.1f}", *map(verdict, (stock / ours, busy))])
    yield table(["Case", PEER, "onepass", "Speed-up", "On the GPU"], rows, align="--:")
    if figures := timed.get(f"sglang/{model}/{_ITEMISED_PREFILL}"):
        yield paragraph(
            f"These are `{_ITEMISED_PREFILL}`'s microseconds on the GPU by stage, and each side's "
            "longest kernels. A kernel goes to a stage by its name, and the instances of a "
            "template count as one kernel."
        )
        yield _stage_table(_ITEMISED_PREFILL, figures)
        yield _kernel_table(figures)


def stage_section(record: timing.Record) -> Iterator[str]:
    """Yield a table of stages for each case that has floors, after their method."""
    cases = {name: case for name, case in record["cases"].items() if "floor_stage_us" in case}
    if not cases:
        return
    yield "## A decode step in SGLang"
    yield paragraph(
        f"{_origin(record, next(iter(cases)).split('/')[1])} Times are microseconds on the GPU in "
        "one profiled step of [these cases](sglang.md#speed). Each moment goes to the oldest "
        "running kernel, and a kernel goes to a stage by its name, so a fused one brings all its "
        "work to one stage. Launches are kernels, copies and memsets."
    )
    yield paragraph(
        "A floor is the time of the bytes that a stage must read, at the "
        f"{record['read_bytes_per_us'] / 1e6:.2f} TB/s that PyTorch's fastest read reached in the "
        "same run. Those are its weights, with as many experts as uniform routing is expected to "
        "touch, and each request's states, indexer keys and selected rows. Activations and writes "
        "do not count."
    )
    for name, case in cases.items():
        yield _stage_table(name.rpartition("/")[2], case)
    yield f"```sh\nonepass bench --engine sglang --json {STEPS_RECORD}\n```"


def sweep_section(record: sweep.Record) -> Iterator[str]:
    """Yield a table with a row for each batch and three columns for each context."""
    points = {(each["context"], each["batch"]): each for each in record["points"].values()}
    if not points:
        return

    def cells(context: int, batch: int) -> list[str]:
        if not (point := points.get((context, batch))):
            return ["-"] * 3
        stock, ours = point["peers"][PEER] / 1000, point["us"] / 1000
        return [f"{stock:.2f}", f"{ours:.2f}", verdict(stock / ours)]

    yield "## Batches and contexts in SGLang"
    yield paragraph(
        f"{_origin(record, sweep.MODEL.name)} Times are wall milliseconds: the median of "
        f"{sweep.TIMED_STEPS} intervals between the scheduler's launches of decode steps that "
        "have the whole batch. With one or two requests, the host's speed can set them."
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
        header += [f"{context // 1024}K: {PEER}", "onepass", "Speed-up"]
    rows = (
        [str(batch), *(cell for context in contexts for cell in cells(context, batch))]
        for batch in batches
    )
    yield table(header, rows, align="--:")
    yield f"```sh\nonepass bench --engine sglang --sweep --json {SWEEP_RECORD}\n```"


def _stage_table(name: str, case: timing.Figures) -> str:
    columns: dict[str, Mapping[str, float]] = {
        PEER: case["peers_stage_us"][PEER],
        "onepass": case["stage_us"],
        **({"Floor": case["floor_stage_us"]} if "floor_stage_us" in case else {}),
        f"{PEER}'s launches": case["peers_stage_launches"][PEER],
        "onepass's launches": case["stage_launches"],
    }
    rows = [
        [stage, *(f"{each[stage]:.0f}" if stage in each else "-" for each in columns.values())]
        for stage in STAGES
    ]
    rows.append(["All", *(f"{sum(each.values()):.0f}" for each in columns.values())])
    return table([f"`{name}`", *columns], rows, align="--:")


def _kernel_table(case: timing.Figures) -> str:
    stock, ours = (
        [f"`{name}`: {us:.0f}" for name, us in times.items()]
        for times in (case["peers_kernel_us"][PEER], case["kernel_us"])
    )
    return table([PEER, "onepass"], itertools.zip_longest(stock, ours, fillvalue="-"), align="---")


def _origin(record: timing.Run, model: str) -> str:
    return (
        f"{MODELS[model].title}, {record['layers']} layers with random weights, on one "
        f"{record['gpu']} on {record['date']}, from the sources with hash "
        f"`{record['source_hash'][:12]}`."
    )
