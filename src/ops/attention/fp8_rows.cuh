// A warp's products with tiles of FP8 rows, for the few-rows core.
//
// Codes widen to float16 in one instruction a pair, so the products are in float16, and the scales
// are applied around them. Each query is first brought into float16's range by a power of two. The
// weights of the values include their scale, so each group of channels has a softmax of its own
// over score + log(scale), which keeps those weights in range however the scales differ.
#pragma once

#include <array>

#include "ops/attention/fp8_tile.cuh"
#include "ops/attention/online_softmax.cuh"

namespace onepass {

template <onepass_row_format kFormat, int kFragments>
class Fp8Rows {
 public:
  static constexpr bool kFp8 = true;

  using Tile = Fp8Tile<kFormat>;
  using Scores = std::array<FragmentC, kFragments>;

  struct Group {
    std::array<FragmentA, Tile::kGroupSteps> values;
    std::array<float, 2> log_scales;  // Of the lane's two keys.
  };
  using Values = std::array<Group, Tile::kGroups>;

  // staged(row, channel) is the address of a query's channel.
  template <typename Staged>
  __device__ void take_queries(Staged staged) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto plain = [&](int channel) {
        return load_fragment_b(staged(i * kRowsPerFragment + lane_index() % 8,
                                      channel + lane_index() / 8 % 2 * kVectorSize));
      };
#pragma unroll
      for (int group = 0; group < Tile::kGroups; ++group) {
        Queries& queries = queries_[i][group];
        const int first = first_channel(group);
        if (Tile::is_plain(group)) {
          queries.factors = {1, 1};
#pragma unroll
          for (int step = 0; step < Tile::kGroupSteps; ++step)
            queries.steps[step] = plain(first + step * 16);
        } else {
          queries = narrow_queries(
              staged(i * kRowsPerFragment + lane_index() / 4, first + lane_index() % 4 * 4));
        }
      }
      if constexpr (Tile::kSharesPlain)
        plain_queries_[i] = plain(kMaxValueSize + Tile::slice() * 16);
    }
  }

  // Over the warp's slice.
  [[nodiscard]] __device__ Scores multiply_keys(const Tile& tile) const {
    Scores scores{};
    if constexpr (Tile::kSharesPlain) {
      const FragmentA keys = tile.plain_keys(Tile::slice());
#pragma unroll
      for (int i = 0; i < kFragments; ++i) mma<BFloat16>(scores[i], keys, plain_queries_[i]);
    }
#pragma unroll
    for (int group = 0; group < Tile::kGroups; ++group) {
      const Scores sums = multiply_group(tile, group);
      const std::array scales{tile.scale(lane_index() / 4, group),
                              tile.scale(lane_index() / 4 + 8, group)};
#pragma unroll
      for (int e = 0; e < 4 * kFragments; ++e) {
        float& score = scores[e / 4][e % 4];
        score = fmaf(sums[e / 4][e % 4] * queries_[e / 4][group].factors[e % 2], scales[e / 2 % 2],
                     score);
      }
    }
    return scores;
  }

  [[nodiscard]] __device__ static Values load_values(const Tile& tile) {
    Values groups;
#pragma unroll
    for (int group = 0; group < Tile::kGroups; ++group) {
      auto& [values, log_scales] = groups[group];
      if (Tile::is_plain(group)) {
#pragma unroll
        for (int step = 0; step < Tile::kGroupSteps; ++step) values[step] = tile.plain_values(step);
      } else {
#pragma unroll
        for (int step = 0; step < Tile::kGroupSteps; step += 2) {
          const auto pair = tile.value_fragments((group * Tile::kGroupSteps + step) / 2);
          values[step] = pair[0], values[step + 1] = pair[1];
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        log_scales[half] = log_approx(tile.scale(lane_index() / 4 + 8 * half, group));
    }
    return groups;
  }

  __device__ void absorb(int fragment, const FragmentC& scores, const Values& groups) {
    totals_[fragment].template absorb<Float16>(scores, {});
#pragma unroll
    for (int group = 0; group < Tile::kGroups; ++group) {
      const auto& [values, logs] = groups[group];
      const FragmentC scaled{scores[0] + logs[0], scores[1] + logs[0], scores[2] + logs[1],
                             scores[3] + logs[1]};
      if (Tile::is_plain(group)) {
        weighted_[fragment][group].template absorb<BFloat16>(scaled, values);
      } else {
        weighted_[fragment][group].template absorb<Float16>(scaled, values);
      }
    }
  }

  __device__ void finish() {
#pragma unroll
    for (auto& softmax : totals_) softmax.finish();
  }

  // Holds the maximum and the sum of a fragment's queries.
  [[nodiscard]] __device__ const auto& totals(int fragment) const { return totals_[fragment]; }

  // Stores the lane's part of the weighted values of its `query` in that query's row.
  __device__ void store_values(int query, float* row) const {
#pragma unroll
    for (int group = 0; group < Tile::kGroups; ++group) {
      const auto& softmax = weighted_[query / 2][group];
      const float factor =
          softmax_weight(softmax.max[query % 2], totals_[query / 2].max[query % 2]);
      const bool plain = Tile::is_plain(group);
      float* channels = row + first_channel(group) + lane_index() / 4 * (plain ? 1 : 2);
#pragma unroll
      for (int step = 0; step < Tile::kGroupSteps; ++step) {
        channels[step * 16] = softmax.output[step][query % 2] * factor;
        channels[step * 16 + (plain ? 8 : 1)] = softmax.output[step][query % 2 + 2] * factor;
      }
    }
  }

 private:
  // One group of channels of 8 queries.
  struct Queries {
    std::array<FragmentB, Tile::kGroupSteps> steps;
    std::array<float, 2> factors;  // That restore the lane's two columns of scores.
  };

  __device__ static int first_channel(int group) {
    return Tile::slice() * kMaxSlice + group * Tile::kGroupChannels;
  }

  // Gives each query's largest channel the exponent 14. `first` is the lane's first of four
  // channels.
  __device__ static Queries narrow_queries(SharedAddress first) {
    constexpr uint32_t kExponent = 14;
    std::array<Floats, Tile::kGroupSteps / 2> channels;
    float largest = 0;
#pragma unroll
    for (int step = 0; step < Tile::kGroupSteps; step += 2) {
      const uint2 even = load_shared_words(first + step * 32);
      const uint2 odd = load_shared_words(first + step * 32 + 32);
      channels[step / 2] = unpack(Vector<BFloat16>{{even.x, even.y, odd.x, odd.y}});
#pragma unroll
      for (const float channel : channels[step / 2]) largest = fmaxf(largest, fabsf(channel));
    }
    const uint32_t biased = max(bits_of(max_lanes<4>(largest)) >> 23, kExponent + 1) - kExponent;
    const float inverse = float_of((254 - biased) << 23);

    Queries queries;
#pragma unroll
    for (int step = 0; step < Tile::kGroupSteps; step += 2) {
#pragma unroll
      for (float& channel : channels[step / 2]) channel *= inverse;
      const auto words = pack<Float16>(channels[step / 2]).words;
      queries.steps[step] = {words[0], words[1]};
      queries.steps[step + 1] = {words[2], words[3]};
    }
#pragma unroll
    for (int column = 0; column < 2; ++column)
      queries.factors[column] =
          __shfl_sync(kAllLanes, float_of(biased << 23), lane_index() % 4 * 8 + column * 4);
    return queries;
  }

  // Even and odd steps have their own sums, which halves the chain of dependent instructions.
  [[nodiscard]] __device__ Scores multiply_group(const Tile& tile, int group) const {
    std::array<Scores, 2> sums{};
    const auto add = [&]<typename Operand>(int step, const FragmentA& keys) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        mma<Operand>(sums[step % 2][i], keys, queries_[i][group].steps[step]);
    };
    if (Tile::is_plain(group)) {
#pragma unroll
      for (int step = 0; step < Tile::kGroupSteps; ++step)
        add.template operator()<BFloat16>(step, tile.plain_keys(step));
    } else {
#pragma unroll
      for (int step = 0; step < Tile::kGroupSteps; step += 2) {
        const auto pair = tile.key_fragments((group * Tile::kGroupSteps + step) / 2);
        add.template operator()<Float16>(step, pair[0]);
        add.template operator()<Float16>(step + 1, pair[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) add_to(sums[0][i], sums[1][i]);
    return sums[0];
  }

  std::array<std::array<Queries, Tile::kGroups>, kFragments> queries_;
  std::array<FragmentB, kFragments> plain_queries_;
  std::array<std::array<OnlineSoftmax<Tile::kGroupSteps>, Tile::kGroups>, kFragments> weighted_;
  std::array<OnlineSoftmax<0>, kFragments> totals_;
};

}  // namespace onepass
