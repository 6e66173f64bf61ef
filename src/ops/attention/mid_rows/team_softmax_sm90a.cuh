// The online softmax of a warpgroup whose warps each have 16 keys of a tile of FP8 rows.
//
// One product sums over all of those keys, so the warps must agree on each query's stale maximum,
// and on the *gain* of each query and group of channels, which keeps P times the keys' scales in
// float16's range. They store P as if these still held, and vote. Only if a score or a P has
// outgrown them do they exchange maxima, and store P again.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <functional>

#include "device/tma_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/mid_rows/mid_rows_plan.h"

namespace onepass::mid_rows {

inline constexpr int kGroups = 4;  // Of a row's channels, each with a scale.

using KeyScales = std::array<Quad, 2>;  // Of a lane's two keys, by group.

// A value for each of a lane's queries, whose rows lane_query_row() gives.
template <int kRows>
using PerQuery = std::array<float, kRows / 4>;

// Element e of a lane's scores is of this query, and of its upper or lower key.
__device__ constexpr int query_of(int e) { return e / 4 * 2 + e % 2; }
__device__ constexpr int key_of(int e) { return e / 2 % 2; }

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

// There are no registers for the gains, so each warp keeps a copy here.
template <int kRows>
struct SoftmaxMemory {
  std::array<Exchange<kRows>, 2> exchanges;
  std::array<std::array<std::array<PerQuery<kRows>, 4>, kGroups>, kWarps> gains;  // Last by lane.
};

// Rows without scales have one group. Where the output so far must change, a function calls
// rescale(group, factors).
template <int kRows, int kScaleGroups>
class TeamSoftmax {
 public:
  using Scores = Accumulator<kRows>;
  using Factors = PerQuery<kRows>;

  // Both are over this lane's keys, until finish().
  Factors max;
  Factors sum{};

  __device__ TeamSoftmax(SoftmaxMemory<kRows>& memory, int team) : memory_(memory), team_(team) {
    max.fill(-kInfinity);
    stale_max_.fill(-kInfinity);
    Factors ones;
    ones.fill(1);
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group) set_gains(group, ones);
  }

  // Takes scores that are -inf where masked, and calls store(group, P) with the scales and gains
  // applied. When it returns, the team's products can read what all its warps have stored.
  template <typename Store, typename Rescale>
  __device__ __forceinline__ void update(const Scores& scores, const KeyScales& scales, Store store,
                                         Rescale rescale) {
    Scores probabilities = exponentials(scores);
    bool has_outgrown = store_scaled(probabilities, scales, store) > kLimit;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const FragmentC& own = scores[query / 2];
      max[query] = fmaxf(max[query], fmaxf(own[query % 2], own[query % 2 + 2]));
      has_outgrown |= max[query] > stale_max_[query] + kMargin;
    }
    if (any_lane(named_barrier_any<kWarpgroupWarps>(team_, has_outgrown))) {
      const Factors rescales = raise_stale_max();
      probabilities = exponentials(scores);
#pragma unroll
      for (int group = 0; group < kScaleGroups; ++group)
        rescale(group, renew_gains(group, probabilities, scales, rescales));
      store_scaled(probabilities, scales, store);
      named_barrier_sync<kWarpgroupWarps>(team_);
    }
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e) sum[query_of(e)] += probabilities[e / 4][e % 4];
  }

  // The whole block calls this. It makes `max` and `sum` the block's, and the team's output
  // relative to that maximum.
  template <typename Rescale>
  __device__ __forceinline__ void finish(Rescale rescale) {
    max = memory_.exchanges[0].template reduce<kWarps>(max, 0, kTeams, larger);
    Factors to_true_max;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      to_true_max[query] = softmax_exp(stale_max_[query], max[query]);
      sum[query] *= to_true_max[query];
    }
    sum = memory_.exchanges[1].template reduce<kWarps>(sum, 0, kTeams, std::plus<float>());
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group) rescale(group, units(group, to_true_max));
  }

 private:
  static constexpr int kQueries = kRows / 4;
  static constexpr float kMargin = 5;

  // A new gain brings the largest scaled P to kTarget, and lasts until one passes kLimit.
  static constexpr float kTarget = 0x1p8F;
  static constexpr float kLimit = 0x1p15F;

  __device__ static float larger(float a, float b) { return fmaxf(a, b); }

  [[nodiscard]] __device__ Factors& gains(int group) const {
    return memory_.gains[warp_index()][group][lane_index() % 4];
  }

  __device__ void set_gains(int group, const Factors& values) const {
    if (lane_index() < 4) gains(group) = values;
    __syncwarp();
  }

  // The true size of a 1 in a group's output, once that has been multiplied by `rescales`.
  [[nodiscard]] __device__ Factors units(int group, Factors rescales) const {
    const Factors own = gains(group);
#pragma unroll
    for (int query = 0; query < kQueries; ++query) rescales[query] *= reciprocal_approx(own[query]);
    return rescales;
  }

  // Successive calls take the two exchanges in turn.
  [[nodiscard]] __device__ Factors team_max(const Factors& values, int turn) const {
    return memory_.exchanges[turn % 2].template reduce<kWarpgroupWarps>(
        values, team_ * kWarpgroupWarps, team_, larger);
  }

  [[nodiscard]] __device__ Scores exponentials(Scores scores) const {
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e)
      scores[e / 4][e % 4] = softmax_exp(scores[e / 4][e % 4], stale_max_[query_of(e)]);
    return scores;
  }

  // Returns the largest magnitude that the lane has stored.
  template <typename Store>
  // NOLINTNEXTLINE(modernize-use-nodiscard): new gains need no check.
  __device__ __forceinline__ float store_scaled(const Scores& probabilities,
                                                const KeyScales& scales, Store store) const {
    float largest = 0;
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group) {
      const Factors own = gains(group);
      Scores scaled;
#pragma unroll
      for (int e = 0; e < 2 * kQueries; ++e) {
        float& value = scaled[e / 4][e % 4];
        value = probabilities[e / 4][e % 4] * scales[key_of(e)][group] * own[query_of(e)];
        largest = fmaxf(largest, fabsf(value));
      }
      store(group, scaled);
    }
    fence_async_proxy();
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

  // Returns the factors for the group's output.
  [[nodiscard]] __device__ __forceinline__ Factors renew_gains(int group,
                                                               const Scores& probabilities,
                                                               const KeyScales& scales,
                                                               const Factors& rescales) const {
    Factors largest;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const FragmentC& own = probabilities[query / 2];
      largest[query] = fmaxf(fabsf(own[query % 2] * scales[0][group]),
                             fabsf(own[query % 2 + 2] * scales[1][group]));
    }
    // The exchange's barrier comes between the lanes' reads of the gains and their replacement.
    Factors factors = units(group, rescales);
    largest = team_max(largest, 1 + group);
    Factors renewed;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      renewed[query] =
          reciprocal_approx(fmaxf(fmaxf(factors[query], FLT_MIN), largest[query] / kTarget));
      factors[query] *= renewed[query];
    }
    set_gains(group, renewed);
    return factors;
  }

  SoftmaxMemory<kRows>& memory_;
  int team_;
  Factors stale_max_;
};

}  // namespace onepass::mid_rows
