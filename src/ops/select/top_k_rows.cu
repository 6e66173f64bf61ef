// top_k, as a radix select with a cluster for each row, or as a warp select with a warp for each.
#include "device/launch.cuh"
#include "ops/select/radix_select.cuh"
#include "ops/select/top_k_range.cuh"
#include "ops/select/warp_select.cuh"

namespace onepass {
namespace {

template <typename T>
__global__ void __launch_bounds__(RadixSelectPlan::kMaxThreads)
    top_k_rows(const __grid_constant__ TopKParams params) {
  follow_previous_launch();
  const int row = cluster_index();
  const ColumnRange range = range_of(params, row);
  list_range<T>(params, row, range, [&](const T* scores, auto store) {
    return radix_select(scores, range.count, params.k, store);
  });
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
    if (plan.method == SelectMethod::kWarp) {
      launch<top_k_many_rows<T>>(plan.launch, stream, params, plan.warp_selection);
    } else {
      launch<top_k_rows<T>>(plan.launch, stream, params);
    }
  });
}

}  // namespace onepass
