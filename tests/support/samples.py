"""A typical call of every operation, for the tests that treat all operations alike.

Building a sample twice gives the same shapes, but other values, lengths, slots and masks.
"""

import torch

from support.attention import gqa_call, indices_call, masked_call, random_mask
from support.delta import kda_call
from support.delta_layer import mixer_call, step_call
from support.ffn import swiglu_call
from support.fp8 import quantized
from support.norm import mtp_call, norm_call

BF16 = torch.bfloat16


def _rms_norm():
    return norm_call(BF16, (3, 5, 256), with_residual=True, with_gate=True)


def _mtp_norm(**options):
    return mtp_call(BF16, (5, 256), positions=torch.randint(2, (5,)), **options)


def _swiglu(**options):
    return swiglu_call(BF16, (3, 5, 256), limit=7.0, **options)


def _kda_prepare():
    lengths = torch.randint(20, (4,)).tolist()
    slots, destinations = torch.randperm(9)[:8].int().chunk(2)
    options = {"slots": slots, "dst_slots": destinations, "bias": torch.randn(6 * 128)}
    return kda_call(BF16, lengths, heads=(2, 2), spare_rows=80 - sum(lengths), **options)


def _delta_mixer():
    lengths = torch.randint(40, 100, (3,)).tolist()
    slots, conv_slots = (torch.randperm(10)[:9].int().view(3, 3) for _ in range(2))
    options = {
        "slots": slots[:, 0].clone(),
        "conv_slots": conv_slots[:, 0].clone(),
        "has_history": torch.rand(3) < 0.7,
        "checkpoint_tokens": 64 * torch.randint(2, (3, 2)),
        "checkpoint_slots": slots[:, 1:].clone(),
        "checkpoint_conv_slots": conv_slots[:, 1:].clone(),
    }
    return mixer_call(
        BF16, lengths, heads=(2, 4), pool=10, spare_rows=300 - sum(lengths), **options
    )


def _delta_step():
    lengths = torch.randint(1, 4, (3,)).tolist()
    options = {"width": 3, "spare_rows": 10 - sum(lengths), "conv_slots": torch.randperm(3)}
    return step_call(BF16, lengths, heads=(2, 4), **options)


def _gqa(batch, capacity):
    lengths = torch.randint(2, capacity + 1, (batch,)).tolist()
    options = {"positions": torch.randint(capacity, (batch, 2)), "sinks": torch.randn(6)}
    return gqa_call(BF16, lengths, tokens=2, heads=(6, 3), capacity=capacity, **options)


def _masked_attention(*shape):
    return masked_call(BF16, random_mask(*shape, density=0.1), heads=(6, 3), sinks=torch.randn(6))


SAMPLES = {
    "rms_norm": _rms_norm,
    "rms_norm-fp8": lambda: quantized(_rms_norm(), "column_major"),
    "mtp_norm": _mtp_norm,
    "mtp_norm-write_back": lambda: _mtp_norm(write_back=True),
    "swiglu": lambda: _swiglu(separate=True),
    "swiglu-fp8": lambda: quantized(_swiglu(), "tma_aligned"),
    "swiglu-experts": lambda: quantized(_swiglu(counts=torch.randint(6, (3,))), "packed"),
    "kda_prepare": _kda_prepare,
    "delta_mixer": _delta_mixer,
    "delta_step": _delta_step,
    "gqa": lambda: _gqa(3, 200),
    "gqa-long": lambda: _gqa(1, 8192),
    "masked_attention": lambda: _masked_attention(3, 3, 200),
    "masked_attention-long": lambda: _masked_attention(1, 1, 49152),
    "mask_to_indices": lambda: indices_call(random_mask(5, 200, density=0.1), 50, group=2),
    "mask_to_indices-long": lambda: indices_call(random_mask(1, 49152, density=0.04), 2048),
}
"""Builders by name. Up to any hyphen, a name is that of the C operation."""

SMALL = [name for name in SAMPLES if not name.endswith("-long")]
FULLY_WRITTEN = [name for name in SMALL if name != "swiglu-experts"]


def sample(name, device):
    """Build a sample on ``device``, which need not be the default."""
    with torch.device(device):
        return SAMPLES[name]()
