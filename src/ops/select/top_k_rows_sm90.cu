// top_k, as a radix select with a cluster for each row.
#include "device/launch.cuh"
#include "ops/select/radix_select_sm90.cuh"
#include "ops/select/top_k.h"

namespace onepass {
namespace {

struct ColumnRange {
  int start;
  int count;  // -1 if a bound is bad.
};

__device__ ColumnRange range_of(const TopKParams& params, int row) {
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

template <typename T>
__global__ void __launch_bounds__(RadixSelectPlan::kMaxThreads)
    top_k_rows(const __grid_constant__ TopKParams params) {
  follow_previous_launch();
  const int row = cluster_index();
  const ColumnRange range = range_of(params, row);
  auto* indices = params.indices.row<int32_t, true>(row);
  const auto store = [&](int first, int count, auto index_of) {
    for (int i = thread_index(); i < count; i += block_size())
      indices[first + i] = range.start + index_of(i);
  };
  const bool is_listed =
      range.count >= 0 && radix_select(params.scores.row<const T, true>(row) + range.start,
                                       range.count, params.k, store);
  if (cluster_rank() > 0) return;
  for (int i = (is_listed ? range.count : 0) + thread_index(); i < params.k; i += block_size())
    indices[i] = is_listed ? -1 : kBadIndex;
}

}  // namespace

void top_k_cuda(const TopKParams& params, const Launch& planned, void* stream) {
  with_real_type(params.dtype,
                 [&]<typename T>() { launch<top_k_rows<T>>(planned, stream, params); });
}

}  // namespace onepass
