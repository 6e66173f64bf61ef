"""Runs ``onepass bench --engine vllm`` at small sizes, in a fork of the launcher's process."""

import json

from engines import pretend_bench
from onepass.bench.engines import agreement, timing
from onepass.bench.engines.agreement import Scenario
from onepass.bench.engines.cases import Case, Group
from onepass.bench.engines.vllm import engine
from onepass.bench.engines.vllm.engine import VLLM

CHUNK = 32

# The first request of the decode case has made a token before the last one's prompt is done.
_CASES = (
    Case("prefill", requests=1, length=CHUNK + 8, runs=1),
    Case("decode", requests=2, length=CHUNK - 8, runs=1, steps=3),
)


def bench(model, arguments, options, scenarios=()):
    VLLM.models = {model.name: pretend_bench.with_config(VLLM.models[model.name], model.config)}
    VLLM.groups = [Group(_CASES, VLLM.groups[0].options)]
    timing._LEAD_TOKENS = engine._PROFILED_STEPS = agreement._TOKENS = 2
    agreement._SCENARIOS = [Scenario(*each) for each in scenarios]
    small = engine._graphs([2], []) | {
        "kv_cache_memory_bytes": 2**24,
        "max_model_len": 1024,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 2,
    }
    options = json.dumps(small | options)
    return pretend_bench.bench("--engine", "vllm", *arguments, "--engine-options", options)
