// Counters in global memory, by which thread blocks hand results to each other.
#pragma once

#include <cstdint>

#include "device/warp.cuh"

namespace onepass {

// Counts the arrival of one of `expected` parties. One thread calls it, after a barrier with the
// threads whose stores it publishes. It then sees the stores of the earlier parties. The last
// leaves the counter at zero.
__device__ inline bool arrives_last(void* counter, uint32_t expected) {
  uint32_t earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier == expected - 1;
}

// The same for a whole block.
__device__ inline bool block_arrives_last(void* counter, uint32_t expected) {
  __syncthreads();
  return any_thread(thread_index() == 0 && arrives_last(counter, expected));
}

// Publishes stores as arrives_last() does, to threads that wait for the counter to reach zero.
__device__ inline void count_down(void* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], -1;" ::"l"(counter) : "memory");
}

__device__ inline int load_counter(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

}  // namespace onepass
