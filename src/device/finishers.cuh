// Hands partial sums from all blocks of a launch to a few of them, the *finishers*.
//
// A fence and a counter after the sums would take two more trips to L2. So while a block's operands
// load, a spare warp marks its sums as missing, and counts the block in. The last to be counted are
// the finishers. Once all are in, they read the sums until none is missing.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "device/counters.cuh"

namespace onepass {

// A NaN that no arithmetic gives. As an unsigned number, it is above every sum.
inline constexpr uint32_t kMissingSum = 0xFFFFFFFF;

__device__ inline void store_sums(float* destination, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(destination), "r"(word) : "memory");
}

__device__ inline void store_sums(float* destination, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(destination),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ inline uint32_t load_sum(const float* source) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(source) : "memory");
  return word;
}

__device__ inline uint4 load_sums(const float* source) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source)
               : "memory");
  return words;
}

// One thread calls this after the block's marks, and gets the number of blocks that are counted
// later. In a finisher, it returns only once all are in.
__device__ inline int count_block_in(int* counter, int blocks, int finishers) {
  const int later_blocks = blocks - 1 - static_cast<int>(count_arrival(counter, blocks));
  if (later_blocks > 0 && later_blocks < finishers) {
    while (load_counter(counter) != 0) continue;
  }
  return later_blocks;
}

}  // namespace onepass
