"""Grouped-query attention over a cache: prompts, decode and verification."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from typing_extensions import override

from onepass.bench.case import Implementation, Series
from onepass.bench.cases.gqa_layer import GqaLayer


@dataclass(frozen=True)
class GqaPrefill(GqaLayer):
    """Many new tokens a request, so that the matrix products set the pace."""

    family = "gqa-prefill"
    work = (
        "`gqa` on `b` prompts of `s` tokens: unpack QKV, half-split RoPE, cache append and causal "
        "attention, with 32 query heads on 8 KV heads of size 128. `d` is another head size, `g1` "
        "has 32 KV heads and `g7` has 28 heads on 4. `gpt-oss` has 64 heads of size 64 on 8, a "
        "window of 128 and sinks. `page` is the size of shuffled pages, `fp8` an e4m3 cache, and "
        "`alone` neither rotates nor appends. `s64-after32768` is a chunk after a long past. "
        "`mixed` packs a prompt of 2048, a chunk of 1024 and 30 single tokens, all but the first "
        "ending at 4096. A peer's attention alone is given rotated queries and a finished cache; "
        "cuDNN needs an explicit mask for the chunk. FlashAttention 3 is timed only at head size "
        "128, without a window, softcap or 8-bit cache."
    )

    @property
    @override
    def flops(self) -> int:
        return 4 * self.scores * self.head_size

    @override
    def peers(self) -> Mapping[str, Implementation[Any]]:
        peers = dict(super().peers())
        if self._suits_flash_attention:
            peers["FlashAttention 3, attention alone"] = self._flash_attention_3_alone
        return peers


@dataclass(frozen=True)
class GqaDecode(GqaLayer):
    """One new token a request."""

    family = "gqa-decode"
    work = (
        "`gqa` on one token a request, with the work, heads and variants of `gqa-prefill`. `b` is "
        "the batch, `l` each request's length and `c` the cache's capacity, where that is larger. "
        "`skewed` has one request of 32,768 tokens and 63 of 256. An 8-bit cache has one scale. "
        "`h8` has 8 heads on 1, as one TP8 rank of a 70B model does."
    )


@dataclass(frozen=True)
class GqaVerify(GqaLayer):
    """A few drafted tokens a request."""

    family = "gqa-verify"
    work = "As `gqa-decode`, on `s` new tokens a request. cuDNN is given an explicit mask."


def _other_models(case: GqaLayer) -> list[GqaLayer]:
    name = case.variant
    return [
        replace(case, variant=f"{name}-d64", head_size=64),
        replace(case, variant=f"{name}-d256", head_size=256),
        replace(case, variant=f"{name}-g1", heads=(32, 32)),
        replace(case, variant=f"{name}-g7", heads=(28, 4)),
    ]


_GPT_OSS: dict[str, Any] = {"heads": (64, 8), "head_size": 64, "window": 128, "sinks": True}
_PROMPT = GqaPrefill("s8192", lengths=(8192,), tokens=8192)
_FEW_REQUESTS = GqaDecode("b8-l8192", lengths=(8192,) * 8)
_MANY_REQUESTS = GqaDecode("b64-l4096", lengths=(4096,) * 64)


def _chunk(batch: int, past: int) -> Callable[[int], GqaPrefill]:
    return lambda n: GqaPrefill("", lengths=(past + n,) * batch, tokens=n)


CASES = (
    GqaPrefill("s2048", lengths=(2048,), tokens=2048),
    GqaPrefill("b16-s300", lengths=(300,) * 16, tokens=300),
    _PROMPT,
    *_other_models(_PROMPT),
    replace(_PROMPT, variant="s8192-gpt-oss", **_GPT_OSS),
    replace(_PROMPT, variant="s8192-softcap", softcap=50.0),
    replace(_PROMPT, variant="s8192-page16", page_size=16),
    replace(_PROMPT, variant="s8192-fp8", cache_dtype=torch.float8_e4m3fn),
    replace(_PROMPT, variant="s8192-alone", fused=False),
    GqaPrefill("s64-after32768", lengths=(32_768 + 64,), tokens=64),
    GqaPrefill("mixed", lengths=(2048, *(4096,) * 31), tokens=(2048, 1024, *(1,) * 30)),
    *(GqaDecode(f"b1-l{length}", lengths=(length,)) for length in (1024, 8192, 32_768)),
    _FEW_REQUESTS,
    *_other_models(_FEW_REQUESTS),
    _MANY_REQUESTS,
    replace(_MANY_REQUESTS, variant="b64-l4096-gpt-oss", **_GPT_OSS),
    replace(_MANY_REQUESTS, variant="b64-l4096-page16", page_size=16),
    replace(_MANY_REQUESTS, variant="b64-l4096-page1", page_size=1),
    replace(_MANY_REQUESTS, variant="b64-l4096-fp8", cache_dtype=torch.float8_e4m3fn),
    replace(_MANY_REQUESTS, variant="b64-l4096-int8", cache_dtype=torch.int8),
    GqaDecode("b64-skewed", lengths=(32_768, *(256,) * 63)),
    GqaDecode("b16-l512-c32768", lengths=(512,) * 16, capacity=32_768),
    GqaDecode("h8-b100-l1500", lengths=(1500,) * 100, heads=(8, 1)),
    GqaVerify("b8-l8192-s4", lengths=(8192,) * 8, tokens=4),
)

SERIES = (
    Series("tokens", _chunk(1, 0), (8, 9, 128, 129, 512, 513, 1024, 1025, 2048, 8192, 81_920)),
    Series("b8-after8192-tokens", _chunk(8, 8192), (1, 2, 3, 4, 5, 8, 9, 32, 33, 65, 257)),
    Series("b1-after32768-tokens", _chunk(1, 32_768), (1, 8, 9, 32, 33, 64, 133, 512, 513)),
    Series(
        "s256-batch", lambda n: GqaPrefill("", lengths=(256,) * n, tokens=256), (1, 2, 3, 33, 320)
    ),
    Series(
        "s2048-head-size",
        lambda n: GqaPrefill("", lengths=(2048,), tokens=2048, head_size=n),
        (64, 80, 128, 144, 256, 512),
    ),
    Series(
        "l4096-batch",
        lambda n: GqaDecode("", lengths=(4096,) * n),
        (1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 34, 65, 133, 640),
    ),
    Series(
        "l4096-fp8-batch",
        lambda n: GqaDecode("", lengths=(4096,) * n, cache_dtype=torch.float8_e4m3fn),
        (1, 4, 5, 8, 9, 16, 17, 33, 34, 65),
    ),
    Series(
        "l1024-kv2-packed-batch",
        lambda n: GqaDecode("", lengths=(1024,) * n, tokens=(1,) * n, max_tokens=1, heads=(8, 2)),
        (32, 128, 512, 2048, 8192),
    ),
    Series(
        "b1-length",
        lambda n: GqaDecode("", lengths=(n,)),
        (65, 448, 449, 1024, 4032, 4033, 32_768, 327_680),
    ),
    Series(
        "b1-kv1-length",
        lambda n: GqaDecode("", lengths=(n,), heads=(8, 1)),
        (1024, 4032, 4033, 32_768, 327_680),
    ),
    Series(
        "b8-l8192-heads",
        lambda n: GqaDecode("", lengths=(8192,) * 8, heads=(n, 8)),
        (8, 64, 72, 128, 136, 320),
    ),
    Series(
        "b8-l8192-head-size",
        lambda n: GqaDecode("", lengths=(8192,) * 8, head_size=n),
        (64, 80, 128, 144, 256, 512),
    ),
)
