#include "ops/attention/mid_rows/mid_rows_plan.h"

#include <algorithm>

#include "ops/attention/common/whole_multiprocessors.h"

namespace onepass::mid_rows {

SplitPlan plan(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu) {
  const int rows = rows_for(work.rows_per_set);
  SplitPlan split = split_over_multiprocessors(params, work, rows, gpu);
  split.shared_bytes = shared_bytes(rows);
  split.launched_blocks = std::min(split.blocks, gpu.multiprocessors);
  return split;
}

LaunchShape shape_of(const SplitPlan& plan) {
  return {.arch = Arch::kSm90a,
          .blocks = plan.launched_blocks,
          .threads = kThreads,
          .cluster_size = plan.cluster_size.value(),
          .shared_bytes = plan.shared_bytes};
}

}  // namespace onepass::mid_rows
