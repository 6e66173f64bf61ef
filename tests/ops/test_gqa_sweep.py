"""Seeded combinations of all of gqa's options, against float64."""

import random

import pytest
import torch

from support import cuda_only
from support.gqa import NO_ROPE, check_gqa, gqa_call, packed, rotary_tables
from support.tensors import ints

pytestmark = pytest.mark.usefixtures("default_device")


def draw_requests(rng, most_tokens, longest):
    """Return the requests' lengths, and the options that say which of their tokens are new."""
    batch = rng.choice([1, 2, 3, 5, 40 if longest > 1000 else 4])
    lengths = [int(longest ** rng.random() ** 1.5) - (rng.random() < 0.1) for _ in range(batch)]
    tokens = rng.choice([1, 1, rng.randint(2, 8), rng.randint(9, most_tokens)])
    counts = [rng.choice([0, 1, 1, tokens, rng.randint(1, tokens)]) for _ in lengths]
    if rng.random() < 0.7:
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
    layout = rng.choice(["padded", "padded", "q_lens", "packed"])
    if layout == "packed":
        options = packed(counts, padding=(rng.choice([0, 3]), rng.choice([0, 9])))
        return lengths, options | {"max_tokens": rng.choice([None, tokens])}
    return lengths, {"tokens": tokens, "q_lens": ints(counts) if layout == "q_lens" else None}


def draw_call(seed, most_tokens, longest):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.35 else None

    dtype = rng.choice([torch.float16, torch.bfloat16])
    reals = (dtype, torch.float32)
    lengths, options = draw_requests(rng, most_tokens, longest)
    kv_heads, group = rng.randint(1, 3), rng.choice([1, 2, 3, 4, 7, 8, 12])
    size = rng.choice([64, 128, 256, 512, 8 * rng.randint(1, 32), 8 * rng.randint(1, 16)])
    capacity = max(lengths) + rng.choice([1, 30])
    options |= {
        "heads": (kv_heads * group, kv_heads),
        "head_size": size,
        "capacity": capacity,
        "token_major": rng.random() < 0.5,
        "reads_only": rng.random() < 0.2,
        "codes": sometimes("e4m3", "int8"),
        "scales": rng.choice(["tensor", "head", "channel"]),
        "norm_type": sometimes(*reals),
        "interleaved": rng.random() < 0.5,
        "scale": sometimes(0.02, -0.1, 0.2),
        "window": sometimes(1, 17, 100, rng.randint(1, longest)),
        "softcap": sometimes(2.0, 30.0),
        "smooth_softmax": rng.random() < 0.2,
        "with_log_sum_exp": rng.random() < 0.5,
        "lookahead": rng.choice([0, 0, 0, 1, 40, None]),
    }
    if rng.random() < 0.5:
        options["page_size"] = rng.choice([1, 7, 8, 24, 16, 16, 48, 64, 256])
    elif rng.random() < 0.3:
        options["past_capacity"] = rng.randint(0, capacity)
    if rng.random() < 0.25:
        options["first_slots"] = ints([rng.randint(0, length) for length in lengths])
    if sinks_type := sometimes(*reals):
        options["sinks"] = 3 * torch.randn(kv_heads * group, dtype=sinks_type)
    if len(lengths) * options["tokens"] * capacity < 2**21:
        options |= {"bias_axes": sometimes("BSH", "BS", "H"), "bias_type": rng.choice(reals)}
    if size < 16 or rng.random() < 0.25:
        options |= NO_ROPE
    else:
        options |= rotary_tables(capacity, 16 * rng.randint(1, size // 16), rng.choice(reals))
        if rng.random() < 0.3:
            shape = [len(lengths)] * ("cu_seqlens" not in options) + [options["tokens"]]
            options["positions"] = torch.randint(capacity, shape)

    # pytest shows this if the test fails.
    print(dtype, lengths, {name: getattr(arg, "shape", arg) for name, arg in options.items()})
    return gqa_call(dtype, lengths, **options)


@pytest.mark.parametrize("seed", range(150))
def test_small_calls(seed):
    check_gqa(draw_call(seed, most_tokens=40, longest=300))


@cuda_only
@pytest.mark.parametrize("seed", range(150, 550))
def test_large_calls(seed):
    check_gqa(draw_call(seed, most_tokens=300, longest=12000))
