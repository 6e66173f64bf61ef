// How the scales of MXFP4 weights pass through shared memory, four of a row at a time.
//
// cp.async copies only aligned words, and a row of scales may start at any byte: gpt-oss's have 90.
// So a stage has two adjacent words for each row, from which the consumer takes its four bytes. The
// second word matters only if the row's *skew*, its address modulo 4, is not 0.
#pragma once

#include <cstdint>

#include "device/shared_memory.cuh"

namespace onepass {

__device__ inline int skew_of(const void* row) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(row) % 4);
}

// `left` is the number of bytes from `word` to the end of its row. Those beyond it become the scale
// 0, and are not read.
__device__ inline void copy_scale_word(SharedAddress destination, const void* word, int left) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(word),
               "r"(min(max(left, 0), 4))
               : "memory");
}

__device__ inline uint32_t four_scales(uint2 words, int skew) {
  return __funnelshift_r(words.x, words.y, 8 * skew);
}

}  // namespace onepass
