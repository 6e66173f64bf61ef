"""What a patched model's caches hold besides their tokens: nothing of others', and little room."""

import copy
import io

import pytest
import torch
from torch import Tensor
from transformers import DynamicCache

import onepass
from models.families import KINDS, tiny, tiny_llama
from models.harness import left_padding, narrowed, patched, random_ids, run_steps


def _storages(cache):
    """Return the whole storage behind each tensor of a cache, as a flat tensor."""
    values = [value for layer in cache.layers for value in vars(layer).values()]
    values += [x for table in values if isinstance(table, dict) for x in table.values()]
    tensors = {x.untyped_storage().data_ptr(): x for x in values if isinstance(x, Tensor)}
    return [x.new_empty(0).set_(x.untyped_storage()) for x in tensors.values()]


def _size(cache):
    return sum(storage.nbytes for storage in _storages(cache))


def _saved(cache):
    torch.save(cache, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def _poisoned_memory():
    """In this mode PyTorch fills what ``empty`` returns with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_poisoned_memory")
@pytest.mark.parametrize("family", [*KINDS, "llama"])
@pytest.mark.parametrize("pads", [[0, 0], [2, 13]])
def test_no_unwritten_memory_is_in_a_cache_or_a_result(family, pads):
    model, ids = patched(tiny(family)), random_ids(2, 22)
    mask, cache = left_padding(ids, pads), DynamicCache(config=model.config)
    decoder = onepass.GraphDecoder(model, 40)
    results = [
        run_steps(model, ids, [12, 1, 8, 1], mask=mask, cache=cache),
        decoder.prefill(ids, mask),
        decoder.step(ids[:, 0]),
    ]
    static = decoder._inputs[decoder._cache_name]
    assert all(x.isfinite().all() for x in (*results, *_storages(cache), *_storages(static)))


@pytest.mark.parametrize("copied", [False, True])
def test_a_saved_prefix_holds_nothing_of_the_request_that_continued_it(copied):
    model, ids = patched(tiny_llama()), random_ids(1, 24)
    request = model(ids[:, :20]).past_key_values
    prefix = copy.copy(request)
    prefix.layers = [copy.copy(layer) for layer in request.layers]
    model(ids[:, 20:], past_key_values=request)
    saved = _saved(copy.deepcopy(prefix) if copied else prefix)
    rows = [bytes(row.view(torch.uint8).tolist()) for row in request.layers[1].values[0, 0]]
    assert [row in saved for row in rows] == [True] * 20 + [False] * 4
    assert b"onepass" not in saved
    assert len(saved) < 1.05 * len(_saved(narrowed(tiny_llama())(ids[:, :20]).past_key_values))
    loaded = torch.load(io.BytesIO(saved), weights_only=False)
    expected = run_steps(model, ids, [20, 4])[:, 20:]
    assert torch.equal(model(ids[:, 20:], past_key_values=loaded).logits, expected)


def test_a_cropped_cache_drops_the_last_request_when_it_takes_the_next():
    model, ids = patched(tiny_llama()), random_ids(1, 24)
    cache = model(ids).past_key_values
    dropped = cache.layers[1].values[0, 0, -1].clone()
    cache.crop(-4)
    model(ids[:, :1], past_key_values=cache)
    rows = torch.cat([x.view(-1, 64) for x in _storages(cache)])
    assert not (rows == dropped).all(1).any()


@pytest.mark.parametrize(
    ("family", "config", "prompt"),
    [
        *((family, {}, 4) for family in ("llama", "qwen3_5", "kimi_linear", "glm5_next")),
        ("llama", {}, 20),
        ("mistral", {}, 100),  # Far longer than its window.
        ("deepseek_v4", {"sliding_window": 128}, 20),
    ],
)
def test_a_cache_takes_at_most_half_as_much_memory_again_as_stock(family, config, prompt):
    model, ids = tiny(family, **config), random_ids(2, prompt + 4)
    variants = patched(model), narrowed(model)
    ours, stock = caches = [DynamicCache(config=model.config) for _ in variants]
    for tokens in ids.split([prompt, 1, 1, 1, 1], dim=1):
        for variant, cache in zip(variants, caches, strict=True):
            variant(tokens, past_key_values=cache, use_cache=True)
        assert _size(ours) <= 1.5 * _size(stock)


def test_growth_copies_each_token_a_bounded_number_of_times():
    model, ids = patched(tiny_llama(num_hidden_layers=1)), random_ids(1, 200)
    cache, copied = model(ids[:, :1]).past_key_values, 0
    for token in ids[:, 1:].split(1, dim=1):
        before = cache.layers[0].keys
        model(token, past_key_values=cache)
        copied += before.shape[2] * (cache.layers[0].keys.data_ptr() != before.data_ptr())
    assert copied < 6 * 200
