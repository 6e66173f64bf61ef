"""Grouped-query attention with RoPE, as Llama and its descendants have it.

Causal attention, with padding, a window, packed samples or pages, is one :func:`onepass.gqa` call.
Any other mask, or a cache that must do its own appending, takes :func:`onepass.masked_attention`.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from onepass.attention import gqa, masked_attention
from onepass.models.adapter import FusedAttention
from onepass.models.batching.paged import PAGES_KEY, attend_end_to_end
from onepass.models.caches.dense import Slots, append, require_room, reserve, writable_layer
from onepass.models.children import epsilon
from onepass.models.fused.projections import project_one
from onepass.models.step import Step, cache_of, step_of

_HEAD_SIZES = (64, 96, 128, 256)
_ROTARY_MULTIPLE = 16

Rotation = tuple[Tensor, Tensor]


class FusedGqa(FusedAttention):
    """Attention with separate Q, K and V projections and half-split RoPE."""

    op = "gqa"
    parts = "q_proj k_proj v_proj o_proj"
    merged: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if module.head_dim not in _HEAD_SIZES:
            return f"its head size is {module.head_dim}, not one of {_HEAD_SIZES}"
        fraction = module.config.rope_parameters.get("partial_rotary_factor", 1.0)
        if (rotated := int(module.head_dim * fraction)) % _ROTARY_MULTIPLE:
            return f"it rotates {rotated} channels, not a multiple of {_ROTARY_MULTIPLE}"
        return None

    def serves(self, cache: Any) -> bool:
        return cache is None or writable_layer(cache, self.layer_idx) is not None

    def heads(self, x: Tensor) -> Iterable[Tensor]:
        """Return the raw q, k and v of ``x``, each ``[B, S, heads, D]``."""
        return (torch.unflatten(part, -1, (-1, self.head_dim)) for part in self.project(x))

    def angles(self, table: Tensor) -> Tensor:
        """Return one column of the family's cosines or sines for each pair of channels."""
        return table[..., : table.shape[-1] // 2]

    def softmax_arguments(self) -> dict[str, Any]:
        """Return the arguments that ``gqa`` and ``masked_attention`` share."""
        return {"scale": self.scaling}

    def norm_arguments(self) -> dict[str, Any]:
        """Return the arguments with which ``gqa`` does what :meth:`normalize` does."""
        return {}

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the family's norms to the heads of q and k."""
        return q, k

    def run(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        self.require_inference()
        q, k, v = self.heads(hidden_states)
        out = self.attend(q, k, v, position_embeddings, attention_mask, past_key_values, kwargs)
        return project_one(self.o_proj, out.flatten(2)), None

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Rotation,
        mask: Tensor | None,
        cache: Any,
        kwargs: Mapping[str, Any],
        /,
    ) -> Tensor:
        """Return attention like ``q`` ``[B, S, H, D]``, from the raw projections."""
        step, cache = step_of(kwargs), cache_of(kwargs, cache)
        layer, window = writable_layer(cache, self.layer_idx), step.windows.get(self.layer_idx)
        if step.padding is None or layer is None:
            q, k = (_rotate(x, *map(self.angles, rotation)) for x in self.normalize(q, k))
            caches = append(cache, self.layer_idx, k.transpose(1, 2), v.transpose(1, 2))
            k, v = (heads.transpose(1, 2) for heads in caches)
            # Layers of one type share their mask.
            key = ("mask", window, k.shape[1])
            mask = step.once(key, self._additive_mask, mask, q, k.shape[1], kwargs)
            return masked_attention(q, k, v, mask, **self.softmax_arguments())

        options = {
            # Gemma's windowed layers have angles of their own.
            **step.once(("rotation", window), self._rotary_arguments, rotation, len(q)),
            **self.norm_arguments(),
            **self.softmax_arguments(),
            "window": window,
        }
        if (samples := step.padding.samples) is None and PAGES_KEY not in kwargs:
            slots = reserve(layer, k.transpose(1, 2), v.transpose(1, 2))
            extent = _extent(step, slots, step.padding.first_slots)
            return gqa(q, k, v, slots.keys, slots.values, **extent, **options)

        options["positions"] = options["positions"].flatten()
        heads = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        if samples is None:
            out: Tensor = kwargs[PAGES_KEY].attend(step, self.layer_idx, *heads, options)
        else:
            keys, values = k.new_empty(heads[1].shape), v.new_empty(heads[2].shape)
            out = attend_end_to_end(*heads, keys, values, samples.offsets, samples.offsets, options)
        return out.view(q.shape)

    def _rotary_arguments(self, rotation: Rotation, batch: int) -> dict[str, Any]:
        # This step's angles serve as the table, so any position_ids and RoPE scaling carry over.
        rows, tokens, _ = rotation[0].shape
        cos, sin = (self.angles(table).flatten(0, 1).contiguous() for table in rotation)
        positions = torch.arange(rows * tokens, device=cos.device).view(rows, tokens)
        return {"cos": cos, "sin": sin, "positions": positions.expand(batch, tokens).contiguous()}

    def _additive_mask(
        self, mask: Tensor | None, q: Tensor, length: int, kwargs: Mapping[str, Any]
    ) -> Tensor:
        """Turn transformers' mask into ours, which hides a key by -inf and has no head axis."""
        tokens = q.shape[1]
        if mask is None:
            # No mask means what it does to SDPA: causal from the top left, if there is a prompt.
            sdpa = self.config._attn_implementation == "sdpa"
            causal = sdpa and tokens > 1 and kwargs.get("is_causal") is not False
            return q.new_full((1, tokens, length), -math.inf).triu_(1 if causal else length)
        if mask.dim() != 4 or mask.shape[1] != 1 or mask.shape[3] != length:
            raise ValueError(
                f"attention_mask: expected shape [batch, 1, queries, {length}], "
                f"got {list(mask.shape)}"
            )
        mask = mask[:, 0].expand(-1, tokens, -1)
        if mask.dtype == torch.bool:
            return q.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
        return mask.masked_fill(mask == torch.finfo(mask.dtype).min, -math.inf).contiguous()


class FusedNormedGqa(FusedGqa):
    """The same with an RMSNorm of each head of q and k, as Qwen3 has it."""

    parts = f"{FusedGqa.parts} q_norm k_norm weight"
    absorbed = dict.fromkeys(("q_norm", "k_norm"), "RMSNorm")
    unit_offset: ClassVar[bool] = False

    @classmethod
    def difference(cls, module: Any) -> str | None:
        if difference := super().difference(module):
            return difference
        is_alike = epsilon(module._modules["q_norm"]) == epsilon(module._modules["k_norm"])
        return None if is_alike else "its q_norm and k_norm have different epsilons"

    def norm_arguments(self) -> dict[str, Any]:
        q_weight, k_weight = self.q_norm.weight, self.k_norm.weight
        if self.unit_offset:
            q_weight, k_weight = torch.stack([q_weight, k_weight]).float() + 1
        return {
            "q_norm_weight": q_weight,
            "k_norm_weight": k_weight,
            "norm_eps": epsilon(self.q_norm),
        }

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.q_norm(q), self.k_norm(k)


class FusedGatedGqa(FusedNormedGqa):
    """Qwen3.5's and Qwen3-Next's: each head of q is followed by a gate for its result."""

    unit_offset = True

    def attend(self, q: Tensor, *others: Any) -> Tensor:
        q, gate = q[:, :, 0::2], q[:, :, 1::2]
        return super().attend(q, *others).mul_(gate.sigmoid())


def _extent(step: Step, slots: Slots, first_slots: Tensor | None) -> dict[str, Any]:
    """Return each request's last and first slot, made once for all layers that hold as many.

    A step has padding only if all layers have seen the same tokens.
    """

    def build() -> dict[str, Any]:
        batch, _, capacity, _ = slots.keys.shape
        if isinstance(slots.length, Tensor):
            if not slots.length.is_cuda:  # On a GPU the op reports it, and the process lives on.
                require_room(slots.length, capacity)
            lengths = slots.length.repeat(batch)
        else:
            lengths = slots.keys.new_full((batch,), slots.length, dtype=torch.long)
        if first_slots is None or (isinstance(slots.dropped, int) and not slots.dropped):
            return {"seq_lens": lengths, "first_slots": first_slots}
        return {"seq_lens": lengths, "first_slots": (first_slots - slots.dropped).clamp(min=0)}

    return step.once(("extent", isinstance(slots.length, Tensor), slots.dropped), build)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first channels of ``[B, S, H, D]``, as ``gqa`` would."""
    half = cos.shape[-1]
    cos, sin = cos[:, :, None].float(), sin[:, :, None].float()
    low, high, rest = x.split_with_sizes((half, half, x.shape[-1] - 2 * half), dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)
