"""Sharing GLM with the engine's specialized decode, which is its default on four or eight ranks.

In a full graph of few tokens, that runs a loop of its own over the layers' parts, and it wraps some
of their methods. Such batches stay wholly the engine's. So do their warm-ups, in which it compiles
the kernels that the loop calls.
"""

from functools import partial
from typing import Any

from onepass.engines.stage import Hook, UnservedError
from onepass.engines.vllm.runner import Runner

_MOST_TOKENS = 64

# These serve longer batches too, through methods that the engine has not wrapped.
_STAGES = ("kda", "hyper", "sparse", "ffn", "experts")


def is_on(runner: Runner) -> bool:
    """Return whether the runner's model has a specialized decode."""
    return any(getattr(each, "specialized_decode_config", None) for each in runner.model.modules())


def require_room(runner: Runner, stage: str) -> None:
    """Leave a stage that cannot work beside it. The draft model's may not have been built yet."""
    if is_on(runner) and (runner.is_draft or stage not in _STAGES):
        raise UnservedError("its specialized decode is on; decode_backend=stock turns that off")


def confine(hook: Hook) -> Hook:
    """Return the hook for only those batches that the specialized decode never takes."""
    caveat = f"above {_MOST_TOKENS} tokens, beside vLLM's specialized decode"
    return hook._replace(serves=partial(_serves, hook), caveat=f"{caveat} {hook.caveat}".strip())


def _serves(hook: Hook, /, *args: Any, **kwargs: Any) -> bool:
    from vllm.forward_context import get_forward_context, is_forward_context_available

    # This mask has an entry for each row of the batch, in a warm-up too.
    mask = get_forward_context().is_padding if is_forward_context_available() else None
    if mask is None or len(mask) <= _MOST_TOKENS:
        return False
    return hook.serves is None or hook.serves(*args, **kwargs)
