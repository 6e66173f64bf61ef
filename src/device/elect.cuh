// Choosing the lane that acts for its warp.
#pragma once

#include <cstdint>

#include "device/arch.cuh"
#include "device/warp.cuh"

namespace onepass {

// True in one lane of a converged warp. Unlike a test of the lane index, it lets the compiler keep
// a copy's operands in uniform registers.
__device__ inline bool elect_one() {
  if constexpr (kHasSm90) {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected != 0;
  } else {
    return lane_index() == 0;
  }
}

}  // namespace onepass
