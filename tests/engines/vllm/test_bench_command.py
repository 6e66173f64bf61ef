"""The benchmark, from its command to its record or its findings, in the real vLLM."""

import re

import pytest

from engines.vllm.runs import small_glm
from onepass.bench.engines.agreement import Scenario

pytestmark = pytest.mark.heavy

HERE = "engines.vllm.bench_command"
GLM = small_glm(hidden_size=256, index_topk=64, index_n_heads=16, linear_num_heads=1)


def test_both_sides_are_timed_and_their_own_steps_profiled(launcher):
    (status, record), log, _ = launcher.submit((f"{HERE}:time_cases", GLM))
    assert status == 0, log
    assert record["engines"]["vllm"]["model"] == "glm"
    prefill, decode = (record["cases"][f"vllm/hybrid/{name}"] for name in ("prefill", "decode"))
    # A profile counts each step as one launch, and each of onepass's operations as another.
    for case, steps in ((prefill, 2), (decode, 1)):
        assert {"kda", "experts", "linear"} <= set(case["stages"])
        assert case["peers_launches"] == {"vLLM": steps}
        assert case["stage_launches"]["Linear attention"] == 3 * steps
        assert case["stage_launches"]["Attention"] == steps


def test_stages_within_stages_and_the_logits_agree(launcher):
    stages = ["hyper", "sparse", "indexer", "mla", "ffn", "router", "experts", "linear"]
    scenarios = [
        Scenario("cold", [131], seed=0),
        Scenario("hit", [134, 3], seed=0, hits_cache=True),
    ]
    (status, _), log, _ = launcher.submit((f"{HERE}:compare", GLM, [*stages, "mtp"], scenarios))
    assert status == 0, log
    assert "The kda stage stayed vLLM's: not asked for" in log
    assert set(re.findall(r"(?m)^hit +(\w+)", log)) == {*stages, "logits"}
    assert re.findall(r"(?m)^hit +ffn (\w+) .* worst", log) == ["results", "experts"]
    for subject in ("mla results", "mtp results", "ffn experts"):
        assert re.search(rf"(?m)^hit, drafts +draft {subject}", log)
