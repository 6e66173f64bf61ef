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

  [[nodiscard]] ONEPASS_INLINE static int scale_index(int index) {
    return index < 2 * kStreams ? index / kStreams : 2;
  }

  [[nodiscard]] ONEPASS_INLINE Affine affine(int index) const {
    return {load_float(scale, scale_index(index)), load_float(bias, index)};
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
    for (int j = 0; j < kStreams; ++j) {
      const float inverse =
          reciprocal_approx((matrix[0][j] + matrix[1][j]) + (matrix[2][j] + matrix[3][j]) + eps);
      for (PerStream& row : matrix) row[j] *= inverse;
    }
    // A factor grows at most 16-fold in a round, so it stays finite for this many.
    constexpr int kRoundsAtOnce = 24;
    for (int left = sinkhorn_rounds - 1; left > 0; left -= kRoundsAtOnce)
      balance(matrix, left < kRoundsAtOnce ? left : kRoundsAtOnce);
    return matrix;
  }

 private:
  // What each row, or each column, has been multiplied by so far.
  struct Scaling {
    PerStream factors{1, 1, 1, 1};
    PerStream divisors{1, 1, 1, 1};  // Their reciprocals.
  };

  // Sinkhorn's rounds, each of which divides the rows and then the columns by their sums plus eps.
  // They are a decode step's longest chain, which is shorter if only the factors are kept up.
  ONEPASS_INLINE void balance(StreamMatrix& matrix, int rounds) const {
    Scaling rows;
    Scaling columns;
    for (int round = 0; round < rounds; ++round) {
      rescale(rows, columns, [&](int i, int j) { return matrix[i][j]; });
      rescale(columns, rows, [&](int j, int i) { return matrix[i][j]; });
    }
    for (int i = 0; i < kStreams; ++i) {
      for (int j = 0; j < kStreams; ++j) matrix[i][j] *= rows.factors[i] * columns.factors[j];
    }
  }

  template <typename Entry>
  ONEPASS_INLINE void rescale(Scaling& own, const Scaling& across, Entry entry) const {
    for (int i = 0; i < kStreams; ++i) {
      float& divisor = own.divisors[i];
      divisor *= eps;
      for (int j = 0; j < kStreams; ++j)
        divisor = std::fma(entry(i, j), across.factors[j], divisor);
      own.factors[i] = reciprocal_approx(divisor);
    }
  }
};

}  // namespace onepass
