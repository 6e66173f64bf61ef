"""Two layers of GLM-5.3 Flash with random weights, stock and patched."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModel, Glm5NextTextConfig

from onepass.demo import graph
from onepass.demo.measure import Comparison, Timed, difference, say, show, show_report, timed
from onepass.models import patch
from onepass.models.step import cache_keyword

# The widths of one rank in eight-way tensor parallelism. The hidden size, latent size, head sizes
# and number of selected keys are the real ones.
CONFIG = {
    "vocab_size": 1024,
    "pad_token_id": 0,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],  # The config reads that as sparse.
    "mlp_layer_types": ["dense", "dense"],
    "intermediate_size": 1536,
    "linear_num_heads": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "index_kpool": 4,
}
PROMPT_TOKENS = 2304  # Sparse attention drops no key before the 2052nd token.
DECODE_STEPS = 16
TOLERANCE = 0.05
_CPU_WARM_UP_TOKENS = 64
_GPU_RUNS = 3


class _Run(NamedTuple):
    prefill: Timed[Tensor]
    decode: Timed[Tensor]


def compare(device: torch.device) -> list[Comparison]:
    """Compare the final hidden states of a long prompt, and of the steps that follow it."""
    say("One KDA layer and one sparse attention layer, with an eighth of the heads.")
    say("Both have dense feed-forward layers, where most of the real model's are MoE. Building...")
    config = Glm5NextTextConfig(**CONFIG)
    with device:
        model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.randint(1, config.vocab_size, (1, PROMPT_TOKENS + DECODE_STEPS), device=device)
    stock = _measure("stock", model, ids)
    show_report(patch(model))
    patched = _measure("patched", model, ids)

    def row(name: str, expected: Timed[Tensor], actual: Timed[Tensor], steps: int) -> Comparison:
        error = difference(actual.result, expected.result)
        return Comparison(name, expected.seconds / steps, actual.seconds / steps, error, TOLERANCE)

    comparisons = [
        row(f"prefill, {PROMPT_TOKENS} tokens", stock.prefill, patched.prefill, 1),
        row("decode, per token", stock.decode, patched.decode, DECODE_STEPS),
    ]
    if ids.is_cuda:
        replayed = graph.follow(model, ids, PROMPT_TOKENS)
        error = difference(replayed.result[1:], stock.decode.result[0])
        seconds = (stock.decode.seconds / DECODE_STEPS, replayed.seconds)
        comparisons.append(Comparison("the same, ours in a CUDA graph", *seconds, error, TOLERANCE))
    show(comparisons)
    return comparisons


def _measure(label: str, model: Any, ids: Tensor) -> _Run:
    say(f"Running {PROMPT_TOKENS} tokens and {DECODE_STEPS} decode steps, {label}...")
    if not ids.is_cuda:
        _run(model, ids[:, :_CPU_WARM_UP_TOKENS])
        return _run(model, ids)
    # GPU libraries prepare each new shape on first use, so the first of these is the warm-up.
    runs = [_run(model, ids) for _ in range(_GPU_RUNS)]
    return min(runs, key=lambda run: run.prefill.seconds + run.decode.seconds)


def _run(model: Any, ids: Tensor) -> _Run:
    cache, keyword = None, cache_keyword(model)

    def step(tokens: Tensor) -> Tensor:
        nonlocal cache
        output = model(tokens, use_cache=True, **{keyword: cache})
        cache = output.past_key_values
        hidden: Tensor = output.last_hidden_state
        return hidden

    prompt, rest = ids[:, :-DECODE_STEPS], ids[:, -DECODE_STEPS:].chunk(DECODE_STEPS, dim=1)
    prefill = timed(lambda: step(prompt), ids.device)
    decode = timed(lambda: torch.cat([step(token) for token in rest], dim=1), ids.device)
    return _Run(prefill, decode)
