// Hands the results of all blocks of a launch to the last few of them, the *finishers*, which each
// have a *task*. The last block has task 0, the one before it task 1, and so on.
//
// A finisher waits for the blocks that have yet to be counted. Where other work fills the GPU,
// those may be waiting for its place. So it does not wait for long, and then leaves its task to the
// last. Once one has done so, the others do not wait at all.
//
// The counter's low half counts the blocks, and its high half has a bit for each task that was
// left.
#pragma once

#include <cstdint>

#include "device/counters.cuh"
#include "runtime/finishers.h"

namespace onepass {

// One thread calls this, after a barrier with the threads whose stores it publishes. It returns a
// bit for each of the block's tasks. With any, the thread sees the stores of all blocks.
__device__ inline uint32_t count_block_in(int* counter, int blocks, int finishers) {
  constexpr int kCountBits = 32 - (kMaxFinishers - 1);
  constexpr int kCountMask = (1 << kCountBits) - 1;
  constexpr int kPatience = 256;  // In trips to L2: some tens of microseconds.
  int word;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
               : "=r"(word)
               : "l"(counter)
               : "memory");
  const int task = blocks - 1 - (word & kCountMask);
  if (task == 0) {
    atomicExch(counter, 0);
    return (static_cast<uint32_t>(word) >> kCountBits << 1) | 1;
  }
  if (task >= finishers) return 0;
  const auto own_bit = static_cast<int>(1U << (kCountBits + task - 1));
#pragma unroll 1
  for (int trips = 0;; ++trips) {
    word = load_counter(counter);
    if (word == 0 || (word & kCountMask) == blocks) return 1U << task;
    const bool gives_up = trips >= kPatience || (word & ~kCountMask) != 0;
    if (gives_up && atomicCAS(counter, word, word | own_bit) == word) return 0;
  }
}

}  // namespace onepass
