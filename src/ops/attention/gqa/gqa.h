// The checked form of gqa.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/views.h"
#include "math/rms.h"
#include "ops/attention/common/attention.h"
#include "ops/attention/common/kv_cache.h"
#include "ops/common/packed_offsets.h"
#include "runtime/bad_value_log.h"

namespace onepass {

struct RotaryTables {
  FloatArray cos;
  FloatArray sin;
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

enum class GqaRule : uint8_t {
  kOffsets,
  kQueryCounts,
  kLengths,
  kFirstSlots,
  kPositions,
  kPages,
  kOwnPages,  // What a token claims is its own, under a page table
  kOwnSlots   // or in a shared cache.
};

// An element of an index tensor, and the range that it must lie in. Both backends judge the same
// ones, and differ only in what their `on_bad` does with a bad one.
struct GqaValue {
  GqaRule rule;
  int element;
  int64_t value;
  int64_t least;
  int64_t most;

  [[nodiscard]] ONEPASS_INLINE bool is_valid() const { return value >= least && value <= most; }

  template <typename OnBad>
  [[nodiscard]] ONEPASS_INLINE bool passes(OnBad on_bad) const {
    if (!is_valid()) on_bad(*this);
    return is_valid();
  }
};

struct IgnoreBadValue {
  ONEPASS_INLINE void operator()(const GqaValue& /*bad*/) const {}
};

// One request, with its device-side values made safe. Its tokens are counted from 0.
struct GqaRequest {
  // In place of `tokens`, so that a bad request reads and appends as little as padding does.
  static constexpr int kBad = -1;

  int batch;
  int offset;  // Of its first token, along the tensors' axis of tokens.
  int span;    // The tokens that it has on that axis.
  int tokens;  // Those that are not padding.
  int past;    // The slot of its first token, which may be negative.
  int first_slot;

  [[nodiscard]] ONEPASS_INLINE bool is_bad() const { return tokens == kBad; }
  [[nodiscard]] ONEPASS_INLINE int length() const { return past + tokens; }

  [[nodiscard]] ONEPASS_INLINE bool appends(int token) const {
    return token < tokens && past + token >= first_slot;
  }

  template <typename Element>
  [[nodiscard]] ONEPASS_INLINE Element* in(const Strided& tensor, int token, int head) const {
    return tensor.at<Element>(batch, offset + token, head);
  }
};

struct GqaToken {
  GqaRequest request;
  int token;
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
  int max_past;  // The most slots before a request's new tokens.
  int length_offset;
  int window;     // At most max_length, which also stands for no window.
  int lookahead;  // At most the number of queries.
  GqaOptions has;
  RotaryTables rotary;
  KvCache cache;
  Integers positions;
  FloatArray q_norm_weight;
  FloatArray k_norm_weight;
  RmsFormula norm;
  Strided bias;  // [batch, token, head], in bytes.
  onepass_dtype bias_dtype;
  Strided log_sum_exp;  // [batch, token, head]
  Integers q_lens;
  Integers first_slots;
  PackedOffsets offsets;
  PastCache past;
  BadValueLog log;

  // Passes the first bad value to `on_bad`. Those that padding leaves unused may be anything.
  template <typename OnBad = IgnoreBadValue>
  [[nodiscard]] ONEPASS_INLINE GqaRequest request(int batch, OnBad on_bad = {}) const {
    const int64_t seq_len = seq_lens ? seq_lens.at(batch) : cache.capacity;
    GqaRequest request{.batch = batch, .span = attention.queries, .tokens = attention.queries};
    int64_t first_slot = 0;
    int shortest = 0;
    if (has.packed || has.q_lens || has.first_slots) {
      if (has.first_slots) first_slot = first_slots.at(batch);
      if (has.packed) request = packed_tokens(batch, on_bad);
      if (has.q_lens && !request.is_bad()) request.tokens = given_count(request, on_bad);
      if (request.tokens <= 0) return request;
      if (has_counts() && needs_slots()) shortest = request.tokens;
    }

    const int64_t offset = length_offset;
    const int64_t longest = std::min<int64_t>(max_length, int64_t{max_past} + request.tokens);
    const GqaValue given{GqaRule::kLengths, batch, seq_len, shortest - offset, longest - offset};
    if (seq_len == -offset) return with_tokens(request, 0);
    if (!given.passes(on_bad)) return with_tokens(request, GqaRequest::kBad);
    const auto length = static_cast<int>(seq_len + offset);
    if (!has_counts()) request.tokens = std::min(length, request.tokens);

    if (has.first_slots) {
      // Left padding may outlast a prompt's first chunk, but no stretch ends before it starts.
      const int last = cache.is_shared ? length : max_length;
      const GqaValue first{GqaRule::kFirstSlots, batch, first_slot, 0, last};
      if (!first.passes(on_bad)) return with_tokens(request, GqaRequest::kBad);
    }
    request.first_slot = static_cast<int>(first_slot);
    request.past = length - request.tokens;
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

  // The token at `place` on the tensors' axis of tokens, in their `row` if they are not packed.
  [[nodiscard]] ONEPASS_INLINE GqaToken token_at(int row, int place) const {
    const auto starts_by_here = [&](int batch) { return offsets[batch] <= place; };
    const GqaRequest owner = request_or_end(has.packed ? offsets.find_last(starts_by_here) : row);
    return {owner, place - owner.offset};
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

  // The token's element of `positions`.
  [[nodiscard]] ONEPASS_INLINE GqaValue position(const GqaRequest& request, int token) const {
    const int element = (has.packed ? request.offset : request.batch * attention.queries) + token;
    return {GqaRule::kPositions, element, positions.at(element, has.packed ? 0 : request.batch), 0,
            rotary.rows - 1};
  }

  // The kernels also rotate tokens whose results they discard, so those get row 0.
  [[nodiscard]] ONEPASS_INLINE int table_row(const GqaRequest& request, int token) const {
    if (!has.positions) return std::max(request.past + token, 0);
    const GqaValue row = position(request, token);
    return row.is_valid() ? static_cast<int>(row.value) : 0;
  }

  // Where a token is appended: nowhere if it is padding, or has a bad position or page.
  [[nodiscard]] ONEPASS_INLINE CacheLocation destination(const GqaRequest& request,
                                                         int token) const {
    if (!request.appends(token) || (has.positions && !position(request, token).is_valid()))
      return {};
    return cache.locate(request.batch, request.past + token);
  }

  // Whether a request has values that request() does not judge.
  [[nodiscard]] ONEPASS_INLINE bool has_tables() const {
    return has.positions || static_cast<bool>(cache.page_table);
  }

  [[nodiscard]] ONEPASS_INLINE FloatArray bias_row(const GqaRequest& request, int token,
                                                   int head) const {
    return {request.in<const char>(bias, token, head), bias_dtype};
  }

 private:
  // A bad request's span is clamped, so that its results have a place.
  template <typename OnBad>
  [[nodiscard]] ONEPASS_INLINE GqaRequest packed_tokens(int batch, OnBad on_bad) const {
    const auto clamped = [&](int64_t value) {
      return static_cast<int>(std::clamp<int64_t>(value, 0, offsets.tokens));
    };
    const int64_t start = offsets.cu_seqlens.at(batch);
    const int64_t end = offsets.cu_seqlens.at(batch + 1);
    const int offset = clamped(start);
    const int span = std::max(clamped(end) - offset, 0);
    const int furthest = offset + std::min(attention.queries, offsets.tokens - offset);
    const bool is_valid =
        GqaValue{GqaRule::kOffsets, batch, start, 0, offsets.tokens}.passes(on_bad) &&
        GqaValue{GqaRule::kOffsets, batch + 1, end, offset, furthest}.passes(on_bad);
    return {.batch = batch,
            .offset = offset,
            .span = span,
            .tokens = is_valid ? span : GqaRequest::kBad};
  }

  template <typename OnBad>
  [[nodiscard]] ONEPASS_INLINE int given_count(const GqaRequest& request, OnBad on_bad) const {
    const GqaValue count{GqaRule::kQueryCounts, request.batch, q_lens.at(request.batch), 0,
                         request.span};
    return count.passes(on_bad) ? static_cast<int>(count.value) : GqaRequest::kBad;
  }

  [[nodiscard]] ONEPASS_INLINE bool has_counts() const { return has.packed || has.q_lens; }

  // There may be more queries than keys, unless a token in a slot below 0 would have to be stored
  // there, or rotated by that row to see later keys.
  [[nodiscard]] ONEPASS_INLINE bool needs_slots() const {
    return has.new_keys || (lookahead > 0 && rotary && !has.positions);
  }

  ONEPASS_INLINE static GqaRequest with_tokens(GqaRequest request, int tokens) {
    request.tokens = tokens;
    return request;
  }
};

void gqa_cpu(const GqaParams& params);

}  // namespace onepass
