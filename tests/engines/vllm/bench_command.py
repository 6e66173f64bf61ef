"""Runs ``onepass bench --engine vllm`` at small sizes, in a fork of the launcher's process."""

import json
import os

from engines import pretend_bench
from engines.vllm import computing_products, glm_kernels
from onepass.bench.engines import agreement, timing
from onepass.bench.engines.cases import Case, Group
from onepass.bench.engines.vllm import engine
from onepass.bench.engines.vllm.engine import VLLM

CHUNK = 32

# The first request of the decode case has made a token before the last one's prompt is done.
_CASES = (
    Case("prefill", requests=1, length=CHUNK + 8, runs=1),
    Case("decode", requests=2, length=CHUNK - 8, runs=1, steps=3),
)


def time_cases(model):
    VLLM.groups = [Group(_CASES, VLLM.groups[0].options)]
    timing._LEAD_TOKENS = engine._PROFILED_STEPS = 2
    return _bench(model, ["--layers", "4", "--json", "record.json"], CHUNK)


def compare(model, stages, scenarios):
    """The engine's layers compute here, all but its KDA."""
    glm_kernels.run_layers()
    computing_products.run_products()
    os.environ["ONEPASS_VLLM"] = ",".join(stages)
    agreement._SCENARIOS, agreement._TOKENS = scenarios, 2
    return _bench(model, ["--compare"], max(sum(each.lengths) for each in scenarios))


def _bench(model, arguments, chunk):
    VLLM.models = {model.name: pretend_bench.with_config(VLLM.models[model.name], model.config)}
    small = engine._graphs([2], []) | {
        "kv_cache_memory_bytes": 2**23,
        "max_model_len": 512,
        "max_num_batched_tokens": chunk,
        "max_num_seqs": 2,
    }
    options = json.dumps(small)
    return pretend_bench.bench("--engine", "vllm", *arguments, "--engine-options", options)
