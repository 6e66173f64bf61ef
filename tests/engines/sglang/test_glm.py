"""GLM-5.3 Flash in the real SGLang, which finds the plugin by its entry point, on a pretend GPU.

Of the model's work only onepass's operations and PyTorch's own are computed, so the values are true
as far as the first KDA layer.
"""

import copy
from itertools import product

import pytest
import torch

from engines.harness import (
    TOKENS,
    VOCABULARY,
    SmallModel,
    assert_same_collectives,
    assert_same_values,
    kinds_of_steps,
    prompt,
)
from engines.sglang.runs import NO_GRAPHS, NO_PREFILL_GRAPHS, TWO_RANKS, cold_pass
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.sglang.cases import MTP
from onepass.engines.products import MOST_TOKENS

pytestmark = pytest.mark.heavy

TOP_K = 512
GLM = SmallModel("glm", MODELS["glm"].config(4))
GLM.config["text_config"] |= {
    "hidden_size": 512,
    "index_topk": TOP_K,
    "intermediate_size": 256,
    "linear_num_heads": 2,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 128,
    "vocab_size": VOCABULARY,
}
# The engine builds the vision tower, whose weights would outnumber the others.
GLM.config["vision_config"] |= dict.fromkeys(
    ("hidden_size", "intermediate_size", "out_hidden_size"), 256
) | {"num_heads": 2}

STAGES = (
    "kda",
    "hyper",
    "sparse",
    "indexer",
    "mla",
    "ffn",
    "router",
    "experts",
    "linear",
    "tables",
)
ALL_TAKEN = dict.fromkeys(STAGES, "onepass")

# The model has three KDA layers, then a sparse one, and its first feed-forward layer is dense.
INDEXER = {"select_append": 1, "select_keys": 1}
FEED_FORWARD = {"fp8_ffn": 1, "moe": 3}
BESIDE_KDA = {"hyper_connection": 9, "sparse_attention": 1, **FEED_FORWARD, **INDEXER}
# Each KDA layer has two products, the sparse one has five, and the last gives the logits.
FEW_TOKENS = {"linear": 3 * 2 + 5 + 1, "sparse_append": 1}
CALLS = {
    "EXTEND": {"delta_mixer": 3, **BESIDE_KDA},
    "DECODE": {"delta_step": 3, **BESIDE_KDA, **FEW_TOKENS},
    "TARGET_VERIFY": {"delta_step_drafts": 3, **BESIDE_KDA, **FEW_TOKENS},
}

# The engine's own kernels are as fast for so many tokens.
STOCK_FFN_TOKENS = range(33, 1024)

# From so many on, each feed-forward layer gets its input in FP8.
QUANTIZED_TOKENS = 1024

FP8_CACHE = {
    "kv_cache_dtype": "fp8_e4m3",
    "dsa_prefill_backend": "tilelang",
    "dsa_decode_backend": "tilelang",
}


ONE = [prompt(20, seed=0)]
TWO = [prompt(9, seed=1), prompt(62, seed=2)]  # The second goes on into another page.
THREE = [prompt(4, seed=3), prompt(30, seed=4), prompt(70, seed=5)]  # No decode graph holds them.
CHUNKED = [prompt(1050, seed=6)]
MIXED = [prompt(40, seed=10), prompt(1900, seed=11)]  # The first decodes beside a later chunk.

# The prefix cache keeps a state only at a multiple of 256 tokens. Each case is a prompt, a longer
# one, and the length of the state that they share. The model only ever says token 0.
HITS = {
    "after a chunk": (CHUNKED[0], prompt(1100, seed=6), 1024),
    "inside an eager prefill": (prompt(600, seed=7), prompt(900, seed=7), 512),
    "inside a prefill graph": (prompt(300, seed=8), prompt(320, seed=8), 256),
    "after a decode step": (prompt(254, seed=9), [*prompt(254, seed=9), 0, 0, 7, 8, 9], 256),
}


def glm(*, quantized=(), scale_fmt=None, **changes):
    """Return the small model with other settings, and with these of KDA's projections in FP8."""
    model = copy.deepcopy(GLM)
    model.config["text_config"] |= changes
    quantization = model.config["quantization_config"]
    names = tuple(f".{name}_proj" for name in quantized)
    kept = quantization["modules_to_not_convert"]
    quantization["modules_to_not_convert"] = [name for name in kept if not name.endswith(names)]
    if scale_fmt:
        quantization["scale_fmt"] = scale_fmt
    return model


def assert_every_layer_ran(steps):
    for step in steps:
        expected = CALLS[step.mode] | step.expected_routers(3)
        tokens = sum(map(len, step.positions.values()))
        if tokens in STOCK_FFN_TOKENS:
            del expected["fp8_ffn"]
        assert len(step.codes_made) == (4 if tokens >= QUANTIZED_TOKENS else 0)
        assert step.codes_taken == step.codes_made
        if step.mode == "EXTEND" and max(each.stop for each in step.positions.values()) <= TOP_K:
            expected = {name: count for name, count in expected.items() if name not in INDEXER}
        if step.mode != "EXTEND" and step.padded_tokens > MOST_TOKENS:
            expected["linear"] -= 4 + 1  # The engine keeps the output projections and the logits.
        found = step.beside_products if step.mode == "EXTEND" else step.operations
        assert found == expected, step


def assert_lists_name_their_requests_rows(steps):
    """A list has as many of its request's whole pools as fit, and then the token's tail."""
    for step in filter(lambda step: step.lists is not None, steps):
        requests = zip(step.rows, step.positions.values(), strict=True)
        tokens = [(rows, position) for rows, positions in requests for position in positions]
        for (rows, position), entries in zip(tokens, step.lists, strict=False):
            pooled = (position + 1) // 4 * 4
            listed, count = entries[entries != -1], min(pooled, TOP_K)
            assert listed.all()  # Row 0 is the padding's.
            chosen, pools = (
                {tuple(pool) for pool in each.view(-1, 4).tolist()}
                for each in (listed[:count], rows[:pooled])
            )
            assert len(chosen) == count // 4
            assert chosen <= pools
            assert listed[count:].tolist() == rows[pooled : position + 1].tolist()


def test_every_stage_runs_in_graphs_and_outside_them(launcher):
    run = launcher.run(GLM, [ONE, TWO, THREE, CHUNKED], cuda_graph_bs_prefill=[32, 128])
    assert run.table == ALL_TAKEN
    (steps,) = run.ranks
    assert_every_layer_ran(steps)
    assert_lists_name_their_requests_rows(steps)
    with_every_stage = [step for step in steps if "fp8_ffn" in step.operations]
    assert kinds_of_steps(with_every_stage) == set(product(["EXTEND", "DECODE"], [True, False]))
    # A graph for two requests serves two, and one beside padding.
    decodes = [step for step in steps if step.mode == "DECODE" and step.in_graph]
    assert {len(step.positions) for step in decodes} == {1, 2}


def test_chunks_cache_hits_and_padding_do_not_change_the_values(launcher):
    firsts, seconds, shared = zip(*HITS.values(), strict=True)
    batches = [TWO, THREE, MIXED, *([text] for text in firsts + seconds)]
    run = launcher.run(GLM, batches, enable_mixed_chunk=True, cuda_graph_bs_prefill=[32, 128, 320])
    assert "MIXED" in {step.mode for step in run.ranks[0]}
    hits = [reply["cached"] for reply in run.replies[-len(HITS) :]]
    assert hits == list(shared)
    prefills = [step for step in run.ranks[0] if step.mode == "EXTEND"]
    in_graph = {each: step.in_graph for step in prefills for each in step.positions.values()}
    assert [in_graph[range(length)] for length in (1024, 600, 300)] == [False, False, True]
    assert_same_values(run, cold_pass(launcher, GLM, batches))


def test_drafts_are_verified_and_the_rejected_ones_forgotten(launcher):
    run = launcher.run(GLM, [ONE, TWO, THREE], cuda_graph_bs_prefill=[32, 128], **MTP)
    assert run.table == ALL_TAKEN | {"tables": "SGLang: untried with drafts"}
    (steps,) = run.ranks
    assert_every_layer_ran(steps)
    assert_lists_name_their_requests_rows(steps)
    assert run.logged("draft stages") == dict.fromkeys(
        ("mtp", "mla", "router", "linear"), "onepass"
    )
    # Between two steps, the draft model catches up once and then drafts twice.
    assert steps[2].before["mtp_project"] == steps[2].before["route"] == 3
    assert steps[2].before["sparse_attention"] == 2
    assert not steps[2].before["select_append"]  # It would overwrite an accepted token's key.
    assert {("TARGET_VERIFY", True), ("TARGET_VERIFY", False)} <= kinds_of_steps(steps)
    first, second = (positions for step in steps[1:3] for positions in step.positions.values())
    assert first.start + 1 < second.start < first.stop
    assert_same_values(run, cold_pass(launcher, GLM, [ONE, TWO, THREE]))


def test_an_unpadded_step_renews_its_tables_in_a_graph(launcher):
    ours, stock = (
        launcher.run(GLM, [TWO], environment=environment, **NO_PREFILL_GRAPHS)
        for environment in ({}, {"SGLANG_ENABLE_METADATA_GLUE_GRAPH": "0"})
    )
    assert stock.table["tables"] == "SGLang: SGLANG_ENABLE_METADATA_GLUE_GRAPH is set"
    steps = [(a, b) for a, b in zip(*ours.ranks, *stock.ranks, strict=True) if a.mode == "DECODE"]
    assert steps
    for own, other in steps:
        assert own.launches == other.launches
        assert own.eager_launches < other.eager_launches
        assert torch.equal(own.lists, other.lists)
        assert torch.equal(own.first_delta, other.first_delta)


def test_the_engines_check_of_slots_leaves_the_tables(launcher):
    check = "SGLANG_VALIDATE_MAMBA_REPLAY_STATE_INDICES"
    run = launcher.run(GLM, [TWO], environment={check: "1"}, **NO_PREFILL_GRAPHS)
    assert run.table == ALL_TAKEN | {"tables": f"SGLang: {check} is set"}


def test_the_switch_picks_a_stage(launcher):
    run = launcher.run(GLM, [ONE], stages="kda")
    assert run.table == dict.fromkeys(STAGES, "SGLang: not asked for by ONEPASS_SGLANG") | {
        "kda": "onepass"
    }
    assert run.operations == {"delta_mixer", "delta_step", "linear"}


@pytest.mark.parametrize(("stages", "layers"), [("hyper,ffn", 1), ("hyper,experts", 3)])
def test_codes_are_made_only_for_feed_forward_layers_of_ours(launcher, stages, layers):
    (steps,) = launcher.run(GLM, [CHUNKED], stages=stages, **NO_GRAPHS).ranks
    assert len(steps[0].codes_made) == layers
    assert steps[0].codes_taken == steps[0].codes_made


def test_each_replay_of_a_padded_prefill_graph_hands_on_its_own_codes(launcher):
    batches = [[prompt(1000, seed=12)], [prompt(900, seed=13)]]
    (steps,) = launcher.run(GLM, batches, cuda_graph_bs_prefill=[QUANTIZED_TOKENS]).ranks
    first, second = (step for step in steps if step.mode == "EXTEND")
    for step in (first, second):
        assert step.in_graph
        assert len(step.codes_made) == 4
        assert step.codes_taken == step.codes_made
    assert first.codes_made[0] != second.codes_made[0]


def test_the_switch_turns_the_plugin_off(launcher):
    run = launcher.run(GLM, [ONE], stages="off")
    assert "onepass stages" not in run.log
    assert len(run.ranks[0]) >= TOKENS
    assert not run.operations


def test_an_unknown_option_leaves_every_stage(launcher):
    run = launcher.run(
        GLM, [ONE], enable_lora=True, max_lora_rank=8, lora_target_modules=["o_proj"]
    )
    reason = "SGLang: untried with --enable-lora, --max-lora-rank, --lora-target-modules"
    assert run.table == dict.fromkeys(STAGES, reason)
    assert not run.operations


def test_an_fp8_latent_cache(launcher):
    run = launcher.run(GLM, [ONE], **FP8_CACHE)
    assert run.table == ALL_TAKEN
    assert_every_layer_ran(run.ranks[0])


def test_histories_of_the_other_16_bit_type_leave_only_kda(launcher):
    run = launcher.run(GLM, [ONE], environment={"SGLANG_MAMBA_CONV_DTYPE": "float16"})
    reason = "SGLang: delta_mixer: conv_states: expected bfloat16 or float32, got float16"
    assert run.table == ALL_TAKEN | {"kda": reason}
    assert run.operations == {*BESIDE_KDA, *FEW_TOKENS, "route"}


def test_two_ranks_make_the_collectives_that_they_make_without_the_plugin(launcher):
    model = glm(moe_intermediate_size=256)  # Each rank needs a whole block of scales.
    ours, stock = (
        launcher.run(model, [ONE, CHUNKED], stages=each, **TWO_RANKS) for each in ("all", "off")
    )
    assert ours.table == ALL_TAKEN
    assert_same_collectives(ours, stock, layers=4)
    for steps in ours.ranks:
        assert_every_layer_ran(steps)
