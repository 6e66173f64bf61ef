// The definition of masked_attention.
#include <algorithm>
#include <cmath>
#include <deque>
#include <type_traits>
#include <vector>

#include "ops/attention/common/attention_cpu.h"
#include "ops/attention/masked/masked_attention.h"
#include "ops/attention/masked/q8_rows.h"

namespace onepass {
namespace {

template <typename T>
std::vector<T> decode(const uint8_t* row, int channels) {
  std::vector<T> values(channels);
  for (int i = 0; i < channels; ++i) {
    const Q8Block& block = reinterpret_cast<const Q8Block*>(row)[i / Q8Block::kChannels];
    const auto code = static_cast<float>(block.codes.at(i % Q8Block::kChannels));
    values[i] = from_float<T>(to_float(block.scale) * code);
  }
  return values;
}

// Query is the type of q and out.
template <typename T, typename Query>
void attend_under_mask(const MaskedAttentionParams& params, HeadGroup where) {
  const AttentionParams& attention = params.attention;
  const FloatArray mask = params.mask_row(where.batch, where.query);
  std::deque<std::vector<T>> decoded;
  const auto row = [&](const Strided& cache, int column, int channels) -> const T* {
    if (!params.is_q8) return cache.at<const T>(where.batch, column, where.kv_head);
    const auto* blocks = cache.at<const uint8_t>(where.batch, column, where.kv_head);
    return decoded.emplace_back(decode<T>(blocks, channels)).data();
  };
  std::vector<VisibleKey<T>> keys;
  for (int column = 0; column < params.columns; ++column) {
    const float bias = load_float(mask, column);
    if (bias == -kInfinity) continue;
    keys.push_back({.key = row(params.k, column, attention.sizes.key),
                    .value = row(params.v, column, attention.sizes.value),
                    .bias = bias});
  }
  // NOLINTNEXTLINE(misc-const-correctness): wide queries are rounded in place.
  auto queries = load_queries<Query>(attention, where);
  if constexpr (!std::is_same_v<Query, T>) {
    for (std::vector<float>& query : queries) {
      round_all<T>(query);
      std::ranges::replace_if(query, [](float value) { return std::isinf(value); }, NAN);
    }
  }
  multiply_values<Query>(attention, where, score_keys(attention, queries, keys), keys);
}

}  // namespace

void masked_attention_cpu(const MaskedAttentionParams& params) {
  with_activation_type(params.attention.dtype, [&]<typename T>() {
    const auto attend =
        params.attention.is_fp32 ? attend_under_mask<T, float> : attend_under_mask<T, T>;
    for_each_head_group(params.attention, [&](HeadGroup where) { attend(params, where); });
  });
}

}  // namespace onepass
