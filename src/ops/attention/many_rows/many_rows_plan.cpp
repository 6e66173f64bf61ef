#include "ops/attention/many_rows/many_rows_plan.h"

#include "ops/attention/common/whole_multiprocessors.h"

namespace onepass {

SplitPlan plan_many_rows(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu) {
  SplitPlan plan = split_over_multiprocessors(params, work, kManyRows, gpu);
  plan.shared_bytes = ManyRowsLayout{params.sizes.key, work.format, work.bias}.total_bytes();
  if (plan.blocks > gpu.multiprocessors) {  // Persistent blocks claim work tiles from a counter.
    plan.launched_blocks = gpu.multiprocessors;
    plan.counter_bytes = sizeof(uint32_t);
  }
  return plan;
}

LaunchShape many_rows_shape(const SplitPlan& plan) {
  return {.arch = Arch::kSm90a,
          .blocks = plan.launched_blocks,
          .threads = kManyRowsThreads,
          .cluster_size = plan.cluster_size.value(),
          .shared_bytes = plan.shared_bytes};
}

}  // namespace onepass
