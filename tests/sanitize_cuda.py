"""Runs every kernel under compute-sanitizer's tools, and memcheck with bad indices as well.

It fails on any report, on a sample that does not finish and, unless samples are selected, on a
kernel of the sources that none of them launches.
"""

import argparse
import collections
import fnmatch
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onepass._native import compute_capability, cuda_problem
from support.launches import defined_kernels, kernel_of, launches
from support.sanitizer_log import PRINT_LIMIT, STARTED, read_log
from support.sanitizer_worker import unguarded
from support.variants import VARIANTS, variant

DEVICE = "cuda"

# A tool's share of the processes, and its options. initcheck must see every kernel that writes.
_OURS = ("--kernel-name", "kns=onepass")
# A block has a few dozen, but synccheck's table overflows on large grids unless told of far more.
_BARRIERS = ("--num-cuda-barriers", "4096")
TOOLS = {
    "memcheck": (4, (*_OURS, "--padding", "4096")),
    "racecheck": (6, (*_OURS, *_BARRIERS, "--racecheck-num-workers", "2")),
    "initcheck": (2, ()),
    "synccheck": (2, (*_OURS, *_BARRIERS)),
}
_COMMON = (
    *("--error-exitcode", "1", "--print-limit", str(PRINT_LIMIT), "--show-backtrace", "device"),
    *("--launch-timeout", "0"),  # Importing PyTorch can take longer than the default.
    *("--report-api-errors", "no"),  # PyTorch and the library raise those that matter.
)
_FIRST_PORT, _PORTS_EACH = 49152, 10
_GRACE_SECONDS = 5
_SHOWN_LINES = 6


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    add("--samples", nargs="+", metavar="GLOB", help="such as 'gqa*'; by default all")
    add("--list", action="store_true", help="print the samples' names, and run nothing")
    add("--logs", type=Path, default=Path("build/sanitizer"), help="the folder for the full logs")
    add("--jobs", type=int, default=min(os.cpu_count(), 14), help="processes at once")
    add("--timeout", type=float, default=150, help="seconds until all processes are stopped")
    add("--sanitizer", default="compute-sanitizer", help="the program")
    add(
        "--racecheck-library",
        type=Path,
        default=Path("build/racecheck/libonepass.so"),
        help="a build of the same sources with -DONEPASS_RACECHECK=ON",
    )
    add("extra", nargs="*", metavar="-- OPTION", help="more options for the sanitizer")
    options = parser.parse_args()
    patterns = options.samples or ["*"]
    for pattern in patterns:
        if not fnmatch.filter(VARIANTS, pattern):
            parser.error(f"no sample matches {pattern!r}")
    options.names = [n for n in VARIANTS if any(fnmatch.fnmatch(n, glob) for glob in patterns)]
    return options


def run_process(command, library, path, deadline):
    """Return the exit status, or None if the process ran out of time."""
    folders = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # So that the sanitizer sees where a tensor ends.
        "OMP_NUM_THREADS": "1",
    }
    if library:  # The PyTorch binding asks for it by name, and gets the one that is loaded already.
        environment["LD_PRELOAD"] = str(library.resolve())
    with path.open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )
    try:
        status = process.wait(deadline + _GRACE_SECONDS - time.time())
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
    return status if time.time() < deadline else None


def run_lane(options, lane, tool, claims, deadline):
    """Return the status and text of each process. A fault ends one, so another takes the rest."""
    port = ("--port", str(_FIRST_PORT + lane * _PORTS_EACH))
    command = [options.sanitizer, "--tool", tool, *_COMMON, *TOOLS[tool][1], *port, *options.extra]
    command += [sys.executable, "-m", "support.sanitizer_worker", str(deadline)]
    command += [tool, DEVICE, str(claims), *options.names]
    path, outcomes = options.logs / f"{tool}-running-{lane}.log", []
    library = options.racecheck_library if tool == "racecheck" else None
    while True:
        status = run_process(command, library, path, deadline)
        outcomes.append((status, path.read_text(errors="replace")))
        path.unlink()
        is_stuck = status is None or STARTED not in outcomes[-1][1]
        if is_stuck or len(list(claims.iterdir())) == len(options.names):
            return outcomes


def lanes_of(options):
    """Return a tool for each process."""
    total = sum(TOOLS[tool][0] for tool in options.tools)
    counts = {tool: max(options.jobs * TOOLS[tool][0] // total, 1) for tool in options.tools}
    return [tool for tool, count in counts.items() for _ in range(min(count, len(options.names)))]


def launches_of(names):
    return {name: launches(unguarded(variant(name), DEVICE).run) for name in names}


def judge(tool, outcomes, names):
    """Return a tool's reports, the seconds of each sample that it checked, and other problems."""
    reports, seconds, problems = [], {}, []
    for status, text in outcomes:
        log = read_log(text)
        reports += log.reports
        seconds |= log.seconds
        if status is None:
            problems.append(f"{tool}: out of time during {log.last_step}")
        elif log.is_running or not log.has_summary or (status != 0 and not log.reports):
            ending = "".join(f"\n    {line}" for line in text.splitlines()[-_SHOWN_LINES:])
            problems.append(f"{tool}: exit status {status} during {log.last_step}{ending}")
    if missing := [name for name in names if name not in seconds]:
        problems.append(f"{tool}: {len(missing)} samples were not checked: {' '.join(missing)}")
    return reports, seconds, problems


def summarize(outcomes, launched, kernels):
    """Print a row for each kernel and a column for each tool, and return the problems."""
    instances = collections.defaultdict(set)
    for launch in set().union(*launched.values()):
        instances[kernel_of(launch)].add(launch)
    problems = [f"no sample launches {kernel}" for kernel in sorted(kernels - instances.keys())]
    problems += [f"not a kernel of the sources: {launch}" for launch in instances.pop(None, ())]
    rows, timings = {kernel: [] for kernel in sorted(kernels | instances.keys())}, []
    for tool, of_tool in outcomes.items():
        reports, seconds, others = judge(tool, of_tool, list(launched))
        by_kernel = collections.defaultdict(list)
        for report in reports:
            by_kernel[report.kernel(defined_kernels())].append(report)
        for kernel, (first, *_) in by_kernel.items():
            lines = "".join(f"\n    {line[:240]}" for line in first.lines[:_SHOWN_LINES])
            problems.append(f"{tool}: {kernel or 'no kernel named'}, during {first.during}{lines}")
        problems += others
        checked = {launch for name in seconds for launch in launched[name]}
        for kernel, row in rows.items():
            share = f"{len(checked & instances[kernel])}/{len(instances[kernel])}"
            row.append(f"FAILED {len(by_kernel[kernel])}" if kernel in by_kernel else share)
        slowest = collections.Counter(seconds).most_common(4)
        times = ", ".join(f"{name} {spent}" for name, spent in slowest)
        timings.append(f"{tool}: {len(seconds)} samples in {sum(seconds.values()):.0f} s ({times})")

    print("Template instances checked, of those that the samples launch, or the number of reports:")
    for label, cells in {"": outcomes, **rows}.items():
        print(f"{label:28}" + "".join(f"{cell:>12}" for cell in cells))
    print(*timings, sep="\n")
    return problems


def main():
    began, options = time.time(), parse_arguments()
    if options.list:
        print(*options.names, sep="\n")
        return 0
    if problem := cuda_problem():
        return f"sanitize: {problem}"
    if not shutil.which(options.sanitizer):
        return f"sanitize: {options.sanitizer} was not found. It comes with the CUDA toolkit."
    if "racecheck" in options.tools and not options.racecheck_library.is_file():
        return f"sanitize: no {options.racecheck_library}. `make sanitize-cuda` builds it."
    options.logs.mkdir(parents=True, exist_ok=True)

    lanes, outcomes = lanes_of(options), {tool: [] for tool in options.tools}
    with tempfile.TemporaryDirectory() as claims, ThreadPoolExecutor(len(lanes) + 1) as threads:
        for tool in outcomes:
            Path(claims, tool).mkdir()
        running = [
            threads.submit(
                run_lane, options, lane, tool, Path(claims, tool), began + options.timeout
            )
            for lane, tool in enumerate(lanes)
        ]
        census = threads.submit(launches_of, options.names)
        for tool, lane in zip(lanes, running, strict=True):
            outcomes[tool] += lane.result()
            (options.logs / f"{tool}.log").write_text("\n".join(log for _, log in outcomes[tool]))

    expected = set() if options.samples else defined_kernels(compute_capability())
    problems = summarize(outcomes, census.result(), expected)
    print(*problems, sep="\n")
    verdict = f"{len(problems)} problems" if problems else "Clean"
    print(f"{verdict} after {time.time() - began:.0f} s. The logs are in {options.logs}.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
