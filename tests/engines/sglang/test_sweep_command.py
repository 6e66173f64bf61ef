"""The benchmark's sweep of decode steps, from its command to its record, in the real SGLang."""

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


def test_each_point_has_its_whole_batch_on_a_cached_context(tmp_path):
    if not (packages := os.environ.get("ONEPASS_SGLANG_PACKAGES")):
        pytest.skip("needs SGLang: make test SGLANG=.venv/sglang")
    config, record = tmp_path / "config.json", tmp_path / "sweep.json"
    config.write_text(json.dumps(GLM.config))
    # Four requests take two prefills, as a large batch does.
    options = {"cuda_graph_bs_prefill": [32], "prefill_max_requests": 2}
    options["sampling_backend"] = "pytorch"
    arguments = ["--engine", "sglang", "--sweep", "l1k-b4", "--layers", "4", "--json", record]
    arguments += ["--engine-options", json.dumps(options)]
    paths = [TESTS, Path(packages).resolve(), *filter(None, [os.environ.get("PYTHONPATH")])]
    folders = {"HOME": tmp_path, "TMPDIR": tmp_path, "PYTHONPATH": ":".join(map(str, paths))}
    with subprocess.Popen(
        [sys.executable, "-m", "engines.sglang.sweep_command", config, *arguments],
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
    result = json.loads(record.read_text())
    assert "kda" in result["stages"]
    assert (list(result["points"]), result["failures"]) == (["l1k-b4"], {})
    point = result["points"]["l1k-b4"]
    assert (point["context"], point["batch"]) == (1024, 4)
    assert min(point["us"], point["peers"]["SGLang"]) > 0
