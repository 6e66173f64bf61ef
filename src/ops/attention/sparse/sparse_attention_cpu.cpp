// The definition of sparse_attention.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "math/fp8.h"
#include "ops/attention/common/attention_cpu.h"
#include "ops/attention/sparse/sparse_attention.h"
#include "ops/common/bad_index.h"

namespace onepass {
namespace {

// Calls body(list, row) for each cache row that the query lists.
template <typename Body>
void for_each_listed_row(const SparseAttentionParams& params, int query, Body body) {
  for (const KeyList& list : params.lists) {
    if (list.width == 0) continue;
    for (const int32_t row : std::span(list.indices_of(query), list.length_of(query))) {
      if (list.rows.contains(row)) body(list, row);
    }
  }
}

bool lists_bad_index(const SparseAttentionParams& params, int query) {
  return !params.skip_outside && std::ranges::any_of(params.lists, [&](const KeyList& list) {
    if (list.width == 0) return false;
    return std::ranges::count(std::span(list.indices_of(query), list.length_of(query)), kBadIndex) >
           0;
  });
}

float read_scale(const std::byte* scales, int group, const Fp8Layout& layout) {
  if (!layout.has_scales()) return 1;
  return layout.scales_apart() ? from_e8m0(static_cast<uint8_t>(scales[group]))
                               : reinterpret_cast<const float*>(scales)[group];
}

std::vector<float> decode_row(const PagedRows& rows, int row, const Fp8Layout& layout) {
  const auto* codes = reinterpret_cast<const uint8_t*>(rows.body(row));
  const std::byte* scales = rows.scales(row, layout);
  std::vector<float> values(layout.channels());
  for (int group = 0; group < layout.groups(); ++group) {
    const float scale = read_scale(scales, group, layout);
    const int first = group * layout.group_channels;
    for (int i = first; i < first + layout.group_channels; ++i) {
      values[i] = from_e4m3(codes[i]) * scale;
    }
  }
  const auto* plain = reinterpret_cast<const BFloat16*>(codes + layout.plain_offset);
  std::ranges::copy(widen(plain, layout.plain_channels), values.begin() + layout.fp8_channels);
  return values;
}

void store_statistics(const SparseAttentionParams& params, int query, int head,
                      std::span<const float> scores) {
  const float total = log_sum_exp(scores);
  if (params.log_sum_exp.data != nullptr) *params.log_sum_exp.at<float>(query, head) = total;
  if (params.max_scores.data != nullptr)
    *params.max_scores.at<float>(query, head) = std::isnan(total) ? total : highest(scores);
}

template <typename T, typename Element>
void attend_and_report(const SparseAttentionParams& params, HeadGroup where,
                       std::vector<VisibleKey<Element>> keys) {
  const AttentionParams& attention = params.attention;
  const std::vector<Element> zeros(attention.sizes.key);
  if (lists_bad_index(params, where.query))
    keys.push_back({.key = zeros.data(), .value = zeros.data(), .bias = NAN});
  auto scores = score_keys(attention, load_queries<T>(attention, where), keys);
  for (int i = 0; i < attention.group; ++i) {
    store_statistics(params, where.query, where.kv_head * attention.group + i, scores[i]);
  }
  multiply_values<T>(attention, where, std::move(scores), keys);
}

template <typename T>
void attend_to_plain_rows(const SparseAttentionParams& params, HeadGroup where) {
  std::vector<VisibleKey<T>> keys;
  for_each_listed_row(params, where.query, [&](const KeyList& list, int row) {
    const std::byte* key = list.rows.body(row) + where.kv_head * list.rows.head_stride;
    keys.push_back({.key = reinterpret_cast<const T*>(key),
                    .value = reinterpret_cast<const T*>(key + list.value_offset),
                    .bias = 0});
  });
  attend_and_report<T>(params, where, std::move(keys));
}

void attend_to_fp8_rows(const SparseAttentionParams& params, HeadGroup where) {
  std::deque<std::vector<float>> decoded;
  std::vector<VisibleKey<float>> keys;
  for_each_listed_row(params, where.query, [&](const KeyList& list, int row) {
    const float* key =
        decoded.emplace_back(decode_row(list.rows, row, fp8_layout(params.format))).data();
    keys.push_back({.key = key, .value = key, .bias = 0});
  });
  attend_and_report<BFloat16>(params, where, std::move(keys));
}

}  // namespace

void sparse_attention_cpu(const SparseAttentionParams& params) {
  if (params.format != ONEPASS_ROWS_PLAIN) {
    for_each_head_group(params.attention, [&](HeadGroup at) { attend_to_fp8_rows(params, at); });
    return;
  }
  with_activation_type(params.attention.dtype, [&]<typename T>() {
    for_each_head_group(params.attention,
                        [&](HeadGroup at) { attend_to_plain_rows<T>(params, at); });
  });
}

}  // namespace onepass
