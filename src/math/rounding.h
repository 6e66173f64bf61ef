// Conversions between float and the storage formats. All round to nearest even, and the CPU and
// the GPU agree on every value but NaN's payload.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/formats.h"
#include "core/portable.h"
#include "core/views.h"

namespace onepass {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

ONEPASS_INLINE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
ONEPASS_INLINE float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// Rounds a finite magnitude to a format with the given mantissa width and exponent bias, and
// returns its exponent and mantissa fields. The exponent is not limited from above.
template <int kMantissaBits, int kBias>
ONEPASS_INLINE uint32_t round_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  constexpr uint32_t kSmallestNormal = kRebias + (1U << 23);
  const uint32_t bits = bits_of(magnitude);
  if (bits < kSmallestNormal) {
    // Add a float whose last place is the format's smallest step, and let the FPU round.
    constexpr uint32_t kAligner = kSmallestNormal + (uint32_t{kDropped} << 23);
    return bits_of(magnitude + float_of(kAligner)) - kAligner;
  }
  const uint32_t odd = (bits >> kDropped) & 1;
  return (bits - kRebias + (1U << (kDropped - 1)) - 1 + odd) >> kDropped;
}

ONEPASS_INLINE float to_float(float value) { return value; }

ONEPASS_INLINE float to_float(BFloat16 value) { return float_of(uint32_t{value.bits} << 16); }

ONEPASS_INLINE float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t fields = (value.bits & 0x7FFFU) << 13;
  if (fields >= 0x7C00U << 13) return float_of(sign | fields | bits_of(kInfinity));
  if (fields >= 0x0400U << 13) return float_of(sign | (fields + ((127U - 15) << 23)));
  return float_of(sign | bits_of(static_cast<float>(fields >> 13) * 0x1p-24F));
#endif
}

template <std::same_as<float> T>
ONEPASS_INLINE float from_float(float value) {
  return value;
}

template <typename T>
  requires(sizeof(T) == 2)
ONEPASS_INLINE T from_float(float value) {
  constexpr bool kIsHalf = std::is_same_v<T, Float16>;
#ifdef __CUDA_ARCH__
  T result;
  if constexpr (kIsHalf) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  }
  return result;
#else
  if (std::isnan(value)) return {0x7FFF};
  const uint32_t bits = bits_of(value);
  if constexpr (kIsHalf) {
    const uint32_t fields = std::min(round_magnitude<10, 15>(std::fabs(value)), 0x7C00U);
    return {static_cast<uint16_t>((bits >> 16 & 0x8000) | fields)};
  } else {
    return {static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
  }
#endif
}

// R(value): what storing `value` as a T and loading it again would give.
template <typename T>
ONEPASS_INLINE float round_to(float value) {
  return to_float(from_float<T>(value));
}

// Saturates at +-448.
ONEPASS_INLINE uint8_t to_e4m3(float value) {
  if (std::isnan(value)) return 0x7F;
  const uint32_t fields = std::min(round_magnitude<3, 7>(std::fabs(value)), 0x7EU);
  return static_cast<uint8_t>((bits_of(value) >> 24 & 0x80) | fields);
}

// The same without a branch, for GPUs that lack the conversion. The FPU rounds the magnitude in a
// sum whose last place is the format's step there, so the sum's low bits count those steps.
ONEPASS_INLINE uint32_t to_e4m3_by_addition(float value) {
  const float magnitude = std::fmin(std::fabs(value), 448.0F);
  const uint32_t power = bits_of(std::fmax(magnitude, 0x1p-6F)) & 0x7F800000;
  const uint32_t steps = bits_of(std::fma(float_of(power), 0x1p20F, magnitude));
  const uint32_t fields = steps + ((power - bits_of(0x1p-6F)) >> 20);
  return std::isnan(value) ? 0x7F : (bits_of(value) >> 24 & 0x80) | (fields & 0x7F);
}

ONEPASS_INLINE uint16_t to_e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return static_cast<uint16_t>(to_e4m3_by_addition(low) | to_e4m3_by_addition(high) << 8);
#endif
}

inline float from_e4m3(uint8_t code) {
  const uint32_t fields = code & 0x7FU;
  if (fields == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  const float magnitude = fields < 8 ? static_cast<float>(fields) * 0x1p-9F
                                     : float_of((fields << 20) + ((127U - 7) << 23));
  return code == fields ? magnitude : -magnitude;
}

// Saturates at -128 and 127. NaN becomes 0.
ONEPASS_INLINE uint8_t to_int8(float value) {
#ifdef __CUDA_ARCH__
  int code;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(value));
#else
  const int code =
      std::isnan(value) ? 0 : static_cast<int>(std::nearbyint(std::clamp(value, -128.0F, 127.0F)));
#endif
  return static_cast<uint8_t>(code);
}

inline float from_int8(uint8_t code) { return std::bit_cast<int8_t>(code); }

ONEPASS_INLINE float load_float(FloatArray array, int64_t index) {
  if (array.dtype == ONEPASS_FLOAT32) return static_cast<const float*>(array.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array.data)[index];
  return array.dtype == ONEPASS_FLOAT16 ? to_float(Float16{bits}) : to_float(BFloat16{bits});
}

}  // namespace onepass
