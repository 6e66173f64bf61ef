// Prefetches into L2 of more than a cache line, by one thread.
#pragma once

#include <cstdint>

#include "device/arch.cuh"
#include "device/vector.cuh"

namespace onepass {

inline constexpr int kL2LineBytes = 128;

// The encodings that createpolicy gives.
enum class L2Policy : uint64_t { kNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000 };

// The address and the size are multiples of 16. Before sm_90 this takes an instruction for each
// cache line and ignores the policy, so there a plan should divide a long range among threads.
__device__ inline void prefetch_bulk(const void* address, int bytes,
                                     [[maybe_unused]] L2Policy policy) {
  if constexpr (kHasSm90) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address),
                 "r"(bytes), "l"(static_cast<uint64_t>(policy)));
  } else {
#pragma unroll 1
    for (int offset = 0; offset < bytes; offset += kL2LineBytes)
      prefetch_to_l2(static_cast<const char*>(address) + offset);
  }
}

}  // namespace onepass
