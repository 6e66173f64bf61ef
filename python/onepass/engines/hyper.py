"""The read for a feed-forward layer, which in a prefill also quantises that layer's input."""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor

from onepass.engines import codes
from onepass.engines.products import Rounding
from onepass.fp8 import new_quantized
from onepass.hyper import HyperMix, HyperRead, hyper_connection

# With fewer tokens, the experts quantise while they sort, and the dense layers may be the engine's.
_LEAST_QUANTIZED_TOKENS = 1024


def update_and_read(
    streams: Tensor,
    update: Tensor,
    mix: HyperMix,
    read: HyperRead,
    wanted_rounding: Callable[[], Rounding | None],
) -> tuple[Tensor, Tensor, HyperMix]:
    """Write back and read, and offer the input's codes if the next stage says how it wants them."""
    rounding = wanted_rounding() if len(update) >= _LEAST_QUANTIZED_TOKENS else None
    call = partial(hyper_connection, streams, update, mix, read=read)
    if rounding is None:
        streams, x, next_mix = call()
    else:
        pair = new_quantized(update.shape, update.device, "row_major")
        streams, x, next_mix = call(fp8_out=pair, **rounding)
        codes.offer(x, pair, rounding)
    return streams, x, cast("HyperMix", next_mix)  # Only the final collapse makes none.
