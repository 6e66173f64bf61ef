"""One rank of DeepSeek V4 Flash at a tensor parallelism of 8, with FP8 experts."""

from typing import Any

import torch

from onepass.bench.engines.model import FP8_SCALE, Model

_RANKS = 8
_LAYERS = 43
_EXPERTS_PER_TOKEN = 6


def _config(layers: int) -> dict[str, Any]:
    """Return the ``config.json`` of so many layers. Fewer than all have only one hash layer."""
    # Two layers see only their window. The others take turns to select rows or see them all.
    ratios = [0 if layer < 2 else 128 if layer % 2 else 4 for layer in range(layers)]
    return {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "dtype": "bfloat16",
        "vocab_size": 16384,  # A rank has 16,160, which is a little short of the prompts' ids.
        "max_position_embeddings": 65536,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 1,
        "hidden_size": 4096,
        "rms_norm_eps": 1e-6,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "num_attention_heads": 64 // _RANKS,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_groups": 8 // _RANKS,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_ratios": [*ratios, 0],  # The MTP layer comes last.
        "compress_rope_theta": 160000,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32,
            "beta_slow": 1,
        },
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "num_hash_layers": 3 if layers == _LAYERS else 1,
        "n_routed_experts": 256,
        "num_experts_per_tok": _EXPERTS_PER_TOKEN,
        "moe_intermediate_size": 2048 // _RANKS,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "swiglu_limit": 10.0,
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "routed_experts_quant_method": "fp8",
        },
    }


def _pad_heads(model: Any) -> None:
    """Make a lone rank pad its heads to 64 as one of eight does, since FlashMLA takes no fewer."""
    for module in model.modules():
        if type(module).__name__ == "MQALayer" and module.attn_tp_size == 1:
            module.attn_tp_size = _RANKS


def _fix_routing(model: torch.nn.Module) -> None:
    """A hash layer needs nothing: the engine fills its table, in which a token's id is the key."""
    for name, weight in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            weight[:_EXPERTS_PER_TOKEN] = 16  # A score has no bound, but this takes a logit of 256.


MODEL = Model(
    name="deepseek-v4",
    title="One rank of DeepSeek V4 Flash",
    layers=_LAYERS,
    gibibytes=55,
    config=_config,
    prepare=_pad_heads,
    fix_routing=_fix_routing,
    typical={r"hc_.*_scale$": (0.1, 0.0)},
    varied={
        r"mlp.*scale_inv$": (FP8_SCALE, 5e-5),
        r"hc_.*_scale$": (0.2, 0.05),
        r"attn_sink$": (4.0, 1.0),  # A smaller sink would hardly count beside hundreds of rows.
    },
    # The window's pool is a share of the capped one, and must hold the largest batch.
    options={"kv_cache_dtype": "fp8_e4m3", "swa_full_tokens_ratio": 0.4},
)
