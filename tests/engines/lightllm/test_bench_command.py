"""The benchmark, from its command to its record, in the real LightLLM and over its HTTP server."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from engines import harness
from engines.lightllm import runs

OPTIONS = runs.OPTIONS | {"schedule_time_interval": 0.03}


@pytest.fixture
def bench(lightllm_paths, tmp_path):
    """Run the command, and return its exit status and what it printed."""

    def run(*arguments, stages="all", **options):
        paths = [harness.TESTS, *lightllm_paths, *filter(None, [os.environ.get("PYTHONPATH")])]
        places = {"HOME": tmp_path, "TMPDIR": tmp_path, "PYTHONPATH": ":".join(map(str, paths))}
        places["ONEPASS_LIGHTLLM"] = stages
        arguments += ("--engine-options", json.dumps(OPTIONS | options))
        printed = tmp_path / "printed"
        with (
            printed.open("w") as output,
            subprocess.Popen(
                [sys.executable, "-m", "engines.lightllm.bench_command", *arguments],
                cwd=tmp_path,
                env=os.environ | harness.ENVIRONMENT | runs.ENVIRONMENT | places,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ) as process,
        ):
            try:
                return process.wait(timeout=600), printed.read_text()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                for log in tmp_path.glob("*/log"):
                    for name in re.findall(r"zmq mode head: ipc:///tmp/_(\w+)_", log.read_text()):
                        runs.remove_leftovers(name)

    return run


def test_both_sides_are_timed_and_profiled_in_the_server(bench, tmp_path):
    record = tmp_path / "record.json"
    status, printed = bench("prefill-8k", "decode-b1", "--layers", "4", "--json", record)
    assert status == 0, printed
    cases = json.loads(record.read_text())["cases"]
    # Each profiled pass counts as one launch. The engine cuts a prompt where it saves its states.
    passes = {name: (x["launches"], x["peers_launches"]["LightLLM"]) for name, x in cases.items()}
    assert passes == {"lightllm/hybrid/prefill-8k": (2, 2), "lightllm/hybrid/decode-b1": (1, 1)}
    for case in cases.values():
        assert case["stages"] == ["gdn", "norms", "router", "experts", "linear"]


def test_stages_and_logits_are_compared_with_and_without_drafts(bench):
    status, printed = bench("--compare", stages="norms,linear,mtp", quant_type="none")
    assert status == 0, printed
    findings = re.findall(r"(?m)^(prefix-cache hit\S*(?: drafts)?) +(\D+?) +[\d.]+%", printed)
    assert {
        ("prefix-cache hit", "linear results"),
        ("prefix-cache hit", "logits"),
        ("prefix-cache hit, drafts", "draft mtp results"),
        ("prefix-cache hit, drafts", "norms pools"),
    } <= set(findings)
