"""One rank of GLM-5.3 Flash at a tensor parallelism of 8, with random weights."""

import re
from typing import Any

import torch

LAYERS = 45
VOCABULARY = 154880 // 8

_EXPERTS_PER_TOKEN = 8
_CODE_DEVIATION = 64
_WEIGHT_DEVIATION = 0.02

# The mean and deviation of a parameter, by the first pattern that its name holds. SGLang's own
# dummy weights are so small that every token goes to the same experts, which then stay in L2.
_TYPICAL = {
    r"scale_inv$": (_WEIGHT_DEVIATION / _CODE_DEVIATION, 0.0),
    r"embed_tokens": (0.0, 1.0),
    r"conv1d": (0.0, 0.4),
    r"dt_bias$": (-3.0, 1.0),
    r"hc_.*_scale$": (0.1, 0.0),
    r"(norm.*weight|_scale)$": (1.0, 0.0),
    r"(bias|_base|A_log)$": (0.0, 0.0),
    r"": (0.0, _WEIGHT_DEVIATION),
}

# For comparing results, no parameter is neutral, so that a stage which misreads one is found out.
_VARIED = {
    r"mlp.*scale_inv$": (_WEIGHT_DEVIATION / _CODE_DEVIATION, 5e-5),
    r"hc_.*_scale$": (0.2, 0.05),
    r"norm.*weight$": (1.0, 0.1),
    r"(_base|A_log)$": (0.0, 0.3),
}


def config(layers: int) -> dict[str, Any]:
    """Return the ``config.json`` of so many layers. Fewer than all have only one dense layer."""
    dense = 3 if layers == LAYERS else 1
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
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "max_position_embeddings": 2**20,
        "num_hidden_layers": layers,
        "hidden_size": 4096,
        "mhc": True,
        "layer_types": ["deepseek_sparse_attention" if x else "linear_attention" for x in attends],
        "linear_num_heads": 8,
        "linear_lower_bound": -5.0,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "index_kpool": 4,
        "index_kpool_compress": True,
        "index_kpool_always_select_tail": True,
        "first_k_dense_replace": dense,
        "mlp_layer_types": ["dense" if layer < dense else "sparse" for layer in range(layers)],
        "intermediate_size": 12288 // 8,
        "moe_intermediate_size": 2048 // 8,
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


def draw_weights(model: torch.nn.Module, *, for_comparing: bool) -> None:
    """Fill the parameters, alike in every engine. To compare results, the routing is fixed."""
    torch.manual_seed(0)
    distributions = [*(_VARIED.items() if for_comparing else ()), *_TYPICAL.items()]
    for name, weight in model.state_dict().items():
        if weight.dtype == torch.float8_e4m3fn:
            for part in weight.view(-1).split(2**26):
                part.copy_(torch.empty_like(part, dtype=torch.bfloat16).normal_(0, _CODE_DEVIATION))
        elif weight.is_floating_point():
            weight.normal_(
                *next(each for pattern, each in distributions if re.search(pattern, name))
            )
        if for_comparing and name.endswith("e_score_correction_bias"):
            weight[:_EXPERTS_PER_TOKEN] = 2  # No other expert's score reaches this.
