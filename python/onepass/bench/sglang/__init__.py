"""``onepass bench --engine sglang``: the plugin against stock, in the installed SGLang."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onepass.bench.record import save
from onepass.bench.sglang import agreement, timing
from onepass.bench.sglang.engine import EngineError

__all__ = ["EngineError", "print_distances", "print_times"]


def print_times(options: Mapping[str, Any], path: Path | None) -> int:
    """Time every case, write the record to ``path`` as it grows, and return the exit status."""
    start, record = time.monotonic(), timing.new_record(options)
    print(f"One rank of GLM-5.3 Flash with random weights, on {record['gpu']}", flush=True)
    for progress in timing.measure(record):
        print(f"{time.monotonic() - start:3.0f} s {progress}", flush=True)
        if path and record["cases"]:
            save(record, path)
    print(*timing.summary(record), sep="\n")
    return 0


def print_distances(options: Mapping[str, Any]) -> int:
    """Compare the stages, and return the exit status, which is 1 if any fails."""
    print("Starting three small engines; the first start compiles for minutes", flush=True)
    holds = True
    for finding in agreement.compare(options):
        print(finding, flush=True)
        holds &= finding.holds
    return int(not holds)
