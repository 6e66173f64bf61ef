"""Hyper-connections: each write-back and the read that follows it, as one call.

The engine already hands both to one method, inside a layer and between two. Each token is on its
own there, so it does not matter whether a rank has all tokens or a shard of them.
"""

from functools import partial
from typing import Any, cast

from torch import Tensor

from onepass.engines.hyper import update_and_read
from onepass.engines.products import Rounding
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm.glm.ffn import input_rounding
from onepass.engines.vllm.runner import Runner
from onepass.hyper import STREAMS, HyperMix, HyperRead, hyper_connection


def hooks(runner: Runner) -> list[Hook]:
    """Replace the three methods through which each layer reads and updates its streams."""
    result = []
    for layer in runner.modules("Glm5NextDecoderLayer"):
        _require_support(layer)
        result += [
            Hook(layer, "hc_pre", partial(_read, layer)),
            Hook(layer, "hc_fused_post_pre", partial(_update_and_read, runner, layer)),
            Hook(layer, "hc_post", _update),
        ]
    return result


def _require_support(layer: Any) -> None:
    require_stock(layer, "Glm5NextDecoderLayer", "hc_pre", "hc_fused_post_pre", "hc_post")
    if not layer.mhc or layer.n != STREAMS:
        raise UnservedError(f"expected {STREAMS} residual streams")
    require_stock(layer.mhc_pre_op, "MHCPreOp")
    require_stock(layer.mhc_fused_post_pre_op, "MHCFusedPostPreOp")
    require_stock(layer.mhc_post_op, "MHCPostOp")
    for *mixing, norm in (
        (layer.hc_attn_fn, layer.hc_attn_scale, layer.hc_attn_base, layer.input_layernorm),
        (layer.hc_ffn_fn, layer.hc_ffn_scale, layer.hc_ffn_base, layer.post_attention_layernorm),
    ):
        streams = norm.weight.new_empty(2, STREAMS, layer.hidden_size)
        read = _weights(layer, *mixing, norm_weight=norm.weight, norm_eps=norm.variance_epsilon)
        require_support(partial(hyper_connection, streams, read=read))


def _read(layer: Any, streams: Tensor, *mixing: Tensor, **norm: Any) -> tuple[Tensor, ...]:
    _, x, mix = hyper_connection(streams, read=_weights(layer, *mixing, **norm))
    return *_as_engines(cast("HyperMix", mix)), x


def _update_and_read(
    runner: Runner,
    layer: Any,
    update: Tensor,
    streams: Tensor,
    post: Tensor,
    comb: Tensor,
    *mixing: Tensor,
    fn_split: Tensor | None = None,  # noqa: ARG001 - Only FlashInfer's kernel needs this copy.
    **norm: Any,
) -> tuple[Tensor, ...]:
    read = _weights(layer, *mixing, **norm)
    rounding = partial(_wanted_rounding, runner, layer, read)
    streams, x, mix = update_and_read(streams, update, _as_ours(post, comb), read, rounding)
    return streams, *_as_engines(mix), x


def _update(update: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return hyper_connection(streams, update, _as_ours(post, comb))[0]


def _wanted_rounding(runner: Runner, layer: Any, read: HyperRead) -> Rounding | None:
    return input_rounding(runner, layer.mlp) if read.weight is layer.hc_ffn_fn else None


def _weights(layer: Any, *mixing: Tensor, norm_weight: Tensor, norm_eps: float) -> HyperRead:
    weight, scale, bias = mixing
    return HyperRead(
        weight=weight,
        bias=bias,
        scale=scale,
        norm_weight=norm_weight,
        mix_eps=layer.hc_eps,
        streams_eps=layer.rms_norm_eps,
        norm_eps=norm_eps,
        sinkhorn_rounds=layer.mhc_sinkhorn_iterations,
    )


def _as_ours(post: Tensor, comb: Tensor) -> HyperMix:
    """The engine keeps each token's `post` as a column."""
    return HyperMix(post.squeeze(-1), comb)


def _as_engines(mix: HyperMix) -> tuple[Tensor, Tensor]:
    return mix.post.unsqueeze(-1), mix.comb
