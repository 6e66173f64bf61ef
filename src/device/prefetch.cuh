// Brings a range of memory into L2. That is safe even while another kernel writes it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/vector.cuh"

namespace onepass {

// For data that is read once. The address and `bytes` are multiples of 16. From sm_90 on, the
// request does not pass through L1, where it would hold up the multiprocessor's later loads.
__device__ inline void prefetch_range(const void* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(first),
               "r"(bytes), "l"(policy));
#else
  for (int byte = 0; byte < bytes; byte += 64)
    prefetch_to_l2(static_cast<const std::byte*>(first) + byte);
#endif
}

}  // namespace onepass
