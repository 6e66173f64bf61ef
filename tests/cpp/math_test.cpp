// The CPU's conversions and the shortcuts that stand in for a division.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "math/fp8.h"
#include "math/rounding.h"

namespace onepass {
namespace {

constexpr uint32_t kFloatSign = 1U << 31;
constexpr uint32_t kBinade = 1U << 23;  // The floats from one power of two to the next.

// A number format by its definition, with no bit tricks.
struct Format {
  int mantissa_bits;
  int bias;
  uint32_t sign;
  uint32_t top;  // The code that the largest magnitudes get. Those above it are NaN.

  // An infinity's code reads as the power of two that would come next.
  [[nodiscard]] double magnitude(uint32_t code) const {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  // The bits of the last float that is nearest to `code`. A tie goes to the even code.
  [[nodiscard]] uint32_t last_float_of(uint32_t code) const {
    if (code == top) return bits_of(kInfinity);
    return bits_of(static_cast<float>((magnitude(code) + magnitude(code + 1)) / 2)) - code % 2;
  }
};

constexpr Format kFloat16{.mantissa_bits = 10, .bias = 15, .sign = 0x8000, .top = 0x7C00};
constexpr Format kBFloat16{.mantissa_bits = 7, .bias = 127, .sign = 0x8000, .top = 0x7F80};
constexpr Format kE4m3{.mantissa_bits = 3, .bias = 7, .sign = 0x80, .top = 0x7E};

// Tries every positive float and NaN, and the negative floats at both ends of each code's interval.
void expect_nearest_even(const Format& format, auto convert) {
  const auto code_of = [&](uint32_t bits) -> uint32_t { return convert(float_of(bits)); };
  uint32_t bits = 0;
  for (uint32_t code = 0; code <= format.top; ++code) {
    const uint32_t last = format.last_float_of(code);
    ASSERT_EQ(code_of(kFloatSign | bits), format.sign | code);
    ASSERT_EQ(code_of(kFloatSign | last), format.sign | code);
    while (bits <= last && code_of(bits) == code) ++bits;
    ASSERT_GT(bits, last) << float_of(bits) << " gave " << code_of(bits) << ", not " << code;
  }
  for (; bits < kFloatSign; ++bits) {
    ASSERT_GT(code_of(bits) % format.sign, format.top) << "NaN " << bits;
    ASSERT_GT(code_of(kFloatSign | bits) % format.sign, format.top) << "negative NaN " << bits;
  }
}

template <typename T>
void expect_exact_widening(const Format& format) {
  const auto widen = [](uint32_t code) { return to_float(T{static_cast<uint16_t>(code)}); };
  for (uint32_t code = 0; code <= format.top; ++code) {
    const float value = code < format.top ? static_cast<float>(format.magnitude(code)) : kInfinity;
    ASSERT_EQ(bits_of(widen(code)), bits_of(value)) << code;
    ASSERT_EQ(bits_of(widen(format.sign | code)), bits_of(-value)) << code;
  }
  for (uint32_t code = format.top + 1; code < format.sign; ++code) {
    ASSERT_TRUE(std::isnan(widen(code)) && std::isnan(widen(format.sign | code))) << code;
  }
}

TEST(Float16, RoundsToNearestEven) {
  expect_nearest_even(kFloat16, [](float value) { return from_float<Float16>(value).bits; });
}

TEST(BFloat16, RoundsToNearestEven) {
  expect_nearest_even(kBFloat16, [](float value) { return from_float<BFloat16>(value).bits; });
}

TEST(E4m3, RoundsToNearestEvenAndSaturates) {
  ASSERT_EQ(kE4m3.magnitude(kE4m3.top), kE4m3Max);
  expect_nearest_even(kE4m3, [](float value) { return to_e4m3(value); });
}

// Ties and the limits of the ranges all lie at multiples of 2^16.
TEST(E4m3, IsTheSameByAddition) {
  for (uint32_t high = 0; high <= 0xFFFF; ++high) {
    for (const uint32_t low : {0x0000, 0x0001, 0xFFFF}) {
      const float value = float_of(high << 16 | low);
      ASSERT_EQ(to_e4m3_by_addition(value), to_e4m3(value)) << value;
    }
  }
}

TEST(Float16, WidensExactly) { expect_exact_widening<Float16>(kFloat16); }

TEST(BFloat16, WidensExactly) { expect_exact_widening<BFloat16>(kBFloat16); }

// Tries every mantissa, each under another exponent between the least amax_floor and infinity.
template <typename Check>
void for_each_amax(Check check) {
  constexpr int kLeastExponent = -67;
  for (uint32_t mantissa = 0; mantissa < kBinade; ++mantissa) {
    const int exponent = kLeastExponent + static_cast<int>(mantissa % (128 - kLeastExponent));
    const float amax = std::ldexp(float_of(bits_of(1) + mantissa), exponent);
    ASSERT_TRUE(check(amax)) << std::hexfloat << amax;
  }
}

TEST(PowerOfTwoScale, IsTheLeastThatCoversTheQuotient) {
  for_each_amax([](float amax) {
    const float scale = power_of_two_scale(amax);
    const float quotient = amax / kE4m3Max;
    return bits_of(scale) % kBinade == 0 && scale / 2 < quotient && quotient <= scale;
  });
}

TEST(DivideWithReciprocal, GivesTheTrueScale) {
  for_each_amax([](float amax) {
    return divide_with_reciprocal(amax, kE4m3Max, 1 / kE4m3Max) == amax / kE4m3Max;
  });
}

TEST(DivideWithReciprocal, GivesTheTrueQuotient) {
  std::mt19937 random(1);
  std::uniform_int_distribution any_bits(bits_of(0x1p-40F), bits_of(0x1p40F));
  for (int trial = 0; trial < 4'000'000; ++trial) {
    // A mantissa of all ones has the reciprocal that is hardest to correct.
    const float divisor = float_of(any_bits(random) | (trial % 4 == 0 ? kBinade - 1 : 0));
    const float any = float_of(any_bits(random));
    for (const float numerator : {any, -any, 0.0F, -0.0F}) {
      ASSERT_EQ(bits_of(divide_with_reciprocal(numerator, divisor, 1 / divisor)),
                bits_of(numerator / divisor))
          << std::hexfloat << numerator << " / " << divisor;
    }
  }
}

}  // namespace
}  // namespace onepass
