"""The sparse layers' cache: its rows, its padding, and the masks and positions that it refuses."""

import copy

import pytest
import torch
from transformers import DynamicCache

from models.families import SPARSE, tiny, tiny_glm
from models.harness import left_padding, narrowed, patched, random_ids, row_errors, run_steps
from onepass.models.graphs.decoder import _static_cache
from support.compare import assert_same_bits


@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.parametrize(
    ("method", "argument", "rows"),
    [
        ("reorder_cache", torch.tensor([1, 0]), [1, 0]),
        ("batch_select_indices", torch.tensor([1]), [1]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1]),
    ],
    ids=["reorder", "select", "repeat"],
)
def test_a_row_takes_its_padding_and_its_indexers_state_along(family, method, argument, rows):
    # transformers' own linear-attention layers can only be reordered.
    all_sparse = {"layer_types": ["full_attention"] * 3} if family == "glm5_next" else {}
    model, ids = patched(tiny(family, **all_sparse)), random_ids(2, 48)
    mask, cache = left_padding(ids, [0, 5]), DynamicCache(config=model.config)
    run_steps(model, ids[:, :42], 42, mask=mask, cache=cache)
    before = copy.deepcopy(cache)
    getattr(cache, method)(argument)
    for old, new in zip(before.layers, cache.layers, strict=True):
        assert new.tensors.keys() == old.tensors.keys()
        for name, tensor in old.tensors.items():
            assert_same_bits(new.tensors[name], tensor[rows], name)
    actual = run_steps(model, ids[rows, 42:], 1, mask=mask[rows], cache=cache, start=42)
    expected = run_steps(model, ids[rows], [42] + [1] * 6, mask=mask[rows])
    # PyTorch's products may round otherwise in another batch, which can flip a token's selection.
    assert row_errors(actual, expected[:, 42:].float()).median() < 0.02


def test_cropping_without_a_record_is_refused_and_changes_nothing():
    model, ids = patched(tiny("deepseek_v4")), random_ids(2, 12)
    cache = model(ids[:, :11], use_cache=True).past_key_values
    cache.crop(0)
    with pytest.raises(ValueError, match="cannot be cropped"):
        cache.crop(-2)
    assert cache.get_seq_length() == 11
    actual = run_steps(model, ids[:, 11:], 1, cache=cache)
    assert torch.equal(actual, run_steps(model, ids, [11, 1])[:, 11:])


@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.parametrize("later", [None, [0, 0], [1, 8]], ids=["none", "ones", "fewer"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_sparse_layers_refuse_to_show_cached_padding(family, later, side):
    model, ids = patched(tiny(family)), random_ids(2, 20)
    mask, cache = left_padding(ids[:, :10], [3, 10]), DynamicCache(config=model.config)
    run_steps(model, ids[:, :10], 10, mask=mask if side == "left" else mask.flip(1), cache=cache)
    later = None if later is None else left_padding(ids, later)
    with pytest.raises(ValueError, match="shows padding"):
        run_steps(model, ids[:, 10:], 10, mask=later, cache=cache, start=10)
    assert cache.get_seq_length() == 10


def test_no_mask_is_needed_once_the_padded_rows_are_gone():
    model, ids = patched(tiny("deepseek_v4")), random_ids(2, 11)
    cache = DynamicCache(config=model.config)
    run_steps(model, ids[:, :10], 10, mask=left_padding(ids, [0, 4]), cache=cache)
    cache.batch_select_indices(torch.tensor([0]))
    actual = run_steps(model, ids[:1, 10:], 1, cache=cache)
    assert row_errors(actual, run_steps(model, ids[:1], [10, 1])[:, 10:].float()).max() < 0.02


@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.parametrize("pads", [[0, 0], [0, 2]])
def test_sparse_layers_refuse_to_hide_cached_tokens(family, pads, device):
    model, ids = patched(tiny(family).to(device)), random_ids(2, 9, device)
    mask, cache = left_padding(ids, pads), DynamicCache(config=model.config)
    run_steps(model, ids[:, :8], 8, mask=mask, cache=cache)
    for later in ([1, pads[1]], [0, 8]):
        with pytest.raises(ValueError, match="hides tokens that are already cached"):
            run_steps(model, ids[:, 8:], 1, mask=left_padding(ids, later), cache=cache, start=8)
    # The cache is as it was, and a finished row may be hidden whole.
    mask_of_one = left_padding(ids, [9, pads[1]])
    actual = run_steps(model, ids[:, 8:], 1, mask=mask_of_one, cache=cache, start=8)
    assert torch.equal(actual[1], run_steps(model, ids, [8, 1], mask=mask)[1, 8:])


@pytest.mark.parametrize(("pads", "offset"), [([0, 3], 0), ([0, 0], 1001), (None, 1001)])
def test_deepseek_refuses_positions_that_do_not_count_from_the_first_token(pads, offset):
    model, ids = patched(tiny("deepseek_v4")), random_ids(2, 12)
    mask = None if pads is None else left_padding(ids, pads)
    with pytest.raises(ValueError, match=r"position_ids: .* count from 0"):
        model(ids, attention_mask=mask, position_ids=torch.arange(12)[None] + offset)


def test_deepseek_takes_any_positions_for_padding():
    model, ids = patched(tiny("deepseek_v4")), random_ids(2, 12)
    mask = torch.tensor([[1] * 9 + [0] * 3, [0] * 3 + [1] * 9])
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    cache, outputs = DynamicCache(config=model.config), []
    for new in (slice(0, 11), slice(11, 12)):
        options = {"attention_mask": mask[:, : new.stop], "position_ids": positions[:, new]}
        outputs.append(model(ids[:, new], past_key_values=cache, **options).logits)
    expected = run_steps(model, ids, [11, 1], mask=mask)
    assert torch.equal(torch.cat(outputs, dim=1)[mask == 1], expected[mask == 1])


@pytest.mark.parametrize(
    ("pads", "offset", "error"), [([0, 3], 0, "already cached"), ([0, 2], 1, "count from 0")]
)
def test_a_compiled_step_leaves_those_checks_to_the_device(pads, offset, error):
    model, ids = patched(tiny("deepseek_v4")), random_ids(2, 9)
    model.set_experts_implementation("batched_mm")
    mask, cache = left_padding(ids, [0, 2]), _static_cache(model.config, 9)
    run_steps(model, ids[:, :8], 8, mask=mask, cache=cache)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    options = {"attention_mask": left_padding(ids, pads), "past_key_values": cache}
    with pytest.raises(RuntimeError, match=error):
        compiled(ids[:, 8:], position_ids=torch.tensor([[8], [6]]) + offset, **options)


def test_refuses_glm_caches_that_it_cannot_continue():
    model, ids = tiny_glm(), random_ids(1, 8)
    expanded = narrowed(model)(ids, use_cache=True).past_key_values
    with pytest.raises(ValueError, match="unpatched model"):
        patched(model)(ids, past_key_values=expanded)
    latent = patched(model)(ids, use_cache=True).past_key_values
    with pytest.raises(ValueError, match="only a patched model"):
        narrowed(model)(ids, past_key_values=latent)
