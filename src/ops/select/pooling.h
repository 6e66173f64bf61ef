// The mean of one channel over a pool, weighted by an online softmax of its logits.
#pragma once

#include <cmath>

#include "math/elementary.h"
#include "math/rounding.h"

namespace onepass {

class PooledChannel {
 public:
  ONEPASS_INLINE void add(float value, float logit) {
    const float new_max = std::fmax(running_max_, logit);
    const float base = new_max > -kInfinity ? new_max : 0;
    const float rescale = exp_approx(running_max_ - base);
    const float probability = exp_approx(logit - base);
    sum_ = std::fma(probability, value, sum_ * rescale);
    denominator_ = std::fma(denominator_, rescale, probability);
    running_max_ = new_max;
  }

  [[nodiscard]] ONEPASS_INLINE float mean() const { return sum_ / denominator_; }

 private:
  float running_max_ = -kInfinity;
  float sum_ = -0.0F;  // Adding -0 changes no bit, so a pool of one token keeps its value.
  float denominator_ = 0;
};

}  // namespace onepass
