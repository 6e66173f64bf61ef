"""The lightning indexer: scoring and selection, for a prompt's chunk and for decode."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.peers import compiled
from onepass.select import KEY_SIZE

PAGE_SIZE = 64
PACKED_KEY_BYTES = KEY_SIZE + 4
_E4M3 = torch.float8_e4m3fn
_DECODED_AT_ONCE = 256

_Selector = Callable[[Tensor], Tensor]


class _Inputs(NamedTuple):
    q: Tensor
    weights: Tensor
    cache: Tensor
    cache_scales: Tensor | None
    packed: Tensor | None  # The two above, if they are paged.
    page_table: Tensor | None
    row_table: Tensor | None


def shuffled_table(sampler: Sampler, batch: int, columns: int) -> Tensor:
    """Return a page table in which each page has one owner."""
    return sampler.uniform(batch * columns).argsort().int().view(batch, columns)


@dataclass(frozen=True)
class SelectKeys(Case[_Inputs]):
    """:func:`onepass.select_keys` on requests of one length, each with ``k`` pools or more."""

    batch: int
    length: int
    queries: int
    heads: int = 32
    pool_size: int = 4
    k: int = 512
    fp8: bool = True
    lists_rows: bool = False

    family = "select-keys"
    work = (
        "`select_keys`: causal FP8 scores of 32 heads over pools of 4 tokens, and the best 512. "
        "`q4096-n12288` is the last 4096 of 49,152 tokens. `tokens` lists each pool's tokens and "
        "the tail as rows of a paged cache, where the peers stop at the pools; `bf16` has 16-bit "
        "queries and keys. The others decode `b` requests of `l` tokens, on shuffled pages of 64 "
        "keys in DeepGEMM's layout, whose schedule is not timed. `h64` is DeepSeek V3.2's shape: "
        "64 heads, no pools and the best 2048. A peer agrees if its keys have the same scores."
    )
    absent_peers: ClassVar = {"SGLang's and vLLM's top-k kernels": "ship only inside those engines"}
    tolerance = 1e-3  # Another order of summation swaps keys that nearly tie.

    @property
    @override
    def fp8_products(self) -> bool:  # type: ignore[override]
        return self.fp8

    @property
    def _pools(self) -> int:
        return self.length // self.pool_size

    @property
    def _width(self) -> int:
        return (self.k + 1) * self.pool_size - 1 if self.lists_rows else self.k

    @property
    def _visible(self) -> list[int]:
        """How many pools each query of a request sees."""
        return [(self.length - back) // self.pool_size for back in reversed(range(self.queries))]

    @property
    @override
    def bytes_moved(self) -> int:
        head, key = (KEY_SIZE, PACKED_KEY_BYTES) if self.fp8 else (2 * KEY_SIZE, 2 * KEY_SIZE)
        query = self.heads * (head + 4) + 4 * self._width
        return self.batch * (self.queries * query + self._pools * key)

    @property
    @override
    def flops(self) -> int:
        return 2 * self.batch * sum(self._visible) * self.heads * KEY_SIZE

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        dtype = _E4M3 if self.fp8 else torch.bfloat16
        q = sampler.normal(self.batch, self.queries, self.heads, KEY_SIZE).to(dtype)
        weights = sampler.normal(*q.shape[:-1], dtype=torch.float32)
        cache = sampler.normal(self.batch, self._pools, KEY_SIZE).to(dtype)
        scales = 0.5 + sampler.uniform(self.batch, self._pools) if self.fp8 else None
        rows = None
        if self.lists_rows:
            rows = shuffled_table(sampler, self.batch, self.length // PAGE_SIZE)
        if self.queries > 1 or scales is None:
            return _Inputs(q, weights, cache, scales, None, None, rows)

        table = shuffled_table(sampler, self.batch, self._pools // PAGE_SIZE)
        by_page = [part.view(table.numel(), -1).view(torch.uint8) for part in (cache, scales)]
        packed = torch.cat(by_page, 1).view(-1, PAGE_SIZE, 1, PACKED_KEY_BYTES)
        return _Inputs(q, weights, *onepass.split_select_cache(packed), packed, table, rows)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        lengths = inputs.q.new_full((self.batch,), self.length, dtype=torch.int32)
        select = functools.partial(
            onepass.select_keys,
            *(inputs.q, inputs.weights, inputs.cache, lengths, self.k),
            cache_scales=inputs.cache_scales,
            page_table=inputs.page_table,
            pool_size=self.pool_size,
            listing="tokens_and_tail" if self.lists_rows else "pools",
            row_table=inputs.row_table,
            row_page_size=PAGE_SIZE if self.lists_rows else None,
            out=lengths.new_empty(self.batch, self.queries, self._width),
        )
        return lambda: (select(),)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        if not self.fp8:
            return {"torch.compile": self._compiled}
        return {
            "DeepGEMM + torch.topk": self._with_torch,
            "DeepGEMM + FlashInfer": self._with_flashinfer,
            "DeepGEMM + top_k": self._with_ours,
        }

    @override
    def compared(self, inputs: _Inputs, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the sorted scores of each query's selected keys."""
        pools = results[0].view(self.batch, self.queries, -1).long()
        if inputs.row_table is not None and pools.shape[-1] > self.k:
            rows = pools[..., : self.k * self.pool_size : self.pool_size]
            pages = inputs.row_table.flatten().argsort()[rows // PAGE_SIZE]
            pools = (pages * PAGE_SIZE + rows % PAGE_SIZE) % self.length // self.pool_size
        runs = zip(*(part.split(_DECODED_AT_ONCE, 1) for part in (*inputs[:2], pools)), strict=True)
        return (torch.cat([_scores_of(inputs, *run) for run in runs], 1).sort().values,)

    def _ends(self, inputs: _Inputs) -> Tensor:
        return torch.tensor(self._visible * self.batch, dtype=torch.int32, device=inputs.q.device)

    def _compiled(self, inputs: _Inputs) -> Call:
        return compiled(_plain_select, *inputs[:3], self._ends(inputs), self.k)

    def _with_torch(self, inputs: _Inputs) -> Call:
        return self._deep_gemm(
            inputs, lambda scores: scores.topk(self.k, sorted=False).indices, has_ends=False
        )

    def _with_ours(self, inputs: _Inputs) -> Call:
        ends = self._ends(inputs)
        out = ends.new_empty(len(ends), self.k)
        return self._deep_gemm(
            inputs, lambda scores: onepass.top_k(scores, self.k, ends=ends, out=out)
        )

    def _with_flashinfer(self, inputs: _Inputs) -> Call:
        from flashinfer import top_k_ragged_transform  # type: ignore[import-not-found]

        ends = self._ends(inputs)
        offsets = torch.zeros_like(ends)

        def select(scores: Tensor) -> Tensor:
            # It takes only contiguous rows, so it gets DeepGEMM's padding too.
            padded = scores.as_strided((len(scores), scores.stride(0)), scores.stride())
            return top_k_ragged_transform(padded, offsets, ends, self.k)  # type: ignore[no-any-return]

        return self._deep_gemm(inputs, select)

    def _deep_gemm(self, inputs: _Inputs, select: _Selector, *, has_ends: bool = True) -> Call:
        """Only a selector that takes no ends needs the scores after them set to -inf."""
        import deep_gemm  # type: ignore[import-not-found]

        q, weights, ends = inputs.q, inputs.weights.flatten(0, 1), self._ends(inputs)
        if inputs.packed is None:
            assert inputs.cache_scales is not None
            keys, starts = (inputs.cache[0], inputs.cache_scales[0]), torch.zeros_like(ends)
            arguments: tuple[object, ...] = (q[0], keys, weights, starts, ends, not has_ends)
            score = deep_gemm.fp8_mqa_logits
        else:
            ends = ends[:, None]
            plan = deep_gemm.get_paged_mqa_logits_metadata(ends, PAGE_SIZE, deep_gemm.get_num_sms())
            arguments = (q, inputs.packed, weights, ends, inputs.page_table, plan, self._pools)
            score = deep_gemm.fp8_paged_mqa_logits
        return lambda: (select(score(*arguments)),)


def _scores_of(inputs: _Inputs, q: Tensor, weights: Tensor, pools: Tensor) -> Tensor:
    requests = torch.arange(len(pools), device=pools.device)[:, None, None]
    place = (requests, pools)
    if inputs.page_table is not None:
        place = (inputs.page_table[requests, pools // PAGE_SIZE], pools % PAGE_SIZE)
    keys = inputs.cache.view(torch.uint8)[place].view(inputs.cache.dtype).float()
    scores = ((keys @ q.float().mT).relu() @ weights[..., None])[..., 0]
    return scores if inputs.cache_scales is None else scores * inputs.cache_scales[place]


def _plain_select(q: Tensor, weights: Tensor, cache: Tensor, ends: Tensor, k: int) -> tuple[Tensor]:
    scores = ((q[0] @ cache[0].T).relu().float() * weights[0, ..., None]).sum(1)
    is_future = torch.arange(scores.shape[1], device=q.device) >= ends[:, None]
    return (scores.masked_fill(is_future, -torch.inf).topk(k, sorted=False).indices,)


CASES = (
    SelectKeys("q4096-n12288", 1, 49_152, 4096),
    SelectKeys("q4096-n12288-tokens", 1, 49_152, 4096, lists_rows=True),
    SelectKeys("q4096-n12288-bf16", 1, 49_152, 4096, fp8=False),
    SelectKeys("b1-l128k", 1, 2**17, 1),
    SelectKeys("b32-l128k", 32, 2**17, 1),
    SelectKeys("b1-l1m", 1, 2**20, 1),
    SelectKeys("b1-l1m-h64", 1, 2**20, 1, heads=64, pool_size=1, k=2048),
)

SERIES = (
    Series(
        "l49152-queries",
        lambda n: SelectKeys("", 1, 49_152, n),
        (1, 2, 12, 13, 133, 264, 265, 659, 660, 1057, 4096, 40_960),
    ),
    Series(
        "b1-length",
        lambda n: SelectKeys("", 1, n, 1),
        (2048, 2304, 2**15, 2**17, 2**20, 10 * 2**20),
    ),
    Series("q1024-length", lambda n: SelectKeys("", 1, n, 1024), (4096, 49_152, 491_520)),
    Series("l128k-batch", lambda n: SelectKeys("", n, 2**17, 1), (1, 8, 33, 34, 66, 67, 133, 320)),
    Series(
        "q1024-heads", lambda n: SelectKeys("", 1, 49_152, 1024, heads=n), (8, 32, 33, 64, 65, 128)
    ),
)
