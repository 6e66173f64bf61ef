// A warp's products with tiles of FP8 rows, for the few-rows core.
//
// Codes widen to float16 in one instruction a pair, so the products are in float16, and the scales
// are applied around them. Queries are first brought into float16's range by a power of two. The
// weights of the values include their scale, and a *gain* for each query and group of channels
// keeps them in that range however the scales differ.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>

#include "ops/attention/common/float16_scale.cuh"
#include "ops/attention/common/online_softmax.cuh"
#include "ops/attention/few_rows/fp8_tile.cuh"

namespace onepass {

template <onepass_row_format kRowFormat, int kFragments, int kTeamWarps>
class Fp8Rows {
 public:
  static constexpr onepass_row_format kFormat = kRowFormat;
  static constexpr bool kCoded = false;  // The format has its own layout.

  using Tile = Fp8Tile<kFormat, kTeamWarps>;
  using Scores = std::array<FragmentC, kFragments>;
  using Values = Tile;  // There are no registers to load them early.

  // staged(row, channel) is the address of a query's channel.
  template <typename Staged>
  __device__ void take_queries(Staged staged) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      Queries& queries = queries_[i];
      queries.narrow(
          staged(i * kRowsPerFragment + lane_index() / 4, first_channel(0) + lane_index() % 4 * 4));
      const auto plain = [&](int channel) {
        return load_fragment_b(staged(i * kRowsPerFragment + lane_index() % 8,
                                      channel + lane_index() / 8 % 2 * kVectorSize));
      };
      if (Tile::is_plain(kGroups - 1)) {
#pragma unroll
        for (int step = 0; step < kGroupSteps; ++step)
          queries.steps[kSteps - kGroupSteps + step] =
              plain(first_channel(kGroups - 1) + step * 16);
      }
#pragma unroll
      for (int step = 0; step != Tile::kExtraSteps; ++step)
        queries.steps[kSteps + step] = plain(kMaxValueSize + extra_step(step) * 16);
    }
  }

  // Over the warp's slice.
  [[nodiscard]] __device__ Scores multiply_keys(const Tile& tile) const {
    const KeyScales scales = scales_of(tile);
    Scores coded{};
    Scores plain{};
#pragma unroll
    for (int step = 0; step != Tile::kExtraSteps; ++step)
      add_scores<BFloat16>(plain, tile.plain_keys(extra_step(step)), kSteps + step);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int first = group * kGroupSteps;
      if (Tile::is_plain(group)) {
#pragma unroll
        for (int step = 0; step < kGroupSteps; ++step)
          add_scores<BFloat16>(plain, tile.plain_keys(step), first + step);
        continue;
      }
      Scores sums{};
#pragma unroll
      for (int step = first; step < first + kGroupSteps; step += 2) {
        const auto pair = tile.key_fragments(step / 2);
        add_scores<Float16>(sums, pair[0], step);
        add_scores<Float16>(sums, pair[1], step + 1);
      }
#pragma unroll
      for (int e = 0; e < 4 * kFragments; ++e)
        coded[e / 4][e % 4] =
            fmaf(sums[e / 4][e % 4], scales[e / 2 % 2][group], coded[e / 4][e % 4]);
    }
#pragma unroll
    for (int e = 0; e < 4 * kFragments; ++e)
      plain[e / 4][e % 4] =
          fmaf(coded[e / 4][e % 4], queries_[e / 4].factors[e % 2], plain[e / 4][e % 4]);
    return plain;
  }

  __device__ static Values load_values(const Tile& tile) { return tile; }

  __device__ void absorb(const Scores& scores, const Tile& tile) {
    const KeyScales scales = scales_of(tile);
    std::array<GroupWeights, kFragments> weights;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) weights[i] = sums_[i].weigh(scores[i], scales);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (Tile::is_plain(group)) {
        add_values<BFloat16>(group, weights, [&](int step) {
          return std::array{tile.plain_values(step), tile.plain_values(step + 1)};
        });
      } else {
        add_values<Float16>(group, weights, [&](int step) {
          return tile.value_fragments((group * kGroupSteps + step) / 2);
        });
      }
    }
  }

  // Makes the result of every query NaN.
  __device__ void poison() {
#pragma unroll
    for (Sums& sums : sums_) sums.softmax.sum = {NAN, NAN};
  }

  __device__ void finish() {
#pragma unroll
    for (Sums& sums : sums_) sums.finish();
  }

  // Holds the maximum and the sum of a fragment's queries.
  [[nodiscard]] __device__ const auto& totals(int fragment) const {
    return sums_[fragment].softmax;
  }

  // Stores the lane's part of the weighted values of its `query` in that query's row.
  __device__ void store_values(int query, float* row) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const bool plain = Tile::is_plain(group);
      float* channels = row + first_channel(group) + lane_index() / 4 * (plain ? 1 : 2);
#pragma unroll
      for (int step = 0; step < kGroupSteps; ++step) {
        const FragmentC& output = sums_[query / 2].output[group][step];
        channels[step * 16] = output[query % 2];
        channels[step * 16 + (plain ? 8 : 1)] = output[query % 2 + 2];
      }
    }
  }

 private:
  static constexpr int kGroups = Tile::kGroups;
  static constexpr int kGroupSteps = Tile::kGroupSteps;
  static constexpr int kSteps = kGroups * kGroupSteps;

  using KeyScales = std::array<typename Tile::Scales, 2>;  // Of the lane's two keys.
  using GroupWeights = std::array<FragmentC, kGroups>;

  // The warp's slice of 8 queries.
  struct Queries {
    std::array<FragmentB, kSteps + Tile::kExtraSteps> steps;
    std::array<float, 2> factors;  // That restore the lane's two columns of scores.

    // Converts to float16, scaled by the coded channels. The lane has four from `first` on.
    __device__ void narrow(SharedAddress first) {
      constexpr uint32_t kExponents = 0x7F807F80;
      uint32_t largest = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto words = load_shared_words<uint2>(first + step * 32);
        steps[step] = {words.x, words.y};
        if (!Tile::is_plain(step / kGroupSteps))
          largest = __vimax3_u16x2(largest, words.x & kExponents, words.y & kExponents);
      }
      const float power = max_lanes<4>(float_of(max(largest << 16, largest & 0xFFFF0000)));
      const Float16Scale scale(power);
      const float inverse = scale.inverse();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (uint32_t& word : steps[step])
          word = pack_pair<Float16>(float_of(word << 16) * inverse,
                                    float_of(word & 0xFFFF0000) * inverse);
      }
#pragma unroll
      for (int column = 0; column < 2; ++column)
        factors[column] = from_lane(scale.value(), lane_index() % 4 * 8 + column * 4);
    }
  };

  // The running results of 8 queries. Until finish(), the output includes its gains.
  struct Sums {
    // A new gain gives the largest weight this value, and lasts until a weight passes the limit.
    static constexpr float kTypicalWeight = 0x1p8F;
    static constexpr float kWeightLimit = 0x1p15F;

    LazySoftmax<KeysOn::kRows> softmax;
    std::array<std::array<FragmentC, kGroupSteps>, kGroups> output{};
    std::array<std::array<float, 2>, kGroups> gains;

    __device__ Sums() { gains.fill({1, 1}); }

    __device__ GroupWeights weigh(const FragmentC& scores, const KeyScales& scales) {
      std::array<FragmentC, 1> plain{scores};
      const std::array<float, 2> shrinks = softmax.absorb(plain);
      GroupWeights scaled;
#pragma unroll
      for (int e = 0; e < 4 * kGroups; ++e)
        scaled[e / 4][e % 4] = plain[0][e % 4] * scales[e / 2 % 2][e / 4];
      GroupWeights weights = amplify(scaled);
      float largest = 0;
#pragma unroll
      for (int e = 0; e < 4 * kGroups; ++e) largest = fmaxf(largest, fabsf(weights[e / 4][e % 4]));
      if (any_lane(largest > kWeightLimit || shrinks[0] != 1 || shrinks[1] != 1)) {
        renew_gains(scaled, shrinks);
        weights = amplify(scaled);
      }
      return weights;
    }

    __device__ void finish() {
      const std::array<float, 2> factors = softmax.finish();
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i)
        multiply_query(output[i / 2], i % 2,
                       factors[i % 2] * reciprocal_approx(gains[i / 2][i % 2]));
    }

   private:
    [[nodiscard]] __device__ GroupWeights amplify(GroupWeights weights) const {
#pragma unroll
      for (int e = 0; e < 4 * kGroups; ++e) weights[e / 4][e % 4] *= gains[e / 4][e % 2];
      return weights;
    }

    __device__ void renew_gains(const GroupWeights& scaled, const std::array<float, 2>& shrinks) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int group = i / 2;
        const int query = i % 2;
        const float largest = max_lanes<kWarpSize, 4>(
            fmaxf(fabsf(scaled[group][query]), fabsf(scaled[group][query + 2])));
        // The true size of a 1 in the output.
        const float unit = shrinks[query] * reciprocal_approx(gains[group][query]);
        const float gain = reciprocal_approx(fmaxf(fmaxf(unit, FLT_MIN), largest / kTypicalWeight));
        multiply_query(output[group], query, unit * gain);
        gains[group][query] = gain;
      }
    }
  };

  __device__ static int first_channel(int group) {
    return Tile::slice() * Tile::kSlice + group * Tile::kGroupChannels;
  }

  __device__ static int extra_step(int step) { return Tile::slice() * Tile::kExtraSteps + step; }

  __device__ static KeyScales scales_of(const Tile& tile) {
    return {tile.scales_of(lane_index() / 4), tile.scales_of(lane_index() / 4 + 8)};
  }

  template <typename Element>
  __device__ void add_scores(Scores& sums, const FragmentA& keys, int step) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) mma<Element>(sums[i], keys, queries_[i].steps[step]);
  }

  // two_steps(step) loads the values of a step of the group and of the next.
  template <typename Element, typename TwoSteps>
  __device__ void add_values(int group, const std::array<GroupWeights, kFragments>& weights,
                             TwoSteps two_steps) {
    std::array<FragmentB, kFragments> operands;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) operands[i] = weights_operand<Element>(weights[i][group]);
#pragma unroll
    for (int step = 0; step < kGroupSteps; step += 2) {
      const std::array<FragmentA, 2> values = two_steps(step);
#pragma unroll
      for (int e = 0; e < 2 * kFragments; ++e)
        mma<Element>(sums_[e / 2].output[group][step + e % 2], values[e % 2], operands[e / 2]);
    }
  }

  std::array<Queries, kFragments> queries_;
  std::array<Sums, kFragments> sums_;
};

}  // namespace onepass
