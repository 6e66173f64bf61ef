"""One fault for each family of kernels, and the tests that must catch it.

All faults go into one build. So a fault's tests must launch no other faulty kernel, and a fault
does not belong in a header that families share. None may hang a kernel or take it out of bounds.
"""

from typing import NamedTuple


class Tests(NamedTuple):
    path: str  # A file or a test, under tests/.
    keywords: str  # For pytest's -k.


class Fault(NamedTuple):
    mistake: str
    file: str  # Under src/ops/.
    old: str
    new: str
    tests: Tests


def _cases(*operations):
    keywords = " or ".join(f"[{operation}-" for operation in operations)
    return Tests("properties/test_operations.py::test_cuda_against_cpu", keywords)


_WINDOWS = "ops/test_gqa_scores.py::test_window"
_LENGTHS = "ops/test_sparse_attention.py::test_rows_beyond_a_length_are_never_followed"

CONTROL = _cases("mtp_norm", "mask_to_indices", "sparse_append")
"""These reach no fault, so they must pass in the same build."""

FAULTS = {
    "norm": Fault(
        "quantises a result that it has not rounded",
        "norm/rms_norm_rows.cu",
        "slice.quantize({unpack(rounded[0]), unpack(rounded[1])}, out, scales, row);",
        "slice.quantize(values, out, scales, row);",
        _cases("rms_norm"),
    ),
    "swiglu": Fault(
        "does not round the activation, outside the kernel for pairs",
        "ffn/swiglu_groups.cu",
        "swiglu_in_float(gate, up, params.steps)",
        "swiglu_in_float(gate, up, {params.steps.formula, false, params.steps.round_product})",
        _cases("swiglu"),
    ),
    "matmul-split-k": Fault(
        "rounds a part of a split sum",
        "matmul/split_k_sm90a.cu",
        "sums[0][i] += sums[1][i];",
        "sums[0][i] += round_to<T>(sums[1][i]);",
        _cases("mtp_project"),
    ),
    "matmul-persistent": Fault(
        "does not store the first token's scales",
        "matmul/wide_tile_sm90a.cuh",
        "&& row >= 0) out.scales.store",
        "&& row > 0) out.scales.store",
        _cases("fp8_gate_up"),
    ),
    "linear": Fault(
        "swaps the FP8 scales of neighbouring tokens",
        "linear/product.cuh",
        "(e % 2 == 0 ? first : second)",
        "(e % 2 == 0 ? second : first)",
        Tests("ops/test_linear.py::test_one_weight_alone", "fp8"),
    ),
    "linear-split-k": Fault(
        "leaves the last block of a full cluster out of the sum",
        "linear/linear_split_k_sm90.cu",
        "if (part < cluster_size())",
        "if (part < min(cluster_size(), 7))",
        Tests("ops/test_linear.py::test_widths_that_end_within_a_stage", "520 and plain"),
    ),
    "moe": Fault(
        "drops the last route of each sorted token",
        "moe/combine.cu",
        "lane_index() < top_k;",
        "lane_index() < top_k - 1;",
        _cases("moe"),
    ),
    "grouped_ffn": Fault(
        "gives half of the rows the weight of another",
        "moe/products_sm90a.cu",
        "weights[e / 2 % 2] * round_to<T>(sum)",
        "weights[0] * round_to<T>(sum)",
        _cases("grouped_ffn"),
    ),
    "route": Fault(
        "ranks a group by its best expert alone",
        "moe/route/selection.cuh",
        "RouteParams::merit(first + second)",
        "RouteParams::merit(first + fmaxf(first, second))",
        Tests("ops/test_route.py::test_groups", "256"),
    ),
    "kda_prepare": Fault(
        "reads the last column of a history that a new sequence does not have",
        "delta/kda_prepare.cu",
        "(t < 0 && !sequence.has_history)",
        "(t < -1 && !sequence.has_history)",
        _cases("kda_prepare"),
    ),
    "delta_mixer": Fault(
        "solves half of a chunk's rows with the previous token's beta",
        "delta/mixer/intra_chunk.cuh",
        "from_lane(beta, row + 8)",
        "from_lane(beta, row + 7)",
        _cases("delta_mixer"),
    ),
    "delta_step": Fault(
        "does not round the output before its norm",
        "delta/delta_step.cu",
        "layer.round_readout<T>(output[i] * query_scale)",
        "output[i] * query_scale",
        _cases("delta_step"),
    ),
    "gqa-decode": Fault(
        "lets a draft token see the next one",
        "attention/gqa/paged_keys.cuh",
        "return seen_[query].holds(slot) ? score",
        "return seen_[query].holds(slot) || seen_[query].holds(slot - 1) ? score",
        Tests(_WINDOWS, "decode-tokens"),
    ),
    "gqa-prefill": Fault(
        "hides the oldest key of a window",
        "attention/gqa/prefill_rows.cuh",
        "~below(seen.begin)",
        "~below(seen.begin + 1)",
        Tests(_WINDOWS, "prefill-steps and 127"),
    ),
    "masked_attention": Fault(
        "gives the 17th key of a split the mask value of the 16th",
        "attention/masked/few_rows.cu",
        "load_float(row_, queue.columns[index])",
        "load_float(row_, queue.columns[index == 16 ? 15 : index])",
        _cases("masked_attention"),
    ),
    "sparse-few-rows": Fault(
        "masks entries beyond a list's length only in whole fours",
        "attention/sparse/list_scan.cuh",
        "entries_.key(round_start_ + thread_offset_ + i, indices_[i])",
        "entries_.key(round_start_ + thread_offset_, indices_[i])",
        Tests(_LENGTHS, "h8 and split"),
    ),
    "sparse-mid-rows": Fault(
        "does not rescale the softmax's sum when its maximum rises",
        "attention/mid_rows/softmax_sm90a.cuh",
        "sum_[query] *= from_lane(own_rescale, owner);",
        "",
        Tests(
            "ops/test_sparse_attention.py::test_rows_that_grow_along_the_list",
            "fp8_528-h32 and scores and whole",
        ),
    ),
    "sparse-many-rows": Fault(
        "drops the last row of a list",
        "attention/sparse/many_rows_sm90a.cu",
        "!= kNoKey ? position + 1 : 0;",
        "!= kNoKey ? position : 0;",
        Tests(_LENGTHS, "h64 and split"),
    ),
    "top_k": Fault(
        "leaves the last column of a range out of the contest",
        "select/top_k_rows.cu",
        "range.count, params.k, store)",
        "range.count - (range.count > params.k ? 1 : 0), params.k, store)",
        _cases("top_k"),
    ),
    "select_keys": Fault(
        "gives half of the FP8 keys the previous one's scale",
        "select/chunk_scorer_sm90a.cuh",
        "[own_key() + 8]",
        "[own_key() + 7]",
        Tests("ops/test_select_keys.py::test_heads_and_types", "fp8"),
    ),
    "select_keys-few-tokens": Fault(
        "gives half of the FP8 keys the previous one's scale",
        "select/select_keys_few_tokens_sm90a.cu",
        "scales[stage][own_key_]",
        "scales[stage][own_key_ & ~1]",
        Tests("ops/test_select_few_tokens.py::test_heads_and_types", "fp8"),
    ),
    "select_append": Fault(
        "pools normalised keys that it has not rounded",
        "select/select_append_pools.cu",
        "add(round_to<T>(x[i]),",
        "add(x[i],",
        _cases("select_append"),
    ),
    "hyper_connection": Fault(
        "leaves the last strip of a full group out of the logits",
        "hyper/read_token.cuh",
        "if (strip < strips)",
        "if (strip < min(strips, 15))",
        _cases("hyper_connection"),
    ),
}
