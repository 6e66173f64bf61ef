// A warp's running softmax over tiles of keys, which lie on the rows or the columns of its scores.
#pragma once

#include <array>
#include <cstdint>

#include "device/mma.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/elementary.h"

namespace onepass {

// exp(score - max), which is 0 rather than NaN while a row has seen nothing.
__device__ inline float softmax_weight(float score, float max) {
  return exp_approx(score - (max == -kInfinity ? 0.0F : max));
}

// The weights of 16 keys, on the rows, as the right operand of their product with the values.
template <typename T>
__device__ FragmentB weights_operand(const FragmentC& weights) {
  return {transpose_block(pack_pair<T>(weights[0], weights[1])),
          transpose_block(pack_pair<T>(weights[2], weights[3]))};
}

// With queries on the columns, element e of a fragment belongs to the lane's query e % 2.
template <size_t kTiles>
__device__ void multiply_query(std::array<FragmentC, kTiles>& output, int query, float factor) {
#pragma unroll
  for (FragmentC& fragment : output) {
    fragment[query] *= factor;
    fragment[query + 2] *= factor;
  }
}

// For 8 queries and 16 * kValueSteps value channels. Tiles have 16 keys, on the rows, so that as
// few as 8 queries fill a matrix instruction.
template <int kValueSteps>
struct OnlineSoftmax {
  std::array<float, 2> max{-kInfinity, -kInfinity};
  std::array<float, 2> sum{};                   // Over this lane's keys, until finish().
  std::array<FragmentC, kValueSteps> output{};  // Channels on the rows, queries on the columns.

  // Takes a tile's scores, -inf where hidden, and its values, with channels on the rows.
  template <typename T>
  __device__ void absorb(const FragmentC& scores,
                         const std::array<FragmentA, kValueSteps>& values) {
    const std::array<float, 2> highest{fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    // After the first few tiles the maximum rarely moves.
    if (any_lane(highest[0] > max[0] || highest[1] > max[1])) {
      raise_max(highest);
    }
    FragmentC weights;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      weights[e] = softmax_weight(scores[e], max[e % 2]);
      sum[e % 2] += weights[e];
    }
    const FragmentB by_query = weights_operand<T>(weights);
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) mma<T>(output[step], values[step], by_query);
  }

  __device__ void finish() {
#pragma unroll
    for (float& each : sum) each = sum_lanes<kWarpSize, 4>(each);
  }

 private:
  __device__ void raise_max(const std::array<float, 2>& highest) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float raised = max_lanes<kWarpSize, 4>(fmaxf(max[query], highest[query]));
      const float shrink = softmax_weight(max[query], raised);
      max[query] = raised;
      sum[query] *= shrink;
      multiply_query(output, query, shrink);
    }
  }
};

enum class KeysOn : uint8_t { kRows, kColumns };

// For a lane's two queries, whose output is kept elsewhere.
//
// Weights are relative to a *reference* that is raised only when a score passes it by a margin,
// which nearly always spares the output its rescaling.
template <KeysOn kKeysOn>
class LazySoftmax {
 public:
  using Factors = std::array<float, 2>;

  // Both are over this lane's keys, until finish().
  std::array<float, 2> max{-kInfinity, -kInfinity};
  std::array<float, 2> sum{};

  // Turns scores, -inf where hidden, into weights. Returns the factors for the earlier output.
  template <size_t kTiles>
  __device__ Factors absorb(std::array<FragmentC, kTiles>& scores) {
#pragma unroll
    for (const FragmentC& tile : scores) {
      max = {fmaxf(max[0], fmaxf(tile[0], tile[kNextKey])),
             fmaxf(max[1], fmaxf(tile[3 - kNextKey], tile[3]))};
    }
    Factors shrinks{1, 1};
    if (any_lane(max[0] > reference_[0] + kMargin || max[1] > reference_[1] + kMargin))
      shrinks = raise_references();
#pragma unroll
    for (FragmentC& tile : scores) {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        tile[e] = softmax_weight(tile[e], reference_[kKeysOn == KeysOn::kRows ? e % 2 : e / 2]);
      sum = {sum[0] + (tile[0] + tile[kNextKey]), sum[1] + (tile[3 - kNextKey] + tile[3])};
    }
    return shrinks;
  }

  // Makes the sum relative to the highest score, and returns what does so for the output.
  __device__ Factors finish() {
    Factors factors;
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      max[query] = max_lanes<kHighLane, kLowLane>(max[query]);
      factors[query] = softmax_weight(reference_[query], max[query]);
      sum[query] = sum_lanes<kHighLane, kLowLane>(sum[query]) * factors[query];
    }
    return factors;
  }

 private:
  static constexpr float kMargin = 5;

  // Where a query's other keys are: in a fragment, and among the lanes.
  static constexpr int kNextKey = kKeysOn == KeysOn::kRows ? 2 : 1;
  static constexpr int kLowLane = kKeysOn == KeysOn::kRows ? 4 : 1;
  static constexpr int kHighLane = kKeysOn == KeysOn::kRows ? kWarpSize : 4;

  // Each query decides for itself, so that its bits do not depend on the others.
  __device__ Factors raise_references() {
    Factors shrinks{1, 1};
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float highest = max_lanes<kHighLane, kLowLane>(max[query]);
      if (highest > reference_[query] + kMargin) {
        shrinks[query] = softmax_weight(reference_[query], highest);
        reference_[query] = highest;
        sum[query] *= shrinks[query];
      }
    }
    return shrinks;
  }

  std::array<float, 2> reference_{-kInfinity, -kInfinity};
};

}  // namespace onepass
