// Activation functions.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/formats.h"
#include "core/portable.h"
#include "math/elementary.h"

namespace onepass {

ONEPASS_INLINE float sigmoid_approx(float x) { return reciprocal_approx(1.0F + exp_approx(-x)); }

ONEPASS_INLINE float silu_approx(float x) { return x * sigmoid_approx(x); }

// A constant times the sigmoid, at no extra cost: the constant's inverse scales the denominator.
// The constant is below 2^126 in magnitude.
class ScaledSigmoid {
 public:
  ScaledSigmoid() = default;

  // For a scale of 0, the largest float has a reciprocal that flushes to 0 and, unlike infinity, no
  // product that is NaN.
  ONEPASS_INLINE explicit ScaledSigmoid(float scale)
      : inverse_(clamp_magnitude(reciprocal_approx(scale), std::numeric_limits<float>::max())) {}

  // Takes -x * log2(e).
  [[nodiscard]] ONEPASS_INLINE float of_exponent(float exponent) const {
    return reciprocal_approx(std::fma(exp2_approx(exponent), inverse_, inverse_));
  }

 private:
  float inverse_;
};

// The parameters of clamped SwiGLU. With the neutral values they change no bit.
struct Swiglu {
  float limit;      // Neutral: infinity.
  float alpha;      // Neutral: 1.
  float up_offset;  // Neutral: -0, since -0 + 0 would lose its sign.

  [[nodiscard]] ONEPASS_INLINE float clamp_gate(float gate) const {
    return min_or_nan(gate, limit);
  }

  // g / (1 + exp(-alpha * g)). FP8 codes must match those of separate kernels,
  // so it has to round to the same T as that formula does in float. The approximate functions
  // achieve this at alpha = 1 for every bfloat16 gate, but not for every float16 one.
  template <typename T>
  [[nodiscard]] ONEPASS_INLINE float activate(float g) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      // A quarter of the denominator keeps its reciprocal above the denormals.
      return g * 0.25F * reciprocal_approx(std::fma(exp_approx(g, -alpha), 0.25F, 0.25F));
    } else {
      return g / (1.0F + std::exp(-alpha * g));
    }
  }

  [[nodiscard]] ONEPASS_INLINE float clamp_up(float up) const {
    return clamp_magnitude(up, limit) + up_offset;
  }
};

ONEPASS_INLINE float apply_softcap(float score, float cap) {
  return cap * std::tanh(score * reciprocal_approx(cap));
}

}  // namespace onepass
