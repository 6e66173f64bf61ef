"""When the engine's scheduler launches each decode step."""

import time
from typing import Any, TypedDict

# The scheduler notes the decode steps of requests whose ids start with this.
PACED = "paced"


class Tick(TypedDict):
    """A decode step: when it was launched, its batch, and its shortest and longest request."""

    seconds: float
    requests: int
    shortest: int
    longest: int
    in_graph: bool


def is_paced(batch: Any) -> bool:
    """Return whether a scheduler's batch is a decode step whose requests ask to be timed."""
    return bool(batch.forward_mode.is_decode() and batch.reqs[0].rid.startswith(PACED))


def tick(batch: Any, result: Any) -> Tick:
    """Describe the step that has just been launched, without waiting for the GPU.

    The scheduler runs at most one step ahead of the GPU, so its launches have the steps' pace.
    """
    lengths = [request.seqlen for request in batch.reqs]
    return Tick(
        seconds=time.perf_counter(),
        requests=len(lengths),
        shortest=min(lengths),
        longest=max(lengths),
        in_graph=bool(result.can_run_cuda_graph),
    )
