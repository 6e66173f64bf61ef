"""The ``onepass bench`` command."""

import argparse
import fnmatch
import gc
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from onepass._native import SIMULATED, cuda_problem
from onepass.bench import report
from onepass.bench.case import Case
from onepass.bench.cases import CASES, SERIES
from onepass.bench.cuda_tests import in_source_checkout, run_cuda_tests
from onepass.bench.engines import ENGINES, tables
from onepass.bench.engines.command import print_distances, print_sweep, print_times
from onepass.bench.engines.engine import EngineError
from onepass.bench.engines.model import FEWEST_LAYERS
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.sglang import sweep as engine_sweep
from onepass.bench.record import (
    PORTABLE,
    Figures,
    Record,
    ResumeError,
    keep_peers,
    load,
    load_to_resume,
    new_record,
    portable_id,
    save,
)
from onepass.bench.schedule import Job, time_peers
from onepass.bench.sweep import sweep
from onepass.bench.timing import refusing_bad_values, rest_before, time_calls
from onepass.bench.worker import reason

_EntryT = TypeVar("_EntryT")
_ID_WIDTH = max(map(len, CASES))


class _UsageError(Exception):
    """The command cannot start. The message says what to change."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="time only the cases whose id contains one of these, such as gqa or 'mask*/q1'",
    )
    parser.add_argument("--no-peers", action="store_true", help="time onepass alone")
    parser.add_argument(
        "--skip-peers",
        action="append",
        default=[],
        metavar="PATTERN",
        help="time onepass alone in these cases, since some peers compile for long; repeatable",
    )
    parser.add_argument(
        "--keep-peers",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="take peers' times from this earlier record, and time only the rest; repeatable",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--record", type=Path, metavar="FILE", help="also run the CUDA tests, and write a record"
    )
    mode.add_argument(
        "--report",
        action="store_true",
        help=f"time nothing; generate {report.PAGE} from {report.RECORD}; with --json, a page "
        "beside that FILE from its figures",
    )
    mode.add_argument(
        "--sweep",
        action="store_true",
        help="time onepass alone along series of sizes, which PATTERN selects, and list cliffs; "
        "with --engine sglang, time decode steps over batches and contexts, such as l8k-b32",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="keep what the record holds, and add the rest; the GPU and sources must be the same",
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write the figures here too, and run no tests"
    )
    parser.add_argument(
        "--engine",
        choices=ENGINES,
        help="time whole steps of the installed engine, stock and with onepass's plugin",
    )
    parser.add_argument(
        "--model",
        choices=MODELS,
        help="with --engine: the shape of model, which gets random weights "
        "(default: glm, or qwen3.5 in an engine without it)",
    )
    parser.add_argument(
        "--layers", type=int, help="with --engine: time only so many layers, on a smaller GPU"
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="with --engine: time nothing; run each stage both ways, and print their distance",
    )
    parser.add_argument(
        "--engine-options",
        type=json.loads,
        default={},
        metavar="JSON",
        help="with --engine: more of the engine's arguments, as an object",
    )


def run(args: argparse.Namespace) -> int:
    """Run the command. The status is 1 if one of our cases or tests failed, 2 on misuse."""
    try:
        if args.json and args.record:
            raise _UsageError("--json does not go with --record")
        if args.engine:
            return _bench_engine(args)
        if args.model or args.layers or args.compare or args.engine_options:
            raise _UsageError("--model, --layers, --compare and --engine-options go with --engine")
        if args.report:
            return _write_report(args.json or report.RECORD)
        patterns = args.patterns or ["*"]
        if args.sweep:
            series = _select(patterns, SERIES, "series")
            _require_gpu()
            return sweep(series, args.json)
        return _benchmark(_select(patterns, CASES, "case"), args)
    except (_UsageError, ResumeError) as error:
        print(f"onepass bench: {error}", file=sys.stderr)
        return 2
    except EngineError as error:
        print(f"onepass bench: an engine failed: {error}", file=sys.stderr)
        return 1


def _select(patterns: Sequence[str], entries: Mapping[str, _EntryT], kind: str) -> list[_EntryT]:
    chosen: set[str] = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(entries, f"*{pattern}*")):
            raise _UsageError(f"no {kind} matches {pattern!r}; there are: {', '.join(entries)}")
        chosen.update(matches)
    return [entry for name, entry in entries.items() if name in chosen]


def _require_gpu() -> None:
    if problem := cuda_problem():
        raise _UsageError(f"timing needs a GPU: {problem}")


def _bench_engine(args: argparse.Namespace) -> int:
    _check_engine_mode(args)
    if not isinstance(args.engine_options, dict):
        raise _UsageError(f"--engine-options: expected a JSON object, got {args.engine_options}")
    kind = ENGINES[args.engine]
    if not (model := kind.models.get(args.model or next(iter(kind.models)))):
        known = " or ".join(kind.models)
        raise _UsageError(f"--model: expected {known} in {kind.plugin.title}, got {args.model}")
    if args.layers is not None and not FEWEST_LAYERS <= args.layers <= model.layers:
        raise _UsageError(
            f"--layers: expected {FEWEST_LAYERS} to {model.layers}, got {args.layers}"
        )
    patterns = args.patterns or ["*"]
    points = _select(patterns, engine_sweep.POINTS, "point") if args.sweep else []
    cases = [] if args.sweep else _select(patterns, kind.cases_of(model), "case")
    if problem := kind.plugin.release_problem():
        raise _UsageError(f"{kind.plugin.title}: {problem}")
    _require_gpu()
    if args.compare:
        return print_distances(kind, model, args.engine_options)
    layers = args.layers or model.layers
    if args.sweep:
        return print_sweep(points, layers, args.engine_options, args.json)
    return print_times(
        kind, model, cases, layers, args.engine_options, args.json, resume=args.resume
    )


def _check_engine_mode(args: argparse.Namespace) -> None:
    if args.record or args.report:
        raise _UsageError("--record and --report do not go with --engine")
    if args.no_peers or args.skip_peers or args.keep_peers:
        raise _UsageError("--engine times both sides, and takes no selection of peers")
    if args.resume and (args.sweep or not (args.json and args.json.is_file())):
        raise _UsageError("with --engine, --resume needs a --json FILE that exists, and no --sweep")
    if args.compare and (args.patterns or args.json or args.layers or args.sweep):
        raise _UsageError("PATTERN, --json, --layers and --sweep do not go with --compare")
    if args.sweep and (
        args.engine != "sglang" or args.model not in (None, engine_sweep.MODEL.name)
    ):
        raise _UsageError(f"--sweep runs only --model {engine_sweep.MODEL.name} in SGLang")


def _write_report(source: Path) -> int:
    if not source.is_file():
        raise _UsageError(f"no record at {source}; make one with --record or --json")
    if "ceilings" not in (record := load(source)):
        raise _UsageError(f"{source}: expected the figures of cases, not of an engine or a sweep")
    if source == report.RECORD:
        second = load(report.SECOND_RECORD) if report.SECOND_RECORD.is_file() else None
        texts = report.render(record, second, tables.sections(Path())) | tables.charts(Path())
    else:
        texts = report.render(record, source=source)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path}")
    return 0


def _benchmark(cases: Sequence[Case[Any]], args: argparse.Namespace) -> int:
    alone = _select(["*"] if args.no_peers else args.skip_peers, CASES, "case")
    if args.resume and not (args.record and args.record.is_file()):
        raise _UsageError("--resume goes with --record FILE, where FILE exists")
    if args.record and not in_source_checkout():
        raise _UsageError("--record runs the tests, so run it at the root of a source checkout")
    if SIMULATED and args.record and not args.resume:
        raise _UsageError("a simulated GPU only adds to the real one's record, with --resume")
    _require_gpu()
    start = time.monotonic()
    record = _resumed(args.record) if args.resume else new_record()
    earlier = [_adopt(record, path) for path in args.keep_peers]
    adds_simulation = bool(SIMULATED and args.record)
    if adds_simulation:
        cases = cases if int(SIMULATED) == PORTABLE else []
        steps = _measure_simulated(record, cases)
    else:
        record["gpu"] += f" as sm_{SIMULATED}" if SIMULATED else ""
        steps = _measure(record, cases, alone, earlier, with_tests=args.record is not None)
    print(f"{record['gpu']}, microseconds per call", flush=True)
    for progress in steps:
        print(f"{time.monotonic() - start:3.0f} s {progress}", flush=True)
        if path := args.record or args.json:
            save(record, path)
    names = {portable_id(case) if adds_simulation else case.id for case in cases}
    outcomes = [record["tests"], *record.get("simulated_tests", {}).values()]
    return int(not names <= record["cases"].keys() or any(each["failed"] for each in outcomes))


def _resumed(path: Path) -> Record:
    present = new_record()
    record: Record = load_to_resume(
        path, {"gpu": present["gpu"], "source_hash": present["source_hash"]}
    )
    record["versions"] = present["versions"] | record["versions"]  # A peer may be newly installed.
    return record


def _adopt(record: Record, path: Path) -> Record:
    """Load a record whose peers' times are to be kept, and add their versions to ``record``."""
    if not path.is_file():
        raise _UsageError(f"no record at {path}")
    earlier = load(path)
    past, present = ({"gpu": each["gpu"], **each["versions"]} for each in (earlier, record))
    for key, value in past.items():
        if key != "onepass" and present.get(key, value) != value:
            raise _UsageError(f"cannot keep {path}: its {key} is {value}, not {present[key]}")
    record["versions"] = earlier["versions"] | record["versions"]
    return earlier


def _measure(
    record: Record,
    cases: Sequence[Case[Any]],
    alone: Sequence[Case[Any]],
    earlier: Sequence[Record],
    *,
    with_tests: bool,
) -> Iterator[str]:
    """Add what the record lacks, most valuable part first, and yield a line after each step.

    The peers of the cases in ``alone`` are neither compiled nor timed. Nor is one that has a time
    in an ``earlier`` record: the first of those is kept.
    """
    for case in cases:
        if case.id not in record["cases"]:
            yield f"{case.id:{_ID_WIDTH}} {_time_ours(record, case, case.id)}"
        for each in earlier:
            keep_peers(record, each, case)
    _leave_memory_to_other_processes()
    if with_tests and not record["tests"]["passed"]:
        tests = record["tests"] = run_cuda_tests()
        yield f"CUDA tests: {tests['passed']} passed, {tests['failed']} failed"
    jobs, skipped = [], 0
    for case in cases:
        if figures := record["cases"].get(case.id):
            lacking = [peer for peer in case.peers() if peer not in figures["peers"]]
            if case in alone:
                figures["not_measured"] = (
                    dict.fromkeys(lacking, "skipped") | figures["not_measured"]
                )
                skipped += len(lacking)
            else:
                jobs += [Job(case, peer) for peer in lacking]
    yield f"Peers: {len(jobs)} to compile and time, {skipped} skipped"
    for (case, peer), result in time_peers(jobs):
        yield f"{case.id:{_ID_WIDTH}} {_enter(record['cases'][case.id], peer, result)}"


def _measure_simulated(record: Record, cases: Sequence[Case[Any]]) -> Iterator[str]:
    """Add what the record lacks of a simulated GPU. The peers cannot be simulated."""
    for case in cases:
        if (name := portable_id(case)) not in record["cases"]:
            yield f"{case.id:{_ID_WIDTH}} {_time_ours(record, case, name)}"
    _leave_memory_to_other_processes()
    if SIMULATED not in (outcomes := record.setdefault("simulated_tests", {})):
        tests = outcomes[SIMULATED] = run_cuda_tests()
        yield f"CUDA tests as sm_{SIMULATED}: {tests['passed']} passed, {tests['failed']} failed"


def _leave_memory_to_other_processes() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _time_ours(record: Record, case: Case[Any], name: str) -> str:
    try:
        with refusing_bad_values():
            wall = case.wall_time()
            if not wall:
                rest_before(case)
            us = round(wall.us if wall else time_calls(case.calls()), 3)
    except (ModuleNotFoundError, RuntimeError, ValueError) as error:
        return f"failed: {reason(error)}"
    figures = Figures(us=us, bytes=case.bytes_moved, peers={}, not_measured={})
    if wall:
        figures["peak_bytes"] = wall.peak_bytes
    if case.flops:
        figures["flops"] = case.flops
    if case.fp8_products:
        figures["fp8_products"] = True
    record["cases"][name] = figures
    floor = report.floor_us(figures, record["ceilings"])
    rates = "  ".join(f"{rate} {unit}" for unit, rate in report.rates(figures).items())
    return f"{us:9.2f}  floor {floor:6.2f}  {rates}"


def _enter(figures: Figures, peer: str, result: float | str) -> str:
    if isinstance(result, str):
        figures["not_measured"][peer] = result
        return f"{'-':>9}  {peer}: {result}"
    figures["peers"][peer] = result
    figures["not_measured"].pop(peer, None)
    return f"{result:9.2f}  {peer}: {result / figures['us']:.2f} times our time"
