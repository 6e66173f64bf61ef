"""GLM's hyper-connections and sparse layers in vLLM."""

import json
import re

import pytest

from engines.harness import prompt
from engines.vllm.glm_variants import STAGES
from engines.vllm.runs import MTP, small_glm

pytestmark = pytest.mark.heavy

LAYERS = 4

# As in the real model, a block has several pages of 32 index keys, between other layers' pages.
BLOCK = 384
MODEL = small_glm(index_topk=64, index_n_heads=16, index_share_for_mtp_iteration=True)


@pytest.fixture(scope="module")
def compared(launcher):
    """A prompt in two chunks beside a short one, and then one that shares its first block."""
    return launcher.run(
        MODEL,
        [[prompt(13, 1), prompt(BLOCK + 21, 0)], [prompt(BLOCK + 18, 0)]],
        compare=STAGES,
        setup=["engines.vllm.glm_kernels:run_layers"],
        block_size=BLOCK,
        compilation_config={"cudagraph_capture_sizes": [6, 32]},
        max_num_batched_tokens=BLOCK + 32,
        max_num_seqs=2,
        **MTP,
    )


@pytest.fixture(scope="module")
def served(launcher):
    """A prompt that is long enough for FP8 codes, and its decode steps."""
    return launcher.run(
        MODEL,
        [[prompt(1024, 0)]],
        stages=",".join((*STAGES, "ffn", "experts")),
        setup=[f"engines.vllm.glm_variants:{each}" for each in ("plan_each", "watch_stock_layers")],
        tokens=2,
        compilation_config={"cudagraph_capture_sizes": [1]},
        enable_prefix_caching=False,
        max_num_batched_tokens=1024,
        max_num_seqs=1,
    )


def test_the_comparison_meets_every_kind_of_step(compared):
    kinds = {(step.mode, step.graph) for step in compared.ranks[0]}
    pieces = {("PREFILL", "PIECEWISE"), ("MIXED", "PIECEWISE")}
    assert kinds == {("PREFILL", "NONE"), ("VERIFY", "FULL"), *pieces}
    assert [reply["cached"] for reply in compared.replies] == [0, 0, BLOCK]
    # The draft model's second step has the first one's lists. Both sides of `mla` make those.
    drafting = compared.ranks[0][-1].after.operations
    assert (drafting["sparse_append"], drafting["select_keys"]) == (2, 2)


def test_each_stage_agrees_with_the_engines(compared):
    of_layers = ("results", "latents", "keys", "lists")
    subjects = ["sparse results", "indexer results", *(f"mla {each}" for each in of_layers)]
    drafts = [f"draft {subject}" for subject in subjects]
    assert compared.distances.keys() == {"hyper results", *subjects, *drafts}
    for subject, distance in compared.distances.items():
        assert distance["rows"] > 0, subject
        assert distance["worst"] < 0.01, subject


def test_a_prefill_hands_its_codes_to_each_feed_forward_layer(served):
    prefill, decode = served.ranks[0]
    assert len(prefill.codes_made) == LAYERS
    # A layer of experts has a shared one too.
    dense, *others = prefill.codes_made
    assert prefill.codes_taken == [dense, *(codes for codes in others for _ in range(2))]
    assert not decode.codes_made


def test_the_calls_of_a_step(served):
    prefill, decode = served.ranks[0]
    both = {"hyper_connection": 2 * LAYERS + 1, "select_keys": 1, "sparse_attention": 1}
    assert prefill.operations.items() >= both.items()
    assert decode.graph == "FULL"
    assert decode.operations.items() >= (both | {"linear": 3, "sparse_append": 1}).items()


def test_the_engines_layer_is_warm_before_a_piecewise_graph_captures_it(served):
    calls = re.findall(r"stock layer: (\w+) 1$", served.log, re.MULTILINE)
    assert calls[:2] == ["eager", "captured"]


def test_what_a_stage_cannot_serve_stays_the_engines(served):
    left = json.loads(re.search(r"variants: (.*)", served.log)[1])
    expected = {
        "two streams": ("4 residual streams", "hyper"),
        "hooked read": ("replaced Glm5NextDecoderLayer.hc_pre", "hyper"),
        "rotary": ("no rotary channels", "sparse", "indexer", "mla"),
        "gated heads": ("no gate", "mla"),
        "other backend": ("untried with object", "sparse", "mla"),
        "fp4 rows": ("nvfp4_ds_mla", "sparse", "mla"),
        "fp8 rows": ("",),
        "scaled rows": ("a scale of 1", "sparse", "mla"),
        "deepseek rows": ("zeros after each row", "mla"),
        "packed scales": ("float32 scales", "indexer", "mla"),
        "no full graphs": ("all piecewise", "mla"),
    }
    assert left.keys() == expected.keys()
    for variant, (reason, *stages) in expected.items():
        assert list(left[variant]) == stages, variant
        assert all(reason in each for each in left[variant].values()), variant
