"""The benchmark, from its command to its record, in the real SGLang."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from engines.sglang.runs import _ENVIRONMENT, TESTS
from engines.sglang.test_glm import GLM

pytestmark = pytest.mark.heavy


def bench(tmp_path, *arguments, **options):
    """Run the command on four narrow layers, and return its record."""
    if not (packages := os.environ.get("ONEPASS_SGLANG_PACKAGES")):
        pytest.skip("needs SGLang: make test SGLANG=.venv/sglang")
    config, record = tmp_path / "config.json", tmp_path / "record.json"
    config.write_text(json.dumps(GLM.config))
    options["sampling_backend"] = "pytorch"
    arguments = ["--engine", "sglang", *arguments, "--layers", "4", "--json", record]
    arguments += ["--engine-options", json.dumps(options)]
    paths = [TESTS, Path(packages).resolve(), *filter(None, [os.environ.get("PYTHONPATH")])]
    folders = {"HOME": tmp_path, "TMPDIR": tmp_path, "PYTHONPATH": ":".join(map(str, paths))}
    with subprocess.Popen(
        [sys.executable, "-m", "engines.sglang.bench_command", config, *arguments],
        cwd=tmp_path,
        env=os.environ | _ENVIRONMENT | folders,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            assert process.wait(timeout=600) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return json.loads(record.read_text())


def test_the_engine_makes_the_batches_that_the_prefills_claim(tmp_path):
    cases = bench(tmp_path, "x128", "mixed", "tp4")["cases"]
    # Each profiled step counts as one launch.
    steps = {name.rpartition("/")[2]: case["launches"] for name, case in cases.items()}
    assert steps == {"prefill-4x128": 1, "mixed-b2": 2, "prefill-tp4": 1}
    assert all({"kda", "sparse", "experts"} <= set(case["stages"]) for case in cases.values())


def test_each_point_has_its_whole_batch_on_a_cached_context(tmp_path):
    # Four requests take two prefills, as a large batch does.
    options = {"cuda_graph_bs_prefill": [32], "prefill_max_requests": 2}
    result = bench(tmp_path, "--sweep", "l1k-b4", **options)
    assert "kda" in result["stages"]
    assert (list(result["points"]), result["failures"]) == (["l1k-b4"], {})
    point = result["points"]["l1k-b4"]
    assert (point["context"], point["batch"]) == (1024, 4)
    assert min(point["us"], point["peers"]["SGLang"]) > 0
