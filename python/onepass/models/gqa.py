"""Grouped-query attention with RoPE, as Llama and its descendants have it.

Plain causal attention is one :func:`onepass.gqa` call. Any other mask, or a cache that must do its
own appending, takes :func:`onepass.masked_attention`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from onepass.attention import gqa, masked_attention
from onepass.models.adapter import FusedModule, once_per_step, refuse_attention_weights
from onepass.models.cache import append, growable_layer, reserve

_HEAD_SIZES = (64, 96, 128, 256)


class _Causal(NamedTuple):
    """The arguments of ``gqa`` that all layers share."""

    seq_lens: Tensor
    cos: Tensor
    sin: Tensor
    positions: Tensor


class FusedAttention(FusedModule):
    """Attention with separate Q, K and V projections and half-split RoPE."""

    op = "gqa"

    @staticmethod
    def obstacle(module: Any) -> str | None:
        if module.head_dim not in _HEAD_SIZES:
            return f"its head size is {module.head_dim}, not one of {_HEAD_SIZES}"
        # The others describe padding and packed sequences by something other than a 4-D mask.
        if (implementation := module.config._attn_implementation) not in ("sdpa", "eager"):
            return f"its attn_implementation is {implementation!r}, not 'sdpa' or 'eager'"
        return None

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        by_head = (*hidden_states.shape[:2], -1, self.head_dim)
        q = self.q_proj(hidden_states).view(by_head)
        k = self.k_proj(hidden_states).view(by_head)
        v = self.v_proj(hidden_states).view(by_head)
        self.require_inference(q, k, v)

        cache = past_key_values
        layer = DynamicLayer() if cache is None else growable_layer(cache, self.layer_idx)
        step = (q, position_embeddings, attention_mask, cache, layer, kwargs)
        plan = once_per_step(kwargs, self.op, self._plan, *step)
        if isinstance(plan, _Causal):
            caches = reserve(layer, k.transpose(1, 2), v.transpose(1, 2))
            out = gqa(q, k, v, *caches, **plan._asdict(), scale=self.scaling)
        else:
            q, k = apply_rotary_pos_emb(q, k, *position_embeddings, unsqueeze_dim=2)
            caches = append(cache, self.layer_idx, k.transpose(1, 2), v.transpose(1, 2))
            k, v = (heads.transpose(1, 2) for heads in caches)
            out = masked_attention(q, k, v, plan, scale=self.scaling)
        return self.o_proj(out.flatten(2)), None

    def _plan(
        self,
        q: Tensor,
        rotation: tuple[Tensor, Tensor],
        mask: Tensor | None,
        cache: Cache | None,
        layer: DynamicLayer | None,
        kwargs: dict[str, Any],
    ) -> _Causal | Tensor:
        """Return the arguments of ``gqa`` if it can do this step, or else an additive mask."""
        self.require_unchanged()
        refuse_attention_weights(self.op, self.config, kwargs)
        batch, tokens = q.shape[:2]
        length = tokens if cache is None else cache.get_mask_sizes(tokens, self.layer_idx)[0]

        if mask is None:
            # No mask means what it does to SDPA: causal from the top left, if there is a prompt.
            sdpa = self.config._attn_implementation == "sdpa"
            causal = sdpa and tokens > 1 and kwargs.get("is_causal") is not False
            if layer is not None and (tokens == 1 or (causal and tokens == length)):
                return _causal_arguments(rotation, batch, tokens, length)
            return _triangle(q, length, diagonal=0 if causal else length)

        mask = _additive(mask, q, length)
        # transformers spells out even a causal mask for eager attention, or for a prompt that
        # follows a cache. Recognising it costs one synchronisation a step.
        if layer is not None and (mask == _triangle(q, length, diagonal=length - tokens)).all():
            return _causal_arguments(rotation, batch, tokens, length)
        return mask


def _causal_arguments(
    rotation: tuple[Tensor, Tensor], batch: int, tokens: int, length: int
) -> _Causal:
    # This step's own angles serve as the table, so any position_ids and RoPE scaling carry over.
    half = rotation[0].shape[-1] // 2
    cos, sin = (
        angles[..., :half].expand(batch, tokens, half).flatten(0, 1).contiguous()
        for angles in rotation
    )
    positions = torch.arange(batch * tokens, device=cos.device).view(batch, tokens)
    return _Causal(positions.new_full((batch,), length), cos, sin, positions)


def _triangle(q: Tensor, length: int, diagonal: int) -> Tensor:
    """Return the additive mask in which query ``i`` sees the keys up to ``i + diagonal``."""
    return q.new_full((1, q.shape[1], length), -math.inf).triu_(diagonal + 1)


def _additive(mask: Tensor, q: Tensor, length: int) -> Tensor:
    """Turn transformers' mask into ours, which hides a key by -inf and has no axis for heads."""
    if mask.dim() != 4 or mask.shape[1] != 1 or mask.shape[3] != length:
        raise ValueError(
            f"attention_mask: expected shape [batch, 1, queries, {length}], got {list(mask.shape)}"
        )
    mask = mask[:, 0].expand(-1, q.shape[1], -1)
    if mask.dtype == torch.bool:
        return q.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
    return mask.masked_fill(mask == torch.finfo(mask.dtype).min, -math.inf).contiguous()
