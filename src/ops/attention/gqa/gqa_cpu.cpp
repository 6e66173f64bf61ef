// The definition of gqa.
#include <algorithm>
#include <span>
#include <vector>

#include "math/rope.h"
#include "ops/attention/common/attention_cpu.h"
#include "ops/attention/gqa/gqa.h"

namespace onepass {
namespace {

// The heads of one token that share a KV head.
struct TokenHeads {
  GqaRequest request;
  int token;
  int kv_head;

  [[nodiscard]] HeadGroup in_tensors() const {
    return {request.batch, request.offset + token, kv_head};
  }
};

template <typename Body>
void for_each_token_heads(const GqaParams& params, Body body) {
  if (!params.has.packed) {
    for_each_head_group(params.attention, [&](HeadGroup at) {
      body(TokenHeads{params.request(at.batch), at.query, at.kv_head});
    });
    return;
  }
  const int kv_heads = params.attention.kv_heads;
  for (int batch = -1; batch <= params.attention.batch; ++batch) {
    const GqaRequest request = params.request_or_end(batch);
    parallel_for(request.span * kv_heads,
                 [&](int index) { body(TokenHeads{request, index / kv_heads, index % kv_heads}); });
  }
}

void copy_past(const GqaParams& params) {
  const KvCache& cache = params.cache;
  const int kv_heads = params.attention.kv_heads;
  parallel_for(int64_t{cache.pages} * kv_heads, [&](int64_t index) {
    const auto copy = [&](const Strided& from, const Strided& to) {
      const auto row_in = [&](const Strided& tensor, int slot) {
        return tensor.at<std::byte>(index / kv_heads, index % kv_heads, slot);
      };
      for (int slot = 0; slot < params.past.capacity; ++slot)
        std::copy_n(row_in(from, slot), cache.row_bytes, row_in(to, slot));
      for (int slot = params.past.capacity; slot < cache.capacity; ++slot)
        std::fill_n(row_in(to, slot), cache.row_bytes, std::byte{});
    };
    copy(params.past.k, cache.k);
    copy(params.past.v, cache.v);
  });
}

template <typename T>
void normalize(std::span<float> head, const RmsFormula& norm, FloatArray weight) {
  if (!weight) return;
  const float inverse_rms = norm.inverse_rms(dot(head, head));
  for (int channel = 0; channel < norm.width; ++channel)
    head[channel] = norm.normalize(head[channel], inverse_rms, load_float(weight, channel));
  round_all<T>(head);
}

template <typename T>
void rotate(std::span<float> head, const GqaParams& params, const TokenHeads& where) {
  const RotaryTables& tables = params.rotary;
  if (!tables) return;
  const int64_t row = params.has.positions ? params.position(where.request, where.token).value
                                           : where.request.past + where.token;
  for (int pair = 0; pair < tables.pairs; ++pair) {
    const int first = tables.interleaved ? 2 * pair : pair;
    const int second = first + (tables.interleaved ? 1 : tables.pairs);
    rotate_pair(head[first], head[second], load_float(tables.cos, row * tables.cos_stride + pair),
                load_float(tables.sin, row * tables.sin_stride + pair));
  }
  round_all<T>(head.first(size_t{2} * tables.pairs));
}

template <typename T>
void store_row(const KvCache& cache, Operand operand, CacheLocation place, int kv_head,
               std::span<const T> head) {
  auto* row = cache.of(operand).at<std::byte>(place.page, kv_head, place.row);
  if (!cache.is_quantized()) {
    std::ranges::copy(std::as_bytes(head), row);
    return;
  }
  for (size_t channel = 0; channel < head.size(); ++channel) {
    const float value = unscaled(to_float(head[channel]),
                                 cache.scales_of(operand).at(kv_head, channel), cache.dtype);
    row[channel] = std::byte{cache.dtype == ONEPASS_INT8 ? to_int8(value) : to_e4m3(value)};
  }
}

template <typename T>
void load_row(const KvCache& cache, Operand operand, CacheLocation place, int kv_head,
              std::span<float> head) {
  const auto* row = cache.of(operand).at<const std::byte>(place.page, kv_head, place.row);
  if (!cache.is_quantized()) {
    std::ranges::transform(std::span(reinterpret_cast<const T*>(row), head.size()), head.begin(),
                           [](T value) { return to_float(value); });
    return;
  }
  for (size_t channel = 0; channel < head.size(); ++channel) {
    const auto code = std::to_integer<uint8_t>(row[channel]);
    head[channel] = cache.scales_of(operand).at(kv_head, channel) *
                    (cache.dtype == ONEPASS_INT8 ? from_int8(code) : from_e4m3(code));
  }
}

template <typename T>
void append(const GqaParams& params, const TokenHeads& where) {
  const auto& [request, token, kv_head] = where;
  if (!request.appends(token)) return;
  const int size = params.attention.sizes.key;
  std::vector<float> key = widen(request.in<const T>(params.k, token, kv_head), size);
  normalize<T>(key, params.norm, params.k_norm_weight);
  rotate<T>(key, params, where);
  std::vector<T> rounded(size);
  narrow(key, rounded.data());

  const CacheLocation place = params.cache.locate(request.batch, request.past + token);
  store_row<T>(params.cache, Operand::kKeys, place, kv_head, rounded);
  store_row<T>(params.cache, Operand::kValues, place, kv_head,
               {request.in<const T>(params.v, token, kv_head), rounded.size()});
}

template <typename T>
void attend_to_cache(const GqaParams& params, const TokenHeads& where) {
  const auto& [request, token, kv_head] = where;
  const AttentionParams& attention = params.attention;
  const SlotRange slots = params.visible(request, token);
  const size_t size = attention.sizes.key;

  std::vector<float> rows(2 * size * slots.size());
  std::vector<VisibleKey<float>> keys;
  for (int slot = slots.begin; slot < slots.end; ++slot) {
    const std::span<float> both = std::span(rows).subspan(2 * size * keys.size(), 2 * size);
    const CacheLocation place = params.cache.locate(request.batch, slot);
    load_row<T>(params.cache, Operand::kKeys, place, kv_head, both.first(size));
    load_row<T>(params.cache, Operand::kValues, place, kv_head, both.last(size));
    keys.push_back({.key = both.data(), .value = both.data() + size, .bias = 0});
  }

  std::vector<std::vector<float>> queries = load_queries<T>(attention, where.in_tensors());
  for (std::vector<float>& query : queries) {
    normalize<T>(query, params.norm, params.q_norm_weight);
    if (slots.size() > 0) rotate<T>(query, params, where);
  }
  std::vector<std::vector<float>> scores = score_keys(attention, queries, keys);
  for (int i = 0; i < attention.group; ++i) {
    const int head = kv_head * attention.group + i;
    for (int slot = slots.begin; params.has.bias && slot < slots.end; ++slot)
      scores[i][slot - slots.begin] += load_float(params.bias_row(request, token, head), slot);
    if (params.has.log_sum_exp)
      *request.in<float>(params.log_sum_exp, token, head) = log_sum_exp(scores[i]);
  }
  multiply_values<T>(attention, where.in_tensors(), scores, keys);
}

}  // namespace

void gqa_cpu(const GqaParams& params) {
  if (params.past.is_separate) copy_past(params);
  if (params.attention.group == 0) return;
  with_activation_type(params.attention.dtype, [&]<typename T>() {
    if (params.has.new_keys)
      for_each_token_heads(params, [&](const TokenHeads& at) { append<T>(params, at); });
    for_each_token_heads(params, [&](const TokenHeads& at) { attend_to_cache<T>(params, at); });
  });
}

}  // namespace onepass
