// Which of gqa's values are bad. The CPU refuses, and the GPU reports, by these same functions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "ops/attention/gqa/gqa.h"

namespace onepass {

// In the order of GqaRule.
std::span<const ValueRule> gqa_rules();

// Rejects the first bad value. The host must be able to read the index tensors.
void refuse_bad_values(const GqaParams& params);

// One of `count` threads that share a search.
struct Searcher {
  int index = 0;
  int count = 1;
};

// Judges the searcher's part of value_of(i), for i in [begin, end).
template <typename ValueOf, typename OnBad>
ONEPASS_INLINE bool all_pass(int begin, int end, Searcher searcher, ValueOf value_of,
                             OnBad on_bad) {
  constexpr int kAtOnce = 4;  // With no branch between them, so that their loads fly together.
  for (int first = begin + searcher.index; first < end; first += kAtOnce * searcher.count) {
    int bad = end;
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = std::min(first + i * searcher.count, end - 1);
      bad = std::min(bad, value_of(index).is_valid() ? end : index);
    }
    if (bad < end) return value_of(bad).passes(on_bad);
  }
  return true;
}

// Judges the searcher's part of a request's values. Engines leave anything in the positions of
// tokens that see no key, and in the table's entries for slots that no token sees.
template <typename OnBad>
ONEPASS_INLINE bool is_sound(const GqaParams& params, const GqaRequest& request, Searcher searcher,
                             OnBad on_bad) {
  if (request.is_bad()) {
    if (searcher.index == 0) static_cast<void>(params.request(request.batch, on_bad));
    return false;
  }
  if (!params.has_tables()) return true;
  const SlotRange slots = params.visible(request);
  if (slots.size() == 0) return true;

  const auto position = [&](int token) { return params.position(request, token); };
  const int first_to_see = std::max(slots.begin - request.past - params.lookahead, 0);
  if (params.has.positions && !all_pass(first_to_see, request.tokens, searcher, position, on_bad))
    return false;

  const KvCache& cache = params.cache;
  const auto entry = [&](int column) {
    return GqaValue{GqaRule::kPages, request.batch * cache.pages_per_request + column,
                    cache.entry(request.batch, column), 0, cache.pages - 1};
  };
  return !cache.page_table ||
         all_pass(cache.page_size.divide(slots.begin).quotient,
                  cache.page_size.divide(slots.end - 1).quotient + 1, searcher, entry, on_bad);
}

// Whether the values could make two tokens claim one row.
inline bool may_collide(const GqaParams& params) {
  const bool has_several = params.attention.batch > 1 || params.attention.queries > 1;
  return params.has.new_keys && has_several && (params.cache.page_table || params.cache.is_shared);
}

// Rows of the cache, counted over all pages.
struct RowRange {
  int64_t begin;
  int64_t end;
};

// The rows that a token must have to itself: the one that it is appended to and, for a request's
// first, those before it in that page that it sees. Engines pad a batch with requests of length 1
// that all lie in one spare page, so those claim none.
ONEPASS_INLINE RowRange claimed_rows(const GqaParams& params, const GqaToken& at) {
  const auto& [request, token] = at;
  const CacheLocation place = params.destination(request, token);
  if (!place || request.length() == 1) return {};
  const int earlier =
      token > 0 ? 0 : std::min(request.past - params.visible(request).begin, place.row);
  const int64_t row = int64_t{place.page} * params.cache.page_size.value() + place.row;
  return {row - earlier, row + 1};
}

// What to blame if another token has claimed one of those rows too. It has no range.
ONEPASS_INLINE GqaValue collision(const GqaParams& params, const GqaToken& at) {
  const KvCache& cache = params.cache;
  const int batch = at.request.batch;
  if (!cache.page_table)
    return {.rule = GqaRule::kOwnSlots, .element = batch, .value = params.seq_lens.at(batch)};
  const int column = cache.page_size.divide(at.request.past + at.token).quotient;
  return {.rule = GqaRule::kOwnPages,
          .element = batch * cache.pages_per_request + column,
          .value = cache.entry(batch, column)};
}

}  // namespace onepass
