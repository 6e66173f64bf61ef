// MXFP4 weights, widened to the activation type in registers. math/mxfp4.h has the definition.
#pragma once

#include <cstdint>
#include <type_traits>

#include "device/pairs.cuh"
#include "device/warp.cuh"
#include "math/mxfp4.h"

namespace onepass {

// The bytes of Mxfp4Table for four magnitudes with one sign.
consteval uint32_t mxfp4_entries(int first, float sign) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= static_cast<uint32_t>(24 + 4 * sign * kE2m1Magnitudes[first + i]) << 8 * i;
  return word;
}

// Turns codes into the bytes 24 + 4 * value, by one look-up for each sign.
class Mxfp4Table {
 public:
  // Shuffles hide the constants, which the compiler would otherwise rebuild for each look-up.
  __device__ Mxfp4Table()
      : positive_(from_lane(mxfp4_entries(0, 1), lane_index())),
        negative_(from_lane(mxfp4_entries(0, -1), lane_index())) {}

  // Of the four codes in the low 16 bits.
  [[nodiscard]] __device__ uint32_t biased(uint32_t codes) const {
    return look_up(positive_, mxfp4_entries(4, 1), codes) +
           look_up(negative_, mxfp4_entries(4, -1), codes ^ 0x8888);
  }

 private:
  // A selector with its top bit set gives its entry's sign, so a negative code gives 0.
  __device__ static uint32_t look_up(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
  }

  uint32_t positive_;  // The first four entries of each look-up.
  uint32_t negative_;
};

// As the low byte of a number whose last bit is worth a quarter, a table's byte is the code's value
// plus a constant, which is then subtracted.
template <typename T>
class Mxfp4Scale {
 public:
  __device__ explicit Mxfp4Scale(uint32_t exponent) {
    if constexpr (kIsBFloat16) {
      scale_ = exponent * 0x00800080;
      offset_ = nan_unless_finite(multiply_pair<T>(scale_, kMinusZeroCode));
    } else {
      const float scale = float_of(exponent << 23);
      scale_ = nan_unless_finite(pack_pair<T>(scale, scale));
    }
  }

  // Four of a table's bytes, as two pairs of weights.
  [[nodiscard]] __device__ uint2 dequantize(uint32_t bytes) const {
    return {scaled(__byte_perm(bytes, kHighByte, 0x4140)),
            scaled(__byte_perm(bytes, kHighByte, 0x4342))};
  }

 private:
  static constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

  // With the low byte 24, the number is 38 in bfloat16 and 262 in float16.
  static constexpr uint32_t kHighByte = kIsBFloat16 ? 0x42 : 0x5C;
  static constexpr uint32_t kMinusZeroCode = (0x8018 | kHighByte << 8) * 0x00010001;

  __device__ static uint32_t nan_unless_finite(uint32_t pair) { return fma_pair<T>(pair, 0, pair); }

  // In float16 the constant times the scale could overflow where no weight does.
  [[nodiscard]] __device__ uint32_t scaled(uint32_t biased) const {
    if constexpr (kIsBFloat16) return fma_pair<T>(biased, scale_, offset_);
    return multiply_pair<T>(fma_pair<T>(biased, pack_pair<T>(1, 1), kMinusZeroCode), scale_);
  }

  uint32_t scale_;
  uint32_t offset_ = 0;
};

}  // namespace onepass
