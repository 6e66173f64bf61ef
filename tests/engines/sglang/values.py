"""Prompts, and a check of the first layer's values, which are true even on the pretend GPU."""

import random

from engines.sglang.runs import TOKENS, VOCABULARY


def prompt(length, seed):
    """Two prompts with the same seed begin alike."""
    return random.Random(seed).choices(range(2, VOCABULARY), k=length)


def first_layer(run):
    """Return, for each request, the first delta layer's result at each position computed."""
    results = {reply["meta_info"]["id"]: {} for reply in run.replies}
    for step in run.ranks[0]:
        rows = iter(step.first_delta.float())
        for request, positions in step.positions.items():
            results[request] |= zip(positions, rows, strict=False)
    return list(results.values())


def cold_pass(launcher, model, batches, reply_length=2 * TOKENS, **options):
    """Prefill each prompt and its reply alone and at once, with no graph and no prefix cache."""
    texts = [[*text, *[0] * reply_length] for batch in batches for text in batch]
    cold = launcher.run(
        model,
        [[text] for text in texts],
        chunked_prefill_size=2048,
        disable_cuda_graph=True,
        disable_radix_cache=True,
        **options,
    )
    assert [step.mode for step in cold.ranks[0]].count("EXTEND") == len(texts)
    return cold


def assert_same_values(run, cold):
    """The first layer's input is the embedding, so its result depends on nothing but the text."""
    pairs = zip(first_layer(run), first_layer(cold), strict=True)
    for request, (served, whole) in enumerate(pairs):
        assert max(served) >= len(run.prompts[request]) + TOKENS - 2
        for position, row in served.items():
            distance = (row - whole[position]).norm() / whole[position].norm()
            assert distance < 0.02, f"request {request}, position {position}"
