// Activation functions.
#pragma once

#include <cmath>

#include "core/portable.h"
#include "math/elementary.h"

namespace onepass {

ONEPASS_INLINE float sigmoid_approx(float x) { return reciprocal_approx(1.0F + exp_approx(-x)); }

ONEPASS_INLINE float silu_approx(float x) { return x * sigmoid_approx(x); }

// The parameters of clamped SwiGLU. With the neutral values they change no bit.
struct Swiglu {
  float limit;      // Neutral: infinity.
  float alpha;      // Neutral: 1.
  float up_offset;  // Neutral: -0, since -0 + 0 would lose its sign.

  [[nodiscard]] ONEPASS_INLINE float clamp_gate(float gate) const {
    return min_or_nan(gate, limit);
  }

  [[nodiscard]] ONEPASS_INLINE float clamp_up(float up) const {
    return max_or_nan(min_or_nan(up, limit), -limit) + up_offset;
  }

  // The activation is gate / denominator(gate). It takes the accurate exp and a true division so
  // that FP8 codes match those of engines that run the steps separately.
  [[nodiscard]] ONEPASS_INLINE float denominator(float gate) const {
    return 1.0F + std::exp(-alpha * gate);
  }
};

ONEPASS_INLINE float apply_softcap(float score, float cap) { return cap * std::tanh(score / cap); }

}  // namespace onepass
