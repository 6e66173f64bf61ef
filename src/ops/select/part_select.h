// The plan of a selection that divides rows among blocks without a cluster.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "ops/select/radix_select.h"

namespace onepass {

// A block takes a *part* of a row, and the best k of each part are the row's *finalists*.
struct PartSelectPlan {
  static constexpr int kThreads = RadixSelectPlan::kMaxThreads;
  static constexpr int kShortPart = 8192;  // A shorter one is hardly done sooner.

  // One block selects among so many scores in the time of two short selections.
  static constexpr int kShortRow = 65536;

  int parts;      // The blocks of a row. One that turns out to be short leaves some idle.
  int max_words;  // Of a block's bitmaps.
  int k;

  // How many parts are worth making of so many scores. The block that selects among the finalists
  // then has no more to read than the others had, and each part has more than k scores.
  [[nodiscard]] ONEPASS_INLINE int useful_parts(int count) const {
    if (count <= kShortRow) return 1;
    const int ratio = count / k;
    const auto balanced = static_cast<int>(std::sqrt(static_cast<float>(ratio)));
    return std::max(std::min(balanced, ceil_div(count, kShortPart)), 1);
  }

  // Of one row.
  [[nodiscard]] ONEPASS_INLINE int finalists() const { return parts > 1 ? parts * k : 0; }

  // Each finalist has a score of up to four bytes, and a column.
  [[nodiscard]] size_t workspace_bytes(int rows) const {
    return 2 * sizeof(int32_t) * rows * finalists();
  }
  [[nodiscard]] size_t counter_bytes(int rows) const {
    return parts > 1 ? sizeof(uint32_t) * rows : 0;
  }

  // A launch may have fewer rows than were planned for.
  [[nodiscard]] LaunchShape shape(int rows) const {
    return {.blocks = int64_t{rows} * parts,
            .threads = kThreads,
            .shared_bytes = RadixSelectPlan::memory_bytes(max_words)};
  }
};

// Returns nothing where plan_radix_select serves as well. The plan needs at most `room` bytes of
// workspace.
std::optional<PartSelectPlan> plan_part_select(int rows, int columns, int k, size_t room,
                                               const Gpu& gpu);

}  // namespace onepass
