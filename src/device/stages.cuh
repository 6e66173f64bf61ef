// The depth of a pipeline in shared memory, where that depends on the GPU.
//
// Every Hopper has room for the full depth, so its code holds that as a constant. Other code runs
// on chips with as little as 99 KB, and takes the depth from its plan.
#pragma once

#include "device/async_copy.cuh"

namespace onepass {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasAllStages = true;
#else
inline constexpr bool kHasAllStages = false;
#endif

template <int kMost>
__device__ int stage_count(int planned) {
  if constexpr (kHasAllStages) return kMost;
  __builtin_assume(planned >= 1 && planned <= kMost);
  return planned;
}

// wait_for_copies for any number of groups up to kMost. The instruction only takes a constant.
template <int kMost>
__device__ void wait_for_copies(int pending) {
  if constexpr (kMost > 0 && !kHasAllStages) {
    if (pending < kMost) return wait_for_copies<kMost - 1>(pending);
  }
  wait_for_copies<kMost>();
}

}  // namespace onepass
