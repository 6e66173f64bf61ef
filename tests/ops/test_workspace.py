"""How a workspace grows, and what happens if it does not fit."""

import pytest
import torch

from support import cuda_only
from support.attention import masked_call, random_mask
from support.gqa import gqa_call, packed
from support.graphs import MIB
from support.samples import sample
from support.tensors import BF16


@cuda_only
@pytest.mark.heavy
@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize(
    "build",
    [
        lambda queries, keys: gqa_call(BF16, [keys], tokens=queries, heads=(1, 1)),
        lambda queries, keys: masked_call(
            BF16, random_mask(1, queries, keys, density=0.5), heads=(1, 1)
        ),
    ],
    ids=["gqa", "masked_attention"],
)
def test_workspace_is_less_than_a_bit_per_query_and_key(build):
    queries, keys = 256, 2**18
    assert build(queries, keys).peak_bytes() < queries * keys / 8


@cuda_only
@pytest.mark.heavy
@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("codes", [None, "e4m3"])
@pytest.mark.parametrize(
    ("batch", "counts"),
    [(1, 1), (16, 1), (2, 40), (1, 512), (3, [1, 300, 1])],
    ids=["decode", "decodes", "short-chunks", "chunk", "packed"],
)
def test_gqa_workspace_does_not_grow_with_the_context(codes, batch, counts):
    """It does until the keys are cut into the most shares, which takes a short chunk 128K keys."""

    def workspace(length):
        shape = packed(counts) if isinstance(counts, list) else {"tokens": counts}
        call = gqa_call(BF16, [length] * batch, heads=(4, 1), page_size=64, codes=codes, **shape)
        return call.run().peak_bytes()

    # PyTorch's allocator may hand out up to 1 MiB more than it is asked for.
    assert workspace(2**19) - MIB <= workspace(2**17) <= 16 * MIB


@cuda_only
@pytest.mark.heavy
@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("is_packed", [False, True])
def test_gqa_workspace_is_at_most_linear_in_the_new_tokens(is_packed):
    def workspace(tokens):
        shape = packed([tokens]) if is_packed else {"tokens": tokens}
        return gqa_call(BF16, [2**15], heads=(8, 2), head_size=128, **shape).run().peak_bytes()

    assert workspace(2**15) <= 8 * workspace(2**12) + MIB


@cuda_only
@pytest.mark.heavy
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_no_room_for_a_workspace_is_out_of_memory(device, is_compiled):
    """Engines catch this error and go on, so nothing may have been written."""
    call = sample("fp8_ffn", device)
    before, expected = call.clone(), call.clone()
    assert expected.peak_bytes() > 0
    run = torch.compile(call.run, fullgraph=True) if is_compiled else call.run
    run()
    call.copy_(before)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream(priority=-1)  # No other test has left free blocks on this one.
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with torch.cuda.stream(stream), pytest.raises(torch.OutOfMemoryError):
            run()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    call.assert_same_bits(before)
    run().assert_same_bits(expected)
