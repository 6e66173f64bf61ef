"""The benchmark, from its command to its record or its findings, over LightLLM's HTTP server."""

import re

from engines.lightllm.runs import small
from onepass.bench.engines.agreement import Scenario

HERE = "engines.lightllm.bench_command"


def test_both_sides_are_timed_and_their_own_passes_profiled(launcher):
    model = small("qwen3.5", "fp8w8a8-b128-deepgemm", num_hidden_layers=2)
    (status, record), log, _ = launcher.submit((f"{HERE}:time_cases", model))
    assert status == 0, log
    prefill, decode = (record["cases"][f"lightllm/hybrid/{name}"] for name in ("prefill", "decode"))
    # A profile counts each pass as one launch, and each of onepass's operations as another. The
    # engine cuts a prompt where it saves its states.
    for case, passes in ((prefill, 2), (decode, 1)):
        assert case["stages"] == ["gdn", "norms", "router", "experts", "linear"]
        assert case["peers_launches"] == {"LightLLM": passes}
        assert case["stage_launches"]["Linear attention"] == passes


def test_stocks_experts_are_timed_on_tuned_tiles_unless_it_is_to_tune_them(launcher):
    borrowed, to_tune = (launcher.submit((f"{HERE}:expert_tiles", level))[0] for level in (0, 1))
    assert all(tiles["num_stages"] > 1 for tiles in borrowed)  # The engine's fallback has one.
    assert to_tune == [None] * 4


def test_stages_and_logits_are_compared_with_and_without_drafts(launcher):
    model, stages = small("qwen3.5", num_hidden_layers=2), ["norms", "linear", "mtp"]
    scenarios = [
        Scenario("cold", [34, 3], seed=0),
        Scenario("hit", [36], seed=0, hits_cache=True),
    ]
    (status, _), log, _ = launcher.submit((f"{HERE}:compare", model, stages, scenarios))
    assert status == 0, log
    assert "The gdn stage stayed LightLLM's: not asked for" in log
    assert set(re.findall(r"(?m)^hit +(\w+)", log)) == {"norms", "linear", "logits"}
    assert set(re.findall(r"(?m)^hit, drafts +draft (\w+)", log)) == set(stages)
