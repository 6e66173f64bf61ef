"""A batch's chat, in which rows finish at different times and the next mask hides their pads."""

import pytest
import torch
from transformers import DynamicCache

from models.families import SPARSE, tiny
from models.harness import left_padding, patched, random_ids
from onepass.models.graphs.decoder import _static_cache

END, PAD, NEW_TOKENS = 1, 0, 5


def reply(model, ids, mask, cache, **options):
    """Generate, with a first row that ends at its second token."""

    def end_first_row(so_far, scores):
        scores = scores.clone()  # The returned logits may be this very tensor.
        scores[:, [END, PAD]] = -torch.inf
        if so_far.shape[1] == ids.shape[1] + 1:
            scores[0, END] = 1e4
        return scores

    options |= {"eos_token_id": END, "pad_token_id": PAD, "logits_processor": [end_first_row]}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    return model.generate(
        ids, attention_mask=mask, past_key_values=cache, max_new_tokens=NEW_TOKENS, **options
    )


def prompts(device="cpu"):
    ids = random_ids(2, 9, device)
    return ids * left_padding(ids, [0, 3])


def followed_up(output):
    return torch.cat([output.sequences, prompts(output.sequences.device)], dim=1)


def spy_on_lengths(model):
    lengths = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    return lengths


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear", *SPARSE, "deepseek_v32"])
def test_each_turn_gives_what_it_would_without_the_cache(family, is_static, device):
    model, ids = patched(tiny(family).to(device)), prompts(device)

    def new_cache():
        return _static_cache(model.config, 48) if is_static else DynamicCache(config=model.config)

    cache = new_cache()
    output = reply(model, ids, ids != PAD, cache)
    for _ in range(2):
        assert output.sequences[0, -3:].tolist() == [PAD] * 3
        ids = followed_up(output)
        output, expected = (reply(model, ids, ids != PAD, x) for x in (cache, new_cache()))
        assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))


@pytest.mark.parametrize(("family", "hides"), [("qwen3_5", False), ("llama", True)])
def test_a_cache_is_kept_if_it_can_be(family, hides):
    model, ids = patched(tiny(family)), prompts()
    first = reply(model, ids, ids != PAD, None)
    ids, lengths = followed_up(first), spy_on_lengths(model)
    mask = ids != PAD
    mask[:, 9 : 9 + NEW_TOKENS] |= not hides
    reply(model, ids, mask, first.past_key_values)
    assert lengths[0] == 1 + 9


@pytest.mark.parametrize("lacks", ["earlier ids", "earlier embeddings"])
def test_a_cache_that_the_ids_cannot_restore_is_not_emptied(lacks):
    model, ids = patched(tiny("deepseek_v32")), prompts()
    options = {}
    if lacks == "earlier embeddings":
        options["inputs_embeds"] = model.get_input_embeddings()(ids) * 2
    first = reply(model, ids, ids != PAD, None, **options)
    ids, cache = followed_up(first), first.past_key_values
    length = cache.get_seq_length()
    with pytest.raises(ValueError, match="already cached"):
        reply(model, ids[:, length:] if lacks == "earlier ids" else ids, ids != PAD, cache)
    assert cache.get_seq_length() == length


def test_a_cache_with_an_image_is_not_emptied():
    model, ids = patched(tiny("glm5_next")), prompts()
    model.config.image_token_id = int(ids[0, 4])
    first = reply(model, ids, ids != PAD, None)
    ids = followed_up(first)
    with pytest.raises(ValueError, match="already cached"):
        reply(model, ids, ids != PAD, first.past_key_values)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_drafts_refuse_a_cache_that_they_would_fill_twice(family):
    model, ids = patched(tiny(family)), random_ids(1, 9)
    cache = model(ids[:, :6], use_cache=True).past_key_values
    with pytest.raises(ValueError, match="whole conversation"):
        model.generate(ids, past_key_values=cache, prompt_lookup_num_tokens=2, max_new_tokens=3)
    assert cache.get_seq_length() == 6
