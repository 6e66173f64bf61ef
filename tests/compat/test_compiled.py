"""Under torch.compile the functions write where they do eagerly, and take any length."""

from functools import partial

import pytest
import torch

from onepass.compat import fla, flash_mla
from onepass.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from onepass.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from support.compare import assert_same_bits
from support.tensors import ints

pytestmark = pytest.mark.usefixtures("default_device", "fresh_compiler")

_random = partial(torch.randn, dtype=torch.bfloat16)


@pytest.mark.parametrize("spare_rows", [0, 1])
def test_one_layer_of_a_cache_pool_is_appended_to(spare_rows):
    q, (k, v) = _random(2, 1, 4, 64), _random(2, 2, 1, 2, 64)
    lengths = ints([5, 9])

    def step(k_cache, v_cache):
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths)

    pools = [_random(3, 2 + spare_rows, 16, 2, 64) for _ in "kv"]
    expected = [pool.clone() for pool in pools]
    out = torch.compile(step, fullgraph=True)(*(pool[1] for pool in pools))
    assert_same_bits(out, step(*(pool[1] for pool in expected)))
    for pool, eager in zip(pools, expected, strict=True):
        assert_same_bits(pool, eager)


@pytest.mark.parametrize(("width", "columns"), [(4, 3), (4, 5), (3, 2)])
def test_one_layer_of_a_state_pool_is_updated(width, columns):
    x, weight, slots = _random(2, 128), _random(128, width), ints([2, 0])

    def step(state):
        return causal_conv1d_update(x, state, weight, conv_state_indices=slots)

    pool = _random(3, 4, 128, columns)
    expected = pool.clone()
    assert_same_bits(torch.compile(step, fullgraph=True)(pool[1]), step(expected[1]))
    assert_same_bits(pool, expected)


def _plain(n):
    return _random(2, n, 4, 64), _random(2, n + 30, 2, 64), _random(2, n + 30, 2, 64)


def _packed(n):
    q, k, v = _random(n + 3, 4, 64), _random(n + 35, 2, 64), _random(n + 35, 2, 64)
    return q, k, v, ints([0, n, n + 3]), ints([0, n + 30, n + 35]), n, n + 30


def _cached(n):
    caches = [_random(2, n + 30, 2, 64) for _ in "kv"]
    tables = [_random(n + 30, 16) for _ in "cs"]
    return _random(2, n, 4, 64), *caches, _random(2, n, 2, 64), _random(2, n, 2, 64), *tables, n


def _lists(n):
    return _random(n, 2, 512), _random(n + 30, 1, 512), torch.randint(30, (n, 1, n + 50)).int(), 0.1


def _paged_lists(n):
    cache, lists = _random(n + 30, 4, 1, 512), torch.randint(30, (n, 3, n + 50)).int()
    return _random(n, 3, 2, 512), cache, None, None, 512, None, None, None, False, False, lists


def _runs(n):
    return _random(2, 72, n), _random(72, 4), None, torch.arange(2 * n).view(2, n) // 5


def _narrow_heads(n):
    q, k, v = 0.1 * _random(3, 2, n, 3, 60)
    return q, k, v, -torch.rand(2, n, 3), torch.rand(2, n, 3), None, torch.randn(2, 3, 60, 60), True


CALLS = {
    "narrow heads": (fla.chunk_gdn, _narrow_heads),
    "convolution of runs": (causal_conv1d_fn, _runs),
    "attention": (flash_attn_func, _plain),
    "packed attention": (flash_attn_varlen_func, _packed),
    "cached attention": (flash_attn_with_kvcache, _cached),
    "sparse prefill": (flash_mla.flash_mla_sparse_fwd, _lists),
    "sparse decode": (flash_mla.flash_mla_with_kvcache, _paged_lists),
    "convolution": (causal_conv1d_fn, lambda n: (_random(2, 128, n), _random(128, 4))),
    "narrow convolution": (causal_conv1d_fn, lambda n: (_random(2, 128, n), _random(128, 3))),
    "update": (
        causal_conv1d_update,
        lambda n: (_random(n, 128), _random(n, 128, 3), _random(128, 4)),
    ),
}


@pytest.mark.parametrize(("function", "build"), CALLS.values(), ids=CALLS)
def test_one_graph_serves_every_length(function, build):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*build(30))
    for length in range(17, 29):
        args = build(length)
        copies = [each.clone() if torch.is_tensor(each) else each for each in args]
        with torch.compiler.set_stance("fail_on_recompile"):
            results = compiled(*args)
        torch.testing.assert_close((results, args), (function(*copies), copies), rtol=0, atol=0)
