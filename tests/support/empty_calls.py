"""Calls of every operation that have nothing to compute."""

import torch

from support.attention import indices_call, masked_call, random_mask
from support.delta import kda_call
from support.delta_layer import mixer_call, step_call
from support.ffn import swiglu_call
from support.fp8 import quantized
from support.fp8_ffn import ffn_call, gate_up_call
from support.gqa import gqa_call, packed
from support.hyper import hyper_call
from support.norm import mtp_call, norm_call, project_call
from support.samples import BF16
from support.select_cache import Writer
from support.select_keys import select_call
from support.sparse import random_lists, sparse_call
from support.sparse_cache import append_call
from support.tensors import ints
from support.top_k import top_k_call

EMPTY = {
    "rms_norm": lambda: norm_call(BF16, (0, 128), with_residual=True),
    "rms_norm-fp8": lambda: quantized(norm_call(BF16, (3, 0, 128)), "tma_aligned"),
    "mtp_norm": lambda: mtp_call(BF16, (0, 128), write_back=True),
    "mtp_project": lambda: project_call(BF16, (0, 128, 8), write_back=True),
    "fp8_gate_up": lambda: gate_up_call(BF16, (0, 128, 128), scale_layout="tma_aligned"),
    "fp8_gate_up-16-bit": lambda: gate_up_call(BF16, (2, 0, 128, 128), coded=False),
    "fp8_ffn": lambda: ffn_call(BF16, (0, 128, 128)),
    "fp8_ffn-16-bit": lambda: ffn_call(BF16, (0, 128, 128), coded=False),
    "swiglu": lambda: swiglu_call(BF16, (0, 128)),
    "swiglu-experts": lambda: quantized(swiglu_call(BF16, (2, 0, 128), counts=torch.arange(2))),
    "kda_prepare-sequences": lambda: kda_call(BF16, []),
    "kda_prepare-tokens": lambda: kda_call(BF16, [0, 0]),
    "delta_mixer-sequences": lambda: mixer_call(BF16, []),
    "delta_mixer-tokens": lambda: mixer_call(BF16, [0, 0]),
    "delta_step-requests": lambda: step_call(BF16, [], width=1, cu_seqlens=None),
    "delta_step-tokens": lambda: step_call(BF16, [0, 0], width=2),
    "gqa-requests": lambda: gqa_call(BF16, [], capacity=8),
    "gqa-tokens": lambda: gqa_call(BF16, [5, 8], tokens=0),
    "gqa-packed-tokens": lambda: gqa_call(BF16, [5, 8], page_size=4, **packed([0, 0])),
    "gqa-heads": lambda: gqa_call(BF16, [5, 8], heads=(0, 1), reads_only=True),
    "masked_attention-requests": lambda: masked_call(BF16, random_mask(0, 2, 8, density=1)),
    "masked_attention-queries": lambda: masked_call(BF16, random_mask(2, 0, 8, density=1)),
    "mask_to_indices": lambda: indices_call(random_mask(0, 8, density=1), 4),
    "sparse_attention-queries": lambda: sparse_call(BF16, random_lists(0, 8)),
    "sparse_attention-heads": lambda: sparse_call(BF16, random_lists(2, 8), heads=(0, 1)),
    "sparse_append-tokens": lambda: append_call(BF16, ints([]), "fp8_584"),
    "sparse_append-pages": lambda: append_call(BF16, ints([-1, -1]), pages=(0, 16)),
    "top_k-rows": lambda: top_k_call(torch.empty(0, 8), 4),
    "top_k-k": lambda: top_k_call(torch.ones(2, 8), 0),
    "select_keys-requests": lambda: select_call("fp8", []),
    "select_keys-tokens": lambda: select_call("bf16", [5, 8], 0),
    "select_keys-packed-tokens": lambda: select_call("fp8", [5, 8], [0, 0], page_size=4),
    "select_append-requests": lambda: Writer(BF16, []).call([], 1),
    "select_append-tokens": lambda: Writer(BF16, [5, 8], codes=True).call([5, 8], [0, 0]),
    "hyper_connection": lambda: hyper_call(BF16, (0, 64)),
}
