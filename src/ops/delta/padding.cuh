// The outputs of the tokens that a kernel skips: zeros for padding, and NaN after a bad value.
#pragma once

#include "device/warp.cuh"
#include "ops/delta/delta.h"

namespace onepass {

// The whole block fills one head of the tokens in [first, end).
template <typename T>
__device__ void fill_outputs(const DeltaParams& layer, int head, int first, int end, float value) {
  for (int token = first + warp_index(); token < end; token += block_size() / kWarpSize) {
#pragma unroll
    for (int channel = 0; channel < kDeltaHeadSize; channel += kWarpSize)
      layer.out.at<T>(token, head)[channel + lane_index()] = from_float<T>(value);
  }
}

// Zeroes the tokens before the first sequence and after the last.
template <typename T>
__device__ void zero_unused_outputs(const DeltaParams& layer, int head,
                                    const PackedOffsets& offsets) {
  fill_outputs<T>(layer, head, 0, offsets[0], 0);
  fill_outputs<T>(layer, head, offsets[offsets.sequences], offsets.tokens, 0);
}

}  // namespace onepass
