"""GLM-5.3 Flash: Kimi Delta Attention layers, and sparse attention over a shared latent."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.models.glm5_next import modeling_glm5_next as stock

from onepass.attention import masked_attention
from onepass.delta import HEAD_SIZE, kda_prepare
from onepass.models.adapter import Adapter, FusedModule, once_per_step, refuse_attention_weights
from onepass.models.cache import append, conv_history
from onepass.models.layers import (
    FusedExperts,
    FusedGatedRMSNorm,
    FusedMLP,
    FusedRMSNorm,
    silu_obstacle,
)

_CONV_SIZE = 4
_LATENT_SIZES = (64, 96, 128, 256, 512)
_MASK_ROW_MULTIPLE = 8  # Starts each row at a multiple of 16 bytes.


class FusedGlmRMSNorm(FusedRMSNorm, stock.Glm5NextTextRMSNorm): ...


class FusedGlmGatedRMSNorm(FusedGatedRMSNorm, stock.Glm5NextTextRMSNormGated): ...


class FusedGlmMLP(FusedMLP, stock.Glm5NextTextMLP): ...


class FusedGlmExperts(FusedExperts, stock.Glm5NextTextExperts): ...


class FusedGlmLinearAttention(FusedModule, stock.Glm5NextTextLinearAttention):
    """KDA with a fused preparation. The recurrence is transformers' own, or FLA's if installed."""

    op = "kda_prepare"

    @staticmethod
    def obstacle(module: Any) -> str | None:
        if module.head_dim != HEAD_SIZE:
            return f"its head size is {module.head_dim}, not {HEAD_SIZE}"
        if module.conv_kernel_size != _CONV_SIZE:
            return f"its convolution has {module.conv_kernel_size} taps, not {_CONV_SIZE}"
        return silu_obstacle(module.activation) or _weight_obstacle(module, "conv1d", nn.Conv1d)

    def forward(
        self,
        hidden_states: Tensor,
        cache_params: Cache | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        self.require_unchanged()
        x = hidden_states if attention_mask is None else hidden_states * attention_mask[..., None]
        batch, tokens = x.shape[:2]
        by_head = (batch, tokens, -1, HEAD_SIZE)
        qkv = torch.cat([project(x) for project in (self.q_proj, self.k_proj, self.v_proj)], -1)
        weight = self.conv1d.weight.squeeze(1)
        self.require_inference(qkv, weight)

        state = None
        if cache_params is None:
            history = qkv.new_empty(batch, self.conv_dim, _CONV_SIZE - 1)
        else:
            layer = cache_params.layers[self.layer_idx]
            if cache_params.has_previous_state(self.layer_idx):
                state = layer.recurrent_states[0]
            history = conv_history(layer, qkv, _CONV_SIZE)
        sequences = once_per_step(kwargs, self.op, _sequences, x, state is not None)
        q, k, v = kda_prepare(qkv.flatten(0, 1), weight, history, *sequences)

        decoding = state is not None and tokens == 1
        recur = (
            stock.recurrent_kimi_delta_attention if decoding else stock.chunk_kimi_delta_attention
        )
        mixed, state = recur(
            *(heads.view(by_head) for heads in (q, k, v)),
            g=self.forget_gate(x),
            beta=self.b_proj(x).sigmoid(),
            initial_state=state,
            output_final_state=cache_params is not None,
            use_qk_l2norm_in_kernel=False,  # kda_prepare has done it.
            **kwargs,
        )
        if cache_params is not None:
            cache_params.update_recurrent_state(state.float(), self.layer_idx)
        gate = self.g_b_proj(self.g_a_proj(x)).view(by_head)
        output: Tensor = self.o_proj(self.o_norm(mixed, gate).flatten(2))
        return output


class FusedGlmAttention(FusedModule, stock.Glm5NextTextAttention):
    """Sparse attention in the absorbed form.

    A head's keys and values are linear in the latent. Moving those two maps onto the query and the
    output lets all heads attend to the latent itself, so it alone is cached, and read once.
    """

    op = "masked_attention"

    @staticmethod
    def obstacle(module: Any) -> str | None:
        if module.kv_lora_rank not in _LATENT_SIZES:
            return f"its latent size is {module.kv_lora_rank}, not one of {_LATENT_SIZES}"
        return _weight_obstacle(module, "kv_b_proj", nn.Linear)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        past_key_values: Cache | None = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Tensor | None]:
        self.require_unchanged()
        refuse_attention_weights(self.op, self.config, kwargs)
        q_latent = self.q_a_layernorm(self.q_a_proj(hidden_states))
        q = self.q_b_proj(q_latent).unflatten(-1, (self.num_heads, -1))
        latent = self.kv_a_layernorm(self.kv_a_proj_with_mqa(hidden_states)).unsqueeze(1)
        expansion = self.kv_b_proj.weight.unflatten(0, (self.num_heads, -1))
        self.require_inference(q, latent, expansion)

        # The latent is both key and value, so the cache's values have no channels.
        latent, _ = append(past_key_values, self.layer_idx, latent, latent[..., :0])
        if self.indexer is not None:
            indices = self.indexer(hidden_states, q_latent, attention_mask, past_key_values)
        elif (indices := prev_topk_indices) is None:
            raise ValueError("prev_topk_indices: a layer with no indexer needs an earlier layer's")

        latent = latent.transpose(1, 2)
        to_key, to_value = expansion.split((self.qk_nope_head_dim, self.v_head_dim), dim=1)
        q = torch.einsum("bshd,hdc->bshc", q, to_key)
        out = masked_attention(q, latent, latent, _mask(indices, latent), scale=self.scaling)
        out = torch.einsum("bshc,hdc->bshd", out, to_value)
        return self.o_proj(out.flatten(2)), None, indices if self.next_skip_topk else None


def _weight_obstacle(module: nn.Module, name: str, plain: type[nn.Module]) -> str | None:
    """Return why a child's weight cannot stand in for a call: it is adapted, quantised or away."""
    child = getattr(module, name)
    if type(child) is not plain or "forward" in vars(child) or child.bias is not None:
        return f"its {name} is not a plain {plain.__name__}"
    return None


def _sequences(x: Tensor, has_history: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Describe a batch ``[B, S, ...]`` as packed sequences: offsets, slots and history flags."""
    batch, tokens = x.shape[:2]
    rows = torch.arange(batch + 1, device=x.device)
    return rows * tokens, rows[:-1], rows.new_full((batch,), has_history)


def _mask(indices: Tensor, keys: Tensor) -> Tensor:
    """Return the additive mask ``[B, Sq, Skv]`` that shows only the listed keys."""
    length = keys.shape[1]
    # At least one spare column, to take the -1 entries.
    width = (length // _MASK_ROW_MULTIPLE + 1) * _MASK_ROW_MULTIPLE
    mask = keys.new_full((*indices.shape[:2], width), -math.inf)
    return mask.scatter_(-1, indices.long() % width, 0.0)[..., :length]


ADAPTER = Adapter(
    backbone=stock.Glm5NextTextModel,
    replacements={
        stock.Glm5NextTextRMSNorm: FusedGlmRMSNorm,
        stock.Glm5NextTextRMSNormGated: FusedGlmGatedRMSNorm,
        stock.Glm5NextTextMLP: FusedGlmMLP,
        stock.Glm5NextTextExperts: FusedGlmExperts,
        stock.Glm5NextTextLinearAttention: FusedGlmLinearAttention,
        stock.Glm5NextTextAttention: FusedGlmAttention,
    },
    unfused={
        stock.Glm5NextTextHyperConnection: "no op for hyper-connections",
        stock.Glm5NextTextIndexer: "no op for key selection",
        stock.Glm5NextTextTopkRouter: "no op for routing",
        stock.Glm5NextVisionModel: "only the language model is patched",
    },
)
