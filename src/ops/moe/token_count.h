// How many of a call's tokens are real, where only the device knows.
#pragma once

#include <cstdint>

#include "core/tensor.h"
#include "core/views.h"

namespace onepass {

class TokenCount {
 public:
  TokenCount() = default;

  // The tensor may be absent, and has one element on any number of axes up to 1.
  explicit TokenCount(const Tensor& count) {
    if (count.expect_index_dtype().rank() > 0) count.expect_shape({1});
    count_ = count.integers();
  }

  // The tokens from this number on are padding.
  [[nodiscard]] ONEPASS_INLINE int64_t value() const { return count_ ? count_.at(0) : kMaxCount; }

 private:
  Integers count_{};
};

}  // namespace onepass
