// How the many-rows attention core (many_rows_hopper.cuh) is laid over the GPU. Its items have 64
// rows, and are split and merged as those of the few-rows core are.
#pragma once

#include "ops/attention/few_rows_plan.h"

namespace onepass {

inline constexpr int kManyRows = 64;
inline constexpr int kManyRowsWarps = 16;

ONEPASS_INLINE constexpr int many_rows_tile_keys(int key_size) {
  return key_size > kMaxValueSize ? 32 : 48;
}

// Whether the core can do this work, and is the quicker of the two.
bool suits_many_rows(const AttentionParams& params, const FewRowsWork& work);

FewRowsPlan plan_many_rows(const AttentionParams& params, const FewRowsWork& work, const Gpu& gpu);

}  // namespace onepass
