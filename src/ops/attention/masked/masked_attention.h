// The checked form of masked_attention, and its CPU backend.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "ops/attention/common/attention.h"

namespace onepass {

struct MaskedAttentionParams {
  AttentionParams attention;
  Strided k;  // [batch, column, kv_head]
  Strided v;  // [batch, column, kv_head]
  FloatArray mask;
  int64_t mask_batch_stride;
  int64_t mask_query_stride;
  int columns;
  bool values_in_keys;
  bool is_q8;

  [[nodiscard]] ONEPASS_INLINE FloatArray mask_row(int batch, int query) const {
    return mask.from(batch * mask_batch_stride + query * mask_query_stride);
  }
};

void masked_attention_cpu(const MaskedAttentionParams& params);

}  // namespace onepass
