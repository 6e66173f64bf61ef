// Brings bfloat16 queries into float16's range, for products with widened 8-bit codes.
#pragma once

#include <cstdint>

#include "math/rounding.h"

namespace onepass {

// The power of two that, as a divisor, gives a query's largest magnitude the exponent 14.
class Float16Scale {
 public:
  __device__ explicit Float16Scale(float largest)
      : biased_(max(bits_of(largest) >> 23, kExponent + 1) - kExponent) {}

  [[nodiscard]] __device__ float value() const { return float_of(biased_ << 23); }
  [[nodiscard]] __device__ float inverse() const { return float_of((254 - biased_) << 23); }

 private:
  static constexpr uint32_t kExponent = 14;

  uint32_t biased_;  // At least 1, so that it is no denormal.
};

}  // namespace onepass
