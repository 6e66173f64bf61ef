"""Calls under autocast, and outside ``no_grad``."""

import pytest
import torch

import onepass
from models.families import FAMILIES, KINDS, tiny, tiny_llama
from models.harness import OpCalls, left_padding, patched, random_ids, row_errors, run_steps


def prompt_and_steps(model, ids):
    return run_steps(model, ids, [10, 1, 1], mask=left_padding(ids, [0, 3]))[:, 3:]


@pytest.mark.parametrize("family", FAMILIES)
def test_outside_no_grad_only_the_backward_pass_fails(device, family):
    model, ids = patched(tiny(family).to(device)), random_ids(2, 12, device)
    expected = prompt_and_steps(model, ids)
    with torch.enable_grad():
        actual = prompt_and_steps(model, ids)
        assert row_errors(actual.detach(), expected.float()).median() < 0.02
        with pytest.raises(RuntimeError, match="no backward pass"):
            model(ids).logits.sum().backward()


def test_a_head_on_a_frozen_backbone_gets_its_gradient():
    model, ids = patched(tiny_llama()), random_ids(2, 12)
    model.model.requires_grad_(False)
    with torch.enable_grad():
        model(ids).logits.sum().backward()
    expected = model.model(ids)[0].float().sum((0, 1))
    torch.testing.assert_close(model.lm_head.weight.grad[0].float(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(
    ("dtype", "other"), [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_autocast_to_the_other_type(device, family, dtype, other):
    model, ids = patched(tiny(family).to(device), dtype), random_ids(2, 12, device)
    expected = prompt_and_steps(model, ids)
    with torch.autocast(device, other), OpCalls() as calls:
        actual = prompt_and_steps(model, ids)
        assert torch.get_autocast_dtype(device) == other
    assert calls.counts
    assert actual.dtype == other
    assert row_errors(actual, expected.float()).median() < 0.03


def test_autocast_gets_its_type_back_after_an_error():
    model = patched(tiny_llama())
    with torch.autocast("cpu", torch.float16):
        with pytest.raises(ValueError, match="output_attentions"):
            model(random_ids(1, 4), output_attentions=True)
        assert torch.get_autocast_dtype("cpu") == torch.float16
    onepass.unpatch(model)
    assert not model.model._forward_pre_hooks
