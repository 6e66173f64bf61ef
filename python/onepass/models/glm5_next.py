"""GLM-5.3 Flash: Kimi Delta Attention layers, and sparse attention over a shared latent."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.models.glm5_next import modeling_glm5_next as stock

from onepass.attention import masked_attention
from onepass.delta import HEAD_SIZE, DeltaLayer, delta_mixer, delta_step
from onepass.models.adapter import Adapter, FusedModule, once_per_step, refuse_attention_weights
from onepass.models.cache import CONV_SIZE, append, delta_states
from onepass.models.layers import (
    FusedExperts,
    FusedGatedRMSNorm,
    FusedMLP,
    FusedRMSNorm,
    silu_obstacle,
)

_LATENT_SIZES = (64, 96, 128, 256, 512)
_MASK_ROW_MULTIPLE = 8  # Starts each row at a multiple of 16 bytes.


class FusedGlmRMSNorm(FusedRMSNorm, stock.Glm5NextTextRMSNorm): ...


class FusedGlmGatedRMSNorm(FusedGatedRMSNorm, stock.Glm5NextTextRMSNormGated): ...


class FusedGlmMLP(FusedMLP, stock.Glm5NextTextMLP): ...


class FusedGlmExperts(FusedExperts, stock.Glm5NextTextExperts): ...


class FusedGlmLinearAttention(FusedModule, stock.Glm5NextTextLinearAttention):
    """KDA, with one op between the projections: ``delta_step`` to decode, else ``delta_mixer``."""

    op = "delta_mixer"
    absorbed = ("conv1d", "o_norm")

    @staticmethod
    def obstacle(module: Any) -> str | None:
        if module.head_dim != HEAD_SIZE:
            return f"its head size is {module.head_dim}, not {HEAD_SIZE}"
        if module.conv_kernel_size != CONV_SIZE:
            return f"its convolution has {module.conv_kernel_size} taps, not {CONV_SIZE}"
        return (
            silu_obstacle(module.activation)
            or _weight_obstacle(module, "conv1d", nn.Conv1d)
            or _weight_obstacle(module, "forget_gate", stock.Glm5NextTextForgetGate)
            or _weight_obstacle(module, "o_norm", stock.Glm5NextTextRMSNormGated)
        )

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
        forget = self.forget_gate
        q, k, v, gate, z = (
            projection.reshape(batch * tokens, self.num_heads, HEAD_SIZE)
            for projection in (
                self.q_proj(x),
                self.k_proj(x),
                self.v_proj(x),
                forget.f_b_proj(forget.f_a_proj(x)),
                self.g_b_proj(self.g_a_proj(x)),
            )
        )
        beta = self.b_proj(x).flatten(0, 1)
        weights = (self.conv1d.weight, forget.A_log, forget.dt_bias, self.o_norm.weight)
        self.require_inference(q, k, v, gate, z, beta, *weights)
        layer = DeltaLayer(
            conv_weight=self.conv1d.weight.squeeze(1),
            a_log=forget.A_log,
            dt_bias=forget.dt_bias,
            lower_bound=forget.safe_gate_lower_bound,
            norm_weight=self.o_norm.weight,
            norm_eps=self.o_norm.variance_epsilon,
            gate_activation=self.o_norm.activation,
        )

        values = v.unflatten(0, (batch, tokens))
        states, history, warm = delta_states(cache_params, self.layer_idx, values, self.conv_dim)
        offsets, slots, has_history = once_per_step(kwargs, self.op, _sequences, x, warm)
        inputs = (q, k, v, gate, beta, layer, states)
        if warm and tokens == 1:
            mixed = delta_step(*inputs, slots, z=z, conv_states=history)
        else:
            mixed = delta_mixer(*inputs, offsets, slots, has_history, z=z, conv_states=history)
        output: Tensor = self.o_proj(mixed.view(batch, tokens, self.qkv_dim))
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
    has_bias = getattr(child, "bias", None) is not None
    if type(child) is not plain or "forward" in vars(child) or has_bias:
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
