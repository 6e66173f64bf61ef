"""Small selection cases, and stand-ins for their peers that keep those peers' restrictions."""

import math
from dataclasses import replace

import torch

from onepass.bench import CASES

SMALL_SELECT_CASES = [
    replace(CASES["top-k/r4096-n12288-k512"], rows=3, columns=500, k=20),
    *(
        replace(case, batch=min(case.batch, 2), length=512, queries=min(case.queries, 9), k=16)
        for case in CASES.values()
        if case.family == "select-keys"
    ),
    replace(CASES["select-prompts/ragged-padded"], lengths=(300, 70), tokens=(9, 3), k=16),
    CASES["select-append/b32"],
]


def _logits(q, keys, scales, weights):
    """DeepGEMM pads its rows, and leaves anything there."""
    assert q.dtype == keys.dtype == torch.float8_e4m3fn
    assert q.shape[-2] in (32, 64)
    assert weights.dtype == scales.dtype == torch.float32
    scores = (weights[:, None] @ (q.float() @ keys.float().mT).relu())[:, 0] * scales
    return torch.cat((scores, torch.full_like(scores, math.inf)), 1)[:, : scores.shape[1]]


def _fp8_mqa_logits(q, kv, weights, starts, ends, clean_logits=True):
    assert starts.dtype == ends.dtype == torch.int32
    scores = _logits(q, *kv, weights)
    columns = torch.arange(scores.shape[1])
    outside = (columns < starts[:, None]) | (columns >= ends[:, None])
    return scores.masked_fill_(outside, -math.inf if clean_logits else math.inf)


def _fp8_paged_mqa_logits(q, cache, weights, lengths, table, _schedule, longest):
    assert (cache.shape[1:], lengths.shape) == ((64, 1, 132), q.shape[:2])
    assert lengths.dtype == table.dtype == torch.int32
    assert (lengths == longest).all()
    codes, scales = (part.flatten(1) for part in cache.flatten(1)[table].split(64 * 128, -1))
    keys = codes.view(torch.float8_e4m3fn).unflatten(1, (-1, 128))
    return _logits(q[:, 0], keys, scales.view(torch.float32), weights)


def _top_k_ragged_transform(scores, offsets, lengths, k):
    assert scores.is_contiguous()
    assert offsets.dtype == lengths.dtype == torch.int32
    scores = scores.masked_fill(torch.arange(scores.shape[1]) >= lengths[:, None], -math.inf)
    return scores.topk(k).indices.int() + offsets[:, None]


DEEP_GEMM = {
    "fp8_mqa_logits": _fp8_mqa_logits,
    "fp8_paged_mqa_logits": _fp8_paged_mqa_logits,
    "get_paged_mqa_logits_metadata": lambda *_: None,
    "get_num_sms": lambda: 132,
}
FLASHINFER = {"top_k_ragged_transform": _top_k_ragged_transform}
