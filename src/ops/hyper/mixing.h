// From a token's logits to the weights that mix its streams.
#pragma once

#include <array>
#include <cmath>

#include "core/views.h"
#include "math/activations.h"
#include "math/rounding.h"

namespace onepass {

inline constexpr int kStreams = 4;
inline constexpr int kMixLogits = kStreams * (2 + kStreams);  // For pre, post and comb.

using PerStream = std::array<float, kStreams>;
using StreamMatrix = std::array<PerStream, kStreams>;

struct MixFormula {
  FloatArray bias;
  FloatArray scale;
  float eps;
  int sinkhorn_rounds;

  // What row `index` of the projection is multiplied by, and what is then added.
  struct Affine {
    float scale;
    float bias;

    [[nodiscard]] ONEPASS_INLINE float logit(float product, float inverse_rms) const {
      return std::fma(product * inverse_rms, scale, bias);
    }
  };

  [[nodiscard]] ONEPASS_INLINE Affine affine(int index) const {
    return {load_float(scale, index < 2 * kStreams ? index / kStreams : 2),
            load_float(bias, index)};
  }

  [[nodiscard]] ONEPASS_INLINE float pre(float logit) const { return sigmoid_approx(logit) + eps; }
  [[nodiscard]] ONEPASS_INLINE static float post(float logit) { return 2 * sigmoid_approx(logit); }

  [[nodiscard]] ONEPASS_INLINE StreamMatrix comb(StreamMatrix matrix) const {
    for (PerStream& row : matrix) {
      const float highest = std::fmax(std::fmax(row[0], row[1]), std::fmax(row[2], row[3]));
      for (float& value : row) value = exp_approx(value - highest);
      const float inverse = reciprocal_approx((row[0] + row[1]) + (row[2] + row[3]));
      for (float& value : row) value = std::fma(value, inverse, eps);
    }
    normalize_columns(matrix);
    for (int round = 1; round < sinkhorn_rounds; ++round) {
      for (PerStream& row : matrix) normalize(row[0], row[1], row[2], row[3]);
      normalize_columns(matrix);
    }
    return matrix;
  }

 private:
  ONEPASS_INLINE void normalize(float& a, float& b, float& c, float& d) const {
    const float inverse = reciprocal_approx((a + b) + (c + d) + eps);
    a *= inverse, b *= inverse, c *= inverse, d *= inverse;
  }

  ONEPASS_INLINE void normalize_columns(StreamMatrix& m) const {
    for (int j = 0; j < kStreams; ++j) normalize(m[0][j], m[1][j], m[2][j], m[3][j]);
  }
};

}  // namespace onepass
