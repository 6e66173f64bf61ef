#include "ops/attention/common/whole_multiprocessors.h"

#include <algorithm>
#include <bit>

#include "runtime/packing.h"

namespace onepass {

SplitPlan split_over_multiprocessors(const AttentionParams& params, const AttentionWork& work,
                                     int rows, const Gpu& gpu) {
  const int row_tiles = ceil_div(work.rows_per_set, rows);
  const int work_tiles = work.key_sets * row_tiles;
  const int most =
      std::min({gpu.multiprocessors / work_tiles, work.max_splits / 2, kMaxClusterSize});
  const auto splits = static_cast<int>(std::bit_floor(static_cast<unsigned>(std::max(most, 1))));
  const bool fits = work_tiles * splits <= usable_multiprocessors(gpu, splits);
  const int cluster_size = std::min({splits, fits ? splits : 2, gpu.largest_cluster});
  const int clusters = splits / cluster_size;
  const size_t merged_tiles = clusters > 1 ? work_tiles : 0;
  return {
      .row_fragments = rows / kRowsPerFragment,
      .row_tiles = Divisor(row_tiles),
      .splits = Divisor(splits),
      .cluster_size = Divisor(cluster_size),
      .kv_heads = Divisor(params.kv_heads),
      .group = Divisor(params.group),
      .clusters = clusters,
      .blocks = work_tiles * splits,
      .launched_blocks = work_tiles * splits,
      .workspace_bytes = merged_tiles * clusters * cluster_result_bytes(rows, params.sizes.value),
      .counter_bytes = merged_tiles * cluster_size * sizeof(uint32_t)};
}

}  // namespace onepass
