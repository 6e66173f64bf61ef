// Division by a number that the host knows, as a multiplication and a shift. The GPU has no integer
// divider, and a chain of emulated divisions is a visible share of a short kernel.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.h"

namespace onepass {

class Divisor {
 public:
  struct Result {
    int quotient;
    int remainder;
  };

  Divisor() = default;

  // `value` is positive.
  explicit constexpr Divisor(int value)
      : value_(value),
        shift_(static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        multiplier_(static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1)) {}

  [[nodiscard]] ONEPASS_INLINE constexpr int value() const { return value_; }

  // `number` is not negative.
  [[nodiscard]] ONEPASS_INLINE constexpr Result divide(int number) const {
    const auto bits = static_cast<uint32_t>(number);
    const auto high = static_cast<uint32_t>(uint64_t{bits} * multiplier_ >> 32);
    const auto quotient = static_cast<int>((high + bits) >> shift_);
    return {quotient, number - quotient * value_};
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace onepass
