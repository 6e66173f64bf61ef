"""The indexer's cache and batches, and calls and references for select_append."""

import itertools
import math

import torch
import torch.nn.functional as F

import onepass
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_rounded, assert_same_bits, bits
from support.fp8 import quantize
from support.tensors import guarded, ints, poison_, poisoned

E4M3 = torch.float8_e4m3fn
KEY_SIZE = 128


def rotated(x):
    """Return the Hadamard transform of each row, added up in float32 in the operations' order."""
    y = x.float()
    for stride in (1 << bit for bit in range(7)):
        low, high = y.unflatten(-1, (-1, 2, stride)).unbind(-2)
        y = torch.stack((low + high, low - high), -2).flatten(-3)
    return (y * KEY_SIZE**-0.5).to(x.dtype)


def empty_cache(dtype, key_counts, *, page_size=None, capacity=None, pages=None):
    """Return a poisoned cache's arguments. Pages are shuffled, and spare entries share a spare."""
    batch = len(key_counts)
    capacity = max(key_counts, default=0) + 3 if capacity is None else capacity
    shape, table = (batch, capacity), None
    if page_size:
        columns = -(-capacity // page_size)
        needed = [-(-count // page_size) for count in key_counts]
        order = torch.randperm(pages or sum(needed) + 1, dtype=torch.int32)
        table = order[-1].repeat(batch, columns)
        for row, own in zip(table, order[: sum(needed)].split(needed), strict=True):
            row[: len(own)] = own
        shape = (len(order), page_size)
    return {
        "cache": poisoned(*shape, KEY_SIZE, dtype=dtype),
        "cache_scales": poisoned(*shape, dtype=torch.float32) if dtype == E4M3 else None,
        "page_table": table,
    }


def capacity_of(args):
    table = args.get("page_table")
    return args["cache"].shape[1] * (1 if table is None else table.shape[1])


def places(args, request, count):
    """Return the page and row of a request's first keys, and which of those pages exist."""
    keys, (pages, page_size, _) = torch.arange(count), args["cache"].shape
    if args.get("page_table") is None:
        return torch.full_like(keys, request), keys, keys >= 0
    page = args["page_table"][request, keys // page_size].long()
    exists = (page >= 0) & (page < pages)
    return page.where(exists, 0), keys % page_size, exists


def store_keys(args, request, keys, scales=None):
    page, row, exists = places(args, request, len(keys))
    bits(args["cache"])[page[exists], row[exists]] = bits(keys)[exists]
    if scales is not None:
        args["cache_scales"][page[exists], row[exists]] = scales[exists]


def load_keys(args, request, count):
    """Return a request's first keys in float64."""
    page, row, exists = places(args, request, count)
    keys = bits(args["cache"])[page, row].view(args["cache"].dtype).double()
    if args.get("cache_scales") is not None:
        keys *= args["cache_scales"][page, row, None]
    return keys.where(exists[:, None], 0)


def new_tokens(batch, tokens, margins=(0, 0)):
    """Return the leading shape and cu_seqlens for a count of tokens, or a packed list of counts."""
    if isinstance(tokens, int):
        return (batch, tokens), None
    starts = list(itertools.accumulate(tokens, initial=margins[0]))
    return (starts[-1] + margins[1],), ints(starts)


def requests_of(args, leading):
    """Yield each request that is not padding: its number, its rows, and their positions."""
    if args.get("cu_seqlens") is None:
        starts = [request * leading[1] for request in range(leading[0] + 1)]
    else:
        starts = args["cu_seqlens"].tolist()
    for request, length in enumerate(args["seq_lens"].tolist()):
        count = min(starts[request + 1] - starts[request], length)
        if count > 0:
            end = starts[request + 1]
            yield request, slice(end - count, end), torch.arange(length - count, length)


def poison_padding_(tensor, args, leading):
    """Poison the rows of a contiguous tensor that belong to no real token."""
    rows = tensor.flatten(0, len(leading) - 1)
    real = rows.clone()
    poison_(rows)
    for _, own, _ in requests_of(args, leading):
        rows[own] = real[own]
    return tensor


class Writer:
    """Every token of some requests, and the state that select_append keeps for them."""

    def __init__(
        self,
        dtype,
        lengths,
        *,
        pool_size=4,
        codes=False,
        stages=("gates", "position_bias", "norm_weight", "norm_bias"),
        weight_type=torch.float32,
        take_back=0,
        page_size=None,
        capacity=None,
        pages=None,
        **options,
    ):
        batch = len(lengths)
        self.keys, self.gates = (2 * torch.randn(2, batch, max(lengths, default=0), KEY_SIZE)).to(
            dtype
        )
        self.has_gates = "gates" in stages
        shapes = {"position_bias": (pool_size,), "norm_weight": (), "norm_bias": ()}
        self.args = {
            name: torch.randn(*shape, KEY_SIZE).to(weight_type) if name in stages else None
            for name, shape in shapes.items()
        }
        layout = {"page_size": page_size, "capacity": capacity, "pages": pages}
        key_counts = [length // pool_size for length in lengths]
        self.args |= empty_cache(E4M3 if codes else dtype, key_counts, **layout)
        if pool_size > 1:
            history = pool_size - 1 + take_back
            self.args["recent"] = poisoned(batch + 2, history, 2, KEY_SIZE, dtype=dtype)
            self.args["slots"] = torch.randperm(batch + 2, dtype=torch.int32)[:batch]
        self.args |= {"pool_size": pool_size, "norm_eps": 1e-3} | options

    def call(self, lengths, tokens, margins=(0, 0)):
        """Return the call that brings the requests to ``lengths`` with their last ``tokens``."""
        leading, cu_seqlens = new_tokens(len(lengths), tokens, margins)
        args = self.args | {"seq_lens": ints(lengths, torch.int64), "cu_seqlens": cu_seqlens}
        keys, gates = poison_(self.keys.new_empty(2, math.prod(leading), KEY_SIZE))
        for request, rows, positions in requests_of(args, leading):
            keys[rows], gates[rows] = self.keys[request, positions], self.gates[request, positions]
        args = {"keys": keys.view(*leading, KEY_SIZE)} | args
        args["gates"] = gates.view(*leading, KEY_SIZE) if self.has_gates else None
        written = ("cache", "cache_scales", "recent")
        updates = tuple(name for name in written if args.get(name) is not None)
        return Call(onepass.select_append, args, outputs=(), updates=updates)

    def append(self, lengths, tokens, margins=(0, 0)):
        self.call(lengths, tokens, margins).run_guarded()

    def check(self, lengths):
        """Require the cache to hold the pools of these lengths, and poison everywhere else."""
        expected = self.args | {
            name: guarded(poison_(self.args[name].clone()))
            for name in ("cache", "cache_scales")
            if self.args[name] is not None
        }
        for request, length in enumerate(lengths):
            keys, scales = self._pooled(request, length // self.args["pool_size"]), None
            if expected["cache_scales"] is not None:
                options = {n: self.args[n] for n in ("ue8m0", "amax_floor") if n in self.args}
                keys, scales = quantize(
                    rotated(keys) if self.args.get("hadamard") else keys, **options
                )
                scales = scales[:, 0]
            store_keys(expected, request, keys, scales)
        assert_same_bits(self.args["cache"], expected["cache"], "cache")
        if expected["cache_scales"] is not None:
            assert_same_bits(self.args["cache_scales"], expected["cache_scales"], "cache_scales")

    def _pooled(self, request, pools):
        """Return 16-bit keys from the operation's two stages, each checked against float64."""
        pool_size, position_bias = self.args["pool_size"], self.args["position_bias"]
        keys, gates = (part[request, : pools * pool_size] for part in (self.keys, self.gates))
        if self.args["norm_weight"] is not None:
            norm = {name: self.args[name] for name in ("norm_weight", "norm_bias", "norm_eps")}
            exact = (
                F.layer_norm(keys.double(), (KEY_SIZE,), eps=norm["norm_eps"]) * norm["norm_weight"]
            )
            exact += 0 if norm["norm_bias"] is None else norm["norm_bias"]
            keys = _alone(keys, **norm)
            assert_rounded(keys, exact, FLOAT32_ERROR * (1 + exact.abs()), "normed keys")

        by_pool = (pools, pool_size, KEY_SIZE)
        logits = gates.double().view(by_pool) * self.has_gates
        logits += 0 if position_bias is None else position_bias
        terms = keys.double().view(by_pool) * logits.softmax(1)
        pooled = _alone(
            keys, pool_size, gates if self.has_gates else None, position_bias=position_bias
        )
        assert_rounded(pooled, terms.sum(1), FLOAT32_ERROR * terms.abs().sum(1), "pooled keys")
        return pooled


def _alone(keys, pool_size=1, gates=None, **options):
    """Return the keys that one call stores for one whole request, in a plain 16-bit cache."""
    cache = keys.new_empty(1, len(keys) // pool_size, KEY_SIZE)
    if len(keys):
        recent = keys.new_empty(1, pool_size - 1, 2, KEY_SIZE) if pool_size > 1 else None
        options |= {"gates": None if gates is None else gates[None], "recent": recent}
        onepass.select_append(keys[None], cache, ints([len(keys)]), pool_size=pool_size, **options)
    return cache[0]
