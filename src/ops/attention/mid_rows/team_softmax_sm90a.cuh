// The online softmax of a warpgroup whose warps each have 16 keys of a tile of FP8 rows.
//
// One product sums over all of those keys, so the warps must agree on each query's stale maximum,
// and on the *gain* that keeps its P, times the keys' scales, in float16's range. They vote on each
// tile, and exchange maxima only if a score or a P has outgrown these.
//
// A row's groups of channels share the gain. So a group keeps float16's precision until its scales
// are 2^-22 of the largest group's.
#pragma once

#include <array>
#include <cmath>
#include <functional>

#include "device/wgmma_sm90a.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/mid_rows/mid_rows_plan.h"

namespace onepass::mid_rows {

// A value for each of a lane's queries. Those are rows 2 (lane % 4) and the next of every eight.
template <int kRows>
using PerQuery = std::array<float, kRows / 4>;

// Element e of a lane's scores is of this query, and of its upper or lower key.
__device__ constexpr int query_of(int e) { return e / 4 * 2 + e % 2; }
__device__ constexpr int key_of(int e) { return e / 2 % 2; }

__device__ inline int row_of_query(int query) {
  return query / 2 * kRowsPerFragment + lane_index() % 4 * 2 + query % 2;
}

// Combines each query's values over all keys of several warps. A barrier must come between two
// uses.
template <int kRows>
class alignas(16) Exchange {
 public:
  template <int kCount, typename Combine>
  __device__ PerQuery<kRows> reduce(PerQuery<kRows> values, int first_warp, int barrier,
                                    Combine combine) {
#pragma unroll
    for (float& value : values) value = reduce_lanes<kWarpSize, 4>(value, combine);
    if (lane_index() < 4) parts_[warp_index()][lane_index()] = values;
    named_barrier_sync<kCount>(barrier);
    values = parts_[first_warp][lane_index() % 4];
#pragma unroll
    for (int warp = 1; warp < kCount; ++warp) {
      const PerQuery<kRows> part = parts_[first_warp + warp][lane_index() % 4];
#pragma unroll
      for (int query = 0; query < kRows / 4; ++query)
        values[query] = combine(values[query], part[query]);
    }
    return values;
  }

 private:
  std::array<std::array<PerQuery<kRows>, 4>, kWarps> parts_;
};

template <int kRows>
class TeamSoftmax {
 public:
  using Scores = Accumulator<kRows>;
  using Factors = PerQuery<kRows>;
  using Exchanges = std::array<Exchange<kRows>, 2>;

  // Both are over this lane's keys, until finish().
  Factors max;
  Factors sum{};

  __device__ TeamSoftmax(Exchanges& exchanges, int team) : exchanges_(exchanges), team_(team) {
    max.fill(-kInfinity);
    stale_max_.fill(-kInfinity);
    gains_.fill(1);
  }

  // Turns scores (-inf where masked) into P times its gain. `scales` has the largest of each key.
  // If the output so far must change, this calls rescale(factors).
  template <typename Rescale>
  __device__ Scores update(const Scores& scores, std::array<float, 2> scales, Rescale rescale) {
    Scores probabilities = exponentials(scores);
    const Factors largest = largest_scaled(probabilities, scales);
    bool has_outgrown = false;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const FragmentC& own = scores[query / 2];
      max[query] = fmaxf(max[query], fmaxf(own[query % 2], own[query % 2 + 2]));
      has_outgrown |= max[query] > stale_max_[query] + kMargin;
      has_outgrown |= largest[query] * gains_[query] > kLimit;
    }
    if (any_lane(named_barrier_any<kWarpgroupWarps>(team_, has_outgrown))) {
      const Factors rescales = raise_stale_max();
      probabilities = exponentials(scores);
      rescale(renew_gains(largest_scaled(probabilities, scales), rescales));
    }
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e) {
      sum[query_of(e)] += probabilities[e / 4][e % 4];
      probabilities[e / 4][e % 4] *= gains_[query_of(e)];
    }
    return probabilities;
  }

  // The whole block calls this. It makes `max` and `sum` the block's, and returns the factors that
  // make the team's output relative to that maximum.
  __device__ Factors finish() {
    max = exchanges_[0].template reduce<kWarps>(max, 0, kTeams, larger);
    Factors factors;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const float to_true_max = softmax_exp(stale_max_[query], max[query]);
      sum[query] *= to_true_max;
      factors[query] = to_true_max * reciprocal_approx(gains_[query]);
    }
    sum = exchanges_[1].template reduce<kWarps>(sum, 0, kTeams, std::plus<float>());
    return factors;
  }

 private:
  static constexpr int kQueries = kRows / 4;
  static constexpr float kMargin = 5;

  // A new gain brings the largest scaled P to kTarget, and lasts until one passes kLimit.
  static constexpr float kTarget = 0x1p8F;
  static constexpr float kLimit = 0x1p15F;
  static constexpr float kLeastUnit = 0x1p-120F;  // So that exp(kMargin) times a gain is finite.

  __device__ static float larger(float a, float b) { return fmaxf(a, b); }

  [[nodiscard]] __device__ Factors team_max(const Factors& values, int exchange) const {
    return exchanges_[exchange].template reduce<kWarpgroupWarps>(values, team_ * kWarpgroupWarps,
                                                                 team_, larger);
  }

  [[nodiscard]] __device__ Scores exponentials(Scores scores) const {
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e)
      scores[e / 4][e % 4] = softmax_exp(scores[e / 4][e % 4], stale_max_[query_of(e)]);
    return scores;
  }

  __device__ static Factors largest_scaled(const Scores& probabilities,
                                           std::array<float, 2> scales) {
    Factors largest;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const FragmentC& own = probabilities[query / 2];
      largest[query] = fmaxf(own[query % 2] * scales[0], own[query % 2 + 2] * scales[1]);
    }
    return largest;
  }

  __device__ Factors raise_stale_max() {
    const Factors highest = team_max(max, 0);
    Factors rescales;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      rescales[query] = softmax_exp(stale_max_[query], highest[query]);
      stale_max_[query] = highest[query];
      sum[query] *= rescales[query];
    }
    return rescales;
  }

  __device__ Factors renew_gains(const Factors& own_largest, Factors rescales) {
    const Factors largest = team_max(own_largest, 1);
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      // The true size of a 1 in the output.
      const float unit = rescales[query] * reciprocal_approx(gains_[query]);
      gains_[query] = reciprocal_approx(fmaxf(fmaxf(unit, kLeastUnit), largest[query] / kTarget));
      rescales[query] = unit * gains_[query];
    }
    return rescales;
  }

  Exchanges& exchanges_;
  int team_;
  Factors stale_max_;
  Factors gains_;
};

}  // namespace onepass::mid_rows
