"""The shared shapes of model, with what vLLM also reads in a checkpoint's ``config.json``."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from onepass.bench.engines.model import FEWEST_LAYERS
from onepass.bench.engines.models import glm, qwen

# transformers has no defaults for these.
_GLM_KEYS = {
    "indexer_rope_interleave": True,
    "mla_use_nope": True,
    "moe_router_dtype": "float32",
    "num_nextn_predict_layers": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}


def _glm_config(layers: int) -> dict[str, Any]:
    config = glm.MODEL.config(layers)
    config["text_config"] |= _GLM_KEYS
    return config


def _qwen_config(layers: int) -> dict[str, Any]:
    config = qwen.QWEN3_5.config(layers)
    config["text_config"]["mtp_num_hidden_layers"] = 1
    unquantized = config["quantization_config"]["modules_to_not_convert"]
    unquantized += _in_each_layer([x for x in unquantized if x.startswith("linear_attn.")], layers)
    return config


def _in_each_layer(parts: Iterable[str], layers: int) -> tuple[str, ...]:
    """The engine leaves a Qwen's projection in 16 bits only if it is given the whole name."""
    return tuple(f"model.language_model.layers.{i}.{x}" for x in parts for i in range(layers))


_GLM = replace(glm.MODEL, config=_glm_config)
_QWEN = replace(
    qwen.QWEN3_5,
    config=_qwen_config,
    # Its states are then as in the other engines. They would have the activations' type.
    options={"mamba_ssm_cache_dtype": "float32"},
    after_stages=_in_each_layer(qwen.QWEN3_5.after_stages, FEWEST_LAYERS),
)
MODELS = {model.name: model for model in (_GLM, _QWEN)}
