"""Runs the CUDA tests, so that a record vouches for the kernels that it times."""

import importlib.util
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from onepass.bench.record import Outcomes

_MAX_WORKERS = 12  # They take turns on one GPU.


def in_source_checkout() -> bool:
    """Return whether the working directory holds onepass's sources and tests."""
    return Path("include/onepass").is_dir() and Path("tests/conftest.py").is_file()


def run_cuda_tests() -> Outcomes:
    """Run the working directory's tests that are marked ``cuda``. An error counts as a failure."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "junit.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", f"--junitxml={report}"]
        environment = os.environ | {"ONEPASS_REQUIRE_CUDA": "1"}
        if importlib.util.find_spec("xdist"):
            cores = len(os.sched_getaffinity(0))
            workers = min(cores, _MAX_WORKERS)
            command += ["-n", str(workers), "--dist=worksteal"]
            # Or each worker's CPU references would start a thread for every core.
            environment.setdefault("OMP_NUM_THREADS", str(math.ceil(cores / workers)))
        status = subprocess.run(command, env=environment, check=False).returncode
        tests = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    verdicts = [{child.tag for child in test} & {"failure", "error", "skipped"} for test in tests]
    failed = sum(bool(verdict - {"skipped"}) for verdict in verdicts)
    # A pytest that crashes or collects nothing blames no test.
    return Outcomes(passed=verdicts.count(set()), failed=max(failed, int(status != 0)))
