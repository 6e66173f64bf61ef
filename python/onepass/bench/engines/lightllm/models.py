"""The shared shapes of model, and the files from which LightLLM starts one."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onepass.bench.engines.model import Model
from onepass.bench.engines.models import qwen

# The engine reads a config without transformers, and so without its defaults.
_DEFAULTS = {
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
}

# The engine joins the delta rule's two narrow gates to its input projection. Their rows fill no
# block of 128, so it cannot quantise that matrix. Checkpoints keep a draft's input in 16 bits too.
_ALWAYS_16_BITS = ("in_proj_weight", "eh_proj")


def write_formats(folder: Path, quant_type: str, unquantized: Iterable[str] = ()) -> Path:
    """Write a file for ``--quant_cfg``, which leaves these projections in 16 bits too."""
    exceptions = [{"name": name, "quant_type": "none"} for name in (*_ALWAYS_16_BITS, *unquantized)]
    path = folder / "formats.yaml"
    path.write_text(json.dumps({"quant_type": quant_type, "mix_bits": exceptions}))
    return path


def write_tokenizer(folder: Path) -> None:
    """Give each token of the folder's model its number as its text. The server needs some text."""
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel

    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    vocabulary = {str(token): token for token in range(text["vocab_size"])}
    Tokenizer(WordLevel(vocabulary, unk_token="0")).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _config(shared: Callable[[int], dict[str, Any]], layers: int) -> dict[str, Any]:
    config = shared(layers)
    del config["quantization_config"]  # The engine ignores it, and takes formats from its flags.
    text = config.get("text_config", config)
    text |= _DEFAULTS | text
    return config


def _adapted(model: Model) -> Model:
    """The engine's norms hold their weights with the 1 already added, as the common ones do."""
    config = partial(_config, model.config)
    return replace(model, config=config, typical={}, varied={}, after_stages=())


MODELS = {qwen.QWEN3_5.name: _adapted(qwen.QWEN3_5)}
