// The outputs of padding.
#pragma once

#include "device/warp.cuh"
#include "ops/delta/delta.h"

namespace onepass {

// The whole block zeroes one head of the tokens in [first, end).
template <typename T>
__device__ void zero_outputs(const DeltaParams& layer, int head, int first, int end) {
  for (int token = first + warp_index(); token < end; token += block_size() / kWarpSize) {
#pragma unroll
    for (int channel = 0; channel < kDeltaHeadSize; channel += kWarpSize)
      layer.out.at<T>(token, head)[channel + lane_index()] = T{};
  }
}

// The same for the tokens before the first sequence and after the last.
template <typename T>
__device__ void zero_unused_outputs(const DeltaParams& layer, int head,
                                    const PackedOffsets& offsets) {
  zero_outputs<T>(layer, head, 0, offsets[0]);
  zero_outputs<T>(layer, head, offsets[offsets.sequences], offsets.tokens);
}

}  // namespace onepass
