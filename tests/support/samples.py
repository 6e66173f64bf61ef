"""A typical call of every operation, for the tests that treat all operations alike.

Building a sample twice gives the same shapes, but other values, lengths, slots and masks. What a
sample's operation must not read is NaN.
"""

import dataclasses
import math

import torch

import onepass
from support import cuda_only_cases
from support.attention import indices_call, masked_call, random_mask
from support.call import Call
from support.delta import kda_call
from support.delta_layer import mixer_call, step_call
from support.ffn import swiglu_call
from support.fp8 import quantized
from support.fp8_ffn import ffn_call, gate_up_call
from support.gqa import gqa_call, packed
from support.gqa_layout import requests_of
from support.hyper import hyper_call
from support.norm import mtp_call, norm_call, project_call
from support.select_cache import Writer
from support.select_keys import select_call
from support.sparse import key_list, overlapping_lists, random_lists, sparse_call
from support.sparse_cache import append_call
from support.tensors import guarded, ints
from support.top_k import top_k_call

BF16 = torch.bfloat16


@dataclasses.dataclass(frozen=True)
class AppendCall(Call):
    """A call of select_append, whose reference also needs the tokens of the calls before it."""

    writer: Writer | None = None


def _rms_norm():
    return norm_call(BF16, (3, 5, 256), with_residual=True, with_gate=True)


def _with_positions(call):
    positions = torch.randperm(len(call["embeddings"])) // 2
    call["embeddings"][positions == 0] = math.nan
    return call.replace(positions=positions)


def _mtp_norm(**options):
    return _with_positions(mtp_call(BF16, (5, 256), **options))


def _mtp_project(**options):
    return _with_positions(project_call(BF16, (5, 256, 264), **options))


def _swiglu(**options):
    return swiglu_call(BF16, (3, 5, 256), limit=7.0, **options)


def _swiglu_experts():
    call = _swiglu(counts=torch.randperm(6)[:3])
    call["gate_up"][torch.arange(5) >= call["counts"][:, None]] = math.nan
    return quantized(call, "packed")


def _fp8_layer(build, shape=(5, 384, 256), **options):
    return build(BF16, shape, exact=False, limit=10.0, **options)


def _fp8_prompt(build, **options):
    return _fp8_layer(build, (4100, 1152, 640), **options)


def _kda_prepare():
    lengths = torch.randint(20, (4,)).tolist()
    slots, destinations = torch.randperm(9)[:8].int().chunk(2)
    options = {"slots": slots, "dst_slots": destinations, "bias": torch.randn(6 * 128)}
    return kda_call(BF16, lengths, heads=(2, 2), spare_rows=80 - sum(lengths), **options)


def _delta_mixer():
    lengths = torch.randint(50, 100, (3,)).tolist()
    slots, conv_slots = (torch.randperm(10)[:9].int().view(3, 3) for _ in range(2))
    options = {
        "slots": slots[:, 0].clone(),
        "conv_slots": conv_slots[:, 0].clone(),
        "has_history": torch.rand(3) < 0.7,
        "checkpoint_tokens": 64 * torch.randint(2, (3, 2)) * (ints(lengths)[:, None] >= 64),
        "checkpoint_slots": slots[:, 1:].clone(),
        "checkpoint_conv_slots": conv_slots[:, 1:].clone(),
    }
    return mixer_call(
        BF16, lengths, heads=(2, 4), pool=10, spare_rows=300 - sum(lengths), **options
    )


def _delta_step():
    lengths = torch.randint(1, 4, (3,)).tolist()
    options = {"width": 3, "spare_rows": 10 - sum(lengths), "conv_slots": torch.randperm(3)}
    return step_call(BF16, lengths, heads=(2, 4), **options)


def _gqa_call(lengths, **options):
    """The rotary tables' rows too are NaN unless a token has their position."""
    call = gqa_call(BF16, lengths, **options)
    _, tokens, slots = requests_of(call).tokens()
    rows = slots if call.get("positions") is None else call["positions"].flatten()[tokens]
    is_unused = torch.ones(len(call["cos"]), dtype=torch.bool)
    is_unused[rows] = False
    call["cos"][is_unused] = call["sin"][is_unused] = math.nan
    return call


def _gqa(batch, capacity):
    lengths = torch.randint(2, capacity + 1, (batch,)).tolist()
    options = {"positions": torch.randint(capacity, (batch, 2)), "sinks": torch.randn(6)}
    return _gqa_call(lengths, tokens=2, heads=(6, 3), capacity=capacity, **options)


def _gqa_packed(capacity, **options):
    """Prompts and decodes over shuffled pages, with padding after them."""
    counts = torch.randint(12, (4,)).tolist()
    lengths = torch.randint(12, 100, (4,)).tolist()
    lengths[torch.randint(4, ())] = int(torch.randint(capacity // 2, capacity, ()))
    options |= {"heads": (6, 3), "page_size": 16, "pool": capacity // 16 + 24, "capacity": capacity}
    return _gqa_call(lengths, **packed(counts, (0, 48 - sum(counts))), **options)


def _gqa_skewed():
    lengths = torch.tensor([16000, 700, 30, 2])[torch.randperm(4)].tolist()
    return _gqa_call(lengths, heads=(8, 2), page_size=64, pool=270, codes="int8")


def _gqa_read():
    lengths = torch.randint(20, 61, (3,)).tolist()
    options = {"q_lens": torch.randint(15, 21, (3,)), "first_slots": torch.randint(9, (3,))}
    options |= {"reads_only": True, "bias_axes": "BSH", "with_log_sum_exp": True, "lookahead": None}
    return _gqa_call(lengths, tokens=20, heads=(6, 3), capacity=60, **options)


def _gqa_past():
    lengths = torch.randint(2, 31, (3,)).tolist()
    return _gqa_call(lengths, tokens=2, heads=(6, 3), capacity=30, past_capacity=28)


def _masked_attention(*shape):
    return masked_call(BF16, random_mask(*shape, density=0.1), heads=(6, 3), sinks=torch.randn(6))


def _masked_latent(*, k, **args):
    """The many-rows core needs ``v`` to be ``k``, which two arguments would not be in a copy."""
    return onepass.masked_attention(k=k, v=k, **args)


def masked_batch(heads, queries):
    mask = random_mask(1, queries, 200, density=0.7)
    call = masked_call(BF16, mask, heads=(heads, 1), head_sizes=(512, 512))
    return Call(_masked_latent, {name: arg for name, arg in call.args.items() if name != "v"})


def sparse_sample(layout, heads, queries, width):
    def lists(width):
        return {
            "indices": random_lists(queries, width, 257) - 1,
            "lengths": torch.randint(width // 2, width + 1, (queries,)),
            "capacity": 256,
        }

    extra = key_list(BF16, layout=layout, kv_heads=heads[1], page_size=2, **lists(20))
    call = sparse_call(BF16, layout=layout, heads=heads, extra=extra, **lists(width))
    return call.replace(sinks=torch.randn(heads[0]))


def _sparse_prefill(heads, queries):
    lists = overlapping_lists(queries, 96, 2048)
    return sparse_call(BF16, lists, heads=(heads, 1), capacity=2048)


def _sparse_append(row_format=None, **options):
    call = append_call(BF16, torch.randperm(65)[:9] - 1, row_format, **options)
    return call.replace(cache=guarded(call["cache"].view(torch.uint8))) if row_format else call


def _top_k(rows, columns, k):
    starts, ends = torch.randint(columns // 4, (2, rows), dtype=torch.int32)
    return top_k_call(torch.randn(rows, columns), k, starts=starts, ends=columns - ends)


def _select_keys():
    lengths = torch.randint(20, 91, (3,)).tolist()
    return select_call("bf16", lengths, 5, capacity=90, exact=False)


def _select_keys_packed():
    """Prompts and decodes over shuffled pages, with padding after them, listed as rows."""
    lengths, counts = torch.randint(50, 256, (3,)).tolist(), torch.randint(8, (3,)).tolist()
    options = {"page_size": 16, "capacity": 64, "pages": 13, "margins": (0, 24 - sum(counts))}
    options |= {"row_offsets": torch.randint(9, (3,)), "row_table": torch.randperm(27).view(3, 9)}
    options |= {"pool_size": 4, "listing": "tokens_and_tail", "row_page_size": 32}
    return select_call("bf16-fp8", lengths, counts, **options)


def _select_keys_skewed():
    longest = 40_000
    lengths = torch.tensor([longest, 700, 30, 2])[torch.randperm(4)].tolist()
    options = {"page_size": 64, "capacity": longest, "heads": 32, "k": 512}
    return select_call("fp8", lengths, 2, exact=False, **options)


def _select_keys_chunks():
    """With room for 2²² keys, the scores of about 30 queries fill the GPU's workspace."""
    lengths = torch.randint(100, 500, (2,)).tolist()
    return select_call("bf16", lengths, 40, page_size=1024, capacity=2**22, heads=2, exact=False)


def _select_append(tokens, **options):
    lengths = torch.randint(10, 33, (3,)).tolist()
    writer = Writer(BF16, lengths, capacity=8, take_back=2, **options)
    pasts = (torch.tensor(lengths) - torch.tensor(tokens)).tolist()
    writer.call(pasts, pasts).run()
    call = writer.call(lengths, tokens, (0, 0 if isinstance(tokens, int) else 30 - sum(tokens)))
    return AppendCall(**vars(call), writer=writer)


SAMPLES = {
    "rms_norm": _rms_norm,
    "rms_norm-fp8": lambda: quantized(_rms_norm(), "column_major"),
    "mtp_norm": _mtp_norm,
    "mtp_norm-write_back": lambda: _mtp_norm(write_back=True),
    "mtp_project": _mtp_project,
    "mtp_project-write_back": lambda: _mtp_project(write_back=True),
    "swiglu": lambda: _swiglu(separate=True),
    "swiglu-fp8": lambda: quantized(_swiglu(), "tma_aligned"),
    "swiglu-experts": _swiglu_experts,
    "fp8_gate_up": lambda: _fp8_layer(gate_up_call, separate=True, scale_layout="tma_aligned"),
    "fp8_gate_up-16-bit": lambda: _fp8_layer(gate_up_call, coded=False, scale_layout="packed"),
    "fp8_gate_up-long": lambda: _fp8_prompt(gate_up_call),
    "fp8_ffn": lambda: _fp8_layer(ffn_call, separate=True),
    "fp8_ffn-16-bit": lambda: _fp8_layer(ffn_call, coded=False),
    "fp8_ffn-long": lambda: _fp8_prompt(ffn_call, coded=False),
    "kda_prepare": _kda_prepare,
    "delta_mixer": _delta_mixer,
    "delta_step": _delta_step,
    "gqa": lambda: _gqa(3, 200),
    "gqa-long": lambda: _gqa(1, 8192),
    "gqa-skewed-long": _gqa_skewed,
    "gqa-packed": lambda: _gqa_packed(112, codes="e4m3", scales="channel", norm_type=BF16),
    "gqa-packed-long": lambda: _gqa_packed(8192),
    "gqa-packed-decode": lambda: _gqa_packed(112, max_tokens=11),
    "gqa-read": _gqa_read,
    "gqa-past": _gqa_past,
    "masked_attention": lambda: _masked_attention(3, 3, 200),
    "masked_attention-long": lambda: _masked_attention(1, 1, 49152),
    "masked_attention-batch-long": lambda: masked_batch(8, 1050),
    "masked_attention-wide-batch-long": lambda: masked_batch(64, 140),
    "mask_to_indices": lambda: indices_call(random_mask(5, 200, density=0.1), 50, group=2),
    "mask_to_indices-long": lambda: indices_call(random_mask(1, 49152, density=0.04), 2048),
    "sparse_attention": lambda: sparse_sample("256", (6, 3), 3, 70),
    "sparse_attention-fp8": lambda: sparse_sample("fp8_656", (64, 1), 2, 70),
    "sparse_attention-long": lambda: sparse_sample("fp8_584", (8, 1), 1, 2051),
    "sparse_attention-wide-long": lambda: sparse_sample("576", (64, 1), 1, 2051),
    "sparse_attention-prefill-long": lambda: _sparse_prefill(8, 1060),
    "sparse_attention-wide-prefill-long": lambda: _sparse_prefill(64, 140),
    "sparse_append": lambda: _sparse_append(heads=2, width=256),
    "sparse_append-fp8": lambda: _sparse_append("fp8_656"),
    "top_k": lambda: _top_k(5, 300, 20),
    "top_k-long": lambda: _top_k(2, 70_000, 512),
    "select_keys": _select_keys,
    "select_keys-packed": _select_keys_packed,
    "select_keys-skewed-long": _select_keys_skewed,
    "select_keys-chunks-long": _select_keys_chunks,
    "select_append": lambda: _select_append(5),
    "select_append-packed": lambda: _select_append(
        torch.randint(10, (3,)).tolist(), codes=True, page_size=4, pages=7
    ),
    "hyper_connection": lambda: hyper_call(BF16, (9, 264)),
    "hyper_connection-write_back": lambda: hyper_call(BF16, (9, 264), read=None),
    "hyper_connection-collapse": lambda: hyper_call(BF16, (9, 264), write=False, read="learned"),
    "hyper_connection-long": lambda: hyper_call(BF16, (1100, 1024)),
}
"""Builders by name. Up to any hyphen, a name is that of the C operation."""

LONG = [name for name in SAMPLES if name.endswith("-long")]
SMALL = [name for name in SAMPLES if name not in LONG]
_PARTLY_WRITTEN = ("swiglu-experts", "sparse_append", "select_append")
FULLY_WRITTEN = [name for name in SMALL if not name.startswith(_PARTLY_WRITTEN)]

every_sample = cuda_only_cases("name", SMALL, LONG)
"""Parametrises ``device`` and ``name``. The long samples are for paths that only the GPU has."""


def op_of(name):
    return name.partition("-")[0]


def sample(name, device):
    """Build a sample on ``device``, which need not be the default."""
    with torch.device(device):
        return SAMPLES[name]()


def is_dense(call, argument):
    """Return whether an argument is one of the small weights, which must be contiguous."""
    return argument.endswith(("weight", "position_bias")) and not is_product_weight(call, argument)


def is_product_weight(call, argument):
    """Return whether an argument is the weight of a matrix product, or that weight's scales."""
    if call.op in (onepass.mtp_project, onepass.hyper_connection):
        return argument == "weight"
    return argument.rpartition("_")[0] in ("gate_up", "up", "down")
