// The definition of softmax attention, for the query heads that share one token and one KV head.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "math/activations.h"
#include "ops/attention/common/attention.h"
#include "ops/common/cpu_rows.h"

namespace onepass {

struct HeadGroup {
  int batch;
  int query;
  int kv_head;
};

template <typename T>
struct VisibleKey {
  const T* key;
  const T* value;
  float bias;
};

// Calls body(HeadGroup) for every group, on several threads.
template <typename Body>
void for_each_head_group(const AttentionParams& params, Body body) {
  parallel_for(params.batch * params.queries * params.kv_heads, [&](int index) {
    const int token = index / params.kv_heads;
    body(HeadGroup{token / params.queries, token % params.queries, index % params.kv_heads});
  });
}

template <typename T>
std::vector<std::vector<float>> load_queries(const AttentionParams& params, HeadGroup where) {
  std::vector<std::vector<float>> queries;
  queries.reserve(params.group);
  for (int i = 0; i < params.group; ++i) {
    const int head = where.kv_head * params.group + i;
    queries.push_back(
        widen(params.q.at<const T>(where.batch, where.query, head), params.sizes.key));
  }
  return queries;
}

inline float highest(std::span<const float> scores) {
  float max = -kInfinity;
  for (const float score : scores) max = std::max(max, score);
  return max;
}

inline float log_sum_exp(std::span<const float> scores) {
  float max = highest(scores);
  if (max == -kInfinity) max = 0;
  float sum = 0;
  for (const float score : scores) sum += std::exp(score - max);
  return max + std::log(sum);
}

// Turns scores into probabilities, in place.
inline void softmax_with_sink(std::span<float> scores, float sink) {
  float max = std::max(sink, highest(scores));
  if (max == -kInfinity) max = 0;
  float sum = sink == max ? 1.0F : std::exp(sink - max);
  for (float& score : scores) {
    score = std::exp(score - max);
    sum += score;
  }
  if (sum == 0) return;
  for (float& score : scores) score /= sum;
}

// Returns a row of scores for each query.
template <typename Element>
std::vector<std::vector<float>> score_keys(const AttentionParams& params,
                                           const std::vector<std::vector<float>>& queries,
                                           const std::vector<VisibleKey<Element>>& keys) {
  std::vector scores(params.group, std::vector<float>(keys.size()));
  for (size_t j = 0; j < keys.size(); ++j) {
    const std::vector<float> key = widen(keys[j].key, params.sizes.key);
    for (int i = 0; i < params.group; ++i) {
      float score = params.scale * dot(queries[i], key);
      if (params.softcap > 0) score = apply_softcap(score, params.softcap);
      scores[i][j] = score + keys[j].bias;
    }
  }
  return scores;
}

// Writes the group's outputs. It turns `scores` into probabilities on the way.
template <typename T, typename Element>
void multiply_values(const AttentionParams& params, HeadGroup where,
                     std::vector<std::vector<float>> scores,
                     const std::vector<VisibleKey<Element>>& keys) {
  const int first_head = where.kv_head * params.group;
  for (int i = 0; i < params.group; ++i) softmax_with_sink(scores[i], params.sink(first_head + i));

  std::vector outputs(params.group, std::vector<float>(params.sizes.value));
  for (size_t j = 0; j < keys.size(); ++j) {
    const std::vector<float> value = widen(keys[j].value, params.sizes.value);
    for (int i = 0; i < params.group; ++i) add_scaled(outputs[i], scores[i][j], value);
  }
  for (int i = 0; i < params.group; ++i) {
    narrow(outputs[i], params.out.at<T>(where.batch, where.query, first_head + i));
  }
}

}  // namespace onepass
