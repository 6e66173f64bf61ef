"""Qwen3.5-35B-A3B, and one rank of Qwen3-Next-80B-A3B at a tensor parallelism of 4."""

from dataclasses import replace
from typing import Any

import torch

from onepass.bench.engines.model import Model

_NEXT_RANKS = 4

# Every norm but Gated DeltaNet's adds 1 to its weight.
_OFFSET_NORMS = r"(?<!linear_attn\.)norm.*weight$"

_COMMON = {
    "dtype": "bfloat16",
    "eos_token_id": 1,
    "max_position_embeddings": 2**18,
    "hidden_size": 2048,
    "full_attention_interval": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "rope_theta": 10_000_000,
}


def _fp8(*unquantized: str) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", *unquantized],
    }


def _qwen3_5_config(layers: int) -> dict[str, Any]:
    text = {
        **_COMMON,
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248320,
        "num_hidden_layers": layers,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": _COMMON["rope_theta"],
            "partial_rotary_factor": _COMMON["partial_rotary_factor"],
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "dtype": "bfloat16",
        "language_model_only": True,
        "text_config": text,
        "quantization_config": _fp8("linear_attn.in_proj_a", "linear_attn.in_proj_b", "mtp.fc"),
    }


def _qwen3_next_config(layers: int) -> dict[str, Any]:
    return {
        **_COMMON,
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "vocab_size": 151936 // _NEXT_RANKS,
        "num_hidden_layers": layers,
        "linear_num_key_heads": 16 // _NEXT_RANKS,
        "linear_num_value_heads": 32 // _NEXT_RANKS,
        "num_attention_heads": 16 // _NEXT_RANKS,
        "num_key_value_heads": 1,  # Two ranks hold each of the two.
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512 // _NEXT_RANKS,
        "shared_expert_intermediate_size": 512 // _NEXT_RANKS,
        "quantization_config": _fp8("linear_attn.in_proj_ba"),
    }


def _fix_routing(model: torch.nn.Module) -> None:
    """These routers have no bias. Without weights all experts tie exactly, whatever the input."""
    for name, weight in model.state_dict().items():
        if name.endswith("mlp.gate.weight"):
            weight.zero_()


def _widen_convolutions(model: Any) -> None:
    """With 16-bit weights, the engine's convolution rounds each product.

    A row of only 8 heads can magnify that beyond the limit. The weights keep their values.
    """
    for module in model.modules():
        if hasattr(module, "conv_weights"):
            module.conv_weights = module.conv_weights.float()


QWEN3_5 = Model(
    name="qwen3.5",
    title="Qwen3.5-35B-A3B",
    layers=40,
    gibibytes=60,
    config=_qwen3_5_config,
    fix_routing=_fix_routing,
    typical={_OFFSET_NORMS: (0.0, 0.0)},
    varied={_OFFSET_NORMS: (0.0, 0.1)},
    after_stages=("linear_attn.out_proj",),
    rounds_logits=True,
)

QWEN3_NEXT = replace(
    QWEN3_5,
    name="qwen3-next",
    title="One rank of Qwen3-Next-80B-A3B",
    layers=48,
    gibibytes=32,
    config=_qwen3_next_config,
    before_comparing=_widen_convolutions,
)
