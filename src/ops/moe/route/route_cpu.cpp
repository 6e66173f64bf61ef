// The definition of route.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "core/formats.h"
#include "ops/common/cpu_rows.h"
#include "ops/moe/route/route.h"

namespace onepass {
namespace {

using Matrix = std::vector<std::vector<float>>;

float element_or_zero(FloatArray array, int index) { return array ? load_float(array, index) : 0; }

// The indices by falling merit, of which equals keep their order.
std::vector<int> ranking(std::span<const float> merits) {
  std::vector<int> order(merits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(),
                    [&](int index) { return std::pair(merits[index], -index); });
  return order;
}

void softmax(std::span<float> row) {
  const float largest = std::reduce(row.begin(), row.end(), -kInfinity, max_or_nan);
  for (float& value : row) value = std::exp(value - largest);
  const float sum = std::accumulate(row.begin(), row.end(), 0.0F);
  for (float& value : row) value /= sum;
}

template <typename T>
std::vector<float> scores_of(const RouteParams& params, const Matrix& weight, int token) {
  const std::vector<float> x = widen(params.x.row<const T>(token), params.shape.hidden);
  std::vector<float> scores(params.shape.experts);
  for (int expert = 0; expert < params.shape.experts; ++expert) {
    scores[expert] =
        params.rounded<T>(dot(x, weight[expert]) + element_or_zero(params.logit_bias, expert));
  }
  if (params.logits) std::ranges::copy(scores, params.logits.row<float>(token));
  params.apply_score<T>(scores);
  if (params.score == ONEPASS_SCORE_SOFTMAX) softmax(scores);
  return scores;
}

std::vector<float> merits_of(const RouteParams& params, std::span<const float> scores) {
  std::vector<float> merits(scores.size());
  for (int expert = 0; expert < params.shape.experts; ++expert)
    merits[expert] = RouteParams::merit(scores[expert] + element_or_zero(params.bias, expert));
  return merits;
}

// The experts of the groups that lose get the score NaN, and so rank last.
void drop_groups(const RouteParams& params, std::span<float> scores) {
  const size_t size = params.group_size.value();
  std::vector<float> merits = merits_of(params, scores);
  std::vector<float> by_group(params.groups);
  for (size_t group = 0; group < by_group.size(); ++group) {
    const std::span members = std::span(merits).subspan(group * size, size);
    std::ranges::partial_sort(members, members.begin() + 2, std::greater());
    by_group[group] = RouteParams::merit(members[0] + members[1]);
  }
  const std::vector<int> order = ranking(by_group);
  for (const size_t group : std::span(order).subspan(params.top_groups))
    std::ranges::fill(scores.subspan(group * size, size), std::numeric_limits<float>::quiet_NaN());
}

std::vector<int> choose(const RouteParams& params, int token, std::span<float> scores) {
  std::vector<int> ids(params.top_k, -1);
  if (token >= params.token_count.value()) return ids;
  if (params.token_ids) {
    for (int slot = 0; slot < params.top_k; ++slot) ids[slot] = params.listed_expert(token, slot);
    return ids;
  }
  if (params.top_groups < params.groups) drop_groups(params, scores);
  std::copy_n(ranking(merits_of(params, scores)).begin(), params.top_k, ids.begin());
  return ids;
}

template <typename T>
void route_token(const RouteParams& params, const Matrix& weight, int token) {
  std::vector<float> scores = scores_of<T>(params, weight, token);
  const std::vector<int> ids = choose(params, token, scores);
  const auto score = [&](int id) { return id >= 0 ? scores[id] : 0; };
  float sum = 0;
  for (const int id : ids) sum += score(id);
  for (int slot = 0; slot < params.top_k; ++slot)
    params.store(token, slot, ids[slot], params.weight_of(score(ids[slot]), sum));
  if (params.shared_weight != 0) {
    const int id = token >= params.token_count.value() ? -1 : params.shape.experts;
    params.store(token, params.top_k, id, params.shared_weight);
  }
}

}  // namespace

void route_cpu(const RouteParams& params) {
  const RouteShape& shape = params.shape;
  with_activation_type(params.dtype, [&]<typename T>() {
    Matrix weight(shape.experts);
    parallel_for(shape.experts, [&](int expert) {
      weight[expert] = shape.is_weight_float32
                           ? widen(params.weight.row<const float>(expert), shape.hidden)
                           : widen(params.weight.row<const T>(expert), shape.hidden);
    });
    parallel_for(shape.tokens, [&](int token) { route_token<T>(params, weight, token); });
  });
}

}  // namespace onepass
