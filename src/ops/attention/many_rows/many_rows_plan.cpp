#include "ops/attention/many_rows/many_rows_plan.h"

#include <algorithm>
#include <bit>

#include "runtime/packing.h"

namespace onepass {

SplitPlan plan_many_rows(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu) {
  const int row_tiles = ceil_div(work.rows_per_set, kManyRows);
  const int work_tiles = work.key_sets * row_tiles;
  const int most =
      std::min({gpu.multiprocessors / work_tiles, work.max_splits / 2, kMaxClusterSize});
  const auto splits = static_cast<int>(std::bit_floor(static_cast<unsigned>(std::max(most, 1))));
  const bool fits = work_tiles * splits <= usable_multiprocessors(gpu, splits);
  const int cluster_size = std::min({splits, fits ? splits : 2, gpu.largest_cluster});
  const int clusters = splits / cluster_size;

  const int blocks = work_tiles * splits;
  const size_t merged_tiles = clusters > 1 ? work_tiles : 0;
  const size_t counters = blocks > gpu.multiprocessors ? 1 : merged_tiles * cluster_size;
  const ManyRowsLayout layout{params.sizes.key, work.format, work.bias};
  return {.row_fragments = kManyRows / kRowsPerFragment,
          .row_tiles = Divisor(row_tiles),
          .splits = Divisor(splits),
          .cluster_size = Divisor(cluster_size),
          .kv_heads = Divisor(params.kv_heads),
          .group = Divisor(params.group),
          .clusters = clusters,
          .blocks = blocks,
          .launched_blocks = std::min(blocks, gpu.multiprocessors),
          .shared_bytes = layout.total_bytes(),
          .workspace_bytes =
              merged_tiles * clusters * cluster_result_bytes(kManyRows, params.sizes.value),
          .counter_bytes = counters * sizeof(uint32_t)};
}

LaunchShape many_rows_shape(const SplitPlan& plan) {
  return {.arch = Arch::kSm90a,
          .blocks = plan.launched_blocks,
          .threads = kManyRowsThreads,
          .cluster_size = plan.cluster_size.value(),
          .shared_bytes = plan.shared_bytes};
}

}  // namespace onepass
