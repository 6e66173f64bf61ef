"""The benchmark, from its command to its record or its findings, in the real vLLM."""

import pytest

from engines.vllm.runs import GLM

pytestmark = pytest.mark.heavy

BENCH = "engines.vllm.bench_command:bench"


def test_both_sides_are_timed_and_their_own_steps_profiled(launcher):
    arguments = ["--layers", "4", "--json", "record.json"]
    (status, record), log, _ = launcher.submit((BENCH, GLM, arguments, {}))
    assert status == 0, log
    assert record["engines"]["vllm"]["model"] == "glm"
    prefill, decode = (record["cases"][f"vllm/hybrid/{name}"] for name in ("prefill", "decode"))
    # A profile counts each step as one launch, and each of onepass's operations as another.
    for case, steps in ((prefill, 2), (decode, 1)):
        assert {"kda", "experts", "linear"} <= set(case["stages"])
        assert case["peers_launches"] == {"vLLM": steps}
        assert case["stage_launches"]["Linear attention"] == 3 * steps
        assert case["stage_launches"]["Attention"] == steps
