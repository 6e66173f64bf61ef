"""A tiny random model of each family, in float32."""

import pytest
import transformers
from transformers import AutoModel, AutoModelForCausalLM, Glm5NextTextConfig

VOCABULARY = 128
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": None, "hidden_size": 128}
_DENSE = _COMMON | {
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
# Every token takes every expert, so that rounding cannot change the routing.
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 64}
_HYBRID = _DENSE | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_QWEN3_5 = _HYBRID | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.25}}
_LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 64}
_LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 48}
_SPARSE = _COMMON | _EXPERTS | {"n_routed_experts": 2, "swiglu_limit": 1.0, "hc_sinkhorn_iters": 2}

GLM = _SPARSE | _LATENT
GLM |= {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "dense"],
    "intermediate_size": 192,
    "linear_num_heads": 2,
    "kv_lora_rank": 256,
    "index_topk": 16,
    "index_kpool": 4,
    "index_n_heads": 8,
}
_DEEPSEEK = _SPARSE | {
    "num_hidden_layers": 3,
    "layer_types": [
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    ],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    "num_attention_heads": 4,
    "head_dim": 256,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 6,
    "index_topk": 4,
    "index_n_heads": 8,
}
_KIMI = _COMMON | _EXPERTS | _LATENT
_KIMI |= {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "intermediate_size": 192,
    "num_local_experts": 2,
    "linear_num_heads": 2,
    "kv_lora_rank": 64,
    "bos_token_id": None,
}
_ONE_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_MIXTRAL = _DENSE | {"intermediate_size": 128, "num_local_experts": 2, "num_experts_per_tok": 2}
# As in Phi-4-mini, three quarters of a head rotate.
_PHI3 = _DENSE | {"partial_rotary_factor": 0.75, "sliding_window": 9}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
GEMMA3 = _DENSE | _ALTERNATING | {"query_pre_attn_scalar": 48}
_DSA = _COMMON | _EXPERTS | _LATENT
_DSA |= {
    "num_hidden_layers": 2,
    "mlp_layer_types": ["dense", "sparse"],
    "intermediate_size": 192,
    "n_routed_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "index_topk": 16,
    "index_n_heads": 8,
}
_CONFIGS = {
    "llama": ("LlamaConfig", _DENSE),
    "mistral": ("MistralConfig", _DENSE | {"sliding_window": 9}),
    "mixtral": ("MixtralConfig", _MIXTRAL | {"sliding_window": 9}),
    "phi3": ("Phi3Config", _PHI3),
    "gemma3": ("Gemma3TextConfig", GEMMA3),
    "gpt_oss": ("GptOssConfig", _MIXTRAL | _ALTERNATING),
    "qwen2": ("Qwen2Config", _DENSE | _ONE_WINDOW),
    "qwen3": ("Qwen3Config", _DENSE),
    "qwen3_moe": ("Qwen3MoeConfig", _DENSE | _EXPERTS | {"num_experts": 2, "mlp_only_layers": [0]}),
    "qwen3_5": ("Qwen3_5TextConfig", _QWEN3_5),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", _QWEN3_5 | _QWEN_EXPERTS),
    "qwen3_next": ("Qwen3NextConfig", _HYBRID | _QWEN_EXPERTS),
    "kimi_linear": ("KimiLinearConfig", _KIMI),
    "deepseek_v32": ("DeepseekV32Config", _DSA),
    "glm_moe_dsa": ("GlmMoeDsaConfig", _DSA | {"indexer_types": ["full", "shared"]}),
    "deepseek_v4": ("DeepseekV4Config", _DEEPSEEK),
}
FAMILIES = [*_CONFIGS, "glm5_next"]
SPARSE = ["glm5_next", "deepseek_v4"]
# One of each kind of cache and mask: windowed, hybrid, with stock attention, and the sparse two.
KINDS = ["mistral", "qwen3_5", "kimi_linear", *SPARSE]


def randomize(model):
    """Give every layer unit gain. With the default weights, attention hardly affects the result."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-3, 0)
        elif name.endswith(("position_bias", "compress_ape", "sinks", "_hc.base", "hc_base")):
            weight.data.normal_()
        elif weight.dim() > 1:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
        elif name.endswith(".bias"):
            weight.data.normal_(std=0.3)
        elif "norm" in name:
            weight.data.add_(weight.new_empty(weight.shape).uniform_(-0.5, 0.5))
        weight.data.copy_(weight.data.bfloat16())  # The float32 run gets the very same weights.
    return model.eval()


def tiny(family, **overrides):
    """Return a model that can generate."""
    if family == "glm5_next":
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
        vision |= {"out_hidden_size": GLM["hidden_size"], "projection_intermediate_size": 32}
        config = transformers.Glm5NextConfig(text_config=GLM | overrides, vision_config=vision)
        return randomize(transformers.Glm5NextForConditionalGeneration(config))
    name, settings = _CONFIGS[family]
    config = getattr(transformers, name)(**settings | overrides)
    return randomize(AutoModelForCausalLM.from_config(config))


def tiny_llama(**overrides):
    return tiny("llama", **overrides)


def tiny_glm(**overrides):
    """Return GLM's language model alone."""
    return randomize(AutoModel.from_config(Glm5NextTextConfig(**GLM | overrides)))


dense_and_sparse = pytest.mark.parametrize("build", [tiny_llama, tiny_glm])
