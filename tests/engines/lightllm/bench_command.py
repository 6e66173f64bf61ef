"""Runs ``onepass bench --engine lightllm`` at small sizes, in a fork of the launcher's process."""

import json
import multiprocessing
import os
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from engines import pretend_bench, pretend_triton
from engines.lightllm import computing, runs
from engines.pretend_gpu import returning
from onepass.bench.engines import agreement, timing
from onepass.bench.engines.cases import Case, Group
from onepass.bench.engines.lightllm import probe
from onepass.bench.engines.lightllm.engine import LightLLM
from onepass.bench.engines.probe import Setup

_CASES = (
    Case("prefill", requests=1, length=40, runs=1),
    Case("decode", requests=1, length=8, runs=1, steps=3),
)


def time_cases(model):
    LightLLM.groups = [Group(_CASES, {})]
    timing._LEAD_TOKENS = 2
    return _bench(model, "--layers", "4", "--json", "record.json")


def compare(model, stages, scenarios):
    computing.pass_queries()
    os.environ["ONEPASS_LIGHTLLM"] = ",".join(stages)
    agreement._SCENARIOS, agreement._TOKENS = scenarios, 2
    return _bench(model, "--compare")


def expert_tiles(autotune_level):
    """Return the tiles of the whole model's two products, in FP8 and in 16 bits, or None."""
    from lightllm.common.basemodel.triton_kernel.fused_moe.grouped_fused_moe import grouped_matmul
    from lightllm.utils.envs_utils import get_triton_autotune_level

    os.environ["LIGHTLLM_TRITON_AUTOTUNE_LEVEL"] = str(autotune_level)
    get_triton_autotune_level.cache_clear()
    model = LightLLM.models["qwen3.5"]
    probe.WorkerProbe(Setup("stock", model, model.layers), driver=None).register()
    grouped_matmul.fn = lambda run_config=None, **_: run_config
    text = model.config(model.layers)["text_config"]
    hidden, width = text["hidden_size"], text["moe_intermediate_size"]
    experts, routes = text["num_experts"] + 1, text["num_experts_per_tok"] + 1  # One is shared.
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    return [
        grouped_matmul(
            token_inputs=empty(8192, columns),
            expert_weights=empty(experts, rows, columns),
            topk_num=1 if is_down else routes,
            out=empty(8192, rows),
            mul_routed_weight=is_down,
            use_fp8_w8a8=is_fp8,
        )
        for is_fp8 in (True, False)
        for is_down, rows, columns in ((False, 2 * width, hidden), (True, hidden, width))
    ]


def _bench(model, *arguments):
    from lightllm.common.basemodel import TpPartBaseModel
    from lightllm.server import api_start
    from lightllm.server.router.model_infer import model_rpc

    LightLLM.models = {
        model.name: pretend_bench.with_config(LightLLM.models[model.name], model.config)
    }
    # A spawned worker would find the engine's own target again, and so must a forked one.
    target = model_rpc._init_env
    os.register_at_fork(after_in_child=partial(setattr, model_rpc, "_init_env", target))
    api_start.subprocess = SimpleNamespace(Popen=_fork_http_server)

    # The stages' own tests have these, which would take most of the time here.
    pretend_triton._MODULES.discard("*.triton_kernel.linear_att.*")
    TpPartBaseModel._autotune_warmup = returning(None)
    probe._IDLE_SECONDS = 0.02
    options = runs.OPTIONS | {"quant_type": model.quant_type, "schedule_time_interval": 0.03}
    try:
        return pretend_bench.bench(
            "--engine", "lightllm", *arguments, "--engine-options", json.dumps(options)
        )
    finally:
        for log in Path().glob("*/log"):
            for name in re.findall(r"zmq mode head: ipc:///tmp/_(\w+)_", log.read_text()):
                runs.remove_leftovers(name)


def _fork_http_server(arguments):
    """Stand in for the front's ``Popen``, whose process would import the engine again."""
    from hypercorn.__main__ import main

    arguments[arguments.index("--workers") + 1] = "0"  # It then spawns none.
    process = multiprocessing.Process(target=main, args=[arguments[1:]])
    process.start()
    return SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode)
