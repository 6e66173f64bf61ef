// Elementary functions. Those named `approx` use the GPU's special-function unit, which is good to
// about 2 float32 steps and flushes denormals; on the CPU they are the ordinary functions.
#pragma once

#include <cmath>
#include <numbers>

#include "core/portable.h"

namespace onepass {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// exp(factor * x)
ONEPASS_INLINE float exp_approx(float x, float factor = 1.0F) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * (factor * kLog2E)));
  return result;
#else
  return std::exp(factor * x);
#endif
}

ONEPASS_INLINE float exp2_approx(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return std::exp2(x);
#endif
}

ONEPASS_INLINE float log_approx(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result * std::numbers::ln2_v<float>;
#else
  return std::log(x);
#endif
}

// Unlike the others, it is only good to about 1e-5.
ONEPASS_INLINE float tanh_approx(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return std::tanh(x);
#endif
}

ONEPASS_INLINE float reciprocal_approx(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1.0F / x;
#endif
}

ONEPASS_INLINE float sqrt_approx(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return std::sqrt(x);
#endif
}

ONEPASS_INLINE float rsqrt_approx(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1.0F / std::sqrt(x);
#endif
}

// numerator / divisor, rounded as a true division would be, from the divisor's reciprocal and one
// correction. Nothing may overflow or underflow on the way. A zero keeps its sign.
ONEPASS_INLINE float divide_with_reciprocal(float numerator, float divisor, float reciprocal) {
  const float estimate = numerator * reciprocal;
  const float excess = std::fma(divisor, estimate, -numerator);
  return std::fma(-excess, reciprocal, estimate);
}

// Unlike fmin and fmax, these two return NaN if either operand is NaN.
ONEPASS_INLINE float min_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a < b || std::isnan(a) ? a : b;
#endif
}

ONEPASS_INLINE float max_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a > b || std::isnan(a) ? a : b;
#endif
}

// Limits x to [-limit, limit]. NaN passes through.
ONEPASS_INLINE float clamp_magnitude(float x, float limit) {
#if __CUDA_ARCH__ >= 860
  float result;
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(limit));
  return result;
#else
  return std::copysign(min_or_nan(std::fabs(x), limit), x);
#endif
}

}  // namespace onepass
