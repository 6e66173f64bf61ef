"""Qwen3.5 and Qwen3-Next in the real SGLang, with the plugin, on a pretend GPU.

The models are not quantised, so that PyTorch computes the projections, and the values are true as
far as the first Gated DeltaNet layer.
"""

import pytest

from engines.harness import (
    VOCABULARY,
    SmallModel,
    assert_same_collectives,
    assert_same_values,
    kinds_of_steps,
    prompt,
)
from engines.sglang.runs import TWO_RANKS, cold_pass
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.sglang.cases import MTP
from onepass.engines.products import MOST_TOKENS

pytestmark = pytest.mark.heavy


def small(name, **changes):
    config = MODELS[name].config(3)
    del config["quantization_config"]
    config.get("text_config", config).update(
        full_attention_interval=3,
        hidden_size=256,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        max_position_embeddings=4096,
        moe_intermediate_size=256,
        num_attention_heads=2,
        num_experts=16,
        shared_expert_intermediate_size=128,
        vocab_size=VOCABULARY,
        **changes,
    )
    return SmallModel(name, config)


QWEN3_5, QWEN3_NEXT = small("qwen3.5"), small("qwen3-next")
DENSE = SmallModel(
    "qwen3.5",
    QWEN3_5.config["text_config"]
    | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "intermediate_size": 256,
        "linear_num_value_heads": 6,
    },
)

TAKEN = {"gdn": "onepass", "router": "onepass", "experts": "onepass", "linear": "onepass"}
OPERATIONS = {
    "EXTEND": "delta_mixer",
    "MIXED": "delta_mixer",
    "DECODE": "delta_step",
    "TARGET_VERIFY": "delta_step_drafts",
}

ATTENTION = {"attention_backend": "triton"}
NO_GRAPHS = {**ATTENTION, "disable_cuda_graph": True}
NO_PREFILL_GRAPHS = {**ATTENTION, "cuda_graph_backend_prefill": "disabled"}
SHORT_CHUNKS = {
    **ATTENTION,
    "chunked_prefill_size": 192,
    "cuda_graph_bs_prefill": [16, 32, 128],  # Static tables need the first two.
    "enable_mixed_chunk": True,
    "mamba_track_interval": 64,
}
# With this, and no FlashInfer, the engine verifies with Triton but keeps every draft's state.
KEEP_DRAFTS = {"linear_attn_verify_backend": "flashinfer"}

ONE = [prompt(20, seed=0)]
TWO = [prompt(9, seed=1), prompt(17, seed=2)]
THREE = [prompt(4, seed=3), prompt(30, seed=4), prompt(11, seed=5)]  # No decode graph holds them.
MIXED = [prompt(40, seed=10), prompt(600, seed=11)]  # The first decodes beside a later chunk.

# The prefix cache keeps a state only at a multiple of 64 tokens. Each case is a prompt, a longer
# one, and the length of the state that they share. The model only ever says token 0.
HITS = {
    "after a chunk": (prompt(200, seed=12), prompt(220, seed=12), 192),
    "inside an eager prefill": (prompt(150, seed=7), prompt(170, seed=7), 128),
    "inside a prefill graph": (prompt(100, seed=8), prompt(120, seed=8), 64),
    "after a decode step": (prompt(62, seed=9), [*prompt(62, seed=9), 0, 0, 7, 8, 9], 64),
}
FIRSTS, SECONDS, SHARED = zip(*HITS.values(), strict=True)
BATCHES = [TWO, THREE, MIXED, *([text] for text in FIRSTS + SECONDS)]


def assert_every_layer_ran(steps):
    for step in steps:
        expected = {OPERATIONS[step.mode]: 2, "moe": 3} | step.expected_routers(3)
        assert step.beside_products == expected, step
        if step.mode in {"DECODE", "TARGET_VERIFY"}:
            # Each layer has two products for attention and two for its shared expert.
            products = 3 * 4 + 1 if step.padded_tokens <= MOST_TOKENS else 0
            assert step.operations["linear"] == products, step


@pytest.fixture(scope="module")
def cold(launcher):
    return cold_pass(launcher, QWEN3_5, BATCHES, **ATTENTION)


@pytest.mark.parametrize("static_tables", [False, True], ids=["breaks", "tables"])
def test_chunks_cache_hits_and_padding_do_not_change_the_values(launcher, cold, static_tables):
    run = launcher.run(
        QWEN3_5,
        BATCHES,
        environment={"SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND": str(int(static_tables))},
        **SHORT_CHUNKS,
    )
    assert run.table == TAKEN
    (steps,) = run.ranks
    assert_every_layer_ran(steps)
    hits = [reply["cached"] for reply in run.replies[-len(HITS) :]]
    assert hits == list(SHARED)
    assert "MIXED" in {step.mode for step in steps}
    kinds = kinds_of_steps(steps)
    assert {("DECODE", True), ("DECODE", False), ("EXTEND", False)} <= kinds

    # A graph pads this prompt, and holds the operation only if the engine has static tables.
    (step,) = (step for step in steps if range(100) in step.positions.values())
    assert len(step.first_delta) == 128
    assert step.delta_in_graph == static_tables
    assert_same_values(run, cold)


def test_drafts_are_verified_and_the_rejected_ones_forgotten(launcher):
    run = launcher.run(QWEN3_NEXT, [ONE, THREE], **NO_PREFILL_GRAPHS, **MTP, **KEEP_DRAFTS)
    assert run.table == TAKEN
    (steps,) = run.ranks
    assert_every_layer_ran(steps)
    kinds = kinds_of_steps(steps)
    assert {("TARGET_VERIFY", True), ("TARGET_VERIFY", False)} <= kinds
    assert run.logged("draft stages") == {"router": "onepass", "linear": "onepass"}
    assert steps[2].before == {"route": 3, "linear": 3 * 5}
    first, second = (positions for step in steps[1:3] for positions in step.positions.values())
    assert first.start + 1 < second.start < first.stop
    assert_same_values(run, cold_pass(launcher, QWEN3_NEXT, [ONE, THREE], **ATTENTION))


def test_verification_stays_the_engines_when_it_keeps_no_drafts_states(launcher):
    run = launcher.run(DENSE, [ONE], **NO_GRAPHS, **MTP)
    assert run.table["gdn"].startswith("onepass for prefill only: verification needs")
    assert "TARGET_VERIFY" in {step.mode for step in run.ranks[0]}
    assert run.operations == {"delta_mixer", "linear"}


def test_float16_states_and_float32_histories(launcher):
    run = launcher.run(
        QWEN3_NEXT,
        [ONE],
        environment={"SGLANG_MAMBA_CONV_DTYPE": "float32"},
        mamba_ssm_dtype="float16",
        **NO_GRAPHS,
        **MTP,
        **KEEP_DRAFTS,
    )
    assert run.table == TAKEN
    assert_every_layer_ran(run.ranks[0])
    assert_same_values(run, cold_pass(launcher, QWEN3_NEXT, [ONE], **ATTENTION))


def test_two_ranks_make_the_collectives_that_they_make_without_the_plugin(launcher):
    ours, stock = (
        launcher.run(QWEN3_5, [ONE], stages=each, **NO_GRAPHS, **TWO_RANKS)
        for each in ("all", "off")
    )
    assert ours.table == TAKEN
    assert_same_collectives(ours, stock, layers=3)
    for steps in ours.ranks:
        assert_every_layer_ran(steps)
