// The output of a linear layer, in the activation type or float32, at any address and of any width.
#pragma once

#include <array>
#include <cstddef>

#include "core/portable.h"
#include "core/views.h"
#include "math/rounding.h"

namespace onepass {

struct BiasedOutput {
  Rows rows;
  int first_row;    // That of token 0.
  FloatArray bias;  // Optional.
  bool is_float32;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(rows); }

  // Adds the bias to the first `count` sums, which are those of adjacent columns. Then it rounds
  // and stores them one by one.
  template <typename T, size_t kMost>
  ONEPASS_INLINE void store(int token, int column, std::array<float, kMost> sums,
                            int count = kMost) const {
    const auto store_all = [&]<typename Out>(Out* row) {
      ONEPASS_UNROLL
      for (int i = 0; i < static_cast<int>(kMost); ++i) {
        if (i < count) row[column + i] = from_float<Out>(sums[i]);
      }
    };
    if (bias) {
      ONEPASS_UNROLL
      for (int i = 0; i < static_cast<int>(kMost); ++i) {
        if (i < count) sums[i] += load_float(bias, column + i);
      }
    }
    const int row = first_row + token;
    is_float32 ? store_all(rows.row<float>(row)) : store_all(rows.row<T>(row));
  }
};

}  // namespace onepass
