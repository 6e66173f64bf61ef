"""Calls and references for kda_prepare."""

import itertools
import math

import torch
import torch.nn.functional as F

import onepass
from onepass.delta import HEAD_SIZE
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_rounded, assert_same_bits
from support.tensors import ints, poisoned

HISTORY = 3


def kda_call(
    dtype, lengths, *, heads=(1, 1), spare_rows=0, pool=None, history_type=None, **options
):
    """Return a call with shuffled slots. Those without a history to read hold NaN."""
    qk_heads, v_heads = heads
    tokens, channels = sum(lengths) + spare_rows, (2 * qk_heads + v_heads) * HEAD_SIZE
    pool = pool or 2 * len(lengths) + 1
    args = {
        "x": torch.randn(tokens, channels, dtype=dtype),
        "weight": torch.randn(channels, HISTORY + 1, dtype=dtype),
        "conv_states": poisoned(pool, channels, HISTORY, dtype=history_type or dtype),
        "cu_seqlens": ints([0, *itertools.accumulate(lengths)]),
        "slots": torch.randperm(pool)[: len(lengths)].int(),
        "has_history": torch.rand(len(lengths)) < 0.7,
        "qk_heads": qk_heads,
        "q": poisoned(tokens, qk_heads, HEAD_SIZE, dtype=dtype),
        "k": poisoned(tokens, qk_heads, HEAD_SIZE, dtype=dtype),
        "v": poisoned(tokens, v_heads, HEAD_SIZE, dtype=dtype),
    } | options
    args["x"][sum(lengths) :] = math.nan
    slots = args["slots"]
    warm = slots[(args["has_history"] > 0) & (slots >= 0) & (slots < pool)]
    args["conv_states"][warm] = torch.randn(
        len(warm), channels, HISTORY, dtype=history_type or dtype
    )
    return Call(onepass.kda_prepare, args, outputs=("q", "k", "v"), updates=("conv_states",))


def joined(call):
    """Return q, k and v side by side, with the channels in the order of ``x``."""
    return torch.cat([call[name] for name in "qkv"], 1).flatten(1)


def _convolve(call):
    """Return the convolution, the sum of its terms' magnitudes, and the updated pool."""
    x, pool = call["x"], call["conv_states"].clone()
    offsets = call["cu_seqlens"].long().clamp(0, len(x))
    starts, lengths = offsets[:-1], offsets.diff()
    slots, destinations = call["slots"].long(), call.get("dst_slots", call["slots"]).long()
    real = (slots >= 0) & (slots < len(pool))

    history = pool[slots.where(real, 0), :, :HISTORY].to(x.dtype)
    history = history.where(call["has_history"][:, None, None] > 0, 0)
    rows = torch.cat((x, history.mT.flatten(0, 1)))

    def inputs(sequence, t):  # X[t], which for t below 0 is the history.
        return rows[t + torch.where(t >= 0, starts[sequence], len(x) + HISTORY * (sequence + 1))]

    stores = real & (destinations >= 0) & (destinations < len(pool))
    stores &= (lengths > 0) | (destinations != slots)
    storing = stores.nonzero()
    last = lengths[storing] + torch.arange(-HISTORY, 0)
    pool[destinations[stores], :, :HISTORY] = inputs(storing, last).mT.to(pool.dtype)

    tokens = torch.arange(len(x))[:, None]
    token, sequence = (real & (starts <= tokens) & (tokens < offsets[1:])).nonzero(as_tuple=True)
    window = (token - starts[sequence])[:, None] + torch.arange(-HISTORY, 1)
    terms = inputs(sequence[:, None], window) * call["weight"].double().T
    bias = call.get("bias", torch.zeros(())).double()
    c, magnitude = torch.zeros(2, *x.shape, dtype=torch.float64)
    c[token], magnitude[token] = bias + terms.sum(1), bias.abs() + terms.abs().sum(1)
    return c, magnitude, pool


def check_kda(call):
    """Judge each of a call's two roundings by itself, and every slot of the pool."""
    c, magnitude, pool = _convolve(call)
    exact = F.silu(c) if call.get("activate", True) else c
    y = joined(call.clone().replace(normalize_qk=False).run())
    assert_rounded(y, exact, FLOAT32_ERROR * exact.abs() + 2**-21 * magnitude, "convolution")

    call.run_guarded()
    exact = y.double()
    if call.get("normalize_qk", True):
        qk = exact.unflatten(1, (-1, HEAD_SIZE))[:, : 2 * call["q"].shape[1]]
        qk /= (qk.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    assert_rounded(joined(call), exact, name="q, k and v")
    assert_same_bits(call["conv_states"], pool, "conv_states")
