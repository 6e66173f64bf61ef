// The unit of work of both prefill kernels, and what their common parts ask of a kernel.
//
// The scheduler, the rows, the softmax and the epilogue are templates on a kernel's `Variant`:
//
//   T, Element     The type of the activations, and that of the products' operands.
//   kSize          The padded head size.
//   kTakesScales   Whether the cache may have 8 bits, and so scales.
//   Smem           The shared memory. It has the sizes kRows, kKeys, kChannels, kTileBytes and
//                  kQueryPanelBytes, and get() gives its `queries` and `scheduler`. Where Element
//                  is not T, it also has `query_scales`.
#pragma once

#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {

// A tile of query rows of one KV head, with the keys of one KV split. Row r of a request is head
// r % group of its token r / group.
struct PrefillWorkTile {
  GqaRequest request;
  int kv_head;
  int first_row;
  int rows;       // The rows that exist, padding included. 0 marks the end of a block's work.
  int real_rows;  // The rows before any padding.
  int first_key;
  int steps;  // Each takes one K tile and one V tile.
  int kv_split;
  int kv_splits;
  int first_partial;  // The first split's result in the workspace, if there are several.
};

struct TokenHead {
  int token;
  int head;
};

__device__ inline TokenHead identify_row(const GqaParams& params, const PrefillPlan& plan,
                                         const PrefillWorkTile& work, int row) {
  const auto [token, head] = plan.group.divide(work.first_row + row);
  return {token, work.kv_head * params.attention.group + head};
}

}  // namespace onepass
