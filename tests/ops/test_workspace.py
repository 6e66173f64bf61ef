"""How the workspace of the attention operations grows with their shapes."""

import pytest

from support import cuda_only
from support.attention import masked_call, random_mask
from support.gqa import gqa_call, packed
from support.graphs import MIB
from support.samples import BF16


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
