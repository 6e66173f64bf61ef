"""What the shared tests know of select_keys."""

from functools import partial

import torch

import onepass
from specs.top_k import CLUSTER_EDGES, SCORE_TYPES
from support import select_cache
from support.agreement import compare_bits
from support.backends import on_cpu
from support.compare import assert_same_bits
from support.draw import Case, given
from support.refusals import altered
from support.select_keys import (
    TYPES,
    assert_best_but_for_near_ties,
    check_select,
    check_select_by_score,
    select_call,
)
from support.spec import Domain, Incomplete, Padding, Spec, slots_of
from support.tensors import INT32_MAX, ints

BATCH_INDICES = ("seq_lens", "cu_seqlens", "page_table")


# Samples and variants


def _select_keys(tokens):
    lengths = torch.randint(20, 91, (3,)).tolist()
    return select_call("bf16", lengths, tokens, capacity=90, exact=False)


def _select_keys_packed():
    """Prompts and decodes over shuffled pages, with padding after them, listed as rows."""
    lengths, counts = torch.randint(50, 256, (3,)).tolist(), torch.randint(8, (3,)).tolist()
    options = {"page_size": 16, "capacity": 64, "pages": 13, "margins": (0, 24 - sum(counts))}
    options |= {"row_offsets": torch.randint(9, (3,)), "row_table": torch.randperm(27).view(3, 9)}
    options |= {"pool_size": 4, "listing": "tokens_and_tail", "row_page_size": 32}
    return select_call("bf16-fp8", lengths, counts, **options)


def _select_keys_skewed():
    longest = 40_000
    lengths = torch.tensor([longest, 700, 30, 2])[torch.randperm(4)].tolist()
    options = {"page_size": 64, "capacity": longest, "heads": 32, "k": 512}
    return select_call("fp8", lengths, 2, exact=False, **options)


def _select_keys_parts():
    """Every GPU but Hopper divides the rows of so wide a table into parts."""
    lengths = torch.tensor([70_000, 300])[torch.randperm(2)].tolist()
    return select_call("fp8", lengths, k=64, page_size=1024, capacity=2**19, exact=False)


def _select_keys_wide(k):
    """With room for 2²² keys, the scores of about 30 queries could fill the GPU's workspace."""
    lengths = torch.randint(k + 100, k + 500, (2,)).tolist()
    options = {"page_size": 1024, "capacity": 2**22, "heads": 2, "k": k}
    return select_call("bf16", lengths, 40, exact=False, **options)


# Reference


def _check_select_keys(call):
    """Only a list of pools can be judged by its scores, so other samples have exact inputs."""
    (check_select_by_score if call["listing"] == "pools" else check_select)(call)


# Bad input


def select_domain(call, argument):
    longest = (select_cache.capacity_of(call) + 1) * call.get("pool_size", 1) - 1
    if argument == "slots":
        return slots_of(len(call["recent"]))
    if argument == "row_offsets":  # From either end on, every index is outside the table.
        rows = call["row_table"].shape[1] * call["row_page_size"]
        return Domain(-longest, rows)
    if argument == "row_table":
        return Domain(-1, INT32_MAX // call["row_page_size"])
    return {
        "seq_lens": Domain(0, longest),
        "cu_seqlens": Domain(0, len(call.get("q", call.get("keys")))),
        "page_table": slots_of(len(call["cache"])),
    }[argument]


def small_select(types="bf16", **options):
    return select_call(types, [8, 8], capacity=8, **options)


# Random calls


def draw_tokens(draw, batch, most):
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


def _draw_case(draw):
    pool_size, page_size = draw.pick(1, 1, 4, draw.size(128)), draw.pick(None, draw.size(256))

    def shape():
        # Heads are padded to 32, 64 or 128, and a block takes 384 or 512 at a time.
        heads, batch = draw.pick(draw.size(128), 32, 64), draw.pick(draw.size(4), draw.size(150))
        tokens = draw_tokens(draw, batch, draw.size(200, 3, 6, 12))
        longest = draw.size(40000, *CLUSTER_EDGES[:2], least=8)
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
        "weight_type": draw.choice(SCORE_TYPES),
        "margins": (draw.pick(0, 2), draw.pick(1, 9)),
        "pool_size": pool_size,
        "page_size": page_size,
        "capacity": max(keys) + draw.pick(0, 1, 70),
    }
    if page_size and page_size >= 128 and _total(tokens, len(keys)) < 100 and draw.chance(0.3):
        options["capacity"] = 2**22 - 256  # Scores of that pitch would exceed the workspace.
    if is_exact:
        options["listing"] = draw.pick("pools", "tokens", "tokens_and_tail")
        options |= _draw_row_mapping(draw, len(keys), max(lengths))
    if types.endswith("-fp8"):
        options |= given(amax_floor=draw.sometimes(3.0), ue8m0=is_exact or draw.chance())
    call = select_call(types, lengths, tokens, exact=is_exact, **options)
    draw.spoil_(call["seq_lens"], 0)
    call = draw.spaced(call, ("q", "cache"), alignment=16)
    call = draw.spaced(call, ("weights", "indices", "cache_scales"))
    call = draw.index_types(call, *BATCH_INDICES, "row_offsets", "row_table")
    if not is_exact:
        return Case(call, check_select_by_score, _compare_by_score)
    return Case(call if draw.chance(0.7) else call.replace(counts=None), check_select, compare_bits)


SPEC = Spec(
    samples={
        "select_keys": partial(_select_keys, 5),
        "select_keys-two-kernels": partial(_select_keys, 11),
        "select_keys-packed": _select_keys_packed,
        "select_keys-skewed-long": _select_keys_skewed,
        "select_keys-parts-long": _select_keys_parts,
        "select_keys-many-tokens": partial(_select_keys, 400),
        "select_keys-wide-long": partial(_select_keys_wide, 8),
        "select_keys-chunks-long": partial(_select_keys_wide, 2049),
    },
    check=_check_select_keys,
    empty={
        "select_keys-requests": lambda: select_call("fp8", []),
        "select_keys-tokens": lambda: select_call("bf16", [5, 8], 0),
        "select_keys-packed-tokens": lambda: select_call("fp8", [5, 8], [0, 0], page_size=4),
    },
    generator=_draw_case,
    share=3,
    other_instances={
        "select_keys-fp16": lambda: select_call("fp16", [200, 70], 3, heads=64),
        "select_keys-fp16-two-kernels": lambda: select_call("fp16", [200, 70], 17, heads=64),
        "select_keys-bf16-fp8-two-kernels": lambda: select_call("bf16-fp8", [200, 70], 17),
        "select_keys-fp16-many-tokens": lambda: select_call("fp16", [700, 70], [1100, 17]),
        "select_keys-bf16-fp8-many-tokens": lambda: select_call("bf16-fp8", [1700], 1100),
        "select_keys-many-requests": lambda: select_call("fp8", [200, 70] * 20, page_size=16),
        # A row that takes the registers of two blocks.
        "select_keys-registers": lambda: select_call("fp8", [4200], k=300),
        "select_keys-fp8": lambda: select_call("fp8", [200, 70], 3, heads=128, page_size=64),
    },
    sanitized_long=(
        "select_keys-skewed-long",
        "select_keys-parts-long",
        "select_keys-wide-long",
        "select_keys-chunks-long",
    ),
    own_inputs=("q", "weights"),
    padding=Padding(["seq_lens"], {"indices": -1, "counts": 0}),
    domain=select_domain,
    # Which of their elements are followed depends on scores that the host cannot see.
    unchecked_on_gpu=("row_offsets", "row_table"),
    bad_elements=[
        (
            lambda: small_select().replace(seq_lens=ints([8, 9])),
            "select_keys: seq_lens[1]: expected 0 to 8, got 9",
        ),
        (
            lambda: small_select(seq_lens=ints([8, 9]), page_table=ints([[0, -1], [1, 2]])),
            "select_keys: page_table[1, 1]: expected 0 to 1, got 2",
        ),
    ],
    bad_options=[
        ("select_keys", "k", 0),
        ("select_keys", "k", 2**32 + 8),
        ("select_keys", "pool_size", 129),
        ("select_keys", "listing", "rows"),
        ("select_keys-packed", "row_page_size", 2**32 + 32),
        ("select_keys-packed", "amax_floor", 1e-30),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("select_keys", "pool_size", 0),
    ],
    incomplete=[
        Incomplete("select_keys-packed", ("cache_scales",), "cache_scales", "e4m3"),
        Incomplete("select_keys-packed", ("row_page_size",), "row_page_size", "row_table"),
        Incomplete("select_keys-packed", ("row_table",), "row_page_size", "row_table"),
    ],
    unallocatable=[
        (lambda: small_select().replace(k=-1).run_allocating(), ("select_keys", "k", 1, -1)),
        (
            lambda: altered(small_select(), "q", lambda q: q[0]).run_allocating(),
            ("select_keys", "q", "4 axes", [1, 4, 128]),
        ),
        (
            lambda: onepass.split_select_cache(torch.ones(2, 64, 128, dtype=torch.uint8)),
            ("split_select_cache", "packed", 132, [2, 64, 128]),
        ),
        (
            lambda: onepass.split_select_cache(torch.ones(2, 3, 132, dtype=torch.uint8)),
            ("split_select_cache", "packed", "16 bytes", [396, 132, 1]),
        ),
        (
            lambda: onepass.select_keys(*[torch.ones(1)] * 4, 8, pool_size=4),
            ("select_keys", "listing", "pool_size"),
        ),
    ],
    any_last_stride=("cache_scales",),
    free_axes=[("cache", 1), ("page_table", 1), ("row_table", 1)],
    aligned={"select_keys": ("q", "cache")},
    misalignment=2,
    overlaps=[
        ("select_keys", "indices", "cache"),
        ("select_keys", "indices", "counts"),
    ],
)
