"""Which options leave vLLM stock, by the configs that the engine itself resolves them to."""

import json
import os
from dataclasses import is_dataclass
from fnmatch import filter as matching
from pathlib import Path

import pytest

from engines.vllm.runs import GLM, MTP, QWEN
from onepass.engines.vllm import options

pytestmark = pytest.mark.heavy

CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
SERVER = {
    "enable_expert_parallel": True,
    "enable_sleep_mode": True,
    "gpu_memory_utilization": 0.8,
    "kv_cache_dtype": "fp8",
    "max_num_seqs": 64,
    "served_model_name": "served",
    "tensor_parallel_size": 2,
}

# Each case has a model, the engine's arguments, and an option that must then be named.
CASES = {
    "defaults of GLM": (GLM, {}, None),
    "defaults of Qwen": (QWEN, {}, None),
    "a usual server": (GLM, SERVER | MTP, None),
    "kernels": (QWEN, {"gdn_prefill_backend": "triton", "moe_backend": "triton"}, None),
    "LoRA": (QWEN, {"enable_lora": True}, "lora_config"),
    "pipelines": (QWEN, {"pipeline_parallel_size": 2}, "parallel_config.pipeline_parallel_size"),
    "replicas": (QWEN, {"data_parallel_size": 2}, "parallel_config.data_parallel_size"),
    "split contexts": (
        GLM,
        {"tensor_parallel_size": 2, "decode_context_parallel_size": 2},
        "parallel_config.decode_context_parallel_size",
    ),
    "balanced experts": (GLM, SERVER | {"enable_eplb": True}, "parallel_config.enable_eplb"),
    "a connector": (QWEN, {"kv_transfer_config": CONNECTOR}, "kv_transfer_config"),
    "offloaded weights": (QWEN, {"cpu_offload_gb": 1}, "offload_config.uva.cpu_offload_gb"),
    "a trainer": (QWEN, {"weight_transfer_config": {"backend": "ipc"}}, "weight_transfer_config"),
    "other drafts": (QWEN, {"speculative_config": NGRAM}, "speculative_config.method"),
    "no late JIT": (QWEN, {"jit_monitor_mode": "error"}, "observability_config.jit_monitor_mode"),
    "no specialized decode": (GLM, {"additional_config": {"decode_backend": "stock"}}, None),
    "a specialized decode": (GLM, {"kernel_config": {"monokernel": True}}, None),
    "a new option": (GLM, {"additional_config": {"new": 1}}, "additional_config.new"),
    # These two set variables of the environment.
    "batch invariance": (QWEN, {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT"),
    "PyTorch's compilation": (
        QWEN,
        {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0", "compilation_config": {"mode": 1}},
        "compilation_config.mode",
    ),
}


def resolve(model, arguments):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs

    os.environ.update({name: arguments.pop(name) for name in list(arguments) if name.isupper()})
    if "kv_transfer_config" in arguments:
        arguments["kv_transfer_config"] = KVTransferConfig(**arguments["kv_transfer_config"])
    Path("config.json").write_text(json.dumps(model.config))
    common = {"language_model_only": True, "max_model_len": 2048, "skip_tokenizer_init": True}
    return EngineArgs(str(Path.cwd()), **common | arguments).create_engine_config()


def unknown_options(model, arguments):
    return options.unknown_options(resolve(model, arguments))


def unmatched_patterns():
    def paths(section, prefix=""):
        for name, value, _ in options._options(section):
            yield prefix + name
            if is_dataclass(value) and not prefix:
                yield from paths(value, f"{name}.")

    known = list(paths(resolve(GLM, dict(MTP))))
    patterns = [*options._ANY_VALUE, *options._SOME_VALUES]
    return [x for x in patterns if not (matching(known, x) or x.startswith("additional_config."))]


@pytest.mark.parametrize("case", CASES)
def test_only_listed_options_are_known(launcher, case):
    model, arguments, option = CASES[case]
    unknown = launcher.call("engines.vllm.test_options:unknown_options", model, arguments)
    assert option in unknown if option else unknown == []


def test_each_listed_option_exists(launcher):
    assert launcher.call("engines.vllm.test_options:unmatched_patterns") == []
