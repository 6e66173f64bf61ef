// The outputs of padding.
#pragma once

#include "device/warp.cuh"
#include "ops/delta/delta.h"

namespace onepass {

// The whole block zeroes one head of the tokens in [first, end).
template <typename T>
__device__ void zero_outputs(const DeltaParams& layer, int head, int first, int end) {
  const int rows_at_once = block_size() / kDeltaHeadSize;
  for (int token = first + thread_index() / kDeltaHeadSize; token < end; token += rows_at_once) {
    layer.out.at<T>(token, head)[thread_index() % kDeltaHeadSize] = T{};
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
