#include "ops/attention/few_rows_plan.h"

#include <bit>

#include "core/tune.h"

namespace onepass {
namespace {


}  // namespace

FewRowsPlan plan_few_rows(const AttentionParams& params, const FewRowsWork& work, const Gpu& gpu) {
  const int row_fragments = tune("AT_FRAG", work.rows_per_set > kRowsPerFragment ? 2 : 1);
  const FewRowsLayout layout{.sizes = params.sizes,
                             .rows = row_fragments * kRowsPerFragment,
                             .values_in_keys = work.values_in_keys};
  const int shared_bytes = layout.total_bytes(work.source_bytes);
  const int row_tiles = ceil_div(work.rows_per_set, layout.rows);
  const int items = work.key_sets * row_tiles;

  const int wanted = std::clamp(gpu.multiprocessors / items, 1, work.max_splits);
  const int cluster_size = tune("AT_CLUSTER",
      std::min(static_cast<int>(std::bit_floor(static_cast<unsigned>(wanted))), kMaxClusterSize));
  const int clusters = tune("AT_CLUSTERS", std::clamp(gpu.multiprocessors / 2 / items, 1, wanted) / cluster_size > 1 ? std::min(gpu.multiprocessors / 2 / items, wanted) / cluster_size : 1);

  const size_t merged_items = clusters > 1 ? items : 0;
  const size_t quads = layout.rows * params.sizes.value / 4;
  return {.row_fragments = row_fragments,
          .row_tiles = Divisor(row_tiles),
          .splits = Divisor(clusters * cluster_size),
          .cluster_size = Divisor(cluster_size),
          .kv_heads = Divisor(params.kv_heads),
          .group = Divisor(params.group),
          .clusters = clusters,
          .blocks = items * clusters * cluster_size,
          .shared_bytes = shared_bytes,
          .values_in_keys = work.values_in_keys,
          .workspace_bytes = merged_items * clusters * quads * sizeof(PartialQuad),
          .counter_bytes = merged_items * cluster_size * sizeof(uint32_t)};
}

}  // namespace onepass
