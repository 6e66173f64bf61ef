"""DeepSeek V4: attention over a window and compressed entries, and hyper-connections."""

import functools
import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.activations import SqrtSoftplusActivation
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from onepass.attention import KeyList, sparse_attention
from onepass.hyper import STREAMS, HyperRead, hyper_connection
from onepass.models.adapter import Adapter, FusedModule
from onepass.models.caches.sparse import Extent, SparseLayer
from onepass.models.children import epsilon
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.hyper import FusedHyperLayer, streams_obstacle
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm, project_normalized
from onepass.models.fused.projections import project, project_one
from onepass.models.fused.routers import FusedRouter
from onepass.models.fused.sparse import (
    FusedSparseAttention,
    indexer_obstacle,
    page_starts,
    row_obstacle,
    select_rows,
)
from onepass.models.step import Step
from onepass.models.wrappers import summing_mesh, with_all_heads
from onepass.norm import rms_norm
from onepass.select import KEY_SIZE

_SQRT_SOFTPLUS = {"score_fn": (SqrtSoftplusActivation,)}


class FusedDeepseekRMSNorm(FusedRMSNorm, stock.DeepseekV4RMSNorm): ...


class FusedDeepseekMLP(FusedMLP, stock.DeepseekV4MLP): ...


class FusedDeepseekRouter(FusedRouter, stock.DeepseekV4TopKRouter):
    parts = "weight e_score_correction_bias score_fn"
    absorbed = _SQRT_SOFTPLUS

    def formula(self, _input_ids: Tensor | None, /) -> dict[str, Any]:
        bias = self.e_score_correction_bias
        return {"score": "sqrt_softplus", "scale": self.routed_scaling_factor, "bias": bias}


class FusedDeepseekHashRouter(FusedRouter, stock.DeepseekV4HashRouter):
    parts = "weight score_fn"
    absorbed = _SQRT_SOFTPLUS

    def formula(self, input_ids: Tensor | None, /) -> dict[str, Any]:
        if input_ids is None:
            raise ValueError("route: a hash layer needs input_ids")
        lookup = {"table": self.tid2eid, "token_ids": input_ids.reshape(-1)}
        return {"score": "sqrt_softplus", "scale": self.routed_scaling_factor, **lookup}


class FusedDeepseekExperts(FusedExperts, stock.DeepseekV4Experts): ...


class FusedDeepseekDecoderLayer(FusedHyperLayer, stock.DeepseekV4DecoderLayer):
    def run(self, hidden_states: Tensor, carry: Any, step: Step, kwargs: dict[str, Any]) -> Any:
        mlp = functools.partial(self.mlp, input_ids=kwargs.pop("input_ids", None))
        return self.run_sublayers(hidden_states, carry, step, mlp, kwargs)[0]


class FusedDeepseekHyperHead(FusedModule, stock.DeepseekV4HyperHead):
    """The learned collapse of the streams after the last layer."""

    op = "hyper_connection"
    parts = "input_norm hc_fn hc_base hc_scale"
    absorbed: ClassVar = {"input_norm": "UnweightedRMSNorm"}

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return streams_obstacle(module.hc_mult, module.hc_fn.shape[1] // STREAMS)

    def forward(self, x: Tensor) -> Any:
        if self.difference(self):
            return super().forward(x)
        weights = {"weight": self.hc_fn, "bias": self.hc_base, "scale": self.hc_scale}
        self.require_inference()
        read = HyperRead(**weights, mix_eps=self.eps, streams_eps=epsilon(self.input_norm))
        return hyper_connection(x, read=read)[1]


class FusedDeepseekAttention(FusedSparseAttention, stock.DeepseekV4Attention):
    """One softmax over two lists: a window of the newest tokens, and entries that pool older ones.

    A layer lists all of its entries, those that its indexer selects, or has none.
    """

    parts = (
        "q_a_proj q_a_norm q_b_proj q_b_norm kv_proj kv_norm o_a_proj o_b_proj sinks "
        "compressor gate_proj position_bias rotary_emb indexer scorer weights_proj"
    )
    absorbed: ClassVar = {
        "q_b_norm": "UnweightedRMSNorm",
        "compressor": "Compressor",
        "compressor.indexer": "Indexer",
        "compressor.indexer.scorer": "IndexerScorer",
    }
    sharded = ("compressor.indexer.scorer",)
    merged = ("q_a_proj", "kv_proj")
    rotates_by_position = True

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if (indexer := getattr(module.compressor, "indexer", None)) is not None and (
            obstacle := indexer_obstacle(indexer.head_dim, indexer.num_heads, indexer.compress_rate)
        ):
            return obstacle
        return row_obstacle(module.head_dim)

    def run(
        self,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: Any = None,  # noqa: ARG002
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        x, (cos, sin) = hidden_states, position_embeddings[self.rope_layer_type]
        step, layer, extent = self.begin(x, past_key_values, kwargs)
        q_latent, kv = self.project(x)
        indexer = getattr(self.compressor, "indexer", None)
        readers = [self.q_b_proj] if indexer is None else [self.q_b_proj, indexer.q_b_proj]
        queries = list(project_normalized(self.q_a_norm, readers, q_latent))
        q, kv = queries.pop(0).unflatten(-1, (-1, self.head_dim)), self.kv_norm(kv)

        ones = step.once("ones", x.new_ones, self.head_dim)
        q = self._rotate_(rms_norm(q, ones, epsilon(self.q_b_norm)), cos, sin)
        kv = self._rotate(kv[:, :, None], cos, sin)[:, :, 0]
        window = layer.slide("window", kv, extent, self.config.sliding_window - 1)
        rows = step.once("window", _window_rows, window, extent)
        entries = None
        if self.compressor is not None:
            entries = self._list_entries(x, queries, position_ids, layer, step, extent)
        out = sparse_attention(
            *(q.flatten(0, 1), window[:, :, None], rows),
            extra_keys=entries,
            sinks=self.sinks,
            scale=self.scaling,
        )
        # A row is both key and value, so the result has the keys' rotation, which this undoes.
        out = self._rotate_(out.view(q.shape), cos, -sin)
        groups = self.o_a_proj(out.view(*x.shape[:2], self.config.o_groups, -1))
        return project_one(self.o_b_proj, groups.flatten(2)), None

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate a copy of a child's result, which a hook may have kept."""
        return self._rotate_(x.clone(), cos, sin)

    def _rotate_(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate the last channels of ``[B, S, H, D]``, in place."""
        channels = x[..., -self.config.qk_rope_head_dim :]
        channels.copy_(stock.apply_rotary_pos_emb(channels, cos, sin, unsqueeze_dim=2))
        return x

    def _list_entries(
        self,
        x: Tensor,
        for_indexer: list[Tensor],
        positions: Tensor,
        layer: SparseLayer,
        step: Step,
        extent: Extent,
    ) -> KeyList:
        rate = self.compressor.compress_rate
        entries = self._compress(self.compressor, "entries", x, layer, step, extent)
        if (indexer := getattr(self.compressor, "indexer", None)) is None:
            rows, counts = step.once(("entries", rate), _complete_entries, entries, extent, rate)
        else:
            keys = self._compress(indexer, "keys", x, layer, step, extent)
            rotation = indexer.rotary_emb(x, position_ids=positions, layer_type="compress")
            # Where stock sums the ranks' scores of every key, each rank gets all heads instead.
            mesh = summing_mesh(indexer.scorer)
            q = with_all_heads(for_indexer.pop(), mesh).unflatten(-1, (-1, KEY_SIZE))
            q = self._rotate(q, *rotation)
            weights = with_all_heads(project_one(indexer.scorer.weights_proj, x), mesh)
            rows, counts = select_rows(
                *(extent, q, weights, keys, indexer.index_topk, entries),
                pool_size=rate,
                listing="pools",
            )
        return KeyList(entries[:, :, None], rows.flatten(0, 1), lengths=counts.flatten())

    def _compress(
        self, owner: Any, name: str, x: Tensor, layer: SparseLayer, step: Step, extent: Extent
    ) -> Tensor:
        """Store the entries that this step's tokens can complete, and return all ``[B, N, D]``.

        One that is still incomplete is stored too, so that no shape depends on a length. No token
        lists it before a later step has stored it again.
        """
        rate, width = owner.compress_rate, owner.head_dim
        groups = owner.position_bias.shape[1] // width  # With two, an entry also pools the last's.
        span = groups * rate
        new = torch.cat([*project((owner.kv_proj, owner.gate_proj), x)], dim=-1)
        tokens = layer.slide(f"{name}' tokens", new, extent, span - 1)
        pools = _sample_pools if step.padding and step.padding.samples else _row_pools
        requests, numbers, rows, columns = step.once(
            ("pools", rate, span), pools, extent, rate, span
        )

        # [B, entries, token's group, token, 2, channel's group, D]; group g uses its channels g.
        pooled = tokens[rows[..., None], columns].unflatten(2, (groups, rate))
        pooled = pooled.unflatten(-1, (2, groups, width)).diagonal(dim1=2, dim2=5).movedim(-1, 2)
        values, gates = pooled.float().unbind(4)
        gates = gates + owner.position_bias.unflatten(1, (groups, width)).transpose(0, 1)
        if groups > 1:
            gates[:, :, 0].masked_fill_(numbers[..., None, None] == 0, -math.inf)
        means = (values.flatten(2, 3) * gates.flatten(2, 3).softmax(2)).sum(2)

        fresh = owner.kv_norm(means.to(x.dtype))
        rotation = owner.rotary_emb(fresh, position_ids=numbers * rate, layer_type="compress")
        entries = layer.rows(name, x, width, step, every=rate)
        entries[requests, numbers] = self._rotate(fresh[:, :, None], *rotation)[:, :, 0]
        return entries


def _window_rows(window: Tensor, extent: Extent) -> Tensor:
    """List each token's row of ``window`` and those before it, as int32 ``[T, W]``."""
    device, size = window.device, window.shape[1]
    kept = size - extent.positions.shape[1]
    if extent.visible is None:
        columns = torch.arange(kept, size, device=device)
    else:
        columns = size - extent.lengths[:, None] + extent.positions
    ages = torch.arange(kept, -1, -1, device=device, dtype=torch.int32)
    rows = (page_starts(window)[:, None] + columns).int()[..., None] - ages
    return rows.masked_fill_(ages > extent.positions[..., None], -1).flatten(0, 1)


def _complete_entries(entries: Tensor, extent: Extent, rate: int) -> tuple[Tensor, Tensor]:
    """List all of a request's entries for each token, and count those that it sees."""
    count = entries.shape[1]
    starts = (extent.requests * count).int().expand_as(extent.positions)
    rows = starts[..., None] + torch.arange(count, device=entries.device, dtype=torch.int32)
    return rows, (extent.positions + 1).clamp(min=0) // rate


class _Pools(NamedTuple):
    """The entries ``[M, N]`` that a step stores, and the tokens that each of them pools.

    Attributes:
        requests: Integers ``[M, 1]``.
        numbers: Integers ``[M, N]``: which of its request's entries each is.
        rows: Integers ``[M, 1]``: the row of the batch that has their tokens.
        columns: Integers ``[M, N, span]``, counted from the ``span - 1`` that precede the step.
    """

    requests: Tensor
    numbers: Tensor
    rows: Tensor
    columns: Tensor


def _row_pools(extent: Extent, rate: int, span: int) -> _Pools:
    """Return as many of each row's next entries as the step could complete."""
    device, tokens = extent.positions.device, extent.positions.shape[1]
    numbers = extent.pasts[:, None] // rate + torch.arange(-(-tokens // rate), device=device)
    oldest = (numbers + 1) * rate - 1 + tokens - extent.lengths[:, None]
    columns = (oldest[..., None] + torch.arange(span, device=device)).clamp(max=tokens + span - 2)
    return _Pools(extent.requests, numbers, extent.requests, columns)


def _sample_pools(extent: Extent, rate: int, span: int) -> _Pools:
    """Return the complete entries of packed samples. This waits for the device."""
    rows, last = (extent.positions % rate == rate - 1).nonzero().split(1, dim=1)
    columns = last[..., None] + torch.arange(span, device=last.device)
    return _Pools(extent.requests[rows, last], extent.positions[rows, last] // rate, rows, columns)


ADAPTER = Adapter(
    backbone=stock.DeepseekV4Model,
    fused=(
        *(FusedDeepseekRMSNorm, FusedDeepseekMLP, FusedDeepseekRouter, FusedDeepseekHashRouter),
        FusedDeepseekExperts,
        *(FusedDeepseekAttention, FusedDeepseekDecoderLayer, FusedDeepseekHyperHead),
    ),
)
