"""Decoder layers with four residual streams, as GLM-5.3 Flash and DeepSeek V4 have them."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from onepass.hyper import STREAMS, HyperRead, hyper_connection
from onepass.models.children import epsilon
from onepass.models.fused.layers import width_obstacle
from onepass.models.fused.residual import FusedDecoderLayer
from onepass.models.step import Step

_MAX_WIDTH = 8192


def streams_obstacle(count: int, width: int) -> str | None:
    """Return why ``hyper_connection`` cannot take these streams."""
    if count != STREAMS:
        return f"it has {count} residual streams, not {STREAMS}"
    return width_obstacle(width, _MAX_WIDTH)


class FusedHyperLayer(FusedDecoderLayer):
    """A layer with one ``hyper_connection`` after each sublayer: write-back, next read and norm."""

    op = "hyper_connection"
    parts = (
        "self_attn mlp input_layernorm post_attention_layernorm weight "
        "attn_hc ffn_hc input_norm fn base scale"
    )
    absorbed: ClassVar = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), "RMSNorm"),
        **dict.fromkeys(("attn_hc", "ffn_hc"), "HyperConnection"),
        **dict.fromkeys(("attn_hc.input_norm", "ffn_hc.input_norm"), "UnweightedRMSNorm"),
    }

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return streams_obstacle(module.attn_hc.hc_mult, module.input_layernorm.weight.numel())

    def run_sublayers(
        self,
        streams: Tensor,
        carry: Any,
        step: Step,
        feed_forward: Callable[[Tensor], Tensor],
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the new streams, and what the mixer returned beside its result."""
        self.require_inference()
        is_ours = carry is not None
        streams, x, mix = carry or hyper_connection(streams, read=self.first_read())
        update, *others = self.mix_tokens(x, kwargs)
        read = self._read(self.ffn_hc, self.post_attention_layernorm)
        streams, x, mix = hyper_connection(streams, update, mix, read=read, in_place=is_ours)
        update = feed_forward(x)
        if (following := self.successor(step)) is None:
            hyper_connection(streams, update, mix, in_place=True)
        else:
            read = following.first_read()
            step.carry = hyper_connection(streams, update, mix, read=read, in_place=True)
        return streams, tuple(others)

    def first_read(self) -> HyperRead:
        """Return the read before the mixer."""
        return self._read(self.attn_hc, self.input_layernorm)

    def _read(self, connection: Any, norm: Any) -> HyperRead:
        return HyperRead(
            weight=connection.fn,
            bias=connection.base,
            scale=connection.scale,
            norm_weight=norm.weight,
            mix_eps=connection.hc_eps,
            streams_eps=epsilon(connection.input_norm),
            norm_eps=epsilon(norm),
            sinkhorn_rounds=connection.hc_sinkhorn_iters,
        )
