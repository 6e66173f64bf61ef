"""The whole demo, shrunk to take seconds."""

import importlib.util
import sys

import huggingface_hub
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from models.families import GLM, VOCABULARY, tiny_llama
from onepass import cli, demo
from onepass.demo import checkpoint, glm_slice, ops
from onepass.models.fused import layers

DENSE = {"mlp_layer_types": ["dense"] * GLM["num_hidden_layers"]}


@pytest.fixture(autouse=True)
def _shrink(monkeypatch):
    monkeypatch.setattr(demo, "cuda_problem", lambda: "not wanted here")
    monkeypatch.setattr(checkpoint, "NEW_TOKENS", 4)
    monkeypatch.setattr(glm_slice, "CONFIG", GLM | {"index_topk": 64} | DENSE)
    monkeypatch.setattr(glm_slice, "PROMPT_TOKENS", 24)
    monkeypatch.setattr(glm_slice, "DECODE_STEPS", 4)
    monkeypatch.setattr(ops, "TOKENS", {"cpu": 4, "cuda": 4})


def _save(model, folder):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def llama(tmp_path):
    return _save(tiny_llama(), tmp_path)


@pytest.mark.heavy
def test_a_folder(llama, device, monkeypatch, capsys):
    if device == "cuda":
        monkeypatch.setattr(demo, "cuda_problem", lambda: None)
    assert cli.main(["demo", llama, "--prompt", "w5 w6 w7"]) == 0
    output = capsys.readouterr().out
    for text in ("Backend: ", "| w", "RANDOM WEIGHTS", "GraphDecoder"):
        assert text in output
    assert f"All {8 if device == 'cuda' else 7} comparisons" in output
    for text in ("gqa", "delta_mixer", "sparse_attention", "hyper_connection", "kda_prepare"):
        assert text in output


@pytest.mark.parametrize("factor", [-1.0, torch.nan])
def test_a_wrong_op_fails_it(factor, llama, monkeypatch, capsys):
    swiglu = layers.swiglu
    monkeypatch.setattr(layers, "swiglu", lambda *args, **kwargs: factor * swiglu(*args, **kwargs))
    assert cli.main(["demo", llama]) == 1
    assert "FAILED: the self-check found swiglu" in capsys.readouterr().out
    monkeypatch.setattr("onepass.models.patching.self_check", lambda *_: {})
    assert cli.main(["demo", llama]) == 1
    assert "FAILED: onepass disagrees with stock on generate" in capsys.readouterr().out


def test_offline_it_says_so_and_runs_the_rest(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert cli.main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "offline" in output
    assert "All 5 comparisons agree" in output


@pytest.mark.parametrize(("model", "status"), [([], 0), (["a/name"], 1)])
def test_without_transformers_it_runs_the_ops(model, status, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert cli.main(["demo", *model]) == status
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.startswith("All 3 comparisons agree")
    assert "pip install 'transformers" in last_line


def test_stock_does_not_get_an_installed_fla(tmp_path, monkeypatch):
    """Its first call would compile for minutes on a GPU, and fail on the CPU."""
    (tmp_path / "fla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "fla")
    seen = []

    def compare(*_):
        seen.append(importlib.util.find_spec("fla"))
        return []

    monkeypatch.setattr(checkpoint, "compare", compare)
    monkeypatch.setattr(glm_slice, "compare", compare)
    assert cli.main(["demo"]) == 0
    assert seen == [None, None]


def test_a_folder_with_no_model_fails_it(tmp_path, capsys):
    assert cli.main(["demo", str(tmp_path)]) == 1
    assert "cannot load it" in capsys.readouterr().out


def test_a_model_with_no_adapter_fails_it(tmp_path, capsys):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=1))
    assert cli.main(["demo", _save(model, tmp_path)]) == 1
    assert "no adapter for GPT2LMHeadModel" in capsys.readouterr().out
