// How the many-rows attention core (many_rows_sm90a.cuh) is laid over the GPU. Its items have 64
// rows, and a block fills a multiprocessor.
#pragma once

#include "ops/attention/common/attention.h"
#include "ops/attention/common/split_plan.h"
#include "runtime/runtime.h"

namespace onepass {

inline constexpr int kManyRows = 64;
inline constexpr int kManyRowsWarps = 16;

// A tile holds a latent row, or a key and a value of half its size.
constexpr bool many_rows_takes(HeadSizes sizes, bool values_in_keys) {
  return sizes.value == kMaxValueSize ? values_in_keys : sizes.value == kMaxValueSize / 2;
}

SplitPlan plan_many_rows(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu);

}  // namespace onepass
