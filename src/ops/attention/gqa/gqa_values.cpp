#include "ops/attention/gqa/gqa_values.h"

#include <algorithm>
#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "core/error.h"

namespace onepass {
namespace {

constexpr auto kRules = std::to_array<ValueRule>({
    {"gqa", "cu_seqlens", "within q, and from 0 to max_tokens more than the element before it"},
    {"gqa", "q_lens", "from 0 to the request's rows of q"},
    {"gqa", "seq_lens",
     "a length that holds the new tokens, and that the cache, any separate past, the bias and the "
     "rotary table hold"},
    {"gqa", "first_slots", "within the cache, and not beyond the request's length in a shared one"},
    {"gqa", "positions", "a row of the rotary table"},
    {"gqa", "page_table", "a page of the cache"},
    {"gqa", "page_table", "a page whose rows no other token that is appended to it uses"},
    {"gqa", "seq_lens", "the end of a stretch that no other request's overlaps"},
});

[[noreturn]] void refuse(const GqaParams& params, const GqaValue& bad) {
  const ValueRule& rule = kRules.at(static_cast<size_t>(bad.rule));
  int columns = 0;
  if (rule.argument == "page_table") columns = params.cache.pages_per_request;
  if (rule.argument == "positions" && !params.has.packed) columns = params.attention.queries;
  const std::string index = columns > 0 ? concat(bad.element / columns, ", ", bad.element % columns)
                                        : concat(bad.element);
  const bool has_range = bad.rule != GqaRule::kOwnPages && bad.rule != GqaRule::kOwnSlots;
  reject(concat(rule.argument, "[", index, "]"),
         has_range ? concat(bad.least, " to ", bad.most) : concat(rule.expected), bad.value);
}

void refuse_collisions(const GqaParams& params) {
  struct Claim {
    RowRange rows;
    GqaToken by;
  };
  std::vector<Claim> claims;
  for (int batch = 0; batch < params.attention.batch; ++batch) {
    for (GqaToken at{params.request(batch), 0}; at.token < at.request.tokens; ++at.token) {
      const RowRange rows = claimed_rows(params, at);
      if (rows.begin < rows.end) claims.push_back({rows, at});
    }
  }
  std::ranges::sort(claims, {}, [](const Claim& claim) {
    return std::tuple(claim.rows.begin, claim.by.request.batch, claim.by.token);
  });
  for (size_t i = 1; i < claims.size(); ++i) {
    if (claims[i].rows.begin < claims[i - 1].rows.end)
      refuse(params, collision(params, claims[i].by));
  }
}

}  // namespace

std::span<const ValueRule> gqa_rules() { return kRules; }

void refuse_bad_values(const GqaParams& params) {
  const auto on_bad = [&](const GqaValue& bad) { refuse(params, bad); };
  for (int batch = 0; batch < params.attention.batch; ++batch)
    is_sound(params, params.request(batch), Searcher{}, on_bad);
  if (may_collide(params)) refuse_collisions(params);
}

}  // namespace onepass
