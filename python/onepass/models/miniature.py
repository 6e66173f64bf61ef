"""A small random model with every option of a large one's config."""

import copy
from typing import Any

import torch

from onepass.models.adapter import Adapter

_EXPERTS = 12  # A router has a choice among so many, and they fall into up to four equal groups.
# Each replaces a setting that the config has. Head sizes stay, since RoPE's options depend on them.
_SIZES = {
    "vocab_size": 128,
    "pad_token_id": 0,
    "hidden_size": 128,
    # Narrower experts would be left alone, and so would pass unchecked.
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 128),
    **dict.fromkeys(("shared_expert_intermediate_size", "q_lora_rank", "o_lora_rank"), 32),
    **dict.fromkeys(("num_attention_heads", "o_groups", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_num_heads", "linear_num_key_heads"), 1),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), _EXPERTS),
    "num_experts_per_tok": 2,
    # A short prompt must reach the clamp, the window's end and the indexer's limit.
    "swiglu_limit": 1.0,
    "sliding_window": 8,
    "index_n_heads": 8,
    **dict.fromkeys(("index_topk", "index_kpool"), 4),
}
_MOST = {"n_group": 4, "topk_group": 2}
_MAX_COMPRESS_RATE = 8
_MIN_POSITIONS = 64  # Dynamic RoPE would carry the frequencies of a longer run into the next.


def miniature(adapter: Adapter, config: Any) -> Any:
    """Return a backbone in float16 with a layer of each kind. It draws from the CPU's generator."""
    model = adapter.backbone(_shrink(config)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:  # With transformers' small weights, a layer hardly changes its input.
            weight.normal_(std=weight.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            weight.uniform_(-3, 0)
        else:
            weight.add_(torch.rand_like(weight) - 0.5)
        weight.data = weight.data.half()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(-0.25, 0.25)
        elif name.endswith("tid2eid"):
            buffer.random_(_EXPERTS)
    return model


def _shrink(original: Any) -> Any:
    config = copy.deepcopy(original)
    if getattr(config, "head_dim", None) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    is_grouped = config.num_key_value_heads < config.num_attention_heads
    config.num_key_value_heads = 1 if is_grouped else _SIZES["num_attention_heads"]
    for name, size in _SIZES.items():
        if getattr(config, name, None):
            setattr(config, name, size)
    for name, most in _MOST.items():
        if size := getattr(config, name, 0):
            setattr(config, name, min(size, most))
    if positions := getattr(config, "max_position_embeddings", 0):
        config.max_position_embeddings = max(positions, _MIN_POSITIONS)
    if rates := getattr(config, "compress_rates", None):
        config.compress_rates = {kind: min(x, _MAX_COMPRESS_RATE) for kind, x in rates.items()}
    _keep_distinct_layers(config)
    if config._attn_implementation != "sdpa":
        config._attn_implementation = "eager"
    config._experts_implementation = "batched_mm"
    config.output_attentions = config.output_hidden_states = False
    return config


def _keep_distinct_layers(config: Any) -> None:
    """Keep the first layer with each set of options, and the one before, whose lists it may use."""
    count = config.num_hidden_layers
    lists = {name: x for name, x in vars(config).items() if isinstance(x, list) and len(x) >= count}
    dense = _dense_layers(config)
    options = [[index in dense, *(x[index] for x in lists.values())] for index in range(count)]
    firsts = {options.index(each) for each in options}
    kept = [index for index in range(count) if {index, index + 1} & firsts]
    config.num_hidden_layers = len(kept)
    for name, values in lists.items():
        setattr(config, name, [values[index] for index in kept])
    if dense:
        config.mlp_only_layers = [place for place, index in enumerate(kept) if index in dense]
        config.decoder_sparse_step = 1


def _dense_layers(config: Any) -> set[int]:
    """Return the layers without experts, where a config has Qwen's two settings and no list."""
    step = getattr(config, "decoder_sparse_step", 1)
    between = (index for index in range(config.num_hidden_layers) if (index + 1) % step)
    return {*between, *(getattr(config, "mlp_only_layers", None) or ())}
