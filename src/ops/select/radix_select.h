// The selection that top_k and select_keys share: its order, its definition and its plan.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/portable.h"
#include "math/elementary.h"
#include "math/rounding.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr uint32_t kRadixKeyOfZero = 0x80000000;

// A score as an unsigned integer of the same order, in which -0 equals 0. On the GPU, max_or_nan
// turns every NaN into the one whose radix key is the highest of all. The CPU passes no NaN.
ONEPASS_INLINE uint32_t radix_key(float score) {
  const uint32_t bits = bits_of(max_or_nan(score, -kInfinity));
  return bits >= kRadixKeyOfZero ? -bits : bits + kRadixKeyOfZero;
}

// The inverse of radix_key. A key beyond an infinity's gives NaN.
ONEPASS_INLINE float score_of_key(uint32_t key) {
  return float_of(key >= kRadixKeyOfZero ? key - kRadixKeyOfZero : -key);
}

// The definition of a selection: the indices of the k highest scores, in ascending order. There is
// no result if there are more than k scores and one of them is NaN.
std::optional<std::vector<int>> top_k_indices(std::span<const float> scores, int k);

// How a kernel selects. All three give that result.
enum class SelectMethod : uint8_t { kRadix, kParts, kWarp };

// A cluster takes a row, and each of its blocks a run of *words*: the 32 scores whose bits share a
// word of a bitmap.
struct RadixSelectPlan {
  static constexpr int kMinThreads = 256;
  static constexpr int kMaxThreads = 1024;

  // A row that turns out to be short leaves blocks idle, rather than give them fewer words.
  static constexpr int kMinWords = 256;

  // Bytes of shared memory: RadixSelectMemory, and then two bitmaps.
  static constexpr int kMemoryBytes = 9504;
  static constexpr int kBytesPerWord = 2 * sizeof(uint32_t);

  int cluster_size;
  int threads;
  int max_words;  // Of a block.

  // The most that one of a row's `blocks` has. A row that starts within a vector can take one more.
  static constexpr int block_words(int columns, int blocks) {
    return std::max(ceil_div(ceil_div(columns, 32) + 1, blocks), kMinWords);
  }

  static constexpr int memory_bytes(int words) { return kMemoryBytes + words * kBytesPerWord; }

  // A power of two. The bitmaps of so many words, and of one more, fit in shared memory.
  static constexpr int longest_run(const Gpu& gpu) {
    const int bitmap_bytes = gpu.block_shared_bytes - kMemoryBytes;
    return static_cast<int>(std::bit_floor<unsigned>(bitmap_bytes / kBytesPerWord - 1));
  }

  // A launch may have fewer rows than were planned for.
  [[nodiscard]] LaunchShape shape(int rows) const {
    return {.blocks = int64_t{rows} * cluster_size,
            .threads = threads,
            .cluster_size = cluster_size,
            .shared_bytes = memory_bytes(max_words)};
  }
};

RadixSelectPlan plan_radix_select(int rows, int columns, const Gpu& gpu);

}  // namespace onepass
