"""Text from a real checkpoint, stock and patched."""

import textwrap
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from onepass.demo import graph
from onepass.demo.measure import Comparison, Timed, difference, say, show, show_report, timed
from onepass.models import patch

NEW_TOKENS = 48
# bfloat16 rounding alone moves a small model's logits by a few percent.
TOLERANCE = 0.1


class UnavailableError(Exception):
    """The model cannot be loaded, or has nothing to patch."""


def compare(name: str, prompt: str, device: torch.device) -> list[Comparison]:
    """Generate with the stock and the patched model, and compare their logits at each step."""
    say("Loading...")
    model, tokenizer = _load(name)
    model.to(device)
    inputs = _encode(tokenizer, prompt).to(device)
    say(f"Prompt: {prompt}")
    stock = _generate("stock", model, tokenizer, inputs)

    with warnings.catch_warnings(action="ignore"):  # The report says the same.
        report = patch(model)
    show_report(report)
    if not report.replaced:
        raise UnavailableError("nothing was replaced, so there is nothing to compare.")
    if device.type == "cuda":
        say("The patched model's generate replays a CUDA graph for each token, if that is safe.")
    patched = _generate("patched", model, tokenizer, inputs)

    # One near-tie sends two greedy texts apart for good, so compare along the stock text.
    text, prompt_length = stock.result.sequences, inputs.input_ids.shape[1]
    logits = _follow(model, inputs, text)
    expected = torch.cat(stock.result.logits)
    same = int((logits.argmax(-1) == expected.argmax(-1)).sum())
    say(f"Along the stock text, both pick the same token at {same} of {len(logits)} steps.")
    before, after = (run.seconds / len(run.result.logits) for run in (stock, patched))
    error = difference(_centered(logits), _centered(expected))
    comparisons = [Comparison("generate, per token", before, after, error, TOLERANCE)]
    if len(logits) > 1 + graph.UNTIMED_STEPS:
        say("GraphDecoder replays a CUDA graph if it is on a GPU. Stock's time is generate's.")
        replayed = graph.follow(model, text[:, :-1], prompt_length)
        error = difference(_centered(replayed.result), _centered(expected))
        name = "GraphDecoder, per token"
        comparisons.append(Comparison(name, before, replayed.seconds, error, TOLERANCE))
    show(comparisons)
    return comparisons


def _load(name: str) -> tuple[Any, Any]:
    try:
        offline = not Path(name).is_dir() and _is_offline(name)
        if offline:
            say("This machine is offline, so only an earlier download will do.")
        options = {"local_files_only": offline}
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **options)
        return model, AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        detail = str(error).strip().partition("\n")[0]
        raise UnavailableError(f"cannot load it.\n({detail})") from error


def _is_offline(name: str) -> bool:
    """Ask the hub once. ``from_pretrained`` would retry for most of a minute."""
    try:
        file_exists(name, "config.json")
    except (HfHubHTTPError, HFValidationError):
        raise
    except Exception:  # The hub's releases differ in their HTTP client, and so in its errors.
        return True
    return False


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def _greedy(model: Any, inputs: Any, tokens: int, **options: Any) -> Any:
    greedy = {"do_sample": False, "num_beams": 1, "use_cache": True}
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, max_new_tokens=tokens, **greedy, **outputs, **options)


def _generate(label: str, model: Any, tokenizer: Any, inputs: Any) -> Timed[Any]:
    say(f"Generating, {label}...")
    # A GPU prepares each new shape and graph on first use, so there the warm-up is the whole run.
    _greedy(model, inputs, NEW_TOKENS if model.device.type == "cuda" else 2)
    run = timed(lambda: _greedy(model, inputs, NEW_TOKENS), model.device)
    answer = run.result.sequences[0, inputs.input_ids.shape[1] :]
    text = tokenizer.decode(answer, skip_special_tokens=True)
    say(textwrap.indent(textwrap.fill(text, 90), "  | "))
    return run


def _follow(model: Any, inputs: Any, text: Tensor) -> Tensor:
    """Return the logits that ``generate`` sees when it must choose the tokens of ``text``."""

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        return scores.scatter(1, text[:, ids.shape[1], None], torch.inf)

    tokens = text.shape[1] - inputs.input_ids.shape[1]
    return torch.cat(_greedy(model, inputs, tokens, logits_processor=[choose]).logits)


def _centered(logits: Tensor) -> Tensor:
    """Remove each row's mean, which the softmax ignores."""
    return logits.float() - logits.float().mean(-1, keepdim=True)
