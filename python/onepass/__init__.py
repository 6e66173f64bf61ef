"""Fused kernels for LLM inference, on NVIDIA GPUs from Ampere on and on the CPU.

The public API is ``__all__``, here and in each module of ``onepass.compat``. The rest is internal.
"""

from onepass._native import UnsupportedError, __version__
from onepass.attention import (
    KeyList,
    gqa,
    mask_to_indices,
    masked_attention,
    sparse_append,
    sparse_attention,
    split_qkv,
)
from onepass.delta import (
    Checkpoints,
    DeltaLayer,
    Drafts,
    MaskedCheckpoints,
    delta_mixer,
    delta_step,
    kda_prepare,
)
from onepass.engines.onnxruntime import onnxruntime_library
from onepass.ffn import fp8_ffn, fp8_gate_up, swiglu, swiglu_quant
from onepass.fp8 import empty_quantized
from onepass.hyper import HyperMix, HyperRead, hyper_connection
from onepass.mixture import grouped_ffn, moe, route
from onepass.models import GraphDecoder, PatchReport, keep_mxfp4, patch, register_experts, unpatch
from onepass.norm import mtp_norm, mtp_project, rms_norm, rms_norm_quant
from onepass.projection import linear
from onepass.runtime import (
    GpuLimits,
    check_bad_values,
    dependent_launch,
    gpu_limits,
    set_dependent_launch,
    set_gpu_limits,
)
from onepass.select import select_append, select_keys, split_select_cache, top_k
from onepass.support import Support, supports

__all__ = [
    "Checkpoints",
    "DeltaLayer",
    "Drafts",
    "GpuLimits",
    "GraphDecoder",
    "HyperMix",
    "HyperRead",
    "KeyList",
    "MaskedCheckpoints",
    "PatchReport",
    "Support",
    "UnsupportedError",
    "__version__",
    "check_bad_values",
    "delta_mixer",
    "delta_step",
    "dependent_launch",
    "empty_quantized",
    "fp8_ffn",
    "fp8_gate_up",
    "gpu_limits",
    "gqa",
    "grouped_ffn",
    "hyper_connection",
    "kda_prepare",
    "keep_mxfp4",
    "linear",
    "mask_to_indices",
    "masked_attention",
    "moe",
    "mtp_norm",
    "mtp_project",
    "onnxruntime_library",
    "patch",
    "register_experts",
    "rms_norm",
    "rms_norm_quant",
    "route",
    "select_append",
    "select_keys",
    "set_dependent_launch",
    "set_gpu_limits",
    "sparse_append",
    "sparse_attention",
    "split_qkv",
    "split_select_cache",
    "supports",
    "swiglu",
    "swiglu_quant",
    "top_k",
    "unpatch",
]
