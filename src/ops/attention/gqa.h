// The checked form of gqa.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/views.h"
#include "math/rms.h"
#include "ops/attention/attention.h"
#include "ops/attention/kv_cache.h"
#include "ops/packed_offsets.h"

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

// What a separate cache starts from. Strides are in bytes.
struct PastCache {
  Strided k;
  Strided v;
  int capacity;
  bool is_separate;
};

// One request, with its device-side values made safe. Its tokens are counted from 0.
struct GqaRequest {
  int batch;
  int offset;  // Of its first token, along the tensors' axis of tokens.
  int span;    // The tokens that it has on that axis.
  int tokens;  // Those that are not padding.
  int past;    // The slot of its first token, which may be negative.
  int first_slot;

  [[nodiscard]] ONEPASS_INLINE int length() const { return past + tokens; }

  [[nodiscard]] ONEPASS_INLINE bool appends(int token) const {
    return token < tokens && past + token >= first_slot;
  }

  template <typename Element>
  [[nodiscard]] ONEPASS_INLINE Element* in(const Strided& tensor, int token, int head) const {
    return tensor.at<Element>(batch, offset + token, head);
  }
};

// Which optional arguments were given. A short kernel would miss the constant cache for each of
// their pointers.
struct GqaOptions {
  bool new_keys;
  bool packed;
  bool q_lens;
  bool first_slots;
  bool positions;
  bool norms;
  bool bias;
  bool log_sum_exp;
};

// A packed batch has a stride of 0 between requests, and `attention.queries` is the most tokens
// that one may have.
struct GqaParams {
  AttentionParams attention;
  Strided k;  // [batch, token, kv_head]
  Strided v;
  Integers seq_lens;
  int max_length;
  int length_offset;
  int window;     // At most max_length, which also stands for no window.
  int lookahead;  // At most the number of queries.
  GqaOptions has;
  RotaryTables rotary;
  KvCache cache;
  Integers positions;
  Reals q_norm_weight;
  Reals k_norm_weight;
  RmsFormula norm;
  Strided bias;  // [batch, token, head], in bytes.
  onepass_dtype bias_dtype;
  Strided log_sum_exp;  // [batch, token, head]
  Integers q_lens;
  Integers first_slots;
  PackedOffsets offsets;
  PastCache past;

  [[nodiscard]] ONEPASS_INLINE GqaRequest request(int batch) const {
    const int64_t seq_len = seq_lens ? seq_lens.at(batch) : cache.capacity;
    GqaRequest request{.batch = batch, .span = attention.queries};
    int given = -1;
    if (has.packed || has.q_lens || has.first_slots) {
      if (has.packed) request = packed_tokens(batch), given = request.span;
      if (has.q_lens) given = clamped(q_lens.at(batch), request.span);
      if (has.first_slots) request.first_slot = clamped(first_slots.at(batch), max_length);
    }
    if (seq_len >= -int64_t{length_offset} && seq_len <= int64_t{max_length} - length_offset &&
        request.span <= attention.queries) {
      const auto length = static_cast<int>(seq_len + length_offset);
      request.tokens = given >= 0 ? given : std::min(length, request.span);
      request.past = length - request.tokens;
    }
    return request;
  }

  // The padding before and after a packed batch's requests, as the requests -1 and
  // `attention.batch`.
  [[nodiscard]] ONEPASS_INLINE GqaRequest packed_end(bool is_last) const {
    const int offset = offsets[is_last ? attention.batch : 0];
    return {.offset = is_last ? offset : 0, .span = is_last ? offsets.tokens - offset : offset};
  }

  [[nodiscard]] ONEPASS_INLINE GqaRequest request_or_end(int batch) const {
    return batch < 0 || batch == attention.batch ? packed_end(batch >= 0) : request(batch);
  }

  // The slots that the tokens from `first` to `last` see between them. None of them is padding.
  [[nodiscard]] ONEPASS_INLINE SlotRange visible(const GqaRequest& request, int first,
                                                 int last) const {
    return {std::max(request.past + first + 1 - window, request.first_slot),
            request.past + std::min(last + lookahead + 1, request.tokens)};
  }

  [[nodiscard]] ONEPASS_INLINE SlotRange visible(const GqaRequest& request, int token) const {
    return token < request.tokens ? visible(request, token, token) : SlotRange{};
  }

  // No other slot may enter the request's sums, even with a weight of 0.
  [[nodiscard]] ONEPASS_INLINE SlotRange visible(const GqaRequest& request) const {
    return request.tokens > 0 ? visible(request, 0, request.tokens - 1) : SlotRange{};
  }

  // The most slots that so many adjacent tokens can see between them.
  [[nodiscard]] ONEPASS_INLINE int most_visible(int tokens) const {
    return static_cast<int>(
        std::min<int64_t>(int64_t{window} + lookahead + tokens - 1, max_length));
  }

  [[nodiscard]] ONEPASS_INLINE int table_row(const GqaRequest& request, int token) const {
    if (!has.positions) return std::max(request.past + token, 0);
    const int first = has.packed ? request.offset : request.batch * attention.queries;
    return static_cast<int>(std::clamp<int64_t>(
        positions.at(first + token, has.packed ? 0 : request.batch), 0, rotary.rows - 1));
  }

  [[nodiscard]] ONEPASS_INLINE Reals bias_row(const GqaRequest& request, int token,
                                              int head) const {
    return {request.in<const char>(bias, token, head), bias_dtype};
  }

 private:
  [[nodiscard]] ONEPASS_INLINE GqaRequest packed_tokens(int batch) const {
    const int offset = offsets[batch];
    return {.batch = batch, .offset = offset, .span = std::max(offsets[batch + 1] - offset, 0)};
  }

  ONEPASS_INLINE static int clamped(int64_t value, int most) {
    return static_cast<int>(std::clamp<int64_t>(value, 0, most));
  }
};

void gqa_cpu(const GqaParams& params);

}  // namespace onepass
