// Arithmetic on two 16-bit values in one word. NaN passes through all of it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats.h"

namespace onepass {

template <typename T>
__device__ uint32_t min_pair(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("min.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("min.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

template <typename T>
__device__ uint32_t max_pair(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

// Limits x to [-limit, limit].
template <typename T>
__device__ uint32_t clamp_magnitude_pair(uint32_t x, uint32_t limit) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("min.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(limit));
  } else {
    asm("min.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(limit));
  }
  return result;
}

template <typename T>
__device__ uint32_t multiply_pair(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

}  // namespace onepass
