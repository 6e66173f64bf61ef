// The columns of a row that top_k selects among, and the list that a block makes of them.
#pragma once

#include <cstdint>

#include "device/cluster.cuh"
#include "device/warp.cuh"
#include "ops/select/top_k.h"

namespace onepass {

struct ColumnRange {
  int start;
  int count;  // -1 if a bound is bad.
};

__device__ inline ColumnRange range_of(const TopKParams& params, int row) {
  const int64_t start = params.start(row);
  const int64_t end = params.end(row);
  const auto is_bad = [&](int64_t bound) { return bound < 0 || bound > params.columns; };
  if (is_bad(start) || is_bad(end)) [[unlikely]] {
    if (thread_index() == 0) {
      params.log.report(is_bad(start) ? TopKRule::kStart : TopKRule::kEnd, row,
                        is_bad(start) ? start : end);
    }
    return {0, -1};
  }
  return {static_cast<int>(start), max(static_cast<int>(end - start), 0)};
}

// All threads of the cluster call this. select(scores, store) is like radix_select.
template <typename T, typename Select>
__device__ __forceinline__ void list_range(const TopKParams& params, int row,
                                           const ColumnRange& range, Select select) {
  auto* indices = params.indices.row<int32_t, true>(row);
  const auto store = [&](int first, int count, auto index_of) {
    for (int i = thread_index(); i < count; i += block_size())
      indices[first + i] = range.start + index_of(i);
  };
  const bool is_listed =
      range.count >= 0 && select(params.scores.row<const T, true>(row) + range.start, store);
  if (cluster_rank() > 0) return;
  for (int i = (is_listed ? range.count : 0) + thread_index(); i < params.k; i += block_size())
    indices[i] = is_listed ? -1 : kBadIndex;
}

}  // namespace onepass
