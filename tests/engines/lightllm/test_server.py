"""`onepass lightllm` as a user runs it: spawned processes, and requests over HTTP."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from engines import harness
from engines.lightllm.runs import ENVIRONMENT, MTP, read_run, remove_leftovers, small, write_model

_SECONDS = 600


def test_the_command_serves_requests_with_the_stages_in_its_workers(lightllm_paths, tmp_path):
    checkout, packages = lightllm_paths
    arguments = write_model(tmp_path, small("qwen3.5", "fp8w8a8-b128-deepgemm"), MTP)
    address = f"http://127.0.0.1:{arguments[arguments.index('--port') + 1]}"
    paths = [Path(__file__).parent / "site", harness.TESTS, checkout, packages]
    places = {
        "HOME": str(tmp_path),
        "PATH": f"{packages / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(map(str, [*paths, *filter(None, [os.environ.get("PYTHONPATH")])])),
    }
    log = tmp_path / "log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "onepass", "lightllm", *arguments],
            cwd=tmp_path,
            env=os.environ | harness.ENVIRONMENT | ENVIRONMENT | places | {"ONEPASS_LIGHTLLM": ""},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with httpx.Client(base_url=address, timeout=_SECONDS, trust_env=False) as client:
            _wait_until_ready(client, server, log)
            sampling = {"max_new_tokens": 5, "ignore_eos": True}
            body = {"inputs": harness.prompt(40, seed=0), "parameters": sampling}
            reply = client.post("/generate", json=body).raise_for_status().json()
        server.send_signal(signal.SIGINT)
        assert server.wait(_SECONDS) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        for name in re.findall(r"zmq mode head: ipc:///tmp/_(\w+)_", log.read_text()):
            remove_leftovers(name)
    run = read_run(log.read_text())
    assert reply["count_output_tokens"] == 5
    for table in (run.table, run.logged("draft stages")):
        assert table.pop("ffn") == "LightLLM: the model has no dense feed-forward layer"
        assert set(table.values()) == {"onepass"}
    assert "onepass did not reach" not in run.log


def _wait_until_ready(client, server, log):
    deadline = time.monotonic() + _SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.ConnectError):
            client.get("/readiness")
            return
        time.sleep(0.5)
    raise RuntimeError(f"the server did not start. {log} ends:\n{log.read_text()[-5000:]}")
