// A warp's products with tiles of 16-bit keys and values, for the few-rows core.
#pragma once

#include <array>
#include <cmath>

#include "ops/attention/common/online_softmax.cuh"
#include "ops/attention/few_rows/key_tile.cuh"

namespace onepass {

template <typename T, int kKeySize, int kValueSize, int kFragments>
class PlainRows {
 public:
  static constexpr onepass_row_format kFormat = ONEPASS_ROWS_PLAIN;
  static constexpr bool kCoded = false;

  using Tile = KeyTile<kKeySize, kValueSize>;
  using Scores = std::array<FragmentC, kFragments>;
  using Values = std::array<FragmentA, Tile::kValueSteps>;

  // staged(row, channel) is the address of a query's channel.
  template <typename Staged>
  __device__ void take_queries(Staged staged) {
    const int row = lane_index() % 8;
    const int half = lane_index() / 8 % 2 * kVectorSize;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int step = 0; step < Tile::kKeySteps; ++step)
        queries_[i][step] =
            load_fragment_b(staged(i * kRowsPerFragment + row, Tile::key_channel(step) + half));
    }
  }

  // Over the warp's slice.
  [[nodiscard]] __device__ Scores multiply_keys(const Tile& tile) const {
    return multiply([&](int step) { return tile.key_fragment(step); });
  }

  [[nodiscard]] __device__ static Values load_values(const Tile& tile) {
    Values values;
#pragma unroll
    for (int step = 0; step < Tile::kValueSteps; ++step) values[step] = tile.value_fragment(step);
    return values;
  }

  __device__ void absorb(const Scores& scores, const Values& values) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) softmax_[i].template absorb<T>(scores[i], values);
  }

  // Makes the result of every query NaN.
  __device__ void poison() {
#pragma unroll
    for (auto& softmax : softmax_) softmax.sum = {NAN, NAN};
  }

  __device__ void finish() {
#pragma unroll
    for (auto& softmax : softmax_) softmax.finish();
  }

  // Holds the maximum and the sum of a fragment's queries.
  [[nodiscard]] __device__ const auto& totals(int fragment) const { return softmax_[fragment]; }

  // Stores the lane's part of the weighted values of its `query` in that query's row.
  __device__ void store_values(int query, float* row) const {
    float* channels = row + Tile::key_channel(0) + lane_index() / 4;
#pragma unroll
    for (int step = 0; step < Tile::kValueSteps; ++step) {
      const FragmentC& output = softmax_[query / 2].output[step];
      channels[step * 16] = output[query % 2];
      channels[step * 16 + 8] = output[query % 2 + 2];
    }
  }

 protected:
  // Even and odd steps have their own sums, which halves the chain of dependent instructions.
  template <typename KeysOf>
  [[nodiscard]] __device__ Scores multiply(KeysOf keys_of) const {
    std::array<Scores, 2> sums{};
#pragma unroll
    for (int step = 0; step < Tile::kKeySteps; ++step) {
      const FragmentA keys = keys_of(step);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) mma<T>(sums[step % 2][i], keys, queries_[i][step]);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) add_to(sums[0][i], sums[1][i]);
    return sums[0];
  }

  std::array<std::array<FragmentB, Tile::kKeySteps>, kFragments> queries_;
  std::array<OnlineSoftmax<Tile::kValueSteps>, kFragments> softmax_;
};

}  // namespace onepass
