// The definition of select_keys.
#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "core/error.h"
#include "ops/select/index_rows_cpu.h"
#include "ops/select/select_keys.h"

namespace onepass {
namespace {

struct Head {
  std::vector<float> q;
  float weight;
};

Head read_head(const SelectKeysParams& params, int token, int index) {
  Head head{read_index_row(params.head(token, index), params.q_dtype), params.weight(token, index)};
  if (params.q_dtype == params.cache.dtype) return head;
  if (params.hadamard)
    with_activation_type(params.q_dtype, [&]<typename T>() { rotate_index_row<T>(head.q); });
  std::array<uint8_t, kIndexChannels> quantized{};
  const float scale = quantize_index_row(head.q, params.fp8, quantized.data());
  return {read_index_row(quantized.data(), ONEPASS_FLOAT8_E4M3), head.weight * scale};
}

float score(const std::vector<Head>& heads, const StoredKey& stored, onepass_dtype dtype) {
  const std::vector<float> key = read_index_row(stored.channels, dtype);
  float sum = 0;
  for (const Head& head : heads) sum += head.weight * max_or_nan(dot(head.q, key), 0);
  return stored.scale != nullptr ? sum * *stored.scale : sum;
}

// Returns the list before its padding, and before its indices become rows.
std::vector<int32_t> select_for_token(const SelectKeysParams& params, int token) {
  const SelectedList list(params, token);
  std::vector<float> scores(list.visible_pools());
  if (list.visible_pools() > params.k) {
    std::vector<Head> heads(params.heads);
    for (int index = 0; index < params.heads; ++index)
      heads[index] = read_head(params, token, index);
    for (int pool = 0; pool < list.visible_pools(); ++pool)
      scores[pool] = score(heads, params.cache.key(list.request(), pool), params.cache.dtype);
  }
  std::vector<int32_t> indices;
  const auto best = top_k_indices(scores, params.k);
  if (!best) {
    indices.assign(params.width, kBadIndex);
    return indices;
  }
  const int each = params.pool_entries.value();
  for (const int pool : *best) {
    for (int member = 0; member < each; ++member) indices.push_back(pool * each + member);
  }
  for (int i = 0; i < list.tail(); ++i) indices.push_back(list.visible_pools() * each + i);
  return indices;
}

int32_t checked_row(const SelectKeysParams& params, const SelectedList& list, int32_t index) {
  if (const int32_t row = list.row_of(index); row != kBadIndex) return row;
  const auto [rule, element, value] = list.culprit(index);
  const ValueRule broken = select_rules("select_keys").at(static_cast<size_t>(rule));
  const int columns = params.row_table.columns;
  const std::string subscript = rule == SelectRule::kRowPage
                                    ? concat(element / columns, ", ", element % columns)
                                    : concat(element);
  reject(concat(broken.argument, "[", subscript, "]"), broken.expected, value);
}

}  // namespace

// No list is stored before all have their rows, so that a refusal leaves the results alone.
void select_keys_cpu(const SelectKeysParams& params) {
  const int tokens = params.requests.tokens();
  std::vector<std::vector<int32_t>> lists(tokens);
  parallel_for(tokens, [&](int token) { lists[token] = select_for_token(params, token); });
  for (int token = 0; token < tokens; ++token) {
    const SelectedList list(params, token);
    for (int32_t& entry : lists[token]) {
      if (entry != kBadIndex) entry = checked_row(params, list, entry);
    }
  }
  parallel_for(tokens, [&](int token) {
    auto* entries = params.indices.row<int32_t>(token);
    std::fill(std::ranges::copy(lists[token], entries).out, entries + params.width, -1);
    if (params.counts) *params.counts.row<int32_t>(token) = static_cast<int>(lists[token].size());
  });
}

}  // namespace onepass
