"""However gqa cuts requests to balance the GPU's work, every key counts once."""

import pytest
import torch

import onepass
from support import cuda_only
from support.gqa import check_gqa, gqa_call
from support.gqa_paths import LARGE, SMALL, on_backends, shaped_call

pytestmark = pytest.mark.usefixtures("default_device")

ONE_OF_64 = [*range(1, 41), 20000, *range(100, 330, 10)]
SEVERAL = [7000, 3, 20000, 0, *[150] * 33, 12345, 1023, 1024, 2049]

SKEWED = {
    "decode-1-of-64": {"lengths": ONE_OF_64, "heads": (8, 2)},
    "decode-1-of-64-mqa": {"lengths": ONE_OF_64, "heads": (8, 1)},
    "decode-1-of-4-mqa": {"lengths": [20000, 0, 2, 77], "heads": (4, 1)},
    "decode-1-of-2-mqa": {"lengths": [1, 70000], "heads": (4, 1)},
    "decode-last": {"lengths": [40] * 15 + [20000], "heads": (32, 8)},
    "decode-several": {"lengths": SEVERAL, "heads": (8, 2)},
    "decode-several-row-tiles": {"lengths": SEVERAL, "tokens": 4, "heads": (7, 1)},
    "decode-barely": {"lengths": [1024, 1023, 1025, 2047, *[9] * 96], "heads": (4, 4)},
    "decode-equal": {"lengths": [4000] * 12, "heads": (8, 2)},
    "decode-among-long": {"lengths": [*[1100] * 45, 6000, 0, 1100], "heads": (4, 4)},
    "decode-packed-1-of-64": {"lengths": ONE_OF_64, "counts": [1] * 64, "max_tokens": 1},
    "prefill-1-of-64": {"lengths": ONE_OF_64, "tokens": 20, "heads": (8, 2)},
    "prefill-several": {"lengths": SEVERAL, "tokens": 40, "heads": (4, 1)},
    "prefill-barely": {"lengths": [1920, 2047, 2048, 2049, 3100], "tokens": 17, "heads": (2, 1)},
    "prefill-chunk": {"lengths": [9000], "tokens": 700, "heads": (3, 1)},
    "prefill-most-shares": {"lengths": [70000], "tokens": 17, "heads": (1, 1)},
    "packed-1-of-64": {"lengths": ONE_OF_64, "counts": [1] * 64, "heads": (8, 2)},
    "packed-several": {"lengths": SEVERAL, "counts": [1, 3, 1, 0, *[9] * 33, 70, 300, 1, 2]},
}


def check_counts(shape, **options):
    """With equal weights and one-hot values, each output channel counts the keys of one residue.

    The period is prime, so that no tile of keys looks like its neighbours.
    """
    one_hot = torch.eye(options.get("head_size", 64))[:, None]
    call = shaped_call(
        torch.float16,
        shape,
        values=lambda slots: one_hot[slots % 61],
        with_log_sum_exp=True,
        **options,
    )
    call["q"].mul_(0)
    check_gqa(call, exact_weights=True)


@on_backends(SMALL, LARGE | SKEWED)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 5001},
        {"lookahead": None, "smooth_softmax": True},
        {"page_size": 16, "head_size": 128},
        {"page_size": 7, "reads_only": True},
        {"page_size": 64, "codes": "e4m3", "scales": None, "head_size": 256},
        {"page_size": 48, "head_size": 512},
    ],
    ids=["plain", "window", "all-keys", "pages-128", "odd-pages", "e4m3-256", "pages-512"],
)
def test_every_key_counts_once(shape, options):
    check_counts(shape, **options)


@on_backends({}, SKEWED)
def test_shares_merge_with_their_own_maxima(dtype, shape):
    options = {"scale": 0.4, "with_log_sum_exp": True, "head_size": 128, "page_size": 256}
    call = shaped_call(dtype, shape, **options)
    check_gqa(call.replace(sinks=12 + 3 * torch.randn(call["q"].shape[-2])))


@on_backends({}, SKEWED)
def test_shares_start_at_the_first_slot(shape):
    check_counts(shape, first_slots=torch.tensor(shape["lengths"]) // 3)


@cuda_only
@pytest.mark.parametrize("tokens", [1, 40])
def test_counters_are_ready_for_the_next_call(tokens):
    for lengths in ([20000, 5, 9, 1], [3, 9000, 20000, 0], [50] * 4, [20000, 5, 9, 1]):
        check_gqa(gqa_call(torch.float16, lengths, tokens=tokens, capacity=20000))


@cuda_only
@pytest.mark.heavy
@pytest.mark.parametrize("empty_part", [0, 0.5])
def test_decode_time_is_linear_in_the_batch(empty_part):
    """Both timings are of the same work, so that others on the GPU slow them alike."""
    batch = 16384
    cache = torch.randn(16, 8, 64, 64, dtype=torch.float16)
    q = torch.randn(batch, 1, 8, 64, dtype=torch.float16)
    lengths = 1024 * (torch.arange(batch) >= empty_part * batch)
    table = torch.arange(16).repeat(batch, 1)

    def milliseconds(calls):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for part in zip(q.chunk(calls), lengths.chunk(calls), table.chunk(calls), strict=True):
            onepass.gqa(part[0], None, None, cache, cache, part[1], page_table=part[2])
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    whole, in_parts = (min(milliseconds(calls) for _ in range(5)) for calls in (1, 16))
    assert whole < 2 * in_parts
