// The online softmax of a warpgroup whose warps each have 16 keys of a tile of FP8 rows. Its scores
// are logarithms to the base 2.
//
// One product sums over all of those keys, so the warps must agree on each query's stale maximum,
// and on the *gain* of each query and group of channels, which keeps P times the keys' scales in
// float16's range. They store P as if these still held, and vote. Only if a score or a P has
// outgrown them do they exchange maxima, and store P again. A first tile goes straight to that.
//
// Each gain has an *owner*, which chooses it: the warp is the group, and the lane picks the row.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>

#include "device/swizzle.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/mid_rows/config_sm90a.cuh"

namespace onepass::mid_rows {

using KeyScales = std::array<Quad, 2>;  // Of a lane's two keys, by group.

template <typename Memory>
class WarpgroupSoftmax {
 public:
  static constexpr int kRows = Memory::kRows;

  using Scores = Accumulator<kRows>;
  using Factors = PerQuery<kRows>;

  // Of the row that the lane owns.
  struct Totals {
    float max;
    float sum;
    float unit;  // The true size of a 1 in the output of the lane's group.
  };

  __device__ explicit WarpgroupSoftmax(int warp) : warp_(warp) {
    max_.fill(-kInfinity);
    stale_max_.fill(-FLT_MAX);
  }

  [[nodiscard]] __device__ bool owns_gain() const {
    return warp_ < kScaleGroups && lane_index() < kRows;
  }

  // Takes scores that are -inf where masked, and stores P in a buffer, with the scales and gains
  // applied. Returns whether the output so far must change, by the factors in that buffer.
  __device__ __forceinline__ bool update(const Scores& scores, const KeyScales& scales, int buffer,
                                         bool is_first) {
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e)
      max_[query_of(e)] = fmaxf(max_[query_of(e)], scores[e / 4][e % 4]);
    Scores probabilities;
    bool renews = true;
    if (!is_first) {
      probabilities = exponentials(scores);
      const bool has_outgrown = (store_scaled(probabilities, scales, buffer) > kLimitBits) |
                                (largest_bits(probabilities) > bits_of(kLargestProbability));
      renews = any_lane(named_barrier_any<kWarpgroupWarps>(kScoreWarpgroup, has_outgrown));
    }
    if (renews) {
      const float rescale = renew_maxima();
      probabilities = exponentials(scores);
      renew_gains(probabilities, scales, rescale, buffer);
      store_scaled(probabilities, scales, buffer);
    }
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e) sum_[query_of(e)] += probabilities[e / 4][e % 4];
    return renews && !is_first;
  }

  // The warps must meet at a barrier before they start another softmax.
  __device__ __forceinline__ Totals finish() const {
    Memory& memory = Memory::get();
    offer(memory.maxima, max_, larger);
    offer(memory.sums, sum_, std::plus<float>());
    synchronize();
    const float max = own_total(memory.maxima, larger);
    const float to_true_max = exp2_approx(own_stale_max_ - fmaxf(max, -FLT_MAX));
    return {max * std::numbers::ln2_v<float>,
            own_total(memory.sums, std::plus<float>()) * to_true_max,
            to_true_max * reciprocal_approx(own_gain_)};
  }

 private:
  using Parts = Memory::template ByWarp<PerRow<kRows>>;

  static constexpr int kQueries = kRows / 4;
  static constexpr int kScaleGroups = Memory::kScaleGroups;
  static constexpr float kLargestProbability = 128;

  // A new gain brings the largest scaled P to kTarget, and lasts until one passes 2^15.
  static constexpr float kTarget = 0x1p8F;
  static constexpr uint32_t kLimitBits = 0x7800;

  __device__ static float larger(float a, float b) { return fmaxf(a, b); }
  __device__ static uint32_t larger_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }
  __device__ static void synchronize() { named_barrier_sync<kWarpgroupWarps>(kScoreWarpgroup); }
  __device__ static int own_index() { return lane_index() % kRows; }

  // Stores each query's values, combined over the warp's keys.
  template <typename Combine>
  __device__ void offer(Parts& parts, Factors values, Combine combine) const {
#pragma unroll
    for (float& value : values) value = reduce_lanes<kWarpSize, 4>(value, combine);
    if (lane_index() < 4) parts[warp_].own() = values;
  }

  template <typename Combine>
  __device__ static float own_total(Parts& parts, Combine combine) {
    const int index = own_index();
    return combine(combine(parts[0][index], parts[1][index]),
                   combine(parts[2][index], parts[3][index]));
  }

  [[nodiscard]] __device__ Scores exponentials(Scores scores) const {
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e)
      scores[e / 4][e % 4] = exp2_approx(scores[e / 4][e % 4] - stale_max_[query_of(e)]);
    return scores;
  }

  __device__ static uint32_t largest_bits(const Scores& probabilities) {
    uint32_t largest = 0;
#pragma unroll
    for (int e = 0; e < 2 * kQueries; e += 2) {
      const FragmentC& own = probabilities[e / 4];
      largest = __vimax3_u32(largest, bits_of(own[e % 4]), bits_of(own[e % 4 + 1]));
    }
    return largest;
  }

  // Returns the largest bits that the lane has stored. Those of a negative scale only cost time.
  // The groups' panels follow each other, so they are stored as one matrix, 16 rows at a time.
  // NOLINTNEXTLINE(modernize-use-nodiscard): new gains need no check.
  __device__ __forceinline__ uint32_t store_scaled(const Scores& probabilities,
                                                   const KeyScales& scales, int buffer) const {
    constexpr int kFragments = kScaleGroups * kRows / 8;
    std::array<Factors, kScaleGroups> gains;
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group)
      gains[group] = Memory::get().gains[group].own();
    const auto scaled = [&](int fragment) {
      const int group = fragment / (kRows / 8);
      const int own = fragment % (kRows / 8);
      FragmentC values;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        values[e] =
            probabilities[own][e] * scales[key_of(e)][group] * gains[group][2 * own + e % 2];
      }
      return values;
    };
    const SharedAddress first = shared_address(&Memory::get().probabilities[buffer]) +
                                blocks_across<kRows>(0, warp_ * kWarpKeys);
    uint32_t largest = 0;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; fragment += 2) {
      const FragmentA words =
          to_fragment_a<Float16>(scaled(fragment), scaled(min(fragment + 1, kFragments - 1)));
      largest = __vimax3_u16x2(__vimax3_u16x2(largest, words[0], words[1]), words[2], words[3]);
      store_fragment_a_transposed(first + fragment * 8 * 128, words);
    }
    return max(largest >> 16, largest & 0xFFFF);
  }

  // Returns the factor from the old maximum to the new, for the row that the lane owns.
  __device__ __forceinline__ float renew_maxima() {
    Parts& maxima = Memory::get().maxima;
    offer(maxima, max_, larger);
    synchronize();
    const float own_highest = fmaxf(own_total(maxima, larger), -FLT_MAX);
    const float own_rescale = exp2_approx(own_stale_max_ - own_highest);
    own_stale_max_ = own_highest;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const int owner = lane_index() % 4 * kQueries + query;
      stale_max_[query] = from_lane(own_highest, owner);
      sum_[query] *= from_lane(own_rescale, owner);
    }
    return own_rescale;
  }

  __device__ __forceinline__ void renew_gains(const Scores& probabilities, const KeyScales& scales,
                                              float own_rescale, int buffer) {
    Memory& memory = Memory::get();
#pragma unroll
    for (int group = 0; group < kScaleGroups; ++group) {
#pragma unroll
      for (int pair = 0; pair < kQueries / 2; ++pair) {
        const auto bits = [&](int query) {
          return bits_of(fmaxf(fabsf(probabilities[pair][query] * scales[0][group]),
                               fabsf(probabilities[pair][query + 2] * scales[1][group])));
        };
        const uint32_t largest =
            reduce_lanes<kWarpSize, 4>(__byte_perm(bits(0), bits(1), 0x7632), larger_halves);
        if (lane_index() < 4)
          memory.magnitudes[group][warp_][lane_index() * (kQueries / 2) + pair] = largest;
      }
    }
    synchronize();
    if (owns_gain()) {
      memory.factors[buffer].by_group[warp_][own_index()] = choose_gain(own_rescale);
      memory.gains[warp_][own_index()] = own_gain_;
    }
    synchronize();
  }

  // Returns the factor for the output so far.
  __device__ float choose_gain(float rescale) {
    uint32_t pair = 0;
#pragma unroll
    for (const auto& part : Memory::get().magnitudes[warp_])
      pair = larger_halves(pair, part[own_index() / 2]);
    const float largest = float_of(own_index() % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
    const float unit = rescale * reciprocal_approx(own_gain_);
    own_gain_ = reciprocal_approx(fmaxf(fmaxf(unit, FLT_MIN), largest / kTarget));
    return unit * own_gain_;
  }

  int warp_;
  Factors max_;  // Over this lane's keys, as is the sum.
  Factors sum_{};
  Factors stale_max_;  // Finite, so that a masked score gives a P of 0.
  float own_stale_max_ = -FLT_MAX;
  float own_gain_ = 1;
};

}  // namespace onepass::mid_rows
