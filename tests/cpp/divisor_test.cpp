#include "core/divisor.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <vector>

namespace onepass {
namespace {

constexpr int kIntMax = std::numeric_limits<int>::max();

testing::AssertionResult divides_exactly(int number, int value) {
  const auto [quotient, remainder] = Divisor(value).divide(number);
  if (quotient == number / value && remainder == number % value) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << number << " / " << value << " gave " << quotient << " remainder " << remainder;
}

TEST(Divisor, IsOneByDefault) {
  EXPECT_EQ(Divisor().value(), 1);
  EXPECT_EQ(Divisor().divide(kIntMax).quotient, kIntMax);
}

TEST(Divisor, IsExactAroundPowersOfTwo) {
  std::vector<int> edges{kIntMax - 1, kIntMax};
  for (int shift = 1; shift < 31; ++shift) {
    for (const int step : {-1, 0, 1}) edges.push_back((1 << shift) + step);
  }
  for (const int value : edges) {
    ASSERT_TRUE(divides_exactly(0, value));
    for (const int number : edges) ASSERT_TRUE(divides_exactly(number, value));
  }
}

TEST(Divisor, IsExactForValuesOfEverySize) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1'000'000; ++trial) {
    const int value = std::uniform_int_distribution(1, kIntMax >> trial % 31)(random);
    // The multiplier's error is greatest next to the last multiple.
    const int last_multiple = kIntMax - kIntMax % value;
    const int any = std::uniform_int_distribution(0, kIntMax)(random);
    for (const int number : {any, value - 1, value, last_multiple - 1, last_multiple, kIntMax}) {
      ASSERT_TRUE(divides_exactly(number, value));
    }
  }
}

}  // namespace
}  // namespace onepass
