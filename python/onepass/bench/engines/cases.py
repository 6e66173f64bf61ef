"""The batches that are timed, in groups that share an engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onepass.bench.engines.model import Model

CHUNK = 8192
DRAFT_TOKENS = 4
PAGE = 256  # GLM's. SGLang's scheduler counts a prompt, and cuts it, in whole pages.

# The new tokens of each request in one forward pass.
Batch = tuple[int, ...]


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


PLAIN = (
    Case("prefill-8k", requests=1, length=8192, runs=5, description="one prompt of 8192 tokens"),
    Case(
        "prefill-32k",
        requests=1,
        length=32768,
        runs=3,
        description=f"one prompt of 32,768 tokens, in chunks of up to {CHUNK}",
    ),
    Case("decode-b1", requests=1, length=8192, runs=2, steps=256),
    Case("decode-b32", requests=32, length=2560, runs=2, steps=256),
)
