// Sequences that are packed along one axis of tokens.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/views.h"

namespace onepass {

// Where packed sequences start, made safe.
struct PackedOffsets {
  Integers cu_seqlens;
  int tokens;
  int sequences;

  ONEPASS_INLINE int operator[](int index) const {
    return static_cast<int>(std::clamp<int64_t>(cu_seqlens.at(index), 0, tokens));
  }

  // Whether the sequence starts or ends outside [0, tokens], or ends before it starts.
  [[nodiscard]] ONEPASS_INLINE bool is_bad(int sequence) const {
    const int64_t start = cu_seqlens.at(sequence);
    const int64_t end = cu_seqlens.at(sequence + 1);
    return start < 0 || end < start || end > tokens;
  }

  // The element of cu_seqlens to report for a bad sequence.
  [[nodiscard]] ONEPASS_INLINE int culprit(int sequence) const {
    return cu_seqlens.at(sequence) == (*this)[sequence] ? sequence + 1 : sequence;
  }

  // The last index up to `sequences` for which `is_at_or_before` holds, or -1.
  template <typename Predicate>
  [[nodiscard]] ONEPASS_INLINE int find_last(Predicate is_at_or_before) const {
    int last = -1;
    for (int beyond = sequences + 1; beyond - last > 1;) {
      const int middle = last + (beyond - last) / 2;
      (is_at_or_before(middle) ? last : beyond) = middle;
    }
    return last;
  }
};

}  // namespace onepass
