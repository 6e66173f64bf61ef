// MXFP4: 4-bit e2m1 codes, two in a byte, and an e8m0 scale for each 32.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "math/rounding.h"

namespace onepass {

inline constexpr int kMxfp4GroupSize = 32;
inline constexpr std::array kE2m1Magnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};

// The definition of a weight. A scale that is too large gives NaN, because an infinite gate could
// be clamped to a plausible value.
template <typename T>
T from_mxfp4(int code, uint8_t exponent) {
  constexpr int kLargestExponent = std::is_same_v<T, Float16> ? 142 : 249;
  if (exponent > kLargestExponent) return from_float<T>(std::numeric_limits<float>::quiet_NaN());
  const float scale = round_to<T>(float_of(uint32_t{exponent} << 23));
  return from_float<T>(kE2m1Magnitudes.at(code % 8) * (code < 8 ? scale : -scale));
}

}  // namespace onepass
