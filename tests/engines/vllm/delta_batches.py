"""Every kind of batch that vLLM gives a delta layer, and the operations that each should take."""

from dataclasses import dataclass

DRAFTS = 2

STEP, MIXER = "delta_step", "delta_mixer"


@dataclass
class Request:
    """``accepted`` counts the last step's tokens that were kept, if this step verifies drafts."""

    tokens: int
    past: int = 64
    accepted: int = 0
    checkpoint: int = 0


@dataclass
class Batch:
    """``padding`` counts rows beyond the requests'."""

    requests: list[Request]
    operations: set[str]
    padding: int = 0
    has_tables: bool = True


_PADDING = Request(0, past=0)
_DRAFTING = [Request(3, accepted=2), Request(2, accepted=3), Request(1, accepted=1)]

BATCHES = {
    "decode": Batch([Request(1), Request(1)], {STEP}),
    "decode in a full graph": Batch([Request(1), _PADDING], {STEP}, padding=1),
    "decode in a breakable graph": Batch([Request(1)], {STEP}, padding=2),
    "verify": Batch([*_DRAFTING, _PADDING], {STEP}, padding=3),
    "prefill": Batch([Request(1, past=0), Request(2), Request(4, past=0)], {MIXER}, padding=1),
    "decode and prefill": Batch([Request(1), Request(2), Request(66, 0, 0, 64)], {STEP, MIXER}, 2),
    "verify and prefill": Batch([_DRAFTING[0], Request(1), Request(3, past=0)], {STEP, MIXER}, 1),
    "verify after a prefill": Batch([Request(3), _DRAFTING[2]], set()),
    "no tables": Batch([], set(), padding=2, has_tables=False),
}
