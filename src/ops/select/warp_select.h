// The size of a warp select's memory, which its launch has to provide.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.h"

namespace onepass {

struct WarpSelectPlan {
  static constexpr int kMaxK = 2048;
  static constexpr int kBatch = 256;    // The scores that a warp admits at a time.
  static constexpr int kSample = 1024;  // The scores from which it guesses the first threshold.

  // Bytes of shared memory: WarpSelectHeader, and then a key and a column for each candidate.
  static constexpr int kHeaderBytes = 1040;
  static constexpr int kCandidateBytes = 2 * sizeof(uint32_t);

  int k;
  int capacity;  // In candidates.

  // There is room for two results, so that a warp can absorb another's, and for the sample. More
  // would make trims rarer, but leave less of the L1 cache for loads in flight.
  static constexpr WarpSelectPlan for_best(int k) {
    return {.k = k, .capacity = round_up(k + std::max(k, kSample - kBatch), kBatch)};
  }

  [[nodiscard]] ONEPASS_INLINE constexpr int memory_bytes() const {
    return kHeaderBytes + capacity * kCandidateBytes;
  }
};

}  // namespace onepass
