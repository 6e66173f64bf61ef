// The checked form of gqa, and its backends.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/views.h"
#include "ops/attention/attention.h"
#include "ops/attention/few_rows_plan.h"

namespace onepass {

struct RotaryTables {
  Reals cos;
  Reals sin;
  int64_t cos_stride;
  int64_t sin_stride;
  int rows;
  int pairs;  // Half the rotary width; 0 without tables.
  bool interleaved;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(cos); }
};

// One request, with its device-side length made safe.
struct GqaRequest {
  int past;    // Tokens that were already cached.
  int tokens;  // New tokens, without right padding.
};

struct GqaParams {
  AttentionParams attention;
  Strided k;        // [batch, token, kv_head]
  Strided v;        // [batch, token, kv_head]
  Strided k_cache;  // [batch, kv_head, slot]
  Strided v_cache;  // [batch, kv_head, slot]
  Integers seq_lens;
  Integers positions;
  RotaryTables rotary;
  int max_length;
  int length_offset;
  int window;  // At most max_length, which also stands for no window.

  // Whether the attention kernel appends the new tokens itself. It can take one tile of them. More
  // get a pass of their own first, or every tile of queries would rotate them all again.
  [[nodiscard]] ONEPASS_INLINE bool appends_in_place() const {
    return attention.queries <= kTileKeys;
  }

  [[nodiscard]] ONEPASS_INLINE GqaRequest request_of_length(int64_t seq_len) const {
    if (seq_len < -int64_t{length_offset} || seq_len > int64_t{max_length} - length_offset) {
      return {.past = 0, .tokens = 0};
    }
    const auto length = static_cast<int>(seq_len + length_offset);
    const int tokens = std::min(length, attention.queries);
    return {.past = length - tokens, .tokens = tokens};
  }

  [[nodiscard]] ONEPASS_INLINE int table_row(int batch, GqaRequest request, int token) const {
    if (!positions) return request.past + token;
    const int64_t position = positions[batch * attention.queries + token];
    return static_cast<int>(std::clamp<int64_t>(position, 0, rotary.rows - 1));
  }

  // The oldest slot that the token in `slot` sees.
  [[nodiscard]] ONEPASS_INLINE int window_start(int slot) const {
    return std::max(slot + 1 - window, 0);
  }
};

// One for each team and stage of the few-rows core.
using TileBarriers = std::array<uint64_t, size_t{kFewRowsWarps} * kMaxStages>;

void gqa_cpu(const GqaParams& params);
void gqa_append_cuda(const GqaParams& params, void* stream);
void gqa_attend_cuda(const GqaParams& params, const SplitPlan& plan,
                     const onepass_context& context);

}  // namespace onepass
