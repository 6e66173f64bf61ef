// A warp's running softmax over tiles of keys, with the keys on the rows of its scores or on the
// columns.
#pragma once

#include <array>

#include "device/mma.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/elementary.h"

namespace onepass {

// exp(score - max), which is 0 rather than NaN while a row has seen nothing.
__device__ inline float softmax_weight(float score, float max) {
  return exp_approx(score - (max == -kInfinity ? 0.0F : max));
}

// For 8 queries and 16 * kValueSteps value channels. Tiles have 16 keys, on the rows, so that as
// few as 8 queries fill a matrix instruction. Element e of a fragment belongs to the lane's query e
// % 2.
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
    if constexpr (kValueSteps > 0) add_values<T>(weights, values);
  }

  __device__ void finish() {
#pragma unroll
    for (float& each : sum) each = sum_lanes<kWarpSize, 4>(each);
  }

 private:
  template <typename T>
  __device__ void add_values(const FragmentC& weights,
                             const std::array<FragmentA, kValueSteps>& values) {
    const FragmentB by_query{transpose_block(pack_pair<T>(weights[0], weights[1])),
                             transpose_block(pack_pair<T>(weights[2], weights[3]))};
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) mma<T>(output[step], values[step], by_query);
  }

  __device__ void raise_max(const std::array<float, 2>& highest) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float raised = max_lanes<kWarpSize, 4>(fmaxf(max[query], highest[query]));
      const float shrink = softmax_weight(max[query], raised);
      max[query] = raised;
      sum[query] *= shrink;
      if constexpr (kValueSteps > 0) {
#pragma unroll
        for (FragmentC& fragment : output) {
          fragment[query] *= shrink;
          fragment[query + 2] *= shrink;
        }
      }
    }
  }
};

// For 16 queries, on the rows, whose output is kept elsewhere.
//
// Weights are relative to a *reference* that is raised only when a score passes it by a margin,
// which nearly always spares the output its rescaling.
struct RowSoftmax {
  static constexpr float kMargin = 5;

  std::array<float, 2> reference{-kInfinity, -kInfinity};
  std::array<float, 2> max{-kInfinity, -kInfinity};  // This and the sum are over this lane's keys.
  std::array<float, 2> sum{};

  // Turns scores, -inf where hidden, into weights. Returns what the output must be multiplied by
  // first.
  template <size_t kTiles>
  __device__ std::array<float, 2> absorb(std::array<FragmentC, kTiles>& scores) {
#pragma unroll
    for (const FragmentC& tile : scores)
      max = {fmaxf(max[0], fmaxf(tile[0], tile[1])), fmaxf(max[1], fmaxf(tile[2], tile[3]))};
    std::array<float, 2> shrinks{1, 1};
    if (any_lane(max[0] > reference[0] + kMargin || max[1] > reference[1] + kMargin))
      shrinks = raise_references();
#pragma unroll
    for (FragmentC& tile : scores) {
#pragma unroll
      for (int e = 0; e < 4; ++e) tile[e] = softmax_weight(tile[e], reference[e / 2]);
      sum = {sum[0] + (tile[0] + tile[1]), sum[1] + (tile[2] + tile[3])};
    }
    return shrinks;
  }

 private:
  // Each row decides for itself, so that its bits do not depend on the others.
  __device__ std::array<float, 2> raise_references() {
    std::array<float, 2> shrinks{1, 1};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float highest = max_lanes<4>(max[row]);
      if (highest > reference[row] + kMargin) {
        shrinks[row] = softmax_weight(reference[row], highest);
        reference[row] = highest;
        sum[row] *= shrinks[row];
      }
    }
    return shrinks;
  }
};

}  // namespace onepass
