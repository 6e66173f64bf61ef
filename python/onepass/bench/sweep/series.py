"""The series of sizes.

Close neighbours lie on the two sides of a threshold in a plan, for 132 multiprocessors. The last
size is ten times the benchmark's largest, or the most that the operation takes.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from onepass.bench.case import Case
from onepass.bench.cases.delta import KdaPrepare
from onepass.bench.cases.delta_layer import DeltaMixer, DeltaStep, DeltaVerify
from onepass.bench.cases.ffn import SwigluQuant
from onepass.bench.cases.fp8_ffn import Fp8Ffn, GateUp
from onepass.bench.cases.gqa import GqaDecode, GqaPrefill
from onepass.bench.cases.hyper import Hyper
from onepass.bench.cases.masked import GroupedMaskedBatch, LatentMaskedBatch, MaskedDecode, MaskScan
from onepass.bench.cases.masked_sweep import MaskedSweep
from onepass.bench.cases.norm import MtpNorm, MtpProject
from onepass.bench.cases.select_append import SelectAppend
from onepass.bench.cases.select_keys import SelectKeys
from onepass.bench.cases.sparse import SparseDecode, SparsePrefill
from onepass.bench.cases.top_k import TopK
from onepass.bench.sweep.cases import ExpertSwiglu, RmsNorm, SparseAppend


class Series(NamedTuple):
    """One operation along one axis. The name is that axis, after the sizes that stay fixed."""

    name: str
    case_at: Callable[[int], Case[Any]]
    sizes: tuple[int, ...]

    @property
    def id(self) -> str:
        """The series' name on the command line."""
        return f"{self.case_at(self.sizes[0]).family}/{self.name}"


def _delta() -> Iterator[Series]:
    yield Series("h64-tokens", lambda n: KdaPrepare("", 64, (n,)), (1, 9, 65, 257, 2048, 81_920))
    yield Series("t2048-heads", lambda n: KdaPrepare("", n, (2048,)), (1, 8, 9, 64, 640))
    yield Series("h64-t16-sequences", lambda n: KdaPrepare("", 64, (16,) * n), (1, 65, 512))
    yield Series(
        "h64-tokens", lambda n: DeltaMixer("", (64, 64), (n,)), (1, 64, 65, 257, 2048, 8192, 81_920)
    )
    yield Series(
        "t2048-heads",
        lambda n: DeltaMixer("", (n, n), (2048,)),
        (1, 8, 16, 17, 19, 20, 24, 25, 33, 34, 66, 67, 96, 133, 640),
    )
    yield Series(
        "h64-t256-sequences", lambda n: DeltaMixer("", (64, 64), (256,) * n), (1, 2, 3, 33, 320)
    )
    yield Series(
        "h8-t1024-sequences",
        lambda n: DeltaMixer("", (8, 8), (1024,) * n),
        (1, 2, 3, 4, 5, 8, 9, 80),
    )
    yield Series(
        "h8-batch",
        lambda n: DeltaStep("", (8, 8), (1,) * n),
        (1, 4, 5, 8, 9, 16, 17, 33, 34, 131, 132, 320),
    )
    yield Series(
        "h64-batch", lambda n: DeltaStep("", (64, 64), (1,) * n), (1, 2, 3, 4, 5, 16, 17, 128, 1280)
    )
    yield Series(
        "gdn-h32-batch", lambda n: DeltaStep("", (16, 32), (1,) * n, "gdn"), (1, 2, 3, 8, 9, 65)
    )
    yield Series("h64-b32-tokens", lambda n: DeltaVerify("", (64, 64), (n,) * 32), (1, 2, 4, 5, 8))


def _norms() -> Iterator[Series]:
    yield Series("tokens", lambda n: RmsNorm("", n), (1, 132, 133, 1057, 8192, 81_920))
    yield Series(
        "t8192-width",
        lambda n: RmsNorm("", 8192, n),
        (64, 128, 136, 512, 520, 2880, 4096, 8192, 8200, 16_384),
    )
    yield Series("tokens", lambda n: MtpNorm("", n), (1, 66, 67, 529, 8192, 81_920))
    yield Series("t2048-width", lambda n: MtpNorm("", 2048, n), (512, 520, 4096, 7168, 16_384))
    yield Series(
        "tokens", lambda n: MtpProject("", n), (1, 8, 9, 32, 33, 64, 65, 257, 8192, 81_920)
    )
    yield Series(
        "t1-width",
        lambda n: MtpProject("", 1, n),
        (1024, 2048, 2176, 4224, 4352, 7168, 8448, 8576, 16_384),
    )


def _ffn() -> Iterator[Series]:
    yield Series("e32-rows", lambda n: ExpertSwiglu("", 32, n), (1, 9, 65, 256))
    yield Series("r16-experts", lambda n: ExpertSwiglu("", n, 16), (1, 8, 33, 257))
    yield Series("i12288-tokens", lambda n: SwigluQuant("", 12_288, n), (1, 65, 257, 8192, 81_920))
    yield Series("t2048-width", lambda n: SwigluQuant("", n, 2048), (128, 1152, 12_288, 122_880))
    yield Series(
        "i12288-tokens", lambda n: GateUp("", 12_288, n), (1, 64, 65, 256, 257, 8192, 81_920)
    )
    yield Series(
        "i12288-tokens",
        lambda n: Fp8Ffn("", 12_288, n),
        (1, 8, 9, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 1024, 1025, 8192, 81_920),
    )
    yield Series(
        "i2048-tokens",
        lambda n: Fp8Ffn("", 2048, n),
        (1, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 1024, 1025, 8192),
    )
    yield Series(
        "t1-width",
        lambda n: Fp8Ffn("", n, 1),
        (256, 2048, 2176, 4224, 4352, 8448, 8576, 16_896, 17_024, 122_880),
    )


def _gqa() -> Iterator[Series]:
    def chunk(batch: int, past: int) -> Callable[[int], Case[Any]]:
        return lambda n: GqaPrefill("", lengths=(past + n,) * batch, tokens=n)

    yield Series("tokens", chunk(1, 0), (8, 9, 128, 129, 512, 513, 1024, 1025, 2048, 8192, 81_920))
    yield Series("b8-after8192-tokens", chunk(8, 8192), (1, 2, 3, 4, 5, 8, 9, 32, 33, 65, 257))
    yield Series("b1-after32768-tokens", chunk(1, 32_768), (1, 8, 9, 32, 33, 64, 133, 512, 513))
    yield Series(
        "s256-batch", lambda n: GqaPrefill("", lengths=(256,) * n, tokens=256), (1, 2, 3, 33, 320)
    )
    yield Series(
        "s2048-head-size",
        lambda n: GqaPrefill("", lengths=(2048,), tokens=2048, head_size=n),
        (64, 80, 128, 144, 256, 512),
    )
    yield Series(
        "l4096-batch",
        lambda n: GqaDecode("", lengths=(4096,) * n),
        (1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 34, 65, 133, 640),
    )
    yield Series(
        "l4096-fp8-batch",
        lambda n: GqaDecode("", lengths=(4096,) * n, cache_dtype=torch.float8_e4m3fn),
        (1, 4, 5, 8, 9, 16, 17, 33, 34, 65),
    )
    yield Series(
        "l1024-kv2-packed-batch",
        lambda n: GqaDecode("", lengths=(1024,) * n, tokens=(1,) * n, max_tokens=1, heads=(8, 2)),
        (32, 128, 512, 2048, 8192),
    )
    yield Series(
        "b1-length",
        lambda n: GqaDecode("", lengths=(n,)),
        (65, 448, 449, 1024, 4032, 4033, 32_768, 327_680),
    )
    yield Series(
        "b1-kv1-length",
        lambda n: GqaDecode("", lengths=(n,), heads=(8, 1)),
        (1024, 4032, 4033, 32_768, 327_680),
    )
    yield Series(
        "b8-l8192-heads",
        lambda n: GqaDecode("", lengths=(8192,) * 8, heads=(n, 8)),
        (8, 64, 72, 128, 136, 320),
    )
    yield Series(
        "b8-l8192-head-size",
        lambda n: GqaDecode("", lengths=(8192,) * 8, head_size=n),
        (64, 80, 128, 144, 256, 512),
    )


def _masked() -> Iterator[Series]:
    yield Series("queries", lambda n: MaskScan("", n), (1, 16, 17, 44, 45, 133, 512, 5120))
    yield Series("g8-queries", lambda n: MaskScan("", n, group=8), (8, 128, 136, 640))
    yield Series(
        "q1-columns",
        lambda n: MaskScan("", 1, columns=n),
        (4096, 16_384, 49_152, 49_153, 131_072, 491_520, 524_296),
    )
    yield Series(
        "h16-columns",
        lambda n: MaskedDecode("", 16, 576, 512, columns=n),
        (2048, 8192, 49_152, 49_153, 491_520),
    )
    yield Series("heads", lambda n: MaskedDecode("", n, 576, 512), (8, 9, 32, 33, 64, 160))
    yield Series(
        "h24-d256-queries",
        lambda n: GroupedMaskedBatch("", 24, 2, 256, n),
        (1, 4, 5, 16, 17, 33, 34, 66, 67, 133, 640),
    )
    yield Series(
        "h64-d512-queries",
        lambda n: LatentMaskedBatch("", 64, 1, 512, n, 640),
        (1, 7, 8, 16, 17, 33, 34, 66, 67, 132, 133, 2048, 20_480),
    )
    yield Series(
        "dense-queries",
        lambda n: MaskedSweep("", n, 1),
        (1, 8, 16, 24, 25, 33, 65, 133, 257, 528, 529, 1056, 1057),
    )


def _sparse() -> Iterator[Series]:
    yield Series("tokens", lambda n: SparseAppend("", n), (1, 65, 1057, 8192, 81_920))
    yield Series(
        "h8-queries",
        lambda n: SparsePrefill("", 8, n),
        (65, 132, 133, 264, 265, 392, 393, 1057, 4096, 40_960),
    )
    yield Series(
        "h8-overlap-queries",
        lambda n: SparsePrefill("", 8, n, kept=0.8),
        (392, 393, 528, 529, 1056, 1057),
    )
    yield Series("h64-queries", lambda n: SparsePrefill("", 64, n), (132, 133, 265, 4096, 40_960))
    yield Series(
        "q1024-heads",
        lambda n: SparsePrefill("", n, 1024),
        (8, 9, 16, 17, 32, 33, 64, 65, 128, 640),
    )
    yield Series(
        "h8-q1024-k",
        lambda n: SparsePrefill("", 8, 1024, listed=n),
        (65, 640, 2048, 3072, 3073, 20_480),
    )
    yield Series(
        "h8-fp8-batch",
        lambda n: SparseDecode("", 8, n, "fp8_656"),
        (1, 7, 8, 16, 17, 33, 34, 66, 67, 132, 133, 265, 1280),
    )
    yield Series(
        "h64-fp8-batch",
        lambda n: SparseDecode("", 64, n, "fp8_656"),
        (1, 7, 8, 16, 17, 33, 34, 66, 67, 132, 133, 320),
    )
    yield Series(
        "h8-b1-fp8-k",
        lambda n: SparseDecode("", 8, 1, "fp8_656", listed=n, cache_rows=32_768),
        (65, 511, 512, 2048, 20_480),
    )


def _select() -> Iterator[Series]:
    yield Series(
        "n32768-rows",
        lambda n: TopK("", n, 32_768, 512),
        (1, 33, 34, 66, 67, 132, 133, 264, 265, 4096, 40_960),
    )
    yield Series(
        "r1-columns",
        lambda n: TopK("", 1, n, 512),
        (1024, 16_352, 16_384, 32_768, 32_769, 2**17, 2**20, 2**22),
    )
    yield Series(
        "r512-columns",
        lambda n: TopK("", 512, n, 512),
        (1024, 12_288, 16_384, 16_385, 2**17, 2**17 + 1, 2**20),
    )
    yield Series("r64-n131072-k", lambda n: TopK("", 64, 2**17, n), (1, 65, 2048, 20_480))
    yield Series(
        "l49152-queries",
        lambda n: SelectKeys("", 1, 49_152, n),
        (1, 2, 12, 13, 133, 264, 265, 1057, 4096, 40_960),
    )
    yield Series(
        "b1-length",
        lambda n: SelectKeys("", 1, n, 1),
        (2048, 2304, 2**15, 2**17, 2**20, 10 * 2**20),
    )
    yield Series("q1024-length", lambda n: SelectKeys("", 1, n, 1024), (4096, 49_152, 491_520))
    yield Series(
        "l128k-batch", lambda n: SelectKeys("", n, 2**17, 1), (1, 8, 33, 34, 66, 67, 133, 320)
    )
    yield Series(
        "q1024-heads", lambda n: SelectKeys("", 1, 49_152, 1024, heads=n), (8, 32, 33, 64, 65, 128)
    )
    yield Series("batch", lambda n: SelectAppend("", n), (1, 32, 133, 320))
    yield Series("b1-tokens", lambda n: SelectAppend("", 1, n), (4, 257, 4096, 40_960))


def _hyper() -> Iterator[Series]:
    yield Series(
        "tokens", lambda n: Hyper("", n), (1, 8, 9, 65, 133, 256, 257, 512, 1057, 8192, 81_920)
    )
    yield Series(
        "t2048-width", lambda n: Hyper("", 2048, n), (512, 520, 2048, 2056, 4096, 4104, 7168, 8192)
    )
    yield Series("t1-width", lambda n: Hyper("", 1, n), (512, 4096, 8192))


SERIES: dict[str, Series] = {
    series.id: series
    for family in (_delta, _norms, _ffn, _gqa, _masked, _sparse, _select, _hyper)
    for series in family()
}
