// The KV splits of a core whose blocks each fill a multiprocessor.
#pragma once

#include "ops/attention/common/attention.h"
#include "ops/attention/common/split_plan.h"
#include "runtime/gpu.h"

namespace onepass {

// Splits work tiles of so many rows as far as one wave allows. It leaves `shared_bytes` to the
// core.
SplitPlan split_over_multiprocessors(const AttentionParams& params, const AttentionWork& work,
                                     int rows, const Gpu& gpu);

}  // namespace onepass
