"""A gpt-oss checkpoint whose experts stay in MXFP4, against transformers' dequantised form."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

import onepass
from models.families import tiny
from models.harness import OpCalls, assert_as_accurate, narrowed, random_ids

NAME = "model.layers.0.mlp.experts"


@pytest.fixture
def checkpoint(tmp_path):
    """Write files with the names, shapes and types of OpenAI's. A row of scales has 6 bytes."""
    model = narrowed(tiny("gpt_oss", intermediate_size=192))
    state = model.state_dict()
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = state.pop(name).shape
        groups = (experts, rows, columns // 32)
        state[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(120, 123, groups, dtype=torch.uint8)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    model.config.save_pretrained(tmp_path)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


def _load(path, quantization, **options):
    options = {"dtype": torch.bfloat16, "quantization_config": quantization} | options
    return AutoModelForCausalLM.from_pretrained(path, **options)


def test_it_agrees_with_the_dequantized_model(checkpoint, device):
    model = _load(checkpoint, onepass.keep_mxfp4(), device_map=device)
    stock = _load(checkpoint, Mxfp4Config(dequantize=True)).to(device)
    ids = random_ids(2, 16, device)
    expected, exact = stock(ids).logits, stock.float()(ids).logits
    assert model.get_submodule(NAME).down_proj_blocks.dtype == torch.uint8
    with OpCalls() as calls:
        assert_as_accurate(model(ids).logits, expected, exact)
    assert calls.counts == {"moe": 2}

    report = onepass.patch(model)
    assert report.replaced[NAME] == "moe"
    assert not report.skipped
    assert_as_accurate(model(ids).logits, expected, exact)
    assert model.generate(ids, max_new_tokens=6, min_new_tokens=6).shape == (2, 22)


def test_it_saves_the_checkpoint_that_it_loaded(checkpoint):
    _load(checkpoint, onepass.keep_mxfp4()).save_pretrained(checkpoint / "again")
    folders = (checkpoint, checkpoint / "again")
    first, second = (load_file(folder / "model.safetensors") for folder in folders)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    first, second = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert second["quantization_config"] == first["quantization_config"]


def test_a_checkpoint_in_16_bits_is_refused(tmp_path):
    narrowed(tiny("gpt_oss")).save_pretrained(tmp_path)
    with pytest.raises(onepass.UnsupportedError, match="expected a checkpoint in MXFP4"):
        _load(tmp_path, onepass.keep_mxfp4())
