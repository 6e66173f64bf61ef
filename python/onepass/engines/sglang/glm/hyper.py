"""Hyper-connections: each write-back and the read that follows it, as one call.

The engine calls a layer's `hc_attn_pre`, `hc_ffn_post_pre` and `hc_post` in turn. So `hc_post` also
makes the next layer's first read, and keeps it for that layer's `hc_attn_pre`. The last layer's
write-back also collapses the streams, and applies the model's last norm. In a prefill, the read for
a feed-forward layer of ours also quantises that layer's input.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from onepass.engines.hyper import update_and_read
from onepass.engines.products import Rounding
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.hyper import STREAMS, HyperMix, HyperRead, hyper_connection


def hooks(runner: Any) -> list[Hook]:
    """Replace the callbacks through which each layer reads and updates its streams."""
    config = runner.model.model.config
    if not config.mhc or config.hc_mult != STREAMS:
        raise UnservedError(f"expected {STREAMS} residual streams")
    result, following = [], None
    for module in reversed(runner.model.model.layers):
        layer = following = _Layer(runner, module, following)
        layer.require_support()
        state = module.attn_boundary.declaration.read.state
        result += [
            Hook(state, "hc_attn_pre", layer.read_attention),
            Hook(state, "hc_ffn_post_pre", layer.update_and_read_ffn, reference=layer.unfused),
            Hook(state, "hc_post", layer.update),
        ]
    return [*result, *_Ending(runner.model.model).hooks()]


class _Read(NamedTuple):
    """What the engine expects of a read: flat mixing weights, and whether `x` is normalised."""

    x: Tensor
    comb: Tensor
    post: Tensor
    is_normalized: bool = True


@dataclass
class _Layer:
    runner: Any
    module: Any
    following: "_Layer | None"
    ahead: tuple[Tensor, _Read] | None = None  # The streams, and the first read of them.

    def read_attention(self, streams: Tensor, *_norm: object) -> _Read:
        ahead, self.ahead = self.ahead, None
        if ahead is not None and ahead[0] is streams:
            return ahead[1]
        _, x, mix = hyper_connection(_split(streams), read=self._attention_weights())
        return _flatten(x, mix)

    def update_and_read_ffn(
        self,
        hidden_states: Tensor,
        residual: Tensor,
        h_res: Tensor,
        h_post: Tensor,
        **_norm: object,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, bool]:
        write_back = (_split(residual), hidden_states, _mix(h_res, h_post))
        streams, x, mix = update_and_read(*write_back, self._ffn_weights(), self._ffn_rounding)
        read = _flatten(x, mix)
        return read.x, streams.flatten(1), read.comb, read.post, read.is_normalized

    def unfused(
        self, hidden_states: Tensor, residual: Tensor, h_res: Tensor, h_post: Tensor, **norm: object
    ) -> tuple[Any, ...]:
        """Do the same as the engine does when it declines to fuse, which is for most batches."""
        streams = self.module.hc_post(hidden_states, residual, h_res, h_post)
        x, *mix = self.module.hc_ffn_pre(streams, **norm)
        return x, streams, *mix

    def update(self, update: Tensor, streams: Tensor, comb: Tensor, post: Tensor) -> Tensor:
        write_back = (_split(streams), update, _mix(comb, post))
        if self.following is None:
            return hyper_connection(*write_back)[0].flatten(1)
        streams, x, mix = hyper_connection(*write_back, read=self.following._attention_weights())
        streams = streams.flatten(1)
        self.following.ahead = streams, _flatten(x, mix)
        return streams

    def require_support(self) -> None:
        methods = ("hc_attn_pre", "hc_ffn_pre", "hc_ffn_post_pre", "hc_post")
        require_stock(self.module, "Glm5NextDecoderLayer", *methods)
        streams = self.module.input_layernorm.weight.new_empty(2, STREAMS, self.module.hidden_size)
        for read in (self._attention_weights(), self._ffn_weights()):
            require_support(partial(hyper_connection, streams, read=read))

    def _ffn_rounding(self) -> Rounding | None:
        return {"multiply_by_inverse": True} if self._ffn_takes_codes() else None

    def _ffn_takes_codes(self) -> bool:
        stages, layer = self.runner.onepass_plan.taken, self.module
        if not layer.is_layer_sparse:
            return "ffn" in stages
        return "experts" in stages and layer.mlp.experts.w13_weight.dtype == torch.float8_e4m3fn

    def _attention_weights(self) -> HyperRead:
        layer = self.module
        mixing = layer.hc_attn_fn, layer.hc_attn_base, layer.hc_attn_scale
        return self._weights(*mixing, layer.input_layernorm)

    def _ffn_weights(self) -> HyperRead:
        layer = self.module
        mixing = layer.hc_ffn_fn, layer.hc_ffn_base, layer.hc_ffn_scale
        return self._weights(*mixing, layer.post_attention_layernorm)

    def _weights(self, weight: Tensor, bias: Tensor, scale: Tensor, norm: Any) -> HyperRead:
        config = self.module.config
        return HyperRead(
            weight=weight,
            bias=bias,
            scale=scale,
            norm_weight=norm.weight,
            mix_eps=config.hc_eps,
            streams_eps=config.rms_norm_eps,
            norm_eps=norm.variance_epsilon,
            sinkhorn_rounds=config.hc_sinkhorn_iters,
        )


@dataclass
class _Ending:
    """The last write-back, the mean of the streams and the model's norm, which follow at once."""

    model: Any
    is_normalized: bool = False  # Whether the norm's next input has had the norm already.

    def hooks(self) -> list[Hook]:
        update, norm = self._update(), self.model.norm
        require_stock(update, "_FfnUpdate", "update")
        require_stock(norm, "RMSNorm", "forward", "forward_cuda")
        if not update.state.is_last_layer:
            raise UnservedError("expected the last layer to collapse the streams")
        streams = norm.weight.new_empty(2, STREAMS, len(norm.weight))
        require_support(partial(hyper_connection, streams, read=self._weights()))
        return [
            Hook(update, "update", self.collapse, self.serves, reference=self.unfused),
            Hook(norm, "forward", self.pass_on, lambda *_: self.is_normalized, reference=_same),
        ]

    def serves(self, update: Tensor, _streams: Tensor) -> bool:
        return len(update) > 0  # The engine skips the norm of an idle batch.

    def collapse(self, update: Tensor, streams: Tensor) -> Tensor:
        state, self.is_normalized = self._update().state, True
        mix = _mix(state.h_res, state.h_post)
        return hyper_connection(_split(streams), update, mix, read=self._weights())[1]

    def pass_on(self, x: Tensor) -> Tensor:
        self.is_normalized = False
        return x

    def unfused(self, update: Tensor, streams: Tensor) -> Any:
        owner, norm = self._update(), self.model.norm
        return type(norm).forward(norm, type(owner).update(owner, update, streams))

    def _update(self) -> Any:
        return self.model.layers[-1].ffn_boundary.declaration.update

    def _weights(self) -> HyperRead:
        norm = self.model.norm
        return HyperRead(norm_weight=norm.weight, norm_eps=norm.variance_epsilon)


def _same(x: Tensor) -> Tensor:
    return x


def _split(streams: Tensor) -> Tensor:
    return streams.unflatten(1, (STREAMS, -1))  # type: ignore[no-any-return]


def _mix(comb: Tensor, post: Tensor) -> HyperMix:
    return HyperMix(post, comb.view(-1, STREAMS, STREAMS))


def _flatten(x: Tensor, mix: HyperMix | None) -> _Read:
    post, comb = cast("HyperMix", mix)  # Only the final collapse makes none.
    return _Read(x, comb.flatten(1), post)
