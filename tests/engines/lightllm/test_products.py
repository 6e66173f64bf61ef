"""The stages of products and norms in the real server, against the engine's own kernels."""

import pytest

from engines.harness import assert_same_collectives, prompt
from engines.lightllm.runs import MTP, PREFILL_GRAPHS, TWO_RANKS, small
from onepass.bench.engines.both_ways import row_distances

STAGES = ("norms", "ffn", "router", "experts", "linear", "mtp")
LAYERS = 2

# Both sides round to float16 several times, and quantise tokens to the same codes.
LIMIT = 0.005

# The first prompt is too long for `router`, `ffn` and `linear`. The two others pad a graph.
BATCHES = [[prompt(34, seed=0)], [prompt(3, seed=1), prompt(4, seed=2)]]
ONE_CHUNK = {"linear_att_hash_page_size": 64}

COMPUTING = [
    (f"engines.lightllm.computing:{name}",)
    for name in ("compute_products", "pass_queries", "vary_weights")
]


def model(quant_type="none", **changes):
    return small("qwen3.5", quant_type, num_hidden_layers=LAYERS, num_experts=4, **changes)


def compared(launcher, model, batches, *changes, **options):
    changes = [*COMPUTING, *changes]
    return launcher.run(
        model, batches, compare=STAGES, changes=changes, tokens=2, **ONE_CHUNK, **options
    )


def tokens(step):
    return sum(map(len, step.positions.values()))


@pytest.fixture(scope="module")
def drafting(launcher):
    options = MTP | {"mtp_step": 1}
    return compared(launcher, model("fp8w8a8-b128-triton"), BATCHES, **options)


def test_each_stage_of_the_target_and_its_draft_agrees_with_the_engines(drafting):
    common = {"experts results", "linear results", "norms pools", "norms results"}
    common |= {"router ids", "router weights"}
    assert drafting.distances.keys() == {*common, *(f"draft {x}" for x in (*common, "mtp results"))}
    assert max(drafting.distances.values()) < LIMIT
    assert drafting.distances["experts results"] > 0  # So both sides have computed something.


def test_each_pass_makes_these_calls(drafting):
    for step in drafting.ranks[0]:
        is_draft = step.mode.startswith("DRAFT")
        layers = 1 if is_draft else LAYERS
        expected = {"moe": layers, "rms_norm": 2 * layers - 1, "linear": 1}  # The LM head.
        if step.padded_tokens <= 32:
            expected["route"] = 2 * layers
        if step.padded_tokens <= 8:  # Each side of `mtp` makes a draft's first product.
            expected["linear"] += 2 * layers + 2 * is_draft
        assert step.operations == expected | ({"mtp_norm": 1} if is_draft else {})
    steps = drafting.ranks[0]
    assert any(step.padded_tokens > 32 for step in steps)
    assert any(step.in_graph and step.padded_tokens > tokens(step) for step in steps)


def test_each_format_of_blocks_is_read_in_place_and_others_stay_stock(launcher):
    """The first layer is dense. The engine's routers are neither normalised nor unscaled here."""
    formats = {
        "fused_moe": "fp8w8a8-b128-deepgemm",
        "gate_up_proj": "fp8w8a8-b128-deepgemm",
        "down_proj": "fp8w8a8-b128-triton",
        "qkv_proj": "fp8w8a8-b128-vllm",
        "o_proj": "fp8w8a8g128-triton",
    }
    mixed = model(
        mlp_only_layers=[0], intermediate_size=384, norm_topk_prob=False, routed_scaling_factor=2.5
    )
    batches = [[prompt(34, seed=0)], [prompt(3, seed=1)]]
    run = compared(launcher, mixed, batches, ("engines.lightllm.computing:use_formats", formats))
    assert {"ffn results", "experts results", "router weights"} <= run.distances.keys()
    assert max(run.distances.values()) < LIMIT
    for step in run.ranks[0]:
        is_few = tokens(step) <= 8
        assert step.operations["fp8_ffn"] == is_few
        # All but `o_proj`. The dense layer's two are compared within the engine's side of `ffn`.
        assert step.operations["linear"] == (6 if is_few else 1)


def test_two_ranks_keep_the_engines_logits_and_collectives(launcher):
    """Only the logits show that each layer gets the norm which the one before has made for it."""
    widths = {"linear_num_key_heads": 2, "num_key_value_heads": 2}
    changes = [("engines.lightllm.computing:use_whole_head",), *COMPUTING]
    options = TWO_RANKS | PREFILL_GRAPHS | {"tokens": 2, "changes": changes}
    ours, stock = (
        launcher.run(model(**widths), [[prompt(7, seed=0)]], stages=stages, **options)
        for stages in ("all", "off")
    )
    assert {stage: ours.table[stage] for stage in STAGES[:-1]} == {
        **dict.fromkeys(("norms", "router", "experts", "linear"), "onepass"),
        "ffn": "LightLLM: the model has no dense feed-forward layer",
    }
    assert_same_collectives(ours, stock, LAYERS)
    for step, stock_step in zip(ours.ranks[0], stock.ranks[0], strict=True):
        assert step.in_graph
        assert row_distances(step.logits, stock_step.logits).max() < LIMIT
