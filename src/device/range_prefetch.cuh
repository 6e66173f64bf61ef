// A warp's prefetch of a range of global memory into L2.
#pragma once

#include <cstddef>

#include "device/arch.cuh"
#include "device/bulk_prefetch.cuh"
#include "device/elect.cuh"
#include "device/warp.cuh"

namespace onepass {

// The whole warp calls this. The address and the size are multiples of 16. Before sm_90 the lanes
// divide the range's cache lines among them.
__device__ inline void prefetch_range(const void* address, int bytes) {
  if constexpr (kHasSm90) {
    if (elect_one()) prefetch_bulk(address, bytes, L2Policy::kNormal);
  } else {
#pragma unroll 1
    for (int byte = lane_index() * kL2LineBytes; byte < bytes; byte += kWarpSize * kL2LineBytes)
      prefetch_to_l2(static_cast<const std::byte*>(address) + byte);
  }
}

}  // namespace onepass
