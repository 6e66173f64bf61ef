"""The stages of matrix products beside the engine's own layers, and what leaves each of them."""

import json
import re

import pytest
import torch

from engines.harness import prompt
from engines.vllm.runs import MTP, NO_GRAPHS, QWEN, TWO_RANKS, small_glm
from engines.vllm.strange_products import MARK
from onepass.bench.engines.agreement import EXPERTS_LIMIT, ROUTER_LIMIT, STAGE_LIMIT

pytestmark = pytest.mark.heavy

# The first is too long for a graph, and for the shared expert's stream. The second pads a graph.
BATCHES = [[prompt(40, seed=0)], [prompt(9, seed=1), prompt(12, seed=2)]]
GRAPH_TOKENS = 32

FUSED_MOE = "vllm.model_executor.layers.fused_moe"
KERNEL = "quant_method.moe_kernel.impl"

# The stage, the module and its attribute, a value that the stage does not serve, and the reason.
STRANGE = [
    *(
        ("experts", "RoutedExperts", f"{KERNEL}.fused_experts", f"{FUSED_MOE}.experts.{kind}", why)
        for kind, why in (
            ("flashinfer_cutlass_moe:FlashInferExperts", "laid out for FlashInferExperts"),
            ("flashinfer_cutedsl_sm90_moe:FlashInferCuteDSLSm90Experts", "--moe-backend triton"),
        )
    ),
    ("experts", "RoutedExperts", f"{KERNEL}.fused_experts.post_gemm2_hook", 1, "post_gemm2_hook"),
    ("experts", "RoutedExperts", "quant_method.moe_block_shape", [64, 64], "128 x 128"),
    ("experts", "RoutedExperts", "w2_weight_scale_inv", torch.int32, "moe: down_scales"),
    ("experts", "RoutedExperts", "apply_router_weight_on_input", True, "weight_on_input"),
    ("experts", "RoutedExperts", "moe_config.has_bias", True, "has_bias"),
    ("experts", "RoutedExperts", "moe_config.swiglu_alpha", 1.702, "swiglu_alpha"),
    ("experts", "RoutedExperts", "moe_config.swiglu_beta", 1.0, "swiglu_beta"),
    ("experts", "RoutedExperts", "forward_modular", None, "something else has replaced"),
    ("experts", "RoutedExperts", f"{KERNEL}.prepare_finalize", "builtins:object", "all-to-all"),
    ("experts", "MoERunner", "routed_output_transform", 1, "latent experts"),
    ("router", "Glm5NextForCausalLM", "specialized_decode_config", 1, "specialized decode"),
    ("router", "MoERunner", "shared_expert_gate", 1, "expected one gate"),
    ("router", "MoERunner", "router", "builtins:object", "got object"),
    ("router", "MoERunner", "router.scoring_func", "softmax", "this form of softmax"),
    ("router", "MoERunner", "router.e_score_correction_bias", None, "this form of sigmoid"),
    ("router", "MoERunner", "router.num_fused_shared_experts", 1, "fused shared expert"),
    ("router", "MoERunner", "gate.weight", torch.float32, "expected a gate of"),
    ("ffn", "Glm5NextMLP", "act_fn", "builtins:object", "SiluAndMulWithClamp"),
    ("ffn", "Glm5NextMLP", "down_proj.bias", 1, "neither a bias"),
    ("ffn", "Glm5NextMLP", "down_proj.quant_method.weight_block_size", None, "128 x 128"),
    ("ffn", "Glm5NextMLP", "down_proj.quant_method.fp8_linear", "builtins:object", "laid out"),
    ("ffn", "Glm5NextMLP", "down_proj.weight_scale_inv", torch.int32, "fp8_ffn: down_scales"),
    ("linear", "LogitsProcessor", "_apply_head", None, "something else has replaced"),
]


def compare(launcher, model, stages, *setup, environment=None, **options):
    computing = "engines.vllm.computing_products"
    threshold = {"VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD": str(GRAPH_TOKENS)}
    return launcher.run(
        model,
        BATCHES,
        compare=stages,
        setup=[f"{computing}:run_products", f"{computing}:draw_inputs", *setup],
        environment=threshold | (environment or {}),
        tokens=2,
        max_num_batched_tokens=48,
        max_num_seqs=2,
        **options,
    )


@pytest.fixture(scope="module")
def glm(launcher):
    """GLM with drafts, on the kernels of a regular installation."""
    model = small_glm(hidden_size=256, n_group=2, topk_group=1, moe_router_dtype="float32")
    changes = "engines.vllm.strange_products:log_reasons", [each[:-1] for each in STRANGE]
    options = MTP | {"compilation_config": {"cudagraph_capture_sizes": [6, GRAPH_TOKENS]}}
    stages = ["router", "experts", "linear", "ffn", "mtp"]
    return compare(launcher, model, stages, changes, **options)


@pytest.fixture(scope="module")
def qwen(launcher):
    """Qwen on two ranks with half of the experts each, and without DeepGEMM."""
    options = TWO_RANKS | NO_GRAPHS | {"enable_expert_parallel": True, "moe_backend": "triton"}
    options["environment"] = {"VLLM_USE_DEEP_GEMM": "0"}
    return compare(launcher, QWEN, ["router", "experts", "linear"], **options)


def assert_agreement(run, stages, **limits):
    assert {subject.rpartition(" ")[0] for subject in run.distances} == stages
    for subject, distance in run.distances.items():
        assert distance["rows"] > 0, subject
        assert distance["mean"] <= STAGE_LIMIT, subject
        assert distance["worst"] <= limits.get(subject.split()[-2], STAGE_LIMIT), subject


def test_glms_stages_agree_with_the_engine(glm):
    stages = {"router", "experts", "linear", "ffn"}
    assert_agreement(glm, stages | {f"draft {x}" for x in (*stages, "mtp")}, router=ROUTER_LIMIT)
    assert {step.graph for step in glm.ranks[0]} == {"NONE", "PIECEWISE", "FULL"}


def test_qwens_stages_agree_with_the_engine(qwen):
    """Without DeepGEMM, the engine's experts quantise a SwiGLU that they have not rounded."""
    stages = {"router", "experts", "linear"}
    assert_agreement(qwen, stages, router=ROUTER_LIMIT, experts=EXPERTS_LIMIT)
    maps = [steps[-1].expert_maps[0] for steps in qwen.ranks]
    assert maps == [[0, 1, 2, 3, -1, -1, -1, -1], [-1, -1, -1, -1, 0, 1, 2, 3]]


def test_each_stage_takes_the_batches_that_it_is_faster_for(glm):
    for step in glm.ranks[0]:
        tokens, operations = step.padded_tokens, step.operations
        assert operations["route"] == (3 if tokens <= 32 else 0)
        assert operations["fp8_ffn"] == (4 if tokens <= 32 else 0)
        assert (operations["linear"] > 0) == (tokens <= 8)
        # A long batch's layers are compared as a whole, and again within the engine's side.
        assert operations["moe"] == (3 if tokens <= GRAPH_TOKENS else 6)
        assert step.after.operations["mtp_project"] > 0


def test_padding_has_no_routes(glm):
    padded = 0
    for step in glm.ranks[0]:
        tokens = sum(map(len, step.positions.values()))
        for ids in step.routes:
            assert min(map(min, ids[:tokens])) >= 0
            assert ids[tokens:] == [[-1, -1]] * (len(ids) - tokens)
            padded += len(ids) - tokens
        assert all(min(map(min, ids)) >= 0 for ids in step.after.routes)  # A draft has no mask.
    assert padded > 0


@pytest.mark.parametrize("index", range(len(STRANGE)), ids=[each[2] for each in STRANGE])
def test_a_strange_layer_leaves_its_stage(glm, index):
    reasons = json.loads(re.search(f"{MARK} (.*)", glm.log)[1])
    assert STRANGE[index][-1] in reasons[index]
