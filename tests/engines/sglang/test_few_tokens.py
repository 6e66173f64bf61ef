"""Steps of a few tokens: their launches, and their values beside the engine's own."""

from unittest.mock import Mock

import pytest
import torch

from engines.harness import TOKENS, VOCABULARY, SmallModel, assert_same_values, prompt
from engines.sglang.runs import NO_PREFILL_GRAPHS, cold_pass
from engines.sglang.test_glm import FP8_CACHE, GLM, ONE, THREE, TOP_K, TWO, glm
from onepass.bench.engines.agreement import STAGE_LIMIT
from onepass.bench.engines.sglang.cases import MTP
from onepass.engines.products import MOST_FUSED_TOKENS, MOST_TOKENS
from onepass.engines.sglang.glm.indexer import UnreadTables
from onepass.engines.stage import install

pytestmark = pytest.mark.heavy

KDA = ["linear", "delta_step", "linear"]
ATTENTION = ["linear", "sparse_attention", "linear", "linear"]
SPARSE = ["linear", "linear", "select_append", "sparse_append", "select_keys", *ATTENTION]
WITH_GIVEN_LISTS = ["linear", "linear", "sparse_append", *ATTENTION]
POOLED_TABLE = "aten.floor_divide"  # The engine makes its indexer's table of pages with this.


def sharing_lists():
    """The third layer is a sparse one too, and the fourth takes its lists."""
    return glm(
        layer_types=["linear_attention"] * 2 + ["deepseek_sparse_attention"] * 2,
        indexer_types=["full"] * 3 + ["shared"],
    )


def compare_mla(launcher, batches, **options):
    return launcher.run(GLM, batches, stages="off", compare=["mla"], **NO_PREFILL_GRAPHS, **options)


def sublayers(step):
    """Return the launches after each hyper-connection."""
    parts = " ".join(step.launches).split("hyper_connection")
    return [part.split() for part in parts[1:]]


def test_a_step_launches_nothing_but_the_operations(launcher):
    run = launcher.run(sharing_lists(), [ONE], **NO_PREFILL_GRAPHS)
    step = run.ranks[0][-1]
    assert (step.mode, step.in_graph) == ("DECODE", True)
    *layers, ending = sublayers(step)
    assert layers[0::2] == [KDA, KDA, SPARSE, WITH_GIVEN_LISTS]
    assert layers[1::2] == [["fp8_ffn"], *[["route", "moe"]] * 3]
    assert POOLED_TABLE not in step.launches

    # The last hyper-connection has collapsed and normalised, and the logits are made of just that.
    assert ending[0] == "linear"
    assert torch.equal(step.last_read, step.last_product)
    assert step.last_read[0].float().square().mean().item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    "quantized",
    [("q", "k", "v", "qkv"), ("q", "k", "v", "qkv", "g_a")],
    ids=["two weights", "four weights"],
)
def test_kda_projects_unfused_weights_in_one_call(launcher, quantized):
    # A longer text would go to the engine's FP8 product, which does nothing on the pretend GPU.
    model, batches = glm(quantized=quantized), [[prompt(MOST_TOKENS - TOKENS, seed=0)]]
    run = launcher.run(model, batches, **NO_PREFILL_GRAPHS)
    assert sublayers(run.ranks[0][-1])[0] == KDA
    assert_same_values(run, cold_pass(launcher, model, batches, reply_length=TOKENS))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(sharing_lists(), {}, id="shared lists"),
        pytest.param(glm(), MTP, id="drafts"),
        pytest.param(glm(index_share_for_mtp_iteration=True), MTP, id="drafts that share lists"),
        pytest.param(glm(scale_fmt="ue8m0"), FP8_CACHE, id="an FP8 cache and rounded scales"),
        pytest.param(glm(), FP8_CACHE | MTP, id="an FP8 cache and drafts"),
    ],
)
def test_sparse_and_linear_layers_agree_with_the_engines(launcher, model, options):
    batches = [[prompt(TOP_K + 100, seed=0)], TWO]
    run = launcher.run(
        model, batches, stages="off", compare=["mla", "linear"], **NO_PREFILL_GRAPHS, **options
    )
    subjects = {f"mla {subject}" for subject in ("latents", "lists", "results", "pools")}
    assert {*subjects, "linear results"} <= set(run.distances)
    assert ("draft mla results" in run.distances) == (MTP.items() <= options.items())
    assert run.distances["mla results"]["worst"] > 0  # Zeros on both sides would prove nothing.
    for subject, distance in run.distances.items():
        assert distance["rows"] > 0, subject
        assert distance["worst"] <= STAGE_LIMIT, subject


@pytest.mark.parametrize(
    ("projection", "subject", "in_graph"),
    [
        ("fused_qkv_a_proj_with_mqa", "latents", True),
        ("fused_qkv_a_proj_with_mqa", "latents", False),
        ("q_b_proj", "results", True),
    ],
)
def test_a_wrong_projection_fails_only_its_own_subject(launcher, projection, subject, in_graph):
    run = compare_mla(launcher, [TWO if in_graph else THREE], fault=["negate", projection], **MTP)
    assert {step.in_graph for step in run.ranks[0] if step.mode == "TARGET_VERIFY"} == {in_graph}
    failed = {name for name, distance in run.distances.items() if distance["worst"] > STAGE_LIMIT}
    assert failed == {f"mla {subject}", f"draft mla {subject}"}


def test_a_comparison_that_cannot_hand_over_its_latents_fails(launcher):
    with pytest.raises(RuntimeError, match="bypassed the hook for its latents"):
        compare_mla(launcher, [ONE], fault=["bypass_latents"])


def test_the_sparse_layers_stage_needs_no_other(launcher):
    run = launcher.run(GLM, [ONE], stages="mla", **NO_PREFILL_GRAPHS)
    prefill, *_, decode = run.ranks[0]
    assert not prefill.operations
    # The output projection is the `linear` stage's.
    assert [name for name in decode.launches if "." not in name] == SPARSE[:-1]
    assert POOLED_TABLE in decode.launches


def test_a_graph_with_the_engines_indexer_keeps_its_tables_fresh():
    backend, ours, theirs = Mock(), Mock(), Mock()
    names = (
        "_refresh_paged_mqa_schedule_metadata",
        "_refresh_topk_v2_plan",
        "_update_kpool_metadata_replay",
    )
    refreshes = {name: getattr(backend, name) for name in names}
    answer = backend.get_indexer_metadata.return_value
    for hook in UnreadTables(backend).hooks():
        install(hook)

    backend.forward_metadata = theirs
    assert backend.get_indexer_metadata(3, "batch") is answer
    backend.forward_metadata = ours
    for name, refresh in refreshes.items():
        for metadata in (ours, theirs):
            getattr(backend, name)(metadata, "lengths")
        refresh.assert_called_once_with(theirs, "lengths")


def test_more_tokens_stay_with_the_engines_layers(launcher):
    drafts = {"speculative_num_steps": 11, "speculative_num_draft_tokens": 12}
    batch = [prompt(5, seed) for seed in range(MOST_FUSED_TOKENS // 12 + 1)]
    run = launcher.run(GLM, [batch], stages="mla,linear", disable_cuda_graph=True, **MTP | drafts)
    steps = [step for step in run.ranks[0] if step.mode == "TARGET_VERIFY"]
    assert not next(step for step in steps if len(step.positions) == len(batch)).operations


@pytest.mark.parametrize("name", ["Llama", "Qwen2", "Qwen3"])
def test_dense_models_have_only_their_linear_layers_taken(launcher, name):
    config = {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": name.lower(),
        "dtype": "bfloat16",
        "head_dim": 128,
        "hidden_size": 256,
        "intermediate_size": 512,
        "max_position_embeddings": 4096,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
    }
    batches = [[prompt(MOST_TOKENS + 1, seed=0)]]
    run = launcher.run(SmallModel("glm", config), batches, attention_backend="triton")
    assert run.table == {"linear": "onepass"}
    prefill, *decodes = run.ranks[0]
    assert prefill.operations == {"linear": 1}  # Only its last token has logits.
    assert all(step.operations == {"linear": 2 * 4 + 1} for step in decodes)
