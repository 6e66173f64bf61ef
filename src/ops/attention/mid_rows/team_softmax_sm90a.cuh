// The online softmax of a warpgroup whose warps each have 16 keys of a tile of FP8 rows.
//
// One product sums over all of those keys, so the warps must agree on each query's stale maximum,
// and on the *gain* of each query and group of channels, which keeps P times the keys' scales in
// float16's range. They store P as if these still held, and vote. Only if a score or a P has
// outgrown them do they exchange maxima, and store P again. A first tile goes straight to that.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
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

// Combines each query's Values over all keys of several warps. A barrier comes between offer() and
// total(), and another before the next offer().
template <typename Values>
class alignas(16) Exchange {
 public:
  template <typename Combine>
  __device__ void offer(Values values, Combine combine) {
#pragma unroll
    for (auto& value : values) value = reduce_lanes<kWarpSize, 4>(value, combine);
    if (lane_index() < 4) parts_[warp_index()][lane_index()] = values;
  }

  template <int kCount, typename Combine>
  [[nodiscard]] __device__ Values total(int first_warp, Combine combine) const {
    Values values = parts_[first_warp][lane_index() % 4];
#pragma unroll
    for (int warp = 1; warp < kCount; ++warp) {
      const Values part = parts_[first_warp + warp][lane_index() % 4];
#pragma unroll
      for (size_t i = 0; i < values.size(); ++i) values[i] = combine(values[i], part[i]);
    }
    return values;
  }

  template <int kCount, typename Combine>
  __device__ Values reduce(const Values& values, int first_warp, int barrier, Combine combine) {
    offer(values, combine);
    named_barrier_sync<kCount>(barrier);
    return total<kCount>(first_warp, combine);
  }

 private:
  std::array<std::array<Values, 4>, kWarps> parts_;
};

// Magnitudes cut to bfloat16, for each pair of a lane's queries. That is enough to choose a gain.
template <int kRows>
using Magnitudes = std::array<uint32_t, kRows / 8>;

// What a team agrees on is kept here, by lane, since there are no registers for it.
template <int kRows>
struct SoftmaxMemory {
  struct Scaling {
    std::array<PerQuery<kRows>, 4> gains;
    std::array<PerQuery<kRows>, 4> output_factors;  // From the last gains and maxima to these.
  };

  Exchange<PerQuery<kRows>> maxima;
  Exchange<PerQuery<kRows>> sums;
  std::array<Exchange<Magnitudes<kRows>>, kGroups> magnitudes;
  std::array<std::array<Scaling, kGroups>, kTeams> scalings;
  std::array<std::array<PerQuery<kRows>, 4>, kTeams> stale_maxima;
};

// Rows without scales have one group. Where the output so far must change, a function calls
// rescale(group, factors).
template <int kRows, int kScaleGroups>
class TeamSoftmax {
 public:
  using Scores = Accumulator<kRows>;
  using Factors = PerQuery<kRows>;

  // Both are over this lane's keys. finish() makes `max` the block's.
  Factors max;
  Factors sum{};

  // The team must synchronise before it calls anything else.
  __device__ TeamSoftmax(SoftmaxMemory<kRows>& memory, int team, int warp)
      : memory_(memory), team_(team), warp_(warp) {
    max.fill(-kInfinity);
    if (lane_index() < 4) gains(warp).fill(1);
    if (lane_index() < 4 && warp == 0) stale_max() = max;
  }

  // Takes scores that are -inf where masked, and calls store(group, row, P) for each 16 queries,
  // with the scales and gains applied. When it returns, the team's products can read what all its
  // warps have stored.
  template <typename Store, typename Rescale>
  __device__ __forceinline__ void update(const Scores& scores, const KeyScales& scales,
                                         bool is_first, Store store, Rescale rescale) {
    const Factors stale = stale_max();
    bool has_outgrown = false;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const FragmentC& own = scores[query / 2];
      max[query] = fmaxf(max[query], fmaxf(own[query % 2], own[query % 2 + 2]));
      has_outgrown |= max[query] > stale[query] + kMargin;
    }
    Scores probabilities;
    if (!is_first) {
      probabilities = exponentials(scores, stale);
      has_outgrown |= store_scaled(probabilities, scales, store) > kLimitBits;
    }
    if (is_first || any_lane(named_barrier_any<kWarpgroupWarps>(team_, has_outgrown))) {
      const Factors highest = memory_.maxima.template reduce<kWarpgroupWarps>(
          max, team_ * kWarpgroupWarps, team_, larger);
      probabilities = exponentials(scores, highest);
      const Factors rescales = rescale_sum(stale, highest);
      if (lane_index() < 4 && warp_ == 0) stale_max() = highest;
      renew_gains(probabilities, scales, rescales);
      if (!is_first) {
#pragma unroll
        for (int group = 0; group < kScaleGroups; ++group) rescale(group, output_factors(group));
      }
      store_scaled(probabilities, scales, store);
      named_barrier_sync<kWarpgroupWarps>(team_);
    }
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e) sum[query_of(e)] += probabilities[e / 4][e % 4];
  }

  // The whole block calls this. It makes the team's output relative to the block's maximum.
  template <typename Rescale>
  __device__ __forceinline__ void finish(Rescale rescale) {
    max = memory_.maxima.template reduce<kWarps>(max, 0, kTeams, larger);
    const Factors to_true_max = rescale_sum(stale_max(), max);
    memory_.sums.offer(sum, std::plus<float>());
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group) rescale(group, units(group, to_true_max));
  }

  // Follows finish() and a barrier of the block.
  [[nodiscard]] __device__ Factors total_sum() const {
    return memory_.sums.template total<kWarps>(0, std::plus<float>());
  }

 private:
  static constexpr int kQueries = kRows / 4;
  static constexpr float kMargin = 5;

  // A new gain brings the largest scaled P to kTarget, and lasts until one passes 2^15.
  static constexpr float kTarget = 0x1p8F;
  static constexpr uint32_t kLimitBits = 0x7800;

  __device__ static float larger(float a, float b) { return fmaxf(a, b); }
  __device__ static uint32_t larger_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

  [[nodiscard]] __device__ Factors& stale_max() const {
    return memory_.stale_maxima[team_][lane_index() % 4];
  }

  [[nodiscard]] __device__ Factors& gains(int group) const {
    return memory_.scalings[team_][group].gains[lane_index() % 4];
  }

  [[nodiscard]] __device__ Factors& output_factors(int group) const {
    return memory_.scalings[team_][group].output_factors[lane_index() % 4];
  }

  // The true size of a 1 in a group's output, once that has been multiplied by `rescales`.
  [[nodiscard]] __device__ Factors units(int group, Factors rescales) const {
    const Factors own = gains(group);
#pragma unroll
    for (int query = 0; query < kQueries; ++query) rescales[query] *= reciprocal_approx(own[query]);
    return rescales;
  }

  __device__ static Scores exponentials(Scores scores, const Factors& maxima) {
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e)
      scores[e / 4][e % 4] = softmax_exp(scores[e / 4][e % 4], maxima[query_of(e)]);
    return scores;
  }

  // Returns the largest bits that the lane has stored. Those of a negative scale only cost time.
  template <typename Store>
  // NOLINTNEXTLINE(modernize-use-nodiscard): new gains need no check.
  __device__ __forceinline__ uint32_t store_scaled(const Scores& probabilities,
                                                   const KeyScales& scales, Store store) const {
    uint32_t largest = 0;
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group) {
      const Factors own = gains(group);
      Scores scaled;
#pragma unroll
      for (int e = 0; e < 2 * kQueries; ++e) {
        scaled[e / 4][e % 4] =
            probabilities[e / 4][e % 4] * scales[key_of(e)][group] * own[query_of(e)];
      }
#pragma unroll
      for (int row = 0; row < kRows; row += 16) {
        const FragmentA words = to_fragment_a<Float16>(scaled[row / 8], scaled[row / 8 + 1]);
        largest = __vimax3_u16x2(__vimax3_u16x2(largest, words[0], words[1]), words[2], words[3]);
        store(group, row, words);
      }
    }
    fence_async_proxy();
    return ::max(largest >> 16, largest & 0xFFFF);
  }

  // Makes the sums relative to other maxima, and returns the factors.
  __device__ Factors rescale_sum(const Factors& from, const Factors& to) {
    Factors rescales;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      rescales[query] = softmax_exp(from[query], to[query]);
      sum[query] *= rescales[query];
    }
    return rescales;
  }

  // Each warp chooses the gains of one group.
  __device__ __forceinline__ void renew_gains(const Scores& probabilities, const KeyScales& scales,
                                              const Factors& rescales) const {
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group) {
      Magnitudes<kRows> largest;
#pragma unroll
      for (int pair = 0; pair < kQueries / 2; ++pair) {
        const auto bits = [&](int query) {
          return bits_of(fmaxf(fabsf(probabilities[pair][query] * scales[0][group]),
                               fabsf(probabilities[pair][query + 2] * scales[1][group])));
        };
        largest[pair] = __byte_perm(bits(0), bits(1), 0x7632);
      }
      memory_.magnitudes[group].offer(largest, larger_halves);
    }
    named_barrier_sync<kWarpgroupWarps>(team_);
    if (warp_ < kScaleGroups && lane_index() < 4) choose_gains(warp_, rescales);
    named_barrier_sync<kWarpgroupWarps>(team_);
  }

  __device__ void choose_gains(int group, const Factors& rescales) const {
    const Magnitudes<kRows> pairs = memory_.magnitudes[group].template total<kWarpgroupWarps>(
        team_ * kWarpgroupWarps, larger_halves);
    Factors factors = units(group, rescales);
    Factors renewed;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const uint32_t pair = pairs[query / 2];
      const float largest = float_of(query % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
      renewed[query] = reciprocal_approx(fmaxf(fmaxf(factors[query], FLT_MIN), largest / kTarget));
      factors[query] *= renewed[query];
    }
    gains(group) = renewed;
    output_factors(group) = factors;
  }

  SoftmaxMemory<kRows>& memory_;
  int team_;
  int warp_;  // Within the team.
};

}  // namespace onepass::mid_rows
