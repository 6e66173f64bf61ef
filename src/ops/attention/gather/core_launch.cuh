// Launches a kernel that is built on one of the cores.
#pragma once

#include "device/launch.cuh"
#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gather/gather_plan.h"

namespace onepass {

// The kernel takes the SplitPlan, the MergeScratch, and then `arguments`.
template <auto kKernel, typename... Arguments>
void launch_core(const CoreLaunch& planned, const onepass_context& context,
                 const Arguments&... arguments) {
  launch<kKernel>(planned.launch, context.stream, planned.split, MergeScratch::of(context),
                  arguments...);
}

}  // namespace onepass
