// What a chunk's q, k and beta are multiplied by before they enter a product: the Q/K norm and the
// layer's scale, and for float16 the chunk's part of the range control in range.cuh.
#pragma once

#include <array>

#include "ops/delta/mixer/pipeline_sm90a.cuh"
#include "ops/delta/mixer/range.cuh"

namespace onepass {

// For q and for k, the factor of the lane's token in each run of a fragment.
using RunScales = std::array<std::array<float, 2 * kBlocks>, 2>;

// Lane t has token t's.
template <typename T>
class TokenScales {
 public:
  __device__ TokenScales(const DeltaParams& layer, const ChunkFactors& factors) {
#pragma unroll
    for (const int stream : {kQuery, kKey}) {
      squares_[stream] = factors.tokens.squares[stream][lane_index()];
      factors_[stream] = (layer.normalize ? rsqrt_approx(squares_[stream] + kL2NormEps) : 1.0F) *
                         (stream == kQuery ? layer.scale : 1.0F);
    }
    if constexpr (kIsScaled<T>) {
      const auto longest = [&](int stream) {
        return max_lanes<kWarpSize>(sqrtf(squares_[stream]) * fabsf(factors_[stream]));
      };
      range_ = {.value_scale = reciprocal_approx(fmaxf(longest(kKey), 1)),
                .query_unit = power_of_two_below(fmaxf(longest(kQuery), kShortestQuery))};
      factors_[kKey] *= kGain * range_.value_scale;
      factors_[kQuery] *= kGain * inverse_power_of_two(range_.query_unit);
    }
  }

  [[nodiscard]] __device__ float of(int stream) const { return factors_[stream]; }
  [[nodiscard]] __device__ ChunkRange range() const { return range_; }

  // The write strength that goes with the scaled keys.
  [[nodiscard]] __device__ float strength(float beta) const {
    if constexpr (!kIsScaled<T>) return beta;
    const float inverse_gain = reciprocal_approx(kGain * range_.value_scale);
    return beta * inverse_gain * inverse_gain;
  }

  // How much of the state's error along the key the token's write removes: beta * |k|^2.
  [[nodiscard]] __device__ float correction(float beta) const {
    return strength(beta) * factors_[kKey] * factors_[kKey] * squares_[kKey];
  }

  // Those of the lane's two tokens in a fragment of one block.
  [[nodiscard]] __device__ std::array<float, 2> in_block(int stream, int block) const {
    const int token = block * kBlockTokens + late_lane_index() / 4;
    return {from_lane(factors_[stream], token), from_lane(factors_[stream], token + kRunTokens)};
  }

  [[nodiscard]] __device__ RunScales by_run() const {
    RunScales scales;
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      const int run = i % (2 * kBlocks);
      scales[i / (2 * kBlocks)][run] =
          from_lane(factors_[i / (2 * kBlocks)], run * kRunTokens + lane_index() / 4);
    }
    return scales;
  }

 private:
  static constexpr float kShortestQuery = 0x1p-60F;

  std::array<float, 2> squares_;
  std::array<float, 2> factors_;
  ChunkRange range_{};
};

}  // namespace onepass
