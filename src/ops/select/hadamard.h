// The orthonormal Hadamard transform of a row of 128, which spreads outliers before FP8.
//
// Both backends add in one order, from stride 1 up to 64, so they get the same bits.
#pragma once

#include <array>
#include <cstddef>

#include "core/portable.h"

namespace onepass {

inline constexpr float kHadamardScale = 0.08838834764831845F;  // 1 / sqrt(128)

// The butterflies within a run of adjacent channels, without the scale.
template <size_t kChannels>
ONEPASS_INLINE void hadamard_butterflies(std::array<float, kChannels>& x) {
  ONEPASS_UNROLL
  for (size_t stride = 1; stride < kChannels; stride *= 2) {
    ONEPASS_UNROLL
    for (size_t pair = 0; pair < kChannels / 2; ++pair) {
      const size_t low = pair / stride * 2 * stride + pair % stride;
      const float difference = x[low] - x[low + stride];
      x[low] += x[low + stride];
      x[low + stride] = difference;
    }
  }
}

}  // namespace onepass
