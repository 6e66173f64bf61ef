"""Packed samples and masks with gaps: each sample or row gives what it would alone."""

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache

from models.families import KINDS, SPARSE, tiny, tiny_llama
from models.harness import (
    MIXER_SLACK,
    OpCalls,
    assert_as_accurate,
    narrowed,
    patched,
    random_ids,
    run_steps,
    same_keys,
)
from onepass.models.graphs.decoder import _static_cache

LENGTHS = [29, 1, 3, 18]


def alone(model, ids, groups, selections):
    """Return stock's logits in bfloat16 and in float32, from a pass over each group of tokens.

    A group is booleans like ``ids``. ``selections`` are a patched model's, over all of ``ids``.
    """
    indexers = sum(type(module).__name__.endswith("Indexer") for module in model.modules())
    by_layer = [torch.cat(selections[i::indexers], dim=1) for i in range(indexers) if selections]
    for variant in (narrowed(model), model):
        outputs = []
        for group in groups:
            may_prune = group.sum() > 8
            with same_keys(variant, [lists[group][None] for lists in by_layer if may_prune]):
                outputs.append(variant(ids[group][None], use_cache=False).logits[0])
        yield outputs


def assert_each_as_if_alone(model, ids, actual, groups, selections=()):
    references = map(torch.cat, alone(model, ids, groups, selections))
    actual = torch.cat([actual[group] for group in groups])
    assert_as_accurate(actual, *references, MIXER_SLACK[ids.device.type])


def collated(device, **options):
    """Return what the collator gives, and which tokens are each sample's."""
    samples = [{"input_ids": random_ids(1, length)[0].tolist()} for length in LENGTHS]
    batch = DataCollatorWithFlattening(**options)(samples)
    del batch["labels"]
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
    numbers = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS)).to(device)
    return batch, [numbers[None] == number for number in range(len(LENGTHS))]


@pytest.mark.parametrize("family", [*KINDS, "deepseek_v32"])
def test_the_collators_samples(family, device):
    model, (batch, samples) = tiny(family).to(device), collated(device)
    fused, ids = patched(model), batch["input_ids"]
    with OpCalls() as calls:
        output = fused(**batch)
    assert "masked_attention" not in calls.counts
    assert output.past_key_values is None
    assert_each_as_if_alone(model, ids, output.logits, samples, calls.selections)

    for name, option in [("cu_seq_lens_q", "flash_attn_kwargs"), ("seq_idx", "seq_idx")]:
        named = collated(device, **{f"return_{option}": True})[0][name]
        assert torch.equal(fused(ids, **{name: named}).logits, output.logits), name


@pytest.mark.parametrize("family", ["qwen2", "qwen3_next", *SPARSE])
def test_several_packed_rows(family):
    model, ids = tiny(family), random_ids(2, 24)
    numbers = torch.tensor([[0] * 19 + [1] * 5, [1] * 2 + [2] * 22])
    with OpCalls() as calls:
        logits = patched(model)(ids, seq_idx=numbers, attention_mask=torch.ones_like(ids)).logits
    rows = torch.arange(2)[:, None]
    samples = [(rows == row) & (numbers == row + later) for row in (0, 1) for later in (0, 1)]
    assert_each_as_if_alone(model, ids, logits, samples, calls.selections)


@pytest.mark.parametrize("family", SPARSE)
def test_samples_too_short_to_fill_a_pool(family):
    model, ids, positions = tiny(family), random_ids(1, 9), torch.arange(9)[None]
    logits = patched(model)(ids, position_ids=positions % 3).logits
    assert_each_as_if_alone(model, ids, logits, [positions // 3 == number for number in range(3)])


COUNT = torch.arange(16)[None]
NOT_PLAINLY_PACKED = {
    "a jump": (COUNT + 5 * (COUNT >= 8), {}),
    "a jump without a cache": (COUNT + 5 * (COUNT >= 8), {"use_cache": False}),
    "a restart with a cache": (COUNT % 8, {"use_cache": True}),
    "parallel contexts and a question": (COUNT.where(COUNT >= 12, COUNT % 6), {}),
    "a batch's left padding": (torch.cat([COUNT, (COUNT - 5).relu()]), {}),
    "ones for padding": ((COUNT - 5).where(COUNT >= 5, 1), {}),
    "zeros": (COUNT * 0, {}),
    "zeros without a cache": (COUNT * 0, {"use_cache": False}),
}


@pytest.mark.parametrize("case", NOT_PLAINLY_PACKED)
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5", "glm5_next"])
def test_other_positions_mean_what_they_do_to_transformers(family, case):
    model, (positions, options) = tiny(family), NOT_PLAINLY_PACKED[case]
    ids, options = random_ids(*positions.shape), options | {"position_ids": positions}
    actual, stock, exact = (x(ids, **options) for x in (patched(model), narrowed(model), model))
    assert_as_accurate(actual.logits, stock.logits, exact.logits)
    assert (actual.past_key_values is None) == (stock.past_key_values is None)


def test_delta_layers_keep_samples_apart_while_attention_gives_way():
    model = tiny("qwen3_5")
    batch, samples = collated("cpu", return_flash_attn_kwargs=True)
    fused = patched(model)
    fused.model.rotary_emb.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="running transformers' attention"):
        logits = fused(**batch, use_cache=False).logits
    assert_each_as_if_alone(model, batch["input_ids"], logits, samples)


@pytest.mark.heavy
def test_a_compiled_hybrid_takes_offsets_and_gaps():
    model, ids = tiny("qwen3_5"), random_ids(1, 9)
    compiled = torch.compile(patched(model), fullgraph=True, backend="eager")
    is_first = torch.arange(9)[None] < 4
    logits = compiled(ids, cu_seq_lens_q=torch.tensor([0, 4, 9])).logits
    assert_each_as_if_alone(model, ids, logits, [is_first, ~is_first])
    mask = torch.tensor([[0, 1, 1, 0, 0, 1, 1, 1, 1]])
    logits = compiled(ids, attention_mask=mask, use_cache=False).logits
    assert_each_as_if_alone(model, ids, logits, each_row(mask))


def test_refuses_samples_that_cannot_stand_alone():
    model, ids, offsets = patched(tiny_llama()), random_ids(1, 6), torch.tensor([0, 2, 6])
    with pytest.raises(ValueError, match="neither past_key_values"):
        model(ids, cu_seq_lens_q=offsets, past_key_values=DynamicCache(config=model.config))
    with pytest.raises(ValueError, match="hides tokens"):
        model(ids, cu_seq_lens_q=offsets, attention_mask=torch.tensor([[0, 1, 1, 1, 1, 1]]))
    with pytest.raises(ValueError, match="from 0 to 6, got 0 to 12"):
        model(ids, cu_seq_lens_q=offsets * 2)


def two_turns(device):
    """Return a mask with every kind of padding, and steps that cut it in every way."""
    rows = [
        "1111111111111111111 1 1 1 000001111111111 1 1",
        "0000011111111111111 1 0 0 111111111111111 1 1",
        "1111101100111110000 0 0 0 000000000000000 1 1",
        "0000000000000000000 0 1 0 111111111111000 0 1",
    ]
    mask = torch.tensor([[int(bit) for bit in row.replace(" ", "")] for row in rows], device=device)
    return mask, [len(step) for step in rows[0].split()]


def each_row(mask):
    return [mask.bool() & row[:, None] for row in torch.eye(len(mask)).to(mask.device, torch.bool)]


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear", *SPARSE])
def test_gaps_in_the_mask(family, is_static, device):
    model, (mask, steps) = tiny(family).to(device), two_turns(device)
    ids = random_ids(*mask.shape, device)
    cache = _static_cache(model.config, 48) if is_static else None
    with OpCalls() as calls:
        logits = run_steps(patched(model), ids, steps, mask=mask, cache=cache)
    assert_each_as_if_alone(model, ids, logits, each_row(mask), calls.selections)


@pytest.mark.parametrize("family", ["qwen3_5", *SPARSE, "deepseek_v32"])
def test_generate_takes_a_second_turn_that_is_padded_on_its_left(family, device):
    model, mask = tiny(family).to(device), torch.ones(2, 31, dtype=torch.long, device=device)
    mask[0, :5] = mask[1, 20:26] = 0
    fused = patched(model)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with OpCalls() as calls:
        first = fused.generate(random_ids(2, 17, device), attention_mask=mask[:, :17], **options)
        ids = torch.cat([first.sequences, random_ids(2, 9, device)], dim=1)
        options["past_key_values"] = first.past_key_values
        second = fused.generate(ids, attention_mask=mask[:, :29], **options)
    passes = alone(model, second.sequences[:, :-1], each_row(mask), calls.selections)
    references = (torch.stack([row[-3:] for row in rows]) for rows in passes)
    assert_as_accurate(torch.stack(second.logits, dim=1), *references, MIXER_SLACK[device])


@pytest.mark.parametrize("family", SPARSE)
def test_sparse_layers_refuse_to_move_a_cached_gap(family):
    model, ids = patched(tiny(family)), random_ids(1, 5)
    cache = model(ids[:, :4], attention_mask=torch.tensor([[1, 0, 1, 1]])).past_key_values
    with pytest.raises(ValueError, match="already cached"):
        model(ids[:, 4:], attention_mask=torch.tensor([[1, 1, 0, 1, 1]]), past_key_values=cache)
