"""Cases of top_k, select_keys and select_append."""

import math

import torch

from properties.agreement import (
    TIPPED_SHARE,
    assert_codes_alike,
    assert_rounded_alike,
    compare_bits,
)
from properties.backends import on_cpu
from properties.draw import MULTIPROCESSORS, Case, given
from support.compare import FLOAT32_ERROR, assert_same_bits
from support.select_cache import Writer
from support.select_keys import (
    TYPES,
    assert_best_but_for_near_ties,
    check_select,
    check_select_by_score,
    select_call,
)
from support.tensors import guarded
from support.top_k import check_top_k, top_k_call

_SCORE_TYPES = (torch.float32, torch.float32, torch.float16, torch.bfloat16)
_BATCH_INDICES = ("seq_lens", "cu_seqlens", "page_table")

# A row's cluster doubles at the first of these, and a block's share of it is full at the last.
_CLUSTER_EDGES = (2**14, 2**15, 2**16, 2**17)


def _draw_scores(draw, shape):
    """Scores that tie, or differ only in their last bits, take every digit of the radix select."""
    scores = torch.randn(shape)
    kind = draw.pick("normal", "normal", "ties", "close", "wide", "sorted")
    if kind == "ties":
        scores = (scores * draw.pick(0, 1, 8)).round()
    elif kind == "close":
        scores = draw.pick(1, -3) + scores * draw.pick(1e-6, 1e-3)
    elif kind == "wide":
        scores *= (20 * torch.randn(shape)).exp()
    elif kind == "sorted":
        scores = torch.linspace(-1, 1, shape[1]) * scores[:, :1]
    if draw.chance(0.3):
        special = draw.pick(math.nan, math.inf, -math.inf, -0.0)
        scores[torch.rand(shape) < draw.pick(0.01, 0.9)] = special
    return scores.to(draw.choice(_SCORE_TYPES))


def top_k(draw):
    def shape():
        rows = draw.pick(draw.size(9), draw.size(400, MULTIPROCESSORS, 2 * MULTIPROCESSORS))
        columns = draw.size(2_500_000, *_CLUSTER_EDGES, least=0)
        return 0.08 * rows * (columns + 100), (rows, columns)

    rows, columns = draw.affordable(shape)
    ranges = {
        "starts": draw.sometimes(torch.randint(columns // 2 + 1, (rows,))),
        "ends": draw.sometimes(torch.randint(columns // 3, columns + 1, (rows,))),
    }
    scores, k = _draw_scores(draw, (rows, columns)), draw.size(columns + 2)
    call = draw.spaced(top_k_call(scores, k, **ranges), ("scores", "indices"))
    return Case(draw.index_types(call, *ranges), check_top_k, compare_bits)


def _draw_tokens(draw, batch, most):
    """Return one count of new tokens for all requests, or a packed list of counts."""
    return draw.pick(most, [draw.pick(0, 1, most, draw.randint(1, most)) for _ in range(batch)])


def _total(tokens, batch):
    return batch * tokens if isinstance(tokens, int) else sum(tokens)


def _draw_row_mapping(draw, batch, longest):
    options = given(row_offsets=draw.sometimes(torch.randint(50, (batch,))))
    if draw.chance(0.3):
        size = draw.pick(1, 7, 64)
        table = torch.randint(10**6, (batch, (longest + 50) // size + draw.pick(1, 9)))
        options |= {"row_table": draw.spoil_(table, 0, 2**31 // size - 1), "row_page_size": size}
    return options


def _compare_by_score(call, run):
    """Where the lists differ, float64 must find that the pools in question nearly tie."""
    actual, expected = run(call), on_cpu(call)
    assert_same_bits(actual["counts"], expected["counts"], "counts")
    assert_same_bits(actual["indices"] == -1, expected["indices"] == -1, "padding")
    if not torch.equal(actual["indices"], expected["indices"]):
        assert_best_but_for_near_ties(actual)


def select_keys(draw):
    pool_size, page_size = draw.pick(1, 1, 4, draw.size(128)), draw.pick(None, draw.size(256))

    def shape():
        # Heads are padded to 32, 64 or 128, and a block takes 384 at a time.
        heads, batch = draw.pick(draw.size(128), 32, 64), draw.pick(draw.size(4), draw.size(150))
        tokens = _draw_tokens(draw, batch, draw.size(200, 3, 6, 12))
        longest = draw.size(40000, *_CLUSTER_EDGES[:2], least=8)
        others = draw.pick(longest, min(longest, 100))
        keys = [longest] + [draw.size(others, least=0) for _ in range(batch - 1)]
        draw.shuffle(keys)
        counts = [tokens] * batch if isinstance(tokens, int) else tokens
        visits = sum(each * count for each, count in zip(keys, counts, strict=True))
        cost = visits * (0.7 + 0.03 * heads) + _total(tokens, batch) * heads * 6 + 400 * batch
        cost += 3 * sum(keys) + (0 if page_size else 0.8 * batch * longest)
        return cost, (heads, tokens, keys)

    heads, tokens, keys = draw.affordable(shape)
    lengths = [count * pool_size + draw.randrange(pool_size) for count in keys]
    types, is_exact = draw.choice(list(TYPES)), draw.chance(0.75)
    options = {
        "k": draw.size(min(max(keys) + 4, 20000 // pool_size, 2100)),
        "heads": heads,
        "weight_type": draw.choice(_SCORE_TYPES),
        "margins": (draw.pick(0, 2), draw.pick(1, 9)),
        "pool_size": pool_size,
        "page_size": page_size,
        "capacity": max(keys) + draw.pick(0, 1, 70),
    }
    if page_size and page_size >= 128 and _total(tokens, len(keys)) < 100 and draw.chance(0.3):
        options["capacity"] = 2**22 - 256  # The workspace then takes the queries in chunks.
    if is_exact:
        options["listing"] = draw.pick("pools", "tokens", "tokens_and_tail")
        options |= _draw_row_mapping(draw, len(keys), max(lengths))
    if types.endswith("-fp8"):
        options |= given(amax_floor=draw.sometimes(3.0), ue8m0=is_exact or draw.chance())
    call = select_call(types, lengths, tokens, exact=is_exact, **options)
    draw.spoil_(call["seq_lens"], 0)
    call = draw.spaced(call, ("q", "cache"), alignment=16)
    call = draw.spaced(call, ("weights", "indices", "cache_scales"))
    call = draw.index_types(call, *_BATCH_INDICES, "row_offsets", "row_table")
    if not is_exact:
        return Case(call, check_select_by_score, _compare_by_score)
    return Case(call if draw.chance(0.7) else call.replace(counts=None), check_select, compare_bits)


def _compare_append(call, run):
    actual, expected = run(call), on_cpu(call)
    dtype, has_norm = call["keys"].dtype, call["norm_weight"] is not None
    if call.get("recent") is not None:
        assert_same_bits(actual["recent"], expected["recent"], "recent")
    # A token's tipped rounding shows in full where the others of its pool cancel it.
    noise = 4 * torch.finfo(dtype).eps if has_norm else FLOAT32_ERROR
    # A plain mean of 16-bit values often lies just between two others.
    is_mean = call["pool_size"] > 1 and call["gates"] is None and call["position_bias"] is None
    bounds = {"noise": noise, "share": 1 if is_mean else TIPPED_SHARE}
    if call["cache_scales"] is None:
        assert_rounded_alike(actual["cache"], expected["cache"], "cache", **bounds)
    else:
        pairs = ((each["cache"], each["cache_scales"][..., None]) for each in (actual, expected))
        assert_codes_alike(*pairs, dtype, ue8m0=call["ue8m0"], **bounds)


def select_append(draw):
    """The call under test continues from one that the CPU has run."""
    dtype, pool_size = draw.dtype(), draw.pick(1, 4, 4, draw.size(128))

    def shape():
        batch = draw.size(100)
        tokens = _draw_tokens(draw, batch, draw.size(2000, pool_size))
        counts = [tokens] * batch if isinstance(tokens, int) else tokens
        pasts = [draw.pick(0, draw.size(3 * pool_size + 20)) for _ in counts]
        lengths = [past + count for past, count in zip(pasts, counts, strict=True)]
        if isinstance(tokens, int) and draw.chance(0.3):  # Left padding.
            pasts[0], lengths[0] = 0, draw.randint(0, tokens)
        return batch * (15 * max(lengths) + 400), (tokens, pasts, lengths)

    tokens, pasts, lengths = draw.affordable(shape)
    stages = [name for name in ("gates", "position_bias") if draw.chance()]
    stages += draw.pick([], ["norm_weight"], ["norm_weight", "norm_bias"])
    options = {"codes": draw.chance(), "page_size": draw.pick(None, draw.size(64))}
    if options["codes"]:
        options |= given(ue8m0=draw.chance(), amax_floor=draw.sometimes(3.0))
    writer = Writer(
        dtype,
        lengths,
        pool_size=pool_size,
        stages=stages,
        weight_type=draw.real(dtype),
        take_back=draw.pick(0, 3),
        **options,
    )
    if pool_size > 1 and draw.chance(0.3):
        writer.args |= {"slots": None, "recent": guarded(writer.args["recent"][: len(lengths)])}
    writer.call(pasts, pasts).run()
    call = writer.call(lengths, tokens, (draw.pick(0, 2), draw.pick(0, 9)))
    call = draw.spaced(call, ("keys", "gates", "cache", "recent"), alignment=16)
    call = draw.index_types(draw.spaced(call, ["cache_scales"]), *_BATCH_INDICES, "slots")

    def check(call):
        call.run_guarded()
        writer.args |= {name: call[name] for name in call.updates}
        writer.check(lengths)

    return Case(call, check, _compare_append)
