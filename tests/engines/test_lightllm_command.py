"""`onepass lightllm`, on a sketch of LightLLM's start-up. lightllm/ starts the real one."""

import json
import sys

import pytest

from onepass import cli
from onepass.engines.lightllm import revisions
from onepass.engines.lightllm.options import unknown_options
from onepass.engines.lightllm.planning import PLUGIN

_SKETCH = {
    "__init__.py": "",
    "common/kernel.py": "",
    "server/api_http.py": "",
    "server/api_server.py": """
import sys, types
from lightllm.server import api_start
print("arguments:", sys.argv[1:])
api_start._launch_subprocesses(types.SimpleNamespace(tp=4, nnodes=2, model_dir="."))
""",
    "server/api_start.py": """
from lightllm.server.router.manager import start_router_process
def _launch_subprocesses(args):
    start_router_process(args)
""",
    "server/router/manager.py": "def start_router_process(args): pass",  # It starts no worker.
    "server/router/model_infer/model_rpc.py": "",
    "utils/config_utils.py": """
import json, pathlib
def get_config_json(folder): return json.loads(pathlib.Path(folder, "config.json").read_text())
""",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The command is run in a checkout, which is not on the path."""
    for name, text in _SKETCH.items():
        path = tmp_path / "lightllm" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.delenv(PLUGIN.switch, raising=False)
    yield tmp_path / "lightllm"
    for name in [name for name in sys.modules if name.partition(".")[0] == "lightllm"]:
        del sys.modules[name]


@pytest.fixture
def known(package, monkeypatch):
    monkeypatch.setitem(revisions.REVISIONS, revisions.hash_sources(package), PLUGIN.releases[0])
    return package


def is_untouched():
    target = sys.modules["lightllm.server.api_start"].start_router_process
    return target is sys.modules["lightllm.server.router.manager"].start_router_process


@pytest.mark.usefixtures("package")
def test_another_revision_gets_every_argument_and_a_warning(capsys, caplog):
    arguments = ["--help", "--version", "--tp", "2", "-h"]
    assert cli.main(["lightllm", *arguments]) == 0
    assert f"arguments: {arguments}" in capsys.readouterr().out
    assert "onepass leaves LightLLM as it is: expected release v1.2.0 or 87881ae7" in caplog.text
    assert is_untouched()


@pytest.mark.usefixtures("known")
def test_the_switch_leaves_the_server_untouched(monkeypatch, caplog):
    monkeypatch.setenv(PLUGIN.switch, "off")
    assert cli.main(["lightllm"]) == 0
    assert is_untouched()
    assert not caplog.text


@pytest.mark.usefixtures("known")
def test_workers_without_the_hooks_are_reported(caplog):
    cli.main(["lightllm"])
    assert "onepass did not reach 2 of LightLLM's 2 model workers" in caplog.text


@pytest.mark.parametrize(
    ("name", "matters"),
    [("common/kernel.py", True), ("common/new.py", True), ("server/api_http.py", False)],
)
def test_a_revision_is_known_by_the_sources_that_matter(known, monkeypatch, name, matters):
    monkeypatch.syspath_prepend(known.parent)
    (known / name).write_text("changed = True")
    assert (PLUGIN.release_problem() is not None) == matters


@pytest.mark.parametrize(
    ("switch", "status", "message"),
    [("", 1, "install LightLLM"), ("gnd", 2, "ONEPASS_LIGHTLLM: expected off, all or some of")],
)
def test_a_mistake_ends_the_command(package, monkeypatch, capsys, switch, status, message):
    monkeypatch.chdir(package)
    monkeypatch.setenv(PLUGIN.switch, switch)
    assert cli.main(["lightllm"]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "unknown"),
    [
        ({"tp": 8, "mtp_mode": "eagle_with_att", "run_mode": "normal"}, []),
        ({"nnodes": 2, "child_ips": ["node1"]}, []),
        ({"run_mode": "decode", "enable_rl": True}, ["--run_mode", "--enable_rl"]),
        ({"enable_decode_microbatch_overlap": True}, ["--enable_decode_microbatch_overlap"]),
        ({"mtp_mode": "eagle_no_att"}, ["--mtp_mode"]),
        ({"something_new": 1}, ["--something_new"]),
    ],
)
def test_only_listed_options_are_known(options, unknown):
    assert unknown_options(options, {"tp": 1, "run_mode": "normal"}, {}) == unknown


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_a_checkpoint_whose_scales_the_engine_would_drop_is_refused(known, model_type):
    def serve(**config):
        (known.parent / "config.json").write_text(json.dumps(config))
        return cli.main(["lightllm"])

    quantised = {"quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(SystemExit, match="without their scales; give it a 16-bit checkpoint"):
        serve(model_type=model_type, text_config={}, **quantised)
    assert serve(model_type=model_type, text_config={}) == 0
    assert serve(model_type=model_type, text_config=quantised, **quantised) == 0
    assert serve(model_type="qwen3", **quantised) == 0
