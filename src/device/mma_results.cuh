// What Hopper added for the results of mma.cuh's products, with fallbacks for the GPUs before it.
#pragma once

#include <cstdint>

#include "device/arch.cuh"
#include "device/mma.cuh"
#include "device/warp.cuh"

namespace onepass {

// Rounds to nearest. Ties go to even, or before sm_90 away from zero.
__device__ inline uint32_t to_tf32(float value) {
  uint32_t rounded;
  if constexpr (kHasSm90) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  } else {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  }
  return rounded;
}

// The stores take the addresses that the loads of the same name do.
__device__ inline void store_fragment_a(SharedAddress row, const FragmentA& a) {
  if constexpr (kHasSm90) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
                 : "memory");
  } else {
    __syncwarp();  // Other lanes may have just read these words.
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const SharedAddress word =
          from_lane(row, block * 8 + lane_index() / 4) + lane_index() % 4 * 4;
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(word), "r"(a[block]) : "memory");
    }
  }
}

__device__ inline void store_fragment_a_transposed(SharedAddress row, const FragmentA& a) {
  if constexpr (kHasSm90) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
        : "memory");
  } else {
    store_fragment_a(row, {transpose_block(a[0]), transpose_block(a[1]), transpose_block(a[2]),
                           transpose_block(a[3])});
  }
}

}  // namespace onepass
