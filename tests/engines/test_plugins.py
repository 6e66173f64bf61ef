"""The plugins' decisions that need no engine. The folders beside this start real ones."""

import dataclasses
import functools
import logging
import tomllib
from importlib import metadata
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import ClassVar

import pytest
import torch

import onepass
from onepass import cli, info
from onepass.engines import plugin, products, sglang, stage, vllm
from onepass.engines.sglang.options import unknown_options
from onepass.engines.sglang.planning import PLUGIN


@pytest.fixture
def install_release(monkeypatch):
    def install(release):
        monkeypatch.setattr(plugin.metadata, "version", lambda _package: release)

    monkeypatch.delenv(PLUGIN.switch, raising=False)
    return install


@pytest.mark.parametrize(
    ("group", "module"), [("sglang.srt.plugins", sglang), ("vllm.general_plugins", vllm)]
)
def test_the_entry_point_names_the_plugin(group, module):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"][group]["onepass"]
    assert metadata.EntryPoint("onepass", value, group).load() is module.register


@pytest.mark.parametrize(
    ("value", "stages"),
    [
        ("", PLUGIN.stages),
        ("all", PLUGIN.stages),
        ("OFF", []),
        ("0", []),
        ("kda, sparse", ["kda", "sparse"]),
    ],
)
def test_the_switch_picks_stages(monkeypatch, value, stages):
    monkeypatch.setenv(PLUGIN.switch, value)
    assert PLUGIN.choose_stages() == stages


def test_a_misspelt_stage_is_an_error(monkeypatch):
    monkeypatch.setenv(PLUGIN.switch, "kda,spars")
    with pytest.raises(ValueError, match="expected off, all or some of kda,hyper,sparse,"):
        PLUGIN.choose_stages()


def test_another_release_is_not_hooked(install_release, caplog):
    install_release("1.0.2")
    with caplog.at_level(logging.WARNING):
        sglang.register()  # It would fail to import an engine.
    assert "expected release 1.0.1, got 1.0.2" in caplog.text


@pytest.mark.parametrize(
    ("release", "switch", "is_hooked"),
    [
        ("0.36.0", "kda", True),
        ("0.36.0", "", False),
        ("0.36.0", "off", False),
        ("0.37", "all", False),
    ],
)
def test_vllm_is_hooked_only_if_asked(install_release, monkeypatch, release, switch, is_hooked):
    install_release(release)
    monkeypatch.setenv(vllm.PLUGIN.switch, switch)
    callbacks = []
    monkeypatch.setattr(vllm, "when_pools_are_bound", callbacks.append)
    vllm.register()
    assert len(callbacks) == is_hooked


@pytest.mark.parametrize(
    ("release", "switch", "gpu_problem", "line"),
    [
        ("1.0.1+cu130", "hyper", None, "takes hyper of GLM-5.3 Flash"),
        ("1.0.1", "off", None, "turned off by ONEPASS_SGLANG"),
        ("1.0.1", "", "no driver", "takes nothing: no driver"),
        ("0.9", "", None, "takes nothing: SGLang: expected release 1.0.1, got 0.9"),
        ("1.0.1", "moe", None, "takes nothing: ONEPASS_SGLANG: expected"),
    ],
)
def test_info_says_what_the_plugin_would_do(
    install_release, monkeypatch, capsys, release, switch, gpu_problem, line
):
    install_release(release)
    monkeypatch.setenv(PLUGIN.switch, switch)
    monkeypatch.setattr(info, "cuda_problem", lambda _index=0: gpu_problem)
    monkeypatch.setattr(plugin, "compute_capability", lambda _index: 90)
    monkeypatch.setattr(info, "describe_backend", lambda: "any")
    cli.main(["info"])
    assert f"sglang-plugin   {line}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("capability", "switch", "stages"),
    [
        (90, "", PLUGIN.stages),
        (80, "", ["kda", "gdn"]),
        (120, "on", ["kda", "gdn"]),
        (100, "", []),
        (100, "all", PLUGIN.stages),
        (86, "hyper", ["hyper"]),
    ],
)
def test_another_gpu_gets_few_stages_unless_asked(monkeypatch, capability, switch, stages):
    monkeypatch.setenv(PLUGIN.switch, switch)
    monkeypatch.setattr(plugin, "compute_capability", lambda _index: capability)
    assert [x for x in PLUGIN.choose_stages() if not PLUGIN.gpu_problem(x, 0)] == stages


@dataclasses.dataclass
class ServerArgs:
    model_path: str
    port: int = 30000
    tp_size: int = 1
    speculative_eagle_topk: int | None = None
    enable_something_new: bool = False
    _NS_BY_FIELD: ClassVar = {
        "model_path": "model",
        "port": "serving",
        "tp_size": "parallel",
        "speculative_eagle_topk": "spec",
        "enable_something_new": "exec.kernel",
    }


@pytest.mark.parametrize(
    ("options", "unknown"),
    [
        ({"port": 1, "tp_size": 8, "speculative_eagle_topk": 1}, []),
        ({"enable_something_new": "ours"}, []),
        ({"speculative_eagle_topk": 4}, ["--speculative-eagle-topk"]),
        ({"enable_something_new": True}, ["--enable-something-new"]),
    ],
)
def test_only_listed_options_are_known(options, unknown):
    assert (
        unknown_options(ServerArgs("model", **options), {"enable_something_new": ("ours",)})
        == unknown
    )


def test_another_model_keeps_every_stage():
    plan = PLUGIN.plan(SimpleNamespace(model=torch.nn.Identity()), PLUGIN.stages)
    assert not plan.taken
    assert plan.left == {"all": "onepass has no stage for Identity"}


def test_a_method_that_another_plugin_has_hooked_is_left_alone():
    kind = type("Layer", (), {"__module__": "sglang.layers", "forward": lambda _self: None})
    stage.require_stock(kind(), "Layer", "forward")
    kind.forward = functools.wraps(kind.forward)(lambda _self: None)
    with pytest.raises(stage.UnservedError, match=r"replaced Layer\.forward"):
        stage.require_stock(kind(), "Layer", "forward")


def test_only_vllms_own_decorators_leave_a_method_stock():
    def wrapped(function, by):
        wrapper = FunctionType((lambda _self: None).__code__, {"__name__": by})
        return functools.wraps(function)(wrapper)

    kind = type("Layer", (), {"__module__": "vllm.layers"})
    kind.forward = wrapped(lambda _self: None, by="vllm.compilation")
    stage.require_stock(kind(), "Layer", "forward")
    hooked = wrapped(kind.forward, by="another_plugin")
    for kind.forward in (hooked, wrapped(hooked, by="vllm.compilation")):
        with pytest.raises(stage.UnservedError, match=r"replaced Layer\.forward"):
            stage.require_stock(kind(), "Layer", "forward")


def test_a_stage_without_hooks_is_not_taken(monkeypatch):
    family = stage.Family("any", ("Identity",), {"kda": lambda _runner: []}, {})
    monkeypatch.setattr(type(PLUGIN), "families", (family,))
    monkeypatch.setattr(PLUGIN, "_require_known", lambda *_: None)
    plan = PLUGIN.plan(SimpleNamespace(model=torch.nn.Identity()), ["kda"])
    assert PLUGIN.table(plan).endswith("SGLang: the model has no such layer")


def test_a_refused_call_leaves_the_stage_with_the_operations_reason():
    with pytest.raises(stage.UnservedError, match="top_k: k: expected"):
        stage.require_support(functools.partial(onepass.top_k, torch.zeros(1, 8), -1))


def test_a_call_that_a_hook_does_not_serve_stays_stock():
    owner = SimpleNamespace(forward=lambda x: f"stock {x}")
    stage.install(stage.Hook(owner, "forward", lambda x: f"ours {x}", serves=lambda x: x < 2))
    assert [owner.forward(1), owner.forward(x=2)] == ["ours 1", "stock 2"]


def test_only_rows_that_linear_can_read_are_taken():
    x = torch.zeros(4, 32, dtype=torch.bfloat16)
    assert products.takes(x)
    assert products.takes(x[:, 8:24])
    shifted = torch.from_dlpack(x.flatten()[1:33])[None]  # Its storage starts off a boundary.
    for other in (x[:, 4:20], x[:, :12], x[:, ::2], x.float(), x[:0], x[0], shifted, (x, x)):
        assert not products.takes(other)
