// Rotary position embedding.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace onepass {

// The fused multiply-adds are spelled out, so that every backend caches the same bits.
ONEPASS_INLINE void rotate_pair(float& a, float& b, float cos, float sin) {
  const float rotated_a = std::fma(a, cos, -(b * sin));
  b = std::fma(b, cos, a * sin);
  a = rotated_a;
}

}  // namespace onepass
