"""Runs clang-tidy on every source of a configured build, and fails on any finding."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

_DATABASE = "compile_commands.json"

# Chains of argument checks exhaust any budget, so the analyzer's time is proportional to it.
_ANALYZER_BUDGET = ("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=40000")

# A finding runs up to the next one, so it includes its excerpt and notes.
_FINDING_START = re.compile(r"^(?=(?:\S.*:\d+:\d+: )?(?:warning|error): )", re.MULTILINE)


def clang_flags(nvcc_command: list[str]) -> Iterator[str]:
    """Translate the flags of an nvcc command that bear on parsing.

    Only the device pass is checked: it parses host functions too, and the C++ sources cover the
    host side of each ``#ifdef __CUDA_ARCH__``.
    """
    toolkit = Path(nvcc_command[0]).resolve().parents[1]
    yield from ("-x", "cuda", "--cuda-device-only", "-nocudalib", "-Wno-unknown-cuda-version")
    yield from (f"--cuda-path={toolkit}", "-isystem", str(toolkit / "include/cccl"))
    yield "-Wno-c++11-narrowing"  # clang lacks the signed overloads of some warp intrinsics.
    words = iter(nvcc_command[1:])
    for word in words:
        if word == "-isystem":
            yield from (word, next(words))
        elif word.startswith(("-D", "-I", "-U", "-std=")):
            yield word
    # The wrappers choose with `if constexpr`, so one target shows both of their branches.
    yield "--cuda-gpu-arch=sm_" + re.findall(r"arch=compute_(\w+)", shlex.join(nvcc_command))[0]


def for_clang(entry: dict[str, str]) -> dict[str, str]:
    """Return an entry of the compilation database with a command that clang understands."""
    command = shlex.split(entry["command"])
    if Path(command[0]).name != "nvcc":
        return entry
    return entry | {"command": shlex.join(["clang++", *clang_flags(command), entry["file"]])}


def check(database_folder: str, source: str) -> list[str]:
    """Return the findings in a source and the project's headers that it includes."""
    command = ["clang-tidy", "--quiet", "-p", database_folder, source]
    if source.endswith(".cu"):
        # The analyzer follows one thread's paths: minutes in unrolled kernels, to little purpose.
        command.append("--checks=-clang-analyzer-*")
    else:
        command += [f"--extra-arg={flag}" for flag in _ANALYZER_BUDGET]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    findings = [text for text in _FINDING_START.split(result.stdout) if text.strip()]
    if result.returncode != 0 and not findings:
        return [f"{source}: clang-tidy exited with {result.returncode}\n{result.stderr}"]
    return findings


def main() -> int:
    """Print each finding once, however many sources include its header."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help=f"the folder that holds {_DATABASE}")
    database: Path = parser.parse_args().build / _DATABASE
    if not database.is_file():
        parser.error(f"{database} does not exist; configure the build first")
    entries = [for_clang(entry) for entry in json.loads(database.read_text())]
    sources = sorted({entry["file"] for entry in entries})

    seen: set[str] = set()
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        Path(folder, _DATABASE).write_text(json.dumps(entries))
        for findings in pool.map(partial(check, folder), sources):
            for finding in findings:
                headline = finding.partition("\n")[0]
                if headline not in seen:
                    seen.add(headline)
                    print(finding, end="", flush=True)
    print(f"clang-tidy: {len(seen)} findings in {len(sources)} sources")
    return 1 if seen else 0


if __name__ == "__main__":
    sys.exit(main())
