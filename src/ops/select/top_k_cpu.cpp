// The definition of top_k.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "ops/common/cpu_rows.h"
#include "ops/select/top_k.h"

namespace onepass {

std::optional<std::vector<int>> best_places(std::span<const float> scores, int k) {
  std::vector<int> places(scores.size());
  std::iota(places.begin(), places.end(), 0);
  if (k >= std::ssize(places)) return places;
  if (std::ranges::any_of(scores, [](float score) { return std::isnan(score); })) return {};
  const auto standing = [&](int place) { return std::pair(~grade_of(scores[place]), place); };
  std::ranges::nth_element(places, places.begin() + k, {}, standing);
  places.resize(k);
  std::ranges::sort(places);
  return places;
}

void top_k_cpu(const TopKParams& params) {
  parallel_for(params.rows, [&](int row) {
    const auto start = static_cast<int>(params.start(row));
    const int count = std::max(static_cast<int>(params.end(row)) - start, 0);
    std::vector<float> scores;
    with_real_type(params.dtype, [&]<typename T>() {
      scores = widen(params.scores.row<const T>(row) + start, count);
    });
    const auto best = best_places(scores, params.k);
    auto* indices = params.indices.row<int32_t>(row);
    std::fill_n(indices, params.k, best ? -1 : kBadIndex);
    if (best) std::ranges::transform(*best, indices, [&](int place) { return start + place; });
  });
}

}  // namespace onepass
