"""The order of a sparse layer's calls in a step of a few tokens, on two streams.

The main stream's kernel comes first after each fork, since a replay keeps the branch that was
captured first on its stream. No tensor is freed before the streams have joined.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def absorb_and_select(
    side_stream: Any,
    *,
    queries: Callable[[], Sequence[Tensor]],
    append_keys: Callable[[], object] | None,
    append_latents: Callable[[], object],
    absorb: Callable[[Tensor], Tensor],
    select: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Return the absorbed queries and the lists. `queries` gives the indexer's ones second."""
    main, side = _streams(side_stream)
    side.wait_stream(main)
    q, index_q = queries()
    with torch.cuda.stream(side):
        if append_keys is not None:
            append_keys()
        has_keys = side.record_event()
        append_latents()
    side.wait_stream(main)
    main.wait_event(has_keys)
    lists = select(index_q)
    with torch.cuda.stream(side):
        absorbed = absorb(q)
    main.wait_stream(side)
    return absorbed, lists


def absorb_only(
    side_stream: Any,
    *,
    queries: Callable[[], Sequence[Tensor]],
    append_latents: Callable[[], object],
    absorb: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the absorbed queries of a layer that has been given its lists."""
    main, side = _streams(side_stream)
    side.wait_stream(main)
    (q,) = queries()
    with torch.cuda.stream(side):
        append_latents()
    absorbed = absorb(q)
    main.wait_stream(side)
    return absorbed


def _streams(side: Any) -> tuple[Any, Any]:
    """Outside a graph the host is the slower side, and a second stream would gain nothing."""
    main = torch.cuda.current_stream()
    forks = side is not None and torch.cuda.is_current_stream_capturing()
    return main, side if forks else main
