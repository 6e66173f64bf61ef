"""Fused kernels for LLM inference, on Hopper GPUs and on the CPU."""

from onepass._native import __version__
from onepass.attention import (
    KeyList,
    gqa,
    mask_to_indices,
    masked_attention,
    sparse_append,
    sparse_attention,
    split_qkv,
)
from onepass.delta import Checkpoints, DeltaLayer, delta_mixer, delta_step, kda_prepare
from onepass.ffn import swiglu, swiglu_quant
from onepass.models import PatchReport, patch
from onepass.norm import mtp_norm, rms_norm, rms_norm_quant

__all__ = [
    "Checkpoints",
    "DeltaLayer",
    "KeyList",
    "PatchReport",
    "__version__",
    "delta_mixer",
    "delta_step",
    "gqa",
    "kda_prepare",
    "mask_to_indices",
    "masked_attention",
    "mtp_norm",
    "patch",
    "rms_norm",
    "rms_norm_quant",
    "sparse_append",
    "sparse_attention",
    "split_qkv",
    "swiglu",
    "swiglu_quant",
]
