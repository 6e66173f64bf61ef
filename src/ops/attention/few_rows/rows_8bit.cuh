// The few-rows core's row format for gqa's int8 and e4m3 caches.
//
// Elements are dequantised exactly to the queries' type as they leave shared memory. The scales are
// the same for all keys, so they are applied to the queries, the scores and the output instead.
#pragma once

#include <array>

#include "device/pairs.cuh"
#include "ops/attention/common/dequantize.cuh"
#include "ops/attention/few_rows/rows_16bit.cuh"

namespace onepass {

template <typename T, int kSize, int kFragments>
class QuantizedRows : public PlainRows<T, kSize, kSize, kFragments> {
  using Plain = PlainRows<T, kSize, kSize, kFragments>;

 public:
  static constexpr bool kQuantized = true;

  using Tile = Plain::Tile;  // A warp's slice of it is one panel.
  using Scores = Plain::Scores;
  using Values = Plain::Values;

  __device__ void set_quantization(onepass_dtype dtype, float score_factor) {
    dtype_ = dtype;
    score_factor_ = score_factor;
  }

  template <typename Staged>
  __device__ void load_query_fragments(Staged staged) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto words =
            load_shared_words<uint2>(staged(i * kRowsPerFragment + lane_index() / 4,
                                            Tile::key_channel(step) + lane_index() % 4 * 4));
        this->queries_[i][step] = {words.x, words.y};
      }
    }
  }

  [[nodiscard]] __device__ Scores multiply_keys(const Tile& tile) const {
    const Values keys = load_steps(tile.keys, [](SharedAddress rows, auto dequantize) {
      return dequantize_key_fragments(load_fragment_a(rows), dequantize);
    });
    Scores scores = this->multiply([&](int step) { return keys[step]; });
#pragma unroll
    for (int e = 0; e < 4 * kFragments; ++e) scores[e / 4][e % 4] *= score_factor_;
    return scores;
  }

  [[nodiscard]] __device__ Values load_values(const Tile& tile) const {
    return load_steps(tile.values, [](SharedAddress rows, auto dequantize) {
      return dequantize_value_fragments(load_fragment_a_transposed(rows), dequantize);
    });
  }

  __device__ void store_values(int query, float* row) const {
    auto* pairs = reinterpret_cast<float2*>(row + Tile::key_channel(0)) + lane_index() / 4;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const FragmentC& output = this->softmax_[query / 2].output[step];
      pairs[step * 8] = {output[query % 2], output[query % 2 + 2]};
    }
  }

 private:
  static constexpr int kSteps = Tile::kValueSteps;

  template <typename TwoSteps>
  [[nodiscard]] __device__ Values load_steps(SharedAddress matrix, TwoSteps two_steps) const {
    const SharedAddress first = matrix + Tile::slice() * kPanelBytes + blocks_down<kTileKeys>(0, 0);
    Values steps;
    with_dequantizer<T>(dtype_, [&](auto dequantize) {
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const std::array<FragmentA, 2> both = two_steps(first ^ step * 16, dequantize);
        steps[step] = both[0];
        steps[step + 1] = both[1];
      }
    });
    return steps;
  }

  onepass_dtype dtype_ = ONEPASS_ABSENT;
  float score_factor_ = 1;
};

}  // namespace onepass
