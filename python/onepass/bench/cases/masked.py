"""Sparse additive masks: scanning one, and attending under one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases.sparse import flash_mla_prefill
from onepass.bench.peers import compiled

_COLUMNS = 49_152
_VISIBLE = 2048


def _sparse_mask(
    sampler: Sampler, rows: int, width: int, visible: int = _VISIBLE, first_column: int = 0
) -> Tensor:
    columns = first_column + sampler.subsets(rows, visible, width - first_column)
    biases = sampler.normal(rows, visible, dtype=torch.float16)
    return biases.new_full((rows, width), -math.inf).scatter_(1, columns, biases)


@dataclass(frozen=True)
class MaskScan(Case[Tensor]):
    """:func:`onepass.mask_to_indices`, with room for a group whose rows share no column."""

    queries: int
    group: int = 1
    columns: int = _COLUMNS

    family = "mask-scan"
    work = (
        "`mask_to_indices`: a float16 mask of 49,152 columns, with 2048 finite at random in each "
        "row, to sorted indices. `q` is the number of rows; `g8` makes one list for every 8."
    )
    absent_peers: ClassVar = {"llama.cpp's scan": "internal to its CUDA attention"}

    @property
    def _lists(self) -> int:
        return self.queries // self.group

    @property
    def _capacity(self) -> int:
        return self.group * _VISIBLE

    @property
    @override
    def bytes_moved(self) -> int:
        return 2 * self.queries * self.columns + 4 * self._lists * (self._capacity + 1)

    @override
    def inputs(self, sampler: Sampler) -> Tensor:
        return _sparse_mask(sampler, self.queries, self.columns)

    @override
    def ours(self, inputs: Tensor) -> Call:
        indices = inputs.new_empty((self._lists, self._capacity), dtype=torch.int32)
        out = (indices, indices.new_empty(self._lists))
        return lambda: onepass.mask_to_indices(inputs, self._capacity, group=self.group, out=out)

    @override
    def peers(self) -> Mapping[str, Implementation[Tensor]]:
        return {"torch.compile": lambda mask: compiled(_plain_scan, mask, self.group)}


def _plain_scan(mask: Tensor, group: int) -> tuple[Tensor, Tensor]:
    # `nonzero` would read its size back to the host, which a graph cannot do.
    ranks = mask.isfinite().unflatten(0, (-1, group)).any(1).cumsum(-1, dtype=torch.int32)
    places = torch.arange(group * _VISIBLE, dtype=torch.int32, device=mask.device)
    columns = torch.searchsorted(ranks, places.repeat(len(ranks), 1), right=True, out_int32=True)
    return torch.where(columns < mask.shape[-1], columns, -1), ranks[:, -1]


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor


@dataclass(frozen=True)
class MaskedDecode(Case[_Inputs]):
    """:func:`onepass.masked_attention` for one query, all of whose heads share one KV head."""

    heads: int
    key_size: int
    value_size: int
    clustered: bool = False
    columns: int = _COLUMNS

    family = "masked-decode"
    work = (
        "`masked_attention` for one query in float16: scan a mask of 49,152 columns and attend to "
        "the 2048 finite ones. `h` is the number of heads on one KV head. At `d512` V is separate; "
        "at `d576` it is the first 512 channels of K. The visible columns are random, or the last "
        "ones if `clustered`. The gathering peer is told how many there are."
    )
    absent_peers: ClassVar = {
        "llama.cpp's sparse attention": "is timed in [its guide](llama-cpp.md#speed)"
    }

    @property
    def _v_is_in_k(self) -> bool:
        return self.value_size < self.key_size

    @property
    @override
    def bytes_moved(self) -> int:
        row = self.key_size + (0 if self._v_is_in_k else self.value_size)
        return 2 * (self.columns + _VISIBLE * row + self.heads * (self.key_size + self.value_size))

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        q = sampler.normal(1, 1, self.heads, self.key_size, dtype=torch.float16)
        k = sampler.normal(1, self.columns, 1, self.key_size, dtype=q.dtype)
        v = k if self._v_is_in_k else sampler.normal(*k.shape, dtype=q.dtype)
        first_column = self.columns - _VISIBLE if self.clustered else 0
        mask = _sparse_mask(sampler, 1, self.columns, first_column=first_column)
        return _Inputs(q, k, v[..., : self.value_size], mask[None])

    @override
    def ours(self, inputs: _Inputs) -> Call:
        out = inputs.q.new_empty(1, 1, self.heads, self.value_size)
        return lambda: (onepass.masked_attention(*inputs, scale=self.key_size**-0.5, out=out),)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {
            "torch.compile, dense": lambda inputs: compiled(_plain_dense, *inputs),
            "torch.compile, gathering": lambda inputs: compiled(_plain_gathering, *inputs),
        }


def _plain_dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor]:
    # Two products, because SDPA has no kernel that splits the keys at these head sizes.
    scores = (q[0, 0] @ k[0, :, 0].T).float() * q.shape[-1] ** -0.5 + mask[0]
    return ((scores.softmax(-1).to(v.dtype) @ v[0, :, 0])[None, None],)


def _plain_gathering(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor]:
    columns = _plain_scan(mask[0], group=1)[0][0]
    return _plain_dense(q, k[:, columns], v[:, columns], mask[..., columns])


class _BatchInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor
    sinks: Tensor | None = None


@dataclass(frozen=True)
class _MaskedBatch(Case[_BatchInputs]):
    """:func:`onepass.masked_attention` for many queries, whose rows of the mask are independent."""

    heads: int
    kv_heads: int
    head_size: int
    queries: int
    visible: int = _VISIBLE

    family = "masked-batch"
    work = (
        "`masked_attention` for `q` queries of `h` heads, under a float16 mask of 49,152 columns "
        "whose rows are random and independent. `d256` is in float16, with 2048 finite columns a "
        "row and two KV heads with separate V. `d512` is DeepSeek V4's prefill: 640 zeros a row, "
        "one KV head with V equal to K, and sinks. FlashMLA does less: it is given index lists."
    )
    absent_peers: ClassVar = MaskedDecode.absent_peers

    def _bytes_moved(self, caches: int) -> int:
        seen = round(_COLUMNS * (1 - (1 - self.visible / _COLUMNS) ** self.queries))  # On average.
        rows = seen * caches * self.kv_heads + 2 * self.queries * self.heads
        return 2 * (self.queries * _COLUMNS + rows * self.head_size)

    @override
    def ours(self, inputs: _BatchInputs) -> Call:
        q, k, v, mask, sinks = inputs
        out, scale = torch.empty_like(q), self.head_size**-0.5
        return lambda: (onepass.masked_attention(q, k, v, mask, scale=scale, sinks=sinks, out=out),)


@dataclass(frozen=True)
class GroupedMaskedBatch(_MaskedBatch):
    """Separate keys and values in float16, under a mask of biases."""

    @property
    @override
    def bytes_moved(self) -> int:
        return self._bytes_moved(caches=2)

    @override
    def inputs(self, sampler: Sampler) -> _BatchInputs:
        q = sampler.normal(1, self.queries, self.heads, self.head_size, dtype=torch.float16)
        k, v = sampler.normal(2, 1, _COLUMNS, self.kv_heads, self.head_size, dtype=q.dtype)
        mask = _sparse_mask(sampler, self.queries, _COLUMNS, self.visible)
        return _BatchInputs(q, k, v, mask[None])

    @override
    def peers(self) -> Mapping[str, Implementation[_BatchInputs]]:
        return {"torch.compile, dense": lambda x: compiled(_plain_grouped, x.q, x.k, x.v, x.mask)}


def _plain_grouped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor]:
    groups = q[0].unflatten(1, (k.shape[2], -1))
    scores = torch.einsum("qhgd,khd->hgqk", groups, k[0]).float() * q.shape[-1] ** -0.5 + mask[0]
    out = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1).to(v.dtype), v[0])
    return (out.flatten(1, 2)[None],)


@dataclass(frozen=True)
class LatentMaskedBatch(_MaskedBatch):
    """One row as both key and value, with sinks, under a mask that only selects."""

    @property
    @override
    def bytes_moved(self) -> int:
        return self._bytes_moved(caches=1)

    @override
    def inputs(self, sampler: Sampler) -> _BatchInputs:
        q = sampler.normal(1, self.queries, self.heads, self.head_size)
        k = sampler.normal(1, _COLUMNS, self.kv_heads, self.head_size)
        mask = _sparse_mask(sampler, self.queries, _COLUMNS, self.visible)
        mask.masked_fill_(mask.isfinite(), 0)
        return _BatchInputs(q, k, k, mask[None], sampler.normal(self.heads, dtype=torch.float32))

    @override
    def peers(self) -> Mapping[str, Implementation[_BatchInputs]]:
        return {"FlashMLA, attention alone": _flash_mla}


def _flash_mla(inputs: _BatchInputs) -> Call:
    q, k, _, mask, sinks = inputs
    indices = mask[0].isfinite().nonzero()[:, 1].view(q.shape[1], -1).int()
    call = flash_mla_prefill(q[0], k[0], indices, sinks)
    return lambda: (call()[0][None],)


CASES = (
    MaskScan("q1", 1),
    MaskScan("q64-g8", 64, group=8),
    MaskScan("q512", 512),
    MaskedDecode("h8-d512", 8, 512, 512),
    MaskedDecode("h16-d576", 16, 576, 512),
    MaskedDecode("h16-d576-clustered", 16, 576, 512, clustered=True),
    GroupedMaskedBatch("h24-d256-q64", 24, 2, 256, queries=64),
    LatentMaskedBatch("h64-d512-q2048", 64, 1, 512, queries=2048, visible=640),
)

SERIES = (
    Series("queries", lambda n: MaskScan("", n), (1, 16, 17, 44, 45, 133, 512, 5120)),
    Series("g8-queries", lambda n: MaskScan("", n, group=8), (8, 128, 136, 640)),
    Series(
        "q1-columns",
        lambda n: MaskScan("", 1, columns=n),
        (4096, 16_384, 49_152, 49_153, 131_072, 491_520, 524_296),
    ),
    Series(
        "h16-columns",
        lambda n: MaskedDecode("", 16, 576, 512, columns=n),
        (2048, 8192, 49_152, 49_153, 491_520),
    ),
    Series("heads", lambda n: MaskedDecode("", n, 576, 512), (8, 9, 32, 33, 64, 160)),
    Series(
        "h24-d256-queries",
        lambda n: GroupedMaskedBatch("", 24, 2, 256, n),
        (1, 4, 5, 16, 17, 33, 34, 66, 67, 133, 640),
    ),
    Series(
        "h64-d512-queries",
        lambda n: LatentMaskedBatch("", 64, 1, 512, n, 640),
        (1, 7, 8, 16, 17, 33, 34, 66, 67, 132, 133, 2048, 20_480),
    ),
)
