"""Manifold-constrained hyper-connections: four residual streams in place of one."""

from dataclasses import dataclass
from typing import NamedTuple, overload

import torch
from torch import Tensor

from onepass._checks import codes_and_scales, row_width
from onepass._operators import operation, ops, run_op
from onepass.fp8 import Quantized

STREAMS = 4
_MIXING_ROWS = (2 + STREAMS) * STREAMS


@dataclass(frozen=True, kw_only=True, eq=False)
class HyperRead:
    """The parameters that make a sublayer's input from the streams.

    Tensors are in the activation type or float32. The defaults are GLM-5.3 Flash's.

    Attributes:
        weight: ``[24, 4 D]``: transformers' ``fn``. After the last layer it is ``[4, 4 D]`` for
            DeepSeek V4's learned collapse, or None for GLM-5.3 Flash's mean.
        bias: ``[24]``, ``[4]`` or None, to match: transformers' ``base``.
        scale: ``[3]``, ``[1]`` or None, to match.
        norm_weight: ``[D]``: the sublayer's own RMSNorm. Without it there is none.
        mix_eps: Keeps the mixing weights positive: the config's ``hc_eps``.
        streams_eps: The epsilon of the norm over all streams, before ``weight``.
        norm_eps: The epsilon of the sublayer's norm.
        sinkhorn_rounds: From 1 to 1000: the config's ``hc_sinkhorn_iters``.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None
    norm_weight: Tensor | None = None
    mix_eps: float = 1e-6
    streams_eps: float = 1e-5
    norm_eps: float = 1e-5
    sinkhorn_rounds: int = 20


class HyperMix(NamedTuple):
    """The weights that a read makes for its sublayer's write-back.

    Attributes:
        post: float32 ``[..., 4]``: how much of the sublayer's result each stream gets.
        comb: float32 ``[..., 4, 4]``: how much of stream ``i`` goes to stream ``j``.
    """

    post: Tensor
    comb: Tensor


HyperOutputs = tuple[Tensor | None, Tensor | None, HyperMix | None]
"""Where :func:`hyper_connection` writes its three results. It allocates those that are None."""


def _read_arguments(read: HyperRead | None) -> tuple[object, ...]:
    if read is None:
        return (None, None, None, None, 0.0, 0.0, 0.0, 0)
    tensors = (read.weight, read.bias, read.scale, read.norm_weight)
    return (*tensors, read.mix_eps, read.streams_eps, read.norm_eps, read.sinkhorn_rounds)


def _read_outputs(
    streams: Tensor, read: HyperRead, x: Tensor | None, mix: HyperMix | None
) -> tuple[Tensor, HyperMix | None]:
    tokens = streams.shape[:-2]
    if x is None:
        x = streams.new_empty((*tokens, row_width("hyper_connection", "streams", streams)))
    if read.weight is None or read.weight.shape[:1] != (_MIXING_ROWS,):
        return x, None
    if mix is None:
        post = streams.new_empty((*tokens, STREAMS), dtype=torch.float32)
        mix = HyperMix(post, post.new_empty((*tokens, STREAMS, STREAMS)))
    return x, mix


@overload
def hyper_connection(
    streams: Tensor,
    update: Tensor | None = None,
    mix: HyperMix | None = None,
    *,
    read: HyperRead,
    in_place: bool = False,
    out: HyperOutputs | None = None,
    fp8_out: Quantized | None = None,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    multiply_by_inverse: bool = False,
) -> tuple[Tensor, Tensor, HyperMix | None]: ...


@overload
def hyper_connection(
    streams: Tensor,
    update: Tensor | None = None,
    mix: HyperMix | None = None,
    *,
    read: None = None,
    in_place: bool = False,
    out: HyperOutputs | None = None,
    fp8_out: Quantized | None = None,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    multiply_by_inverse: bool = False,
) -> tuple[Tensor, None, None]: ...


@operation
def hyper_connection(
    streams: Tensor,
    update: Tensor | None = None,
    mix: HyperMix | None = None,
    *,
    read: HyperRead | None = None,
    in_place: bool = False,
    out: HyperOutputs | None = None,
    fp8_out: Quantized | None = None,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    multiply_by_inverse: bool = False,
) -> tuple[Tensor, Tensor | None, HyperMix | None]:
    """Write one sublayer's result back into the streams, and read the next one's input from them.

    Either half may be left out, so the same call serves the whole stack::

        update = mix = None
        for read, sublayer in sublayers:
            streams, x, mix = hyper_connection(streams, update, mix, read=read)
            update = sublayer(x)
        _, hidden, _ = hyper_connection(streams, update, mix, read=final_read)

    A token's bits depend on that token alone, and are the same whether the halves share a call or
    not. The leading axes of each result, such as ``[B, S]``, must be viewable as one.

    Args:
        streams: float16 or bfloat16 ``[..., 4, D]``, with ``D`` a multiple of 8 up to 8192.
        update: ``[..., D]``: the result to write back. Without it, the streams stay as they are.
        mix: With ``update``: what the read before that sublayer returned.
        read: The next sublayer's parameters, or the final collapse's.
        in_place: Write back into ``streams`` itself.
        out: Where to write the three results. They may be ``streams``, ``update`` and ``mix``.
            A place is left alone if the call has no such result.
        fp8_out: With ``read``, and ``D`` a multiple of 128: where to write the input once more, as
            e4m3 codes and scales. :func:`onepass.empty_quantized` allocates such a pair.
        ue8m0: As in :func:`onepass.swiglu_quant`. Like the next two, it needs ``fp8_out`` to
            matter.
        amax_floor: As in :func:`onepass.swiglu_quant`.
        multiply_by_inverse: As in :func:`onepass.swiglu_quant`.

    Returns:
        The streams; with ``read``, the input ``[..., D]``; and unless that is the final collapse,
        the next ``mix``.
    """
    new_streams, x, next_mix = (None, None, None) if out is None else out
    if in_place:
        if new_streams is not None and new_streams is not streams:
            raise ValueError("hyper_connection: out[0]: expected None with in_place, got a tensor")
        new_streams = streams
    if update is None and read is None:
        raise ValueError("hyper_connection: read: expected a HyperRead without update, got none")
    if mix is not None and not isinstance(mix, tuple):
        raise TypeError(f"hyper_connection: mix: expected a HyperMix, got {type(mix).__name__}")
    if update is None:
        new_streams = None
    elif new_streams is None:
        new_streams = streams.new_empty(streams.shape)
    x, next_mix = (None, None) if read is None else _read_outputs(streams, read, x, next_mix)
    post, comb = mix or (None, None)
    next_post, next_comb = next_mix or (None, None)
    results = (new_streams, x, next_post, next_comb)
    parameters = _read_arguments(read)
    fp8: tuple[object, ...] = ()
    if fp8_out is not None:
        out_codes, out_scales = codes_and_scales("hyper_connection", "fp8_out", fp8_out)
        fp8 = (out_codes, out_scales, ue8m0, amax_floor, multiply_by_inverse)
    run_op(ops.hyper_connection, streams, update, post, comb, *results, *parameters, *fp8)
    return streams if new_streams is None else new_streams, x, next_mix
