// The decay gate and the write strength of the delta rule.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.h"
#include "math/activations.h"

namespace onepass {

enum class DecayForm : uint8_t { kActivated, kBounded, kSoftplus };

// log(1 + exp(u)). Where exp(u) is small, adding 1 would lose its digits, and weak decays add up
// over a long sequence; a short series takes over there.
ONEPASS_INLINE float softplus_approx(float u) {
  const float e = exp_approx(-std::fabs(u));
  const float series = e * std::fma(e, std::fma(e, 1.0F / 3, -0.5F), 1.0F);
  return max_or_nan(u, 0.0F) + (e < 0x1p-6F ? series : log_approx(1.0F + e));
}

// The log decay from u = gate + dt_bias and rate = exp(a_log).
template <DecayForm kForm>
ONEPASS_INLINE float log_decay(float u, float rate, float lower_bound) {
  if constexpr (kForm == DecayForm::kBounded) {
    return lower_bound * reciprocal_approx(1.0F + exp_approx(u, -rate));
  } else if constexpr (kForm == DecayForm::kSoftplus) {
    return -rate * softplus_approx(u);
  } else {
    return u;
  }
}

ONEPASS_INLINE float log_decay(DecayForm form, float u, float rate, float lower_bound) {
  if (form == DecayForm::kBounded) return log_decay<DecayForm::kBounded>(u, rate, lower_bound);
  return form == DecayForm::kSoftplus ? log_decay<DecayForm::kSoftplus>(u, rate, lower_bound) : u;
}

}  // namespace onepass
