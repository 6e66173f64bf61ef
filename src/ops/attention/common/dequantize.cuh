// Dequantisation of 8-bit keys and values on their way from shared memory into mma operands.
#pragma once

#include <array>
#include <cstdint>

#include "device/mma.cuh"
#include "math/rounding.h"

namespace onepass {

// Both functions take 16 rows of 32 bytes, which make two k-steps of an mma, from a matrix load at
// blocks_down. dequantize(word) turns four 8-bit values into two 16-bit pairs.

// With keys on the rows, lane l has the channels 4 (l % 4) to 4 (l % 4) + 3 of a step.
template <typename Dequantize>
__device__ std::array<FragmentA, 2> dequantize_key_fragments(const FragmentA& words,
                                                             Dequantize dequantize) {
  const auto step = [&](uint32_t top, uint32_t bottom) -> FragmentA {
    const uint2 upper = dequantize(top);
    const uint2 lower = dequantize(bottom);
    return {upper.x, lower.x, upper.y, lower.y};
  };
  return {step(words[0], words[1]), step(words[2], words[3])};
}

// After a transposed load, channels are on the rows: the top half has a step's even channels and
// the bottom its odd ones.
template <typename Dequantize>
__device__ std::array<FragmentA, 2> dequantize_value_fragments(const FragmentA& words,
                                                               Dequantize dequantize) {
  const auto step = [&](uint32_t left, uint32_t right) -> FragmentA {
    const uint2 first = dequantize(__byte_perm(left, 0, 0x3120));
    const uint2 second = dequantize(__byte_perm(right, 0, 0x3120));
    return {first.x, first.y, second.x, second.y};
  };
  return {step(words[0], words[1]), step(words[2], words[3])};
}

// Brings a bfloat16 query into float16's range, for products with keys dequantised to float16. It
// is the power of two that, as a divisor, gives the query's largest magnitude the exponent 14.
class Float16Scale {
 public:
  __device__ explicit Float16Scale(float largest)
      : biased_(max(bits_of(largest) >> 23, kExponent + 1) - kExponent) {}

  [[nodiscard]] __device__ float value() const { return float_of(biased_ << 23); }
  [[nodiscard]] __device__ float inverse() const { return float_of((254 - biased_) << 23); }

 private:
  static constexpr uint32_t kExponent = 14;

  uint32_t biased_;  // At least 1, so that the scale is not subnormal.
};

}  // namespace onepass
