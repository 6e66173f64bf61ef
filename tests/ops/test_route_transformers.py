"""route beside transformers' routers, at each family's number of experts and routes."""

import importlib
from types import SimpleNamespace

import pytest
import torch

import onepass
from support import cuda_only_cases
from support.compare import assert_equal, assert_rounded
from support.tensors import BF16

pytestmark = pytest.mark.usefixtures("default_device")

HIDDEN, VOCABULARY = 64, 100
_SOFTPLUS = {"score": "sqrt_softplus", "round_logits": True, "scale": 1.5}
_SOFTMAX = {"score": "softmax", "round_logits": True}

# A router's module and class, its experts, k, and the options that stand for it.
FAMILIES = {
    "glm": ("glm5_next", "Glm5NextTextTopkRouter", 288, 8, {"scale": 2.5}),
    "kimi": ("kimi_linear", "KimiLinearTopkRouter", 256, 8, {"scale": 2.446}),
    "kimi-plain": ("kimi_linear", "KimiLinearTopkRouter", 256, 8, {"normalize": False}),
    "deepseek-v3": (
        "deepseek_v3",
        "DeepseekV3TopkRouter",
        256,
        8,
        {"scale": 2.5, "groups": 8, "top_groups": 4},
    ),
    "deepseek-v4": ("deepseek_v4", "DeepseekV4TopKRouter", 256, 6, _SOFTPLUS),
    "deepseek-v4-hash": ("deepseek_v4", "DeepseekV4HashRouter", 256, 6, _SOFTPLUS),
    "qwen3.5": ("qwen3_5_moe", "Qwen3_5MoeTopKRouter", 256, 8, _SOFTMAX),
    "qwen3-next": ("qwen3_next", "Qwen3NextTopKRouter", 512, 10, _SOFTMAX),
    "qwen3-next-plain": (
        "qwen3_next",
        "Qwen3NextTopKRouter",
        512,
        10,
        _SOFTMAX | {"normalize": False},
    ),
    "gpt-oss": ("gpt_oss", "GptOssTopKRouter", 128, 4, _SOFTMAX),
}


def sixteenths(*shape):
    """Sums of these numbers' products are exact in any order, so both sides round alike."""
    return (torch.randint(-16, 17, shape) / 16).to(BF16)


def make_router(model, name, experts, k, options):
    """Return a router, and its tensors as route's arguments."""
    config = SimpleNamespace(
        hidden_size=HIDDEN,
        vocab_size=VOCABULARY,
        num_experts=experts,
        num_local_experts=experts,
        num_experts_per_tok=k,
        scoring_func="sqrtsoftplus",
        routed_scaling_factor=options.get("scale", 1.0),
        n_group=options.get("groups", 1),
        topk_group=options.get("top_groups", 1),
        norm_topk_prob=options.get("normalize", True),
    )
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    router = getattr(module, name)(config).requires_grad_(False)
    router.weight.data = sixteenths(experts, HIDDEN) / 2
    tensors = {"weight": router.weight}
    if hasattr(router, "bias"):
        router.bias.data = tensors["logit_bias"] = sixteenths(experts)
    if hasattr(router, "e_score_correction_bias"):
        tensors["bias"] = router.e_score_correction_bias.normal_(std=1 / 8)
    if hasattr(router, "tid2eid"):
        tensors["table"] = router.tid2eid.copy_(torch.rand(VOCABULARY, experts).argsort()[:, :k])
    return router, tensors


@cuda_only_cases("tokens", [40], [300])
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_transformers(family, tokens):
    *_, experts, k, options = FAMILIES[family]
    router, tensors = make_router(*FAMILIES[family])
    inputs = {"x": sixteenths(tokens, HIDDEN)}
    if "table" in tensors:
        inputs["token_ids"] = torch.randint(VOCABULARY, (tokens,))
    their_logits, their_weights, their_ids = router(*inputs.values())
    logits = torch.empty(tokens, experts)
    weights, ids = onepass.route(**inputs, **tensors, k=k, logits=logits, **options)
    assert_equal(logits, their_logits, "logits")

    if "table" in tensors:
        assert_equal(ids, their_ids, "ids")
    elif "bias" in tensors:  # transformers leaves the order open.
        (ids, order), (their_ids, their_order) = ids.sort(), their_ids.sort()
        weights, their_weights = weights.gather(1, order), their_weights.gather(1, their_order)
        assert_equal(ids, their_ids, "ids")
    else:  # Rounded logits often tie, and it leaves open which of them are chosen.
        assert_equal(logits.gather(1, ids.long()), logits.gather(1, their_ids), "chosen logits")

    # DeepSeek V4 rounds the sum, the quotient and the product, where route keeps float32.
    error = 3 * torch.finfo(BF16).eps / 2 if family.startswith("deepseek-v4") else 2**-16
    assert_rounded(their_weights, weights.double(), error * weights.double(), "weights")
