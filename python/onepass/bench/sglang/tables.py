"""The performance page's sections on SGLang, generated from the engine's two records."""

import json
from collections.abc import Iterator
from pathlib import Path

from onepass.bench.markdown import paragraph, table, verdict
from onepass.bench.sglang import sweep, timing
from onepass.bench.sglang.models import MODELS
from onepass.bench.sglang.profile import STAGES
from onepass.bench.sglang.timing import PEER

STEPS_RECORD = Path("docs/benchmarks/engines.json")
SWEEP_RECORD = Path("docs/benchmarks/engines-sweep.json")


def sections(root: Path) -> Iterator[str]:
    """Yield the blocks of a section for each record that the checkout at ``root`` has."""
    for path, section in ((STEPS_RECORD, stage_section), (SWEEP_RECORD, sweep_section)):
        if (root / path).is_file():
            yield from section(json.loads((root / path).read_text(encoding="utf-8")))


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
    header = [PEER, "onepass", "Floor", f"{PEER}'s launches", "onepass's launches"]
    for name, case in cases.items():
        columns = (
            *(case["peers_stage_us"][PEER], case["stage_us"], case["floor_stage_us"]),
            *(case["peers_stage_launches"][PEER], case["stage_launches"]),
        )
        rows = [
            [stage, *(f"{column[stage]:.0f}" if stage in column else "-" for column in columns)]
            for stage in STAGES
        ]
        rows.append(["All", *(f"{sum(column.values()):.0f}" for column in columns)])
        yield table([f"`{name.rpartition('/')[2]}`", *header], rows, align="--:")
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


def _origin(record: timing.Run, model: str) -> str:
    return (
        f"{MODELS[model].title}, {record['layers']} layers with random weights, on one "
        f"{record['gpu']} on {record['date']}, from the sources with hash "
        f"`{record['source_hash'][:12]}`."
    )
