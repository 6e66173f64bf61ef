"""gqa at every size: heads, groups, new tokens and lengths."""

import pytest
import torch

import onepass
from support import cuda_only
from support.compare import assert_same_bits
from support.gqa import check_gqa, gqa_call
from support.gqa_paths import LARGE, each_kernel, on_backends, shaped_call
from support.tensors import guarded, pitched

pytestmark = pytest.mark.usefixtures("default_device")

CHIP_SIZES = [64, 128, 256, 512]
PADDED_SIZES = [8, 24, 40, 56, 72, 80, 96, 120, 136, 192, 200, 248]
RAGGED = [0, 1, 15, 16, 17, 97, 300]


@each_kernel
@pytest.mark.parametrize("head_size", CHIP_SIZES + PADDED_SIZES)
def test_head_sizes(dtype, shape, head_size):
    check_gqa(shaped_call(dtype, shape, head_size=head_size))


@on_backends({}, LARGE)
@pytest.mark.parametrize("head_size", [*CHIP_SIZES, 24, 96, 136])
def test_head_sizes_on_every_path(dtype, shape, head_size):
    check_gqa(shaped_call(dtype, shape, head_size=head_size))


GROUPS = [1, 3, 4, 7, 8, 12, 16, 64, 130]

# Up to 16 tokens and 32 rows take the decode kernel. The prefill kernel's items have 128 rows.
TOKENS_AND_GROUPS = [(2, 4), (2, 7), (5, 3), (4, 8), (16, 1), (16, 2), (10, 3)]
TOKENS_AND_GROUPS += [(17, 1), (11, 3), (5, 12), (16, 4), (13, 5), (32, 4), (43, 3), (3, 130)]


@pytest.mark.parametrize(("tokens", "group"), [(1, group) for group in GROUPS] + TOKENS_AND_GROUPS)
def test_tokens_and_groups(dtype, tokens, group):
    check_gqa(gqa_call(dtype, RAGGED[:-1], tokens=tokens, heads=(2 * group, 2)))


@cuda_only
@pytest.mark.parametrize("head_size", [96, 128, 256, 512])
@pytest.mark.parametrize(("tokens", "group"), [(1, group) for group in GROUPS] + TOKENS_AND_GROUPS)
def test_tokens_and_groups_of_larger_heads(dtype, tokens, group, head_size):
    check_gqa(gqa_call(dtype, RAGGED, tokens=tokens, heads=(2 * group, 2), head_size=head_size))


@cuda_only
@pytest.mark.parametrize("head_size", CHIP_SIZES)
@pytest.mark.parametrize("tokens", [63, 64, 65, 127, 128, 129, 256, 257])
def test_prompts_around_the_edges_of_items_and_steps(tokens, head_size):
    lengths = [tokens + past for past in (0, -1, 1, 31, 32, 64, 127, 128, 129)]
    check_gqa(gqa_call(torch.float16, lengths, tokens=tokens, heads=(1, 1), head_size=head_size))


@cuda_only
@pytest.mark.parametrize("head_size", CHIP_SIZES)
@pytest.mark.parametrize("heads", [(2, 2), (8, 2), (7, 1)], ids=str)
def test_long_prompt(dtype, heads, head_size):
    check_gqa(gqa_call(dtype, [2500], tokens=2200, heads=heads, head_size=head_size))


@cuda_only
@pytest.mark.parametrize("head_size", CHIP_SIZES)
@pytest.mark.parametrize(("batch", "tokens"), [(33, 1), (33, 40), (70, 130), (300, 1), (300, 20)])
def test_many_requests(batch, tokens, head_size):
    lengths = torch.randint(400, (batch,)).tolist()
    check_gqa(gqa_call(torch.bfloat16, lengths, tokens=tokens, heads=(6, 2), head_size=head_size))


@cuda_only
@pytest.mark.parametrize("head_size", [*CHIP_SIZES, 72])
@pytest.mark.parametrize("kv_heads", [3, 4, 5, 10])
def test_prompts_append_their_kv_heads_in_fours(kv_heads, head_size):
    shape = {"tokens": 70, "heads": (kv_heads, kv_heads), "head_size": head_size}
    check_gqa(gqa_call(torch.bfloat16, [70, 0, 33, 150], norm_type=torch.float32, **shape))


@cuda_only
@pytest.mark.parametrize("page_size", [None, 16, 7])
@pytest.mark.parametrize("longest", [0, 20, 39])
def test_short_prompts_attend_while_the_append_goes_on(page_size, longest):
    """There are more shares than blocks. The longest request comes first, wherever it stands."""
    lengths = [112] * 40
    lengths[longest] = 1000
    shape = {"tokens": 112, "heads": (32, 8), "head_size": 128, "page_size": page_size}
    check_gqa(gqa_call(torch.bfloat16, lengths, **shape))


@pytest.fixture
def three_blocks():
    before = onepass.gpu_limits()
    onepass.set_gpu_limits(multiprocessors=3)
    yield
    onepass.set_gpu_limits(*before)


@cuda_only
@pytest.mark.usefixtures("three_blocks")
@pytest.mark.parametrize("head_size", CHIP_SIZES)
@pytest.mark.parametrize("heads", [(8, 2), (15, 5)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 40}, {"page_size": 7}, {"softcap": 5.0}, {"codes": "e4m3", "scales": "head"}],
    ids=["plain", "window", "odd-pages", "softcap", "e4m3"],
)
def test_one_block_takes_many_shares_and_work_tiles(dtype, heads, head_size, options):
    """A work tile's result leaves during the next, which may lack rows or keys, or be split."""
    shape = {"tokens": 140, "heads": heads, "head_size": head_size, "with_log_sum_exp": True}
    call = gqa_call(dtype, [140, 0, 2500, 17, 300], norm_type=dtype, **shape | options)
    check_gqa(call.replace(sinks=torch.randn(heads[0])))


@cuda_only
@pytest.mark.parametrize("length", [0, 1, 17, 1000, 8191, 8192])
@pytest.mark.parametrize(
    ("tokens", "group", "head_size"), [(1, 4, 128), (1, 12, 96), (4, 7, 256), (20, 7, 128)]
)
def test_one_request_in_a_long_cache(dtype, length, tokens, group, head_size):
    shape = {"tokens": tokens, "heads": (group, 1), "head_size": head_size}
    check_gqa(gqa_call(dtype, [length], capacity=8192, **shape))


@each_kernel
@pytest.mark.parametrize("head_size", [40, 128])
def test_rows_may_have_gaps(shape, head_size):
    call = shaped_call(torch.float16, shape, head_size=head_size)
    names = ("q", "k", "v", "k_cache", "v_cache", "cos", "sin", "out")
    gapped = {name: pitched(call[name], 8 * gap) for gap, name in enumerate(names, 1)}
    check_gqa(call.replace(**gapped))


@each_kernel
def test_heads_may_lie_before_tokens(shape):
    call = shaped_call(torch.float16, shape)
    swapped = {
        name: guarded(call[name].transpose(-2, -3).contiguous().transpose(-2, -3))
        for name in ("q", "k", "v", "out")
    }
    check_gqa(call.replace(**swapped))


@each_kernel
def test_packed_projection(dtype, shape):
    call = shaped_call(dtype, shape)
    qkv = torch.cat([call[name] for name in "qkv"], -2).flatten(-2)
    check_gqa(call.replace(**dict(zip("qkv", onepass.split_qkv(qkv, 8, 2), strict=True))))


def test_split_qkv_returns_views():
    qkv = torch.randn(2, 3, (4 + 2 * 2) * 64)
    q, k, v = onepass.split_qkv(qkv, 4, 2)
    qkv.neg_()
    assert (q.shape[2], k.shape[2], v.shape[2]) == (4, 2, 2)
    assert_same_bits(torch.cat((q, k, v), 2).flatten(2), qkv)
