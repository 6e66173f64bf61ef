// A warp's online softmax over tiles of keys. It turns scores S into probabilities P, which stay
// unnormalised until the epilogue divides by their sum.
//
//   OnlineSoftmax  Follows the exact running maximum, and holds the output. For the few-rows core's
//                  formats that have no scale for each key.
//   LazySoftmax    Rescales only when the maximum has grown by a margin, and leaves the output to
//                  its caller. For block-scaled FP8 rows, and for the many-rows core, whose output
//                  is in other warps.
#pragma once

#include <array>
#include <cstdint>

#include "device/mma.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/elementary.h"
#include "ops/attention/common/split_plan.h"

namespace onepass {

// exp(score - max), which is 0 rather than NaN while a row has seen nothing.
__device__ inline float softmax_exp(float score, float max) {
  return exp_approx(score - (max == -kInfinity ? 0.0F : max));
}

// P for 16 keys, which are on its rows, as the B operand of the product with the values.
template <typename T>
__device__ FragmentB probabilities_operand(const FragmentC& probabilities) {
  return {transpose_block(pack_pair<T>(probabilities[0], probabilities[1])),
          transpose_block(pack_pair<T>(probabilities[2], probabilities[3]))};
}

// With queries on the columns, a lane has two of every fragment's. This gives the row of its nth.
__device__ inline int lane_query_row(int query) {
  return query / 2 * kRowsPerFragment + lane_index() % 4 * 2 + query % 2;
}

// With queries on the columns, element e of a fragment belongs to the lane's query e % 2.
template <size_t kTiles>
__device__ void rescale_query(std::array<FragmentC, kTiles>& output, int query, float factor) {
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

  // Adds a tile to the output, given its scores (-inf where masked) and its transposed values.
  template <typename T>
  __device__ void update(const FragmentC& scores,
                         const std::array<FragmentA, kValueSteps>& values) {
    const std::array<float, 2> highest{fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    // After the first few tiles the maximum rarely moves.
    if (any_lane(highest[0] > max[0] || highest[1] > max[1])) {
      raise_max(highest);
    }
    FragmentC probabilities;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      probabilities[e] = softmax_exp(scores[e], max[e % 2]);
      sum[e % 2] += probabilities[e];
    }
    const FragmentB by_query = probabilities_operand<T>(probabilities);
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
      const float rescale = softmax_exp(max[query], raised);
      max[query] = raised;
      sum[query] *= rescale;
      rescale_query(output, query, rescale);
    }
  }
};

enum class KeysOn : uint8_t { kRows, kColumns };

// The state of a lane's two queries. Probabilities are relative to a stale maximum, which is raised
// only when a score passes it by kMargin, so the output nearly never needs rescaling.
template <KeysOn kKeysOn>
class LazySoftmax {
 public:
  using Factors = std::array<float, 2>;

  // Both are over this lane's keys, until finish().
  std::array<float, 2> max{-kInfinity, -kInfinity};
  std::array<float, 2> sum{};

  // Turns scores (-inf where masked) into P in place. Returns the factors by which the caller must
  // rescale the output so far.
  template <size_t kTiles>
  __device__ Factors update(std::array<FragmentC, kTiles>& scores) {
    raise_max(scores);
    Factors rescales{1, 1};
    if (any_lane(has_outgrown())) rescales = raise_stale_max();
    scores = exponentials(scores);
    sum = sum_with(scores);
    return rescales;
  }

  // The same, to the bit, for a warp whose latency nothing hides. The exponentials do not wait for
  // the maximum, and are taken again if it has grown. That needs twice the registers.
  template <size_t kTiles>
  __device__ Factors update_optimistically(std::array<FragmentC, kTiles>& scores) {
    std::array<FragmentC, kTiles> probabilities = exponentials(scores);
    Factors sums = sum_with(probabilities);
    raise_max(scores);
    Factors rescales{1, 1};
    // No sum is negative. Asking makes the compiler start the exponentials first.
    if (any_lane(has_outgrown() | (sums[0] + sums[1] < 0))) [[unlikely]] {
      rescales = raise_stale_max();
      probabilities = exponentials(scores);
      sums = sum_with(probabilities);
    }
    scores = probabilities;
    sum = sums;
    return rescales;
  }

  // Makes the sum relative to the true maximum, and returns the factors that do so for the output.
  __device__ Factors finish() {
    Factors factors;
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      max[query] = max_lanes<kHighLane, kLowLane>(max[query]);
      factors[query] = softmax_exp(stale_max_[query], max[query]);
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

  template <size_t kTiles>
  __device__ void raise_max(const std::array<FragmentC, kTiles>& scores) {
#pragma unroll
    for (const FragmentC& tile : scores) {
      max = {fmaxf(max[0], fmaxf(tile[0], tile[kNextKey])),
             fmaxf(max[1], fmaxf(tile[3 - kNextKey], tile[3]))};
    }
  }

  [[nodiscard]] __device__ bool has_outgrown() const {
    return max[0] > stale_max_[0] + kMargin || max[1] > stale_max_[1] + kMargin;
  }

  template <size_t kTiles>
  [[nodiscard]] __device__ std::array<FragmentC, kTiles> exponentials(
      std::array<FragmentC, kTiles> scores) const {
#pragma unroll
    for (FragmentC& tile : scores) {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        tile[e] = softmax_exp(tile[e], stale_max_[kKeysOn == KeysOn::kRows ? e % 2 : e / 2]);
    }
    return scores;
  }

  template <size_t kTiles>
  [[nodiscard]] __device__ Factors
  sum_with(const std::array<FragmentC, kTiles>& probabilities) const {
    Factors all = sum;
#pragma unroll
    for (const FragmentC& tile : probabilities)
      all = {all[0] + (tile[0] + tile[kNextKey]), all[1] + (tile[3 - kNextKey] + tile[3])};
    return all;
  }

  // Each query decides for itself, so that its bits do not depend on the others.
  __device__ Factors raise_stale_max() {
    Factors rescales{1, 1};
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float highest = max_lanes<kHighLane, kLowLane>(max[query]);
      if (highest > stale_max_[query] + kMargin) {
        rescales[query] = softmax_exp(stale_max_[query], highest);
        stale_max_[query] = highest;
        sum[query] *= rescales[query];
      }
    }
    return rescales;
  }

  std::array<float, 2> stale_max_{-kInfinity, -kInfinity};
};

}  // namespace onepass
