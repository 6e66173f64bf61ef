// The Hadamard transform of hadamard.h, for a row that adjacent lanes hold in order.
#pragma once

#include <array>
#include <cstddef>

#include "device/warp.cuh"
#include "ops/select/hadamard.h"
#include "ops/select/index_cache.h"

namespace onepass {

// The whole warp calls this together. The result is not yet rounded.
template <size_t kLaneChannels>
__device__ void hadamard_across_lanes(std::array<float, kLaneChannels>& x) {
  hadamard_butterflies(x);
#pragma unroll
  for (int bit = 1; bit < kIndexChannels / static_cast<int>(kLaneChannels); bit *= 2) {
    const float sign = (lane_index() & bit) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (float& value : x) value = fmaf(sign, value, __shfl_xor_sync(kAllLanes, value, bit));
  }
#pragma unroll
  for (float& value : x) value *= kHadamardScale;
}

}  // namespace onepass
