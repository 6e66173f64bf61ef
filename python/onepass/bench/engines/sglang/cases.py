"""The batches that are timed in SGLang, with the options of each group's engine."""

from onepass.bench.engines.cases import CHUNK, DRAFT_TOKENS, PAGE, PLAIN, Case, Group
from onepass.bench.engines.models import glm

MTP = {
    "speculative_algorithm": "EAGLE",
    "speculative_eagle_topk": 1,
    "speculative_num_steps": DRAFT_TOKENS - 1,
    "speculative_num_draft_tokens": DRAFT_TOKENS,
}

_STATES_PER_REQUEST = 6  # The engine admits fewer requests than asked, unless each has five.
_TP4_LAYERS = 12  # Both engines then fit in 80 GB. All the layers would not fit even once.


def _prefill_groups(chunk: int) -> tuple[Group, Group]:
    """Return the prefills of a server. Their options would change the other cases' times."""
    short, decoding, piece, chunks = PAGE // 2, chunk // PAGE, chunk - PAGE, 16
    prompts, longest = chunk // short, chunks * chunk
    cases = (
        Case(
            f"prefill-{prompts}x{short}",
            requests=prompts,
            length=short,
            runs=5,
            batches=((short,) * prompts,),
            description=f"{prompts} prompts of {short} tokens, as one batch",
        ),
        Case(
            f"mixed-b{decoding}",
            requests=1,
            length=2 * piece,
            runs=3,
            decoding=decoding,
            # The decoding requests' prompts fill a chunk, and their tokens then cost each a page.
            batches=((PAGE,) * decoding, *[(piece, *(1,) * decoding)] * 2),
            description=f"two chunks of {piece} tokens, each with a token of {decoding} requests",
        ),
        Case(
            f"prefill-{longest // 1024}k",
            requests=1,
            length=longest,
            runs=1,
            batches=((chunk,),) * chunks,
            description=f"one prompt of {longest:,} tokens, in chunks of {chunk}",
        ),
    )
    wide = Case(
        "prefill-tp4",
        requests=1,
        length=chunk,
        runs=5,
        batches=((chunk,),),
        description=f"one prompt of {chunk} tokens, on up to {_TP4_LAYERS} layers of a TP4 rank",
    )
    # No case here has a decode step, whose kernels would take longer to compile than all else.
    common = {"cuda_graph_backend_decode": "disabled"}
    server = {
        "context_length": longest + 2 * PAGE,
        "enable_mixed_chunk": True,
        "max_mamba_cache_size": _STATES_PER_REQUEST * prompts,
        "max_prefill_tokens": prompts * PAGE,
        "max_running_requests": prompts,
        "max_total_tokens": longest + 2 * chunk,
    }
    return (
        Group(cases, common | server, glm.MODEL),
        Group((wide,), common, glm.TP4_RANK, _TP4_LAYERS),
    )


_SPECULATIVE = (Case(f"verify-b8-n{DRAFT_TOKENS}", requests=8, length=2560, runs=2, steps=128),)
GROUPS = (
    Group(PLAIN, {"cuda_graph_bs_decode": [1, 32]}),
    Group(_SPECULATIVE, {"cuda_graph_bs_decode": [8], "max_running_requests": 8, **MTP}),
    *_prefill_groups(CHUNK),
)
