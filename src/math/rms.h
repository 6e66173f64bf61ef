// The arithmetic of RMSNorm.
#pragma once

#include <cmath>

#include "core/portable.h"
#include "math/elementary.h"

namespace onepass {

struct RmsFormula {
  int width;
  float inverse_width;
  float eps;
  float weight_offset;  // 1 for the 1 + w form; otherwise -0, which changes no bit.

  static RmsFormula of(int width, float eps, bool unit_offset = false) {
    return {.width = width,
            .inverse_width = 1.0F / static_cast<float>(width),
            .eps = eps,
            .weight_offset = unit_offset ? 1.0F : -0.0F};
  }

  [[nodiscard]] ONEPASS_INLINE float inverse_rms(float sum_of_squares) const {
    return rsqrt_approx(std::fma(sum_of_squares, inverse_width, eps));
  }

  [[nodiscard]] ONEPASS_INLINE float normalize(float x, float inverse_rms, float weight) const {
    return x * inverse_rms * (weight + weight_offset);
  }
};

}  // namespace onepass
