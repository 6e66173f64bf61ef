// top_k, as a radix select with a cluster for each row, or as a warp select with a warp for each.
#include "device/launch.cuh"
#include "ops/select/radix_select_sm90.cuh"
#include "ops/select/top_k.h"
#include "ops/select/warp_select_sm90.cuh"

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

// A block is one warp.
template <typename T>
__global__ void __launch_bounds__(kWarpSize, 16)
    top_k_many_rows(const __grid_constant__ TopKParams params, WarpSelectPlan plan) {
  follow_previous_launch();
  const int row = block_index();
  const ColumnRange range = range_of(params, row);
  const int count = uniform(range.count);
  WarpSelect selection(plan, 0);
  if (count > params.k)
    selection.scan(params.scores.row<const T, true>(row) + range.start, 0, count);
  const bool is_bad = count < 0 || selection.has_nan();
  auto* indices = params.indices.row<int32_t, true>(row);
#pragma unroll 4
  for (int i = lane_index(); i < params.k; i += kWarpSize) {
    const int column = count > params.k ? selection.columns()[i] : i;
    const int32_t index = i < count ? range.start + column : -1;
    indices[i] = is_bad ? kBadIndex : index;
  }
}

}  // namespace

void top_k_cuda(const TopKParams& params, const TopKPlan& plan, void* stream) {
  with_real_type(params.dtype, [&]<typename T>() {
    if (plan.many_rows) {
      launch<top_k_many_rows<T>>(plan.many_rows, stream, params, plan.selection);
    } else {
      launch<top_k_rows<T>>(plan.rows, stream, params);
    }
  });
}

}  // namespace onepass
