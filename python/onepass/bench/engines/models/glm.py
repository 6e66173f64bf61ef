"""One rank of GLM-5.3 Flash at a tensor parallelism of 8, or of 4."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from onepass.bench.engines.model import FP8_SCALE, Model

_LAYERS = 45
_EXPERTS_PER_TOKEN = 8


def _config(layers: int, ranks: int = 8) -> dict[str, Any]:
    """Return the ``config.json`` of so many layers. Fewer than all have only one dense layer."""
    dense = 3 if layers == _LAYERS else 1
    attends = [layer % 4 == 3 for layer in range(layers)]
    sparse_projections = ["kv_b_proj", "indexer.wk", "indexer.wq_b", "indexer.weights_proj"]
    kda_parts = ["q", "k", "v", "qkv", "b", "f_a", "f_b", "g_a", "g_b", "o"]
    kda_projections = [f"{part}_proj" for part in kda_parts]
    unquantized = [
        f"model.layers.{layer}.self_attn.{name}"
        for layer, is_sparse in enumerate([*attends, True])  # The MTP layer comes last.
        for name in (sparse_projections if is_sparse else kda_projections)
    ]
    text = {
        "model_type": "glm5_next_text",
        "dtype": "bfloat16",
        "vocab_size": 154880 // ranks,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "max_position_embeddings": 2**20,
        "num_hidden_layers": layers,
        "hidden_size": 4096,
        "mhc": True,
        "hc_mult": 4,
        "layer_types": ["deepseek_sparse_attention" if x else "linear_attention" for x in attends],
        "linear_num_heads": 64 // ranks,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
        "num_attention_heads": 64 // ranks,
        "num_key_value_heads": 64 // ranks,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 256,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "index_kpool": 4,
        "index_kpool_compress": True,
        "index_kpool_always_select_tail": True,
        "first_k_dense_replace": dense,
        "mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in range(layers)],
        "intermediate_size": 12288 // ranks,
        "moe_intermediate_size": 2048 // ranks,
        "n_routed_experts": 288,
        "n_shared_experts": 1,
        "num_experts_per_tok": _EXPERTS_PER_TOKEN,
        "swiglu_limit": 10.0,
    }
    return {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "dtype": "bfloat16",
        "language_only": True,
        "text_config": text,
        "vision_config": {"depth": 1, "swiglu_limit": 10.0},
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", "model.embed_tokens", *unquantized],
        },
    }


def _decode_bytes(config: Mapping[str, Any], requests: int, length: int) -> dict[str, float]:
    """Count weights, states and cached rows. Norms, biases and weights' scales are too small."""
    text = config["text_config"]
    hidden, layers, experts = (
        text[key] for key in ("hidden_size", "num_hidden_layers", "n_routed_experts")
    )
    kda = text["layer_types"].count("linear_attention")
    sparse, dense = layers - kda, text["first_k_dense_replace"]

    streams = text["hc_mult"]
    hyper_weight = 4 * (2 + streams) * streams * streams * hidden

    kda_heads, kda_size = text["linear_num_heads"], text["linear_head_dim"]
    kda_width, taps = kda_heads * kda_size, text["linear_conv_kernel_dim"]
    state = 4 * kda_width * kda_size + 2 * 3 * kda_width * (taps - 1)
    # These are q, k, v and the output; beta; and both halves of the two low-rank gates.
    kda_weights = 2 * (hidden * (4 * kda_width + kda_heads) + 2 * kda_size * (hidden + kda_width))

    heads, q_rank, latent = text["num_attention_heads"], text["q_lora_rank"], text["kv_lora_rank"]
    keys, values = heads * text["qk_nope_head_dim"], heads * text["v_head_dim"]
    fp8_weights = hidden * (q_rank + latent + values) + q_rank * keys
    absorbed_weights = 2 * latent * (keys + values)
    index_heads, index_size = text["index_n_heads"], text["index_head_dim"]
    index_weights = 2 * index_size * (index_heads * q_rank + 2 * hidden) + 4 * index_heads * hidden

    # Uniform routing is expected to leave this share of the experts without a token.
    idle = (1 - text["num_experts_per_tok"] / experts) ** requests
    used = experts * (1 - idle) + text["n_shared_experts"]
    return {
        "Routers": (layers - dense) * 2 * experts * hidden,
        "Hyper-connections": 2 * layers * hyper_weight,
        "Linear attention": kda * requests * state,
        "Attention": sparse * requests * min(length, text["index_topk"]) * 2 * latent,
        "Indexer": sparse * requests * (length // text["index_kpool"]) * (index_size + 4),
        "Experts": (layers - dense) * used * 3 * text["moe_intermediate_size"] * hidden,
        "Projections": (
            kda * kda_weights
            + sparse * (fp8_weights + absorbed_weights + index_weights)
            + dense * 3 * text["intermediate_size"] * hidden
            + 2 * text["vocab_size"] * hidden
        ),
    }


def _fix_routing(model: torch.nn.Module) -> None:
    for name, weight in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            weight[:_EXPERTS_PER_TOKEN] = 2  # No other expert's score reaches this.


MODEL = Model(
    name="glm",
    title="One rank of GLM-5.3 Flash",
    layers=_LAYERS,
    gibibytes=60,
    config=_config,
    fix_routing=_fix_routing,
    decode_bytes=_decode_bytes,
    typical={r"hc_.*_scale$": (0.1, 0.0)},
    varied={r"mlp.*scale_inv$": (FP8_SCALE, 5e-5), r"hc_.*_scale$": (0.2, 0.05)},
)
TP4_RANK = replace(MODEL, gibibytes=96, config=partial(_config, ranks=4))
