// What Hopper adds to the warp-level instructions of mma.cuh.
#pragma once

#include <cstdint>

#include "device/mma.cuh"

namespace onepass {

__device__ inline uint32_t to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// The stores take the addresses that the loads of the same name do.
__device__ inline void store_fragment_a(SharedAddress row, const FragmentA& a) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
               : "memory");
}

__device__ inline void store_fragment_a_transposed(SharedAddress row, const FragmentA& a) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
               : "memory");
}

}  // namespace onepass
