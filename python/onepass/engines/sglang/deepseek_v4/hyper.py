"""Hyper-connections: each write-back and the read that follows it, as one call.

The engine already hands both to one function, inside a layer and between two. The first read and
the last write-back have no partner, and stay the engine's.
"""

from functools import partial
from typing import Any, cast

from torch import Tensor

from onepass.engines.sglang.deepseek_v4.layers import decoder_layers
from onepass.engines.stage import Hook, UnservedError, require_support
from onepass.hyper import STREAMS, HyperMix, HyperRead, hyper_connection

_FUNCTION = "apply_mhc_post_pre_boundary"


def hooks(runner: Any) -> list[Hook]:
    """Replace that function, which the engine looks up in its module at each call."""
    # Despite its path, this module serves NVIDIA's GPUs too.
    from sglang.srt.models.deepseek_common.amd import deepseek_v4_fused_mhc as module

    stock = getattr(module, _FUNCTION)
    if hasattr(stock, "__wrapped__") or getattr(stock, "__module__", None) != module.__name__:
        raise UnservedError(f"something else has replaced {_FUNCTION}")
    layers = decoder_layers(runner)
    for layer in layers:
        _require_support(layer)
    weights = {id(each) for layer in layers for each in (layer.hc_attn_fn, layer.hc_ffn_fn)}
    return [Hook(module, _FUNCTION, _update_and_read, partial(_serves, weights))]


def _require_support(layer: Any) -> None:
    if layer.hc_mult != STREAMS:
        raise UnservedError(f"expected {STREAMS} residual streams")
    if not (layer.boundary_mhc_fusions and layer.use_fused_mhc_post_pre):
        raise UnservedError("the engine is set to make write-backs and reads separately")
    for weight, scale, bias, norm in (
        (layer.hc_attn_fn, layer.hc_attn_scale, layer.hc_attn_base, layer.input_layernorm),
        (layer.hc_ffn_fn, layer.hc_ffn_scale, layer.hc_ffn_base, layer.post_attention_layernorm),
    ):
        read = HyperRead(
            weight=weight,
            bias=bias,
            scale=scale,
            norm_weight=norm.weight,
            sinkhorn_rounds=layer.hc_sinkhorn_iters,
        )
        streams = norm.weight.new_empty(2, STREAMS, layer.hidden_size)
        require_support(partial(hyper_connection, streams, read=read))


def _serves(weights: set[int], *arguments: Tensor, **_: object) -> bool:
    """The draft model calls the same function, and is known by its weights."""
    _update, _streams, _post, _comb, weight = arguments[:5]
    return id(weight) in weights


def _update_and_read(
    update: Tensor,
    streams: Tensor,
    post: Tensor,
    comb: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    _stream_count: int,
    streams_eps: float,
    mix_eps: float,
    _post_factor: float,  # This is a constant of the engine, and 2 as in onepass.
    sinkhorn_rounds: int,
    norm_weight: Tensor,
    norm_eps: float,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor, bool]:
    """Return the streams, the next input, its mix, and that the input is normalised."""
    read = HyperRead(
        weight=weight,
        bias=bias,
        scale=scale,
        norm_weight=norm_weight,
        mix_eps=mix_eps,
        streams_eps=streams_eps,
        norm_eps=norm_eps,
        sinkhorn_rounds=sinkhorn_rounds,
    )
    streams, x, mix = hyper_connection(streams, update, HyperMix(post, comb), read=read)
    return streams, x, *cast("HyperMix", mix), True  # Only the final collapse makes no mix.
