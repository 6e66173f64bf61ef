"""Which requests the engine's scheduler puts in a batch."""

from collections.abc import Callable
from typing import Any

from onepass.bench.engines.cases import Batch


def new_tokens(batch: Any) -> Batch:
    """Describe a scheduler's batch, of an engine without drafts."""
    return (1,) * len(batch.reqs) if batch.forward_mode.is_decode() else tuple(batch.extend_lens)


def admit_by_tokens(admit: Callable[..., Any], scheduler: Any, running_batch: Any) -> Any:
    """Let the prompts that wait for an idle engine form one batch, if their tokens fit a chunk.

    The engine charges each prompt whole pages, so it would fill only half of a chunk with prompts
    of half a page. A server's way round that is a larger chunk, which long prompts would get too.
    """
    chunk = scheduler.chunked_prefill_size
    waiting = sum(len(request.origin_input_ids) for request in scheduler.waiting_queue)
    if running_batch.is_empty() and scheduler.chunked_req is None and 0 < waiting <= chunk:
        scheduler.chunked_prefill_size = scheduler.max_prefill_tokens
    try:
        return admit(scheduler, running_batch)
    finally:
        scheduler.chunked_prefill_size = chunk
