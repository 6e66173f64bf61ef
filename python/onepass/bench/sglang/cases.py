"""The batches that are timed, in groups that share an engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onepass.bench.sglang.batches import Batch
from onepass.bench.sglang.engine import CHUNK, DRAFT_TOKENS, MTP
from onepass.bench.sglang.model import Model
from onepass.bench.sglang.models import glm

PAGE = 256  # GLM's. The scheduler counts a prompt, and cuts it, in whole pages.
_STATES_PER_REQUEST = 6  # The engine admits fewer requests than asked, unless each has five.
_TP4_LAYERS = 12  # Both engines then fit in 80 GB. All the layers would not fit even once.


class Case(NamedTuple):
    """A batch of prompts. Its time is that of the prefill or, with ``steps``, of a later step.

    Attributes:
        name: The last part of its id.
        requests: How many prompts it has.
        length: The tokens of each.
        runs: The best of so many counts.
        steps: How many decode steps are timed.
        decoding: So many more requests, of a page each, decode beside the prompts' chunks.
        batches: The forward passes that the engine must make, if the case depends on them.
        description: What a table says of it.
    """

    name: str
    requests: int
    length: int
    runs: int
    steps: int = 0
    decoding: int = 0
    batches: tuple[Batch, ...] = ()
    description: str = ""


class Group(NamedTuple):
    """Cases, and their engine's options.

    With a ``rank``, only the model of that name has the group, and runs it at that rank's widths.
    """

    cases: tuple[Case, ...]
    options: Mapping[str, Any]
    rank: Model | None = None
    most_layers: int | None = None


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


_PLAIN = (
    Case("prefill-8k", requests=1, length=8192, runs=5, description="one prompt of 8192 tokens"),
    Case(
        "prefill-32k",
        requests=1,
        length=32768,
        runs=3,
        description=f"one prompt of 32,768 tokens, in chunks of {CHUNK}",
    ),
    Case("decode-b1", requests=1, length=8192, runs=2, steps=256),
    Case("decode-b32", requests=32, length=2560, runs=2, steps=256),
)
_SPECULATIVE = (Case(f"verify-b8-n{DRAFT_TOKENS}", requests=8, length=2560, runs=2, steps=128),)
GROUPS = (
    Group(_PLAIN, {"cuda_graph_bs_decode": [1, 32]}),
    Group(_SPECULATIVE, {"cuda_graph_bs_decode": [8], "max_running_requests": 8, **MTP}),
    *_prefill_groups(CHUNK),
)


def case_id(model: Model, case: Case) -> str:
    """Return the case's name in a record, which patterns are matched with."""
    return f"sglang/{model.name}/{case.name}"


def cases_of(model: Model) -> dict[str, Case]:
    """Return the model's cases by id, in the order in which they are timed."""
    groups = (group for group in GROUPS if not group.rank or group.rank.name == model.name)
    return {case_id(model, case): case for group in groups for case in group.cases}
