"""The `kda` and `gdn` stages in the real vLLM, on a pretend GPU.

One layer is compared with the engine's Triton kernels on every kind of batch. Whole engines then
show that the scheduler's batches, the prefix cache and the graphs leave its values alone.
"""

from dataclasses import replace

import pytest
import torch

from engines.harness import TOKENS, assert_same_values, prompt
from engines.vllm.delta_batches import BATCHES, MIXER, STEP
from engines.vllm.runs import MTP, NO_GRAPHS, small_glm, small_qwen
from onepass.bench.engines.models import MODELS

pytestmark = pytest.mark.heavy


def small_qwens():
    """Neither is quantised, so that PyTorch computes the projections."""
    model = small_qwen(linear_num_key_heads=1, linear_num_value_heads=2)
    del model.config["quantization_config"]
    text, config = model.config["text_config"], MODELS["qwen3-next"].config(3)
    del config["quantization_config"]
    names = {key: config[key] for key in ("architectures", "model_type")}
    return model, replace(model, config={key: text.get(key, config[key]) for key in config} | names)


# Without hyper-connections, the first layer's input needs none of the engine's kernels.
GLM = small_glm(linear_num_heads=1, mhc=False)
QWEN3_5, QWEN3_NEXT = small_qwens()

# The prefix cache keeps a state inside each of these prompts, at the last multiple of its unit.
ALONE, BESIDE_A_STEP, OFF_THE_GRID = prompt(70, seed=0), prompt(200, seed=1), prompt(40, seed=2)
TRAFFIC = [
    [ALONE],
    [prompt(10, seed=3), BESIDE_A_STEP],  # The first steps beside the other's second chunk.
    [prompt(75, seed=0), prompt(205, seed=1), prompt(1, seed=4)],
]
SCHEDULE = {
    "compilation_config": {"cudagraph_capture_sizes": [4, 12, 96]},
    "max_num_batched_tokens": 160,
    "moe_backend": "triton",
}


def enlarge_flashkda_workspace():
    """In the engine's process, make FlashKDA need more than any other layer has claimed."""
    torch.ops._flashkda_C.get_workspace_size = lambda *_: 2**27


def delta_calls(operations):
    return {name: count for name, count in operations.items() if name.startswith("delta_")}


def assert_layer_agrees(launcher, model, batches, options=None, environment=None):
    job = "engines.vllm.delta_layers:compare", model, batches, options or {}, environment or {}
    for name, (operations, distances) in launcher.call(*job).items():
        batch = batches[name]
        assert delta_calls(operations) == dict.fromkeys(batch.operations, 1), name
        assert all(each["worst"] < 0.01 for each in distances.values()), (name, distances)
        if batch.operations:
            assert distances["results"]["rows"] == sum(each.tokens for each in batch.requests)
            assert distances["pools"]["rows"], name


def assert_serves_traffic(launcher, model, stage, run, layers):
    assert [reply["cached"] for reply in run.replies] == [0, 0, 0, 64, 192, 0]
    kinds = {"PREFILL": [MIXER], "MIXED": [STEP, MIXER], "DECODE": [STEP], "VERIFY": [STEP]}
    for step in run.ranks[0]:
        assert step.operations["linear"] == layers * (step.graph == "FULL"), step
        assert delta_calls(step.operations) == dict.fromkeys(kinds[step.mode], layers), step
        assert step.delta_in_graph == (step.graph == "FULL")
    texts = [[[*text, *[0] * 2 * TOKENS]] for text in run.prompts]
    cold = launcher.run(
        model,
        texts,
        stages=stage,
        moe_backend="triton",
        tokens=1,
        enable_prefix_caching=False,
        **NO_GRAPHS,
    )
    assert_same_values(run, cold)


def test_kda_agrees_with_the_engines_kernels(launcher):
    assert_layer_agrees(launcher, GLM, BATCHES)


def test_gdn_agrees_with_the_engines_kernels_on_other_pools(launcher):
    pools = {"mamba_cache_dtype": "float32", "mamba_ssm_cache_dtype": "float16"}
    assert_layer_agrees(launcher, QWEN3_5, BATCHES, pools, {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"})


def test_gdn_leaves_qwen3_next_its_projections_and_norm(launcher):
    batches = {name: BATCHES[name] for name in ("verify and prefill", "verify after a prefill")}
    assert_layer_agrees(launcher, QWEN3_NEXT, batches)


@pytest.mark.parametrize(
    ("changes", "drafts", "reason"),
    [
        ({"linear_allow_neg_eigval": True}, 2, "expected a plain sigmoid for beta"),
        ({"linear_value_head_dim": 64}, 2, "expected heads of 128 channels, got 64"),
        ({}, 8, "slots: expected 1 to 8 columns"),
    ],
    ids=["scaled beta", "narrow heads", "many drafts"],
)
def test_a_layer_that_the_operations_cannot_run_stays_stock(launcher, changes, drafts, reason):
    model = replace(QWEN3_NEXT, config=QWEN3_NEXT.config | changes)
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts}}
    with pytest.raises(RuntimeError, match=f"UnservedError: .*{reason}"):
        assert_layer_agrees(launcher, model, {}, options)


def test_kda_verifies_drafts_beside_prefills_and_leaves_finer_checkpoints(launcher):
    batches = [*TRAFFIC, [OFF_THE_GRID]]
    options = {"prefix_match_unit": 16, **SCHEDULE, **MTP}
    setup = ["engines.vllm.test_delta:enlarge_flashkda_workspace"]
    run = launcher.run(GLM, batches, stages="kda", setup=setup, **options)
    assert run.table["kda"].startswith("onepass unless a batch has a checkpoint at no multiple")
    (steps,) = run.ranks
    assert {("VERIFY", "FULL"), ("MIXED", "PIECEWISE"), ("PREFILL", "NONE")} <= {
        (step.mode, step.graph) for step in steps
    }
    last = run.replies[-1]["id"]
    left = next(step for step in steps if last in step.positions)
    assert not delta_calls(left.operations)
    others = [[step for step in steps if last not in step.positions]]
    run = replace(run, prompts=run.prompts[:-1], replies=run.replies[:-1], ranks=others)
    assert_serves_traffic(launcher, GLM, "kda", run, layers=3)


def test_gdn_decodes_beside_prefills(launcher):
    run = launcher.run(QWEN3_5, TRAFFIC, stages="gdn", prefix_match_unit=64, **SCHEDULE)
    assert run.table["gdn"] == "onepass"
    assert {("DECODE", "FULL"), ("MIXED", "PIECEWISE"), ("PREFILL", "NONE")} <= {
        (step.mode, step.graph) for step in run.ranks[0]
    }
    assert_serves_traffic(launcher, QWEN3_5, "gdn", run, layers=2)
