// The checked form of sparse_attention, and its CPU backend.
#pragma once

#include <array>
#include <cstdint>

#include "core/views.h"
#include "ops/attention/common/attention.h"
#include "ops/attention/common/row_formats.h"
#include "runtime/bad_value_log.h"

namespace onepass {

// An absent list has a width of 0.
struct KeyList {
  PagedRows rows;
  int64_t value_offset;  // In bytes, from a key to its value. 0 if the key holds it.
  const int32_t* indices;
  int64_t index_stride;
  Integers lengths;
  int width;

  [[nodiscard]] ONEPASS_INLINE const int32_t* indices_of(int query) const {
    return indices + query * index_stride;
  }

  // -1 for a bad one.
  [[nodiscard]] ONEPASS_INLINE int length_of(int query) const {
    if (!lengths) return width;
    const int64_t length = lengths[query];
    return length >= 0 && length <= width ? static_cast<int>(length) : -1;
  }
};

enum class SparseRule : uint8_t { kIndex, kExtraIndex, kLength, kExtraLength };

struct SparseAttentionParams {
  AttentionParams attention;  // With a batch of 1.
  std::array<KeyList, 2> lists;
  Strided log_sum_exp;  // [query, head]
  Strided max_scores;
  onepass_row_format format;
  bool values_in_keys;
  bool skip_outside;
  BadValueLog log;
};

void sparse_attention_cpu(const SparseAttentionParams& params);

}  // namespace onepass
