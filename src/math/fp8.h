// FP8 group scales: their value and where they are stored. See onepass_fp8_options.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/portable.h"
#include "core/views.h"
#include "math/elementary.h"
#include "math/rounding.h"

namespace onepass {

inline constexpr int kFp8GroupSize = 128;
inline constexpr float kE4m3Max = 448.0F;
inline constexpr int kExponentsPerWord = 4;
inline constexpr float kDefaultAmaxFloor = 1e-10F;

// The smallest power of two that is at least amax / 448, read off amax's bits: 448 = 1.75 * 2^8.
ONEPASS_INLINE float power_of_two_scale(float amax) {
  constexpr uint32_t kCarryAbove175 = 0x1FFFFF;
  return float_of((((bits_of(amax) + kCarryAbove175) >> 23) - 8) << 23);
}

// `amax` is the group's largest magnitude, or NaN if it holds one.
ONEPASS_INLINE float fp8_scale(float amax, float amax_floor, bool ue8m0) {
  const float floored = max_or_nan(amax, amax_floor);
  const float scale = ue8m0 ? power_of_two_scale(floored)
                            : divide_with_reciprocal(floored, kE4m3Max, 1.0F / kE4m3Max);
  return floored < kInfinity ? scale : std::numeric_limits<float>::quiet_NaN();
}

// For a code without a scale, whose conversion would saturate. 464 still rounds to 448.
ONEPASS_INLINE float nan_beyond_e4m3(float value) {
  return std::fabs(value) <= 464 ? value : std::numeric_limits<float>::quiet_NaN();
}

// For a scale that is a power of two, or NaN.
ONEPASS_INLINE uint8_t to_e8m0(float scale) { return static_cast<uint8_t>(bits_of(scale) >> 23); }

// 2^(exponent - 127), with 255 as NaN.
inline float from_e8m0(uint8_t exponent) {
  if (exponent == 255) return std::numeric_limits<float>::quiet_NaN();
  return exponent == 0 ? 0x1p-127F : float_of(uint32_t{exponent} << 23);
}

// How a group's values become codes.
struct GroupScale {
  float scale;
  float multiplier;
  bool divides;  // By the scale, in place of a product with the multiplier.

  [[nodiscard]] uint8_t encode(float value) const {
    return to_e4m3(divides ? value / scale : value * multiplier);
  }
};

// The checked form of onepass_fp8_options.
struct Fp8Options {
  float amax_floor;
  bool ue8m0;
  bool by_inverse;  // Never with `ue8m0`, where it would change nothing.

  [[nodiscard]] ONEPASS_INLINE GroupScale scale_for(float amax) const {
    const float scale = fp8_scale(amax, amax_floor, ue8m0);
    if (!by_inverse || std::isnan(scale))
      return {.scale = scale, .multiplier = reciprocal_approx(scale), .divides = !ue8m0};
    // The quarters change no bit, but keep the reciprocal of the largest floats from flushing to 0.
    const float floored = std::fmax(amax, amax_floor);
    return {.scale = floored * (1.0F / kE4m3Max),
            .multiplier = kE4m3Max / 4 * reciprocal_approx(floored / 4),
            .divides = false};
  }
};

struct Fp8Scales {
  Rows rows;
  int64_t column_stride;
  int groups;  // Per row.
  bool packed;
  Fp8Options options;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(rows); }

  template <bool kOneStride = false>
  ONEPASS_INLINE void store(int row, uint32_t group, float scale) const {
    auto* words = rows.row<float, kOneStride>(row);
    if (!packed) [[likely]] {
      words[group * column_stride] = scale;
      return;
    }
    auto* bytes = reinterpret_cast<uint8_t*>(words + group / kExponentsPerWord * column_stride);
    const uint32_t own = group % kExponentsPerWord;
    bytes[own] = to_e8m0(scale);
    if (group + 1 != static_cast<uint32_t>(groups)) return;
    for (uint32_t spare = 1; spare < kExponentsPerWord; ++spare) {
      if (spare > own) bytes[spare] = 0;
    }
  }
};

}  // namespace onepass
