// The prefill kernels' online softmax, on accumulators with queries on the rows.
#pragma once

#include <array>
#include <cstddef>
#include <numbers>
#include <span>
#include <type_traits>

#include "device/mma.cuh"
#include "device/warp.cuh"
#include "math/elementary.h"

namespace onepass {

// A lane holds parts of two rows of an accumulator. `half` says which.
using RowPair = std::array<float, 2>;

__device__ inline RowPair times(const RowPair& pair, float factor) {
  return {pair[0] * factor, pair[1] * factor};
}

__device__ inline RowPair times(const RowPair& pair, const RowPair& factors) {
  return {pair[0] * factors[0], pair[1] * factors[1]};
}

// Calls body(element, half, its column less the lane's first).
template <typename Fragments, typename Body>
__device__ void for_each_element(Fragments& fragments, Body body) {
#pragma unroll
  for (int e = 0; e < 4 * static_cast<int>(fragments.size()); ++e)
    body(fragments[e / 4][e % 4], e / 2 % 2, e / 4 * 8 + e % 2);
}

template <size_t kFragments>
__device__ void multiply_rows(std::array<FragmentC, kFragments>& fragments,
                              const RowPair& factors) {
  for_each_element(fragments, [&](float& element, int half, int) { element *= factors[half]; });
}

// Converts a biased score to base 2 or back. Far from zero, where only the order of scores matters,
// it shifts instead of multiplying, so that the largest floats stay finite.
__device__ inline float convert_biased(float value, float factor) {
  constexpr float kFar = 0x1p100F;
  return fminf(fmaxf(value * factor, value - kFar), value + kFar);
}

// The softmax of a lane's two rows. A score is -inf where it is masked. Its *exponent* is the score
// times its row's positive factor, and P = 2^(exponent - max), which takes one FMA and one ex2.
//
// Unlike LazySoftmax, it keeps no exact maximum, and a step need not even search for one. It may
// use the maximum that it finds, and check afterwards that P has stayed in range.
struct PrefillSoftmax {
  RowPair max{-kInfinity, -kInfinity};  // The running maximum, which may lag behind the true one.
  RowPair sum{};                        // Of P, over this lane's keys.

  // The highest of the lane's scores and `least`.
  template <size_t kFragments>
  __device__ static RowPair highest(std::span<FragmentC, kFragments> scores,
                                    const RowPair& least = {-kInfinity, -kInfinity}) {
    std::array<RowPair, 2> chains{{least, {scores[0][1], scores[0][3]}}};
    for_each_element(scores, [&](float score, int half, int column) {
      if (column != 1) chains[column % 2][half] = fmaxf(chains[column % 2][half], score);
    });
    return {fmaxf(chains[0][0], chains[1][0]), fmaxf(chains[0][1], chains[1][1])};
  }

  // update_max() for the first step, when there is nothing to rescale.
  template <typename Scores>
  __device__ void set_max(const RowPair& highest, Scores& scores, RowPair& factors) {
    max = {fmaxf(max[0], max_lanes<4>(highest[0])), fmaxf(max[1], max_lanes<4>(highest[1]))};
    round_if_huge(scores, factors);
  }

  // Whether update_max() has work to do for this lane. A warp with several slabs votes once on it.
  [[nodiscard]] __device__ bool is_outgrown(const RowPair& highest) const {
    const std::array<bool, 2> both{highest[0] > limit(0), highest[1] > limit(1)};
    return both[0] || both[1];
  }

  // If an exponent is too far above the running maximum, raises the maximum and rescales the sum
  // and any output. It may also multiply the scores by `factors`, which then become 1.
  template <typename Scores, typename Output>
  __device__ void update_max(const RowPair& highest, Scores& scores, RowPair& factors,
                             Output& output) {
    if (!any_row([&](int half) { return highest[half] > limit(half); })) return;
    const bool has_output = any_row([&](int half) { return max[half] != -kInfinity; });
    const RowPair rescales{raise(0, highest[0]), raise(1, highest[1])};
    if (has_output) multiply_rows(output, rescales);
    round_if_huge(scores, factors);
  }

  // Turns S into P in place, and adds P to `sums`.
  template <size_t kFragments>
  __device__ void exponentiate(std::span<FragmentC, kFragments> scores, const RowPair& factors,
                               RowPair& sums) const {
    const RowPair offsets{offset(0), offset(1)};
    for_each_element(scores, [&](float& score, int half, int) {
      score = exp2_approx(fmaf(score, factors[half], offsets[half]));
      sums[half] += score;
    });
  }

  // Whether a step may skip update_max(), as long as its sums of P then pass are_in_range().
  [[nodiscard]] __device__ bool may_skip_max() const {
    return !any_row([&](int half) { return limit(half) == -kInfinity; });
  }

  // P must stay finite as T, and leave the float sums of P V room to grow.
  template <typename T>
  __device__ static bool are_in_range(const RowPair& sums) {
    constexpr float kMost = std::is_same_v<T, Float16> ? 0x1p15F : 0x1p32F;
    return !any_row([&](int half) { return sums[half] > kMost; });
  }

  // 2^(exponent - max), which also rescales what was summed under a maximum of `exponent`.
  [[nodiscard]] __device__ float probability(int half, float exponent) const {
    return exp2_approx(exponent + offset(half));
  }

  // `total` is the sum over the row's lanes.
  [[nodiscard]] __device__ float log_sum_exp(int half, float total, bool is_biased) const {
    constexpr float kLn2 = std::numbers::ln2_v<float>;
    const float base = is_biased ? convert_biased(max[half], kLn2) : max[half] * kLn2;
    return base + log_approx(total);
  }

 private:
  // The running maximum stays until an exponent passes it by this much.
  static constexpr float kMargin = 7;

  // From here on, an exponent's rounding error nears the margin. The FMA does not round its
  // product, so exponents must first be rounded as the maximum was.
  static constexpr float kHuge = 0x1p22F;

  // The result is the same for the whole warp.
  template <typename Predicate>
  __device__ static bool any_row(Predicate holds) {
    const std::array both{holds(0), holds(1)};  // Without this, || would be a branch.
    return any_lane(both[0] || both[1]);
  }

  [[nodiscard]] __device__ float limit(int half) const {
    return fabsf(max[half]) < kHuge ? max[half] + kMargin : -kInfinity;
  }

  [[nodiscard]] __device__ float offset(int half) const {
    return max[half] == -kInfinity ? 0 : -max[half];
  }

  template <typename Scores>
  __device__ void round_if_huge(Scores& scores, RowPair& factors) const {
    if (any_row([&](int half) { return fabsf(offset(half)) >= kHuge; })) [[unlikely]] {
      multiply_rows(scores, factors);
      factors = {1, 1};
    }
  }

  // Returns the factor by which the row's output must be rescaled.
  __device__ float raise(int half, float highest) {
    const float earlier = max[half];
    max[half] = fmaxf(earlier, max_lanes<4>(highest));
    const float rescale = probability(half, earlier);
    sum[half] *= rescale;
    return rescale;
  }
};

}  // namespace onepass
