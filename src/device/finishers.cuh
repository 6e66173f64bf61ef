// Hands the results of all blocks of a launch to the last few of them, the *finishers*.
//
// A finisher waits only for blocks that have yet to be counted, which may not have started. So a
// plan keeps the finishers to a small part of the GPU. A single one never waits.
#pragma once

#include "device/counters.cuh"

namespace onepass {

// Like count_arrival(), but returns the number of blocks that are counted later. In a finisher, it
// returns only once all are in, and the thread then sees the stores of all.
__device__ inline int count_block_in(int* counter, int blocks, int finishers) {
  const int later_blocks = blocks - 1 - static_cast<int>(count_arrival(counter, blocks));
  if (later_blocks > 0 && later_blocks < finishers) {
    while (load_counter(counter) != 0) continue;
  }
  return later_blocks;
}

}  // namespace onepass
