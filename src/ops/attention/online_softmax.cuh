// A warp's running softmax over tiles of 16 keys.
//
// Scores arrive as C fragments with keys on the rows and queries on the columns, so that as few as
// 8 queries fill a matrix instruction. Element e of a fragment belongs to the lane's query e % 2.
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

// For 8 queries and 16 * kValueSteps value channels.
template <typename T, int kValueSteps>
struct OnlineSoftmax {
  std::array<float, 2> max{-kInfinity, -kInfinity};
  std::array<float, 2> sum{};                   // Over this lane's keys, until finish().
  std::array<FragmentC, kValueSteps> output{};  // Channels on the rows, queries on the columns.

  // Takes a tile's scores, -inf where hidden, and its values, with channels on the rows.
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
    const FragmentB by_query{transpose_block(pack_pair<T>(weights[0], weights[1])),
                             transpose_block(pack_pair<T>(weights[2], weights[3]))};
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
#pragma unroll
      for (FragmentC& fragment : output) {
        fragment[query] *= shrink;
        fragment[query + 2] *= shrink;
      }
    }
  }
};

}  // namespace onepass
