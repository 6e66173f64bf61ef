// The definition of gqa.
#include <algorithm>
#include <span>
#include <vector>

#include "math/rope.h"
#include "ops/attention/attention_cpu.h"
#include "ops/attention/gqa.h"

namespace onepass {
namespace {

template <typename T>
void rotate(std::span<float> head, const GqaParams& params, HeadGroup where, GqaRequest request) {
  const RotaryTables& tables = params.rotary;
  if (!tables) return;
  const int row = params.table_row(where.batch, request, where.query);
  for (int pair = 0; pair < tables.pairs; ++pair) {
    const int first = tables.interleaved ? 2 * pair : pair;
    const int second = first + (tables.interleaved ? 1 : tables.pairs);
    rotate_pair(head[first], head[second], load_real(tables.cos, row * tables.cos_stride + pair),
                load_real(tables.sin, row * tables.sin_stride + pair));
  }
  round_all<T>(head.first(size_t{2} * tables.pairs));
}

template <typename T>
void append(const GqaParams& params, HeadGroup where) {
  const auto [batch, token, kv_head] = where;
  const GqaRequest request = params.request_of_length(params.seq_lens[batch]);
  if (token >= request.tokens) return;
  const int size = params.attention.sizes.key;
  const int slot = request.past + token;
  std::vector<float> key = widen(params.k.at<const T>(batch, token, kv_head), size);
  rotate<T>(key, params, where, request);
  narrow(key, params.k_cache.at<T>(batch, kv_head, slot));
  std::copy_n(params.v.at<const T>(batch, token, kv_head), size,
              params.v_cache.at<T>(batch, kv_head, slot));
}

template <typename T>
void attend_to_cache(const GqaParams& params, HeadGroup where) {
  const auto [batch, token, kv_head] = where;
  const GqaRequest request = params.request_of_length(params.seq_lens[batch]);
  std::vector<std::vector<float>> queries = load_queries<T>(params.attention, where);
  std::vector<VisibleKey<T>> keys;
  if (token < request.tokens) {
    for (std::vector<float>& query : queries) rotate<T>(query, params, where, request);
    const int own_slot = request.past + token;
    for (int slot = params.window_start(own_slot); slot <= own_slot; ++slot) {
      keys.push_back({.key = params.k_cache.at<const T>(batch, kv_head, slot),
                      .value = params.v_cache.at<const T>(batch, kv_head, slot),
                      .bias = 0});
    }
  }
  attend(params.attention, where, queries, keys);
}

}  // namespace

void gqa_cpu(const GqaParams& params) {
  with_activation_type(params.attention.dtype, [&]<typename T>() {
    for_each_head_group(params.attention, [&](HeadGroup at) { append<T>(params, at); });
    for_each_head_group(params.attention, [&](HeadGroup at) { attend_to_cache<T>(params, at); });
  });
}

}  // namespace onepass
