#include "ops/common/cpu_rows.h"

#include <array>
#include <numeric>

// These two loops are most of the CPU's work, so they also get a version for wider vectors.
#ifdef __x86_64__
#define ONEPASS_ALSO_FOR_AVX2 [[gnu::target_clones("avx2", "default")]]
#else
#define ONEPASS_ALSO_FOR_AVX2
#endif

namespace onepass {
namespace {

ONEPASS_ALSO_FOR_AVX2 float dot_in_lanes(const float* a, const float* b, size_t size) {
  constexpr size_t kStep = 8;
  constexpr size_t kLanes = 4 * kStep;
  std::array<float, kLanes> sums{};
  size_t first = 0;
  for (; first + kLanes <= size; first += kLanes) {
    for (size_t i = 0; i < kLanes; ++i) sums[i] += a[first + i] * b[first + i];
  }
  for (; first < size; first += kStep) {
    for (size_t i = 0; i < kStep; ++i) sums[i] += a[first + i] * b[first + i];
  }
  for (size_t i = 0; i < kStep; ++i) {
    sums[i] = (sums[i] + sums[i + kStep]) + (sums[i + 2 * kStep] + sums[i + 3 * kStep]);
  }
  return std::accumulate(sums.begin(), sums.begin() + kStep, 0.0F);
}

ONEPASS_ALSO_FOR_AVX2 void add_in_lanes(float* sum, float factor, const float* row, size_t size) {
  for (size_t i = 0; i < size; ++i) sum[i] += factor * row[i];
}

}  // namespace

float dot(std::span<const float> a, std::span<const float> b) {
  return dot_in_lanes(a.data(), b.data(), a.size());
}

void add_scaled(std::span<float> sum, float factor, std::span<const float> row) {
  add_in_lanes(sum.data(), factor, row.data(), sum.size());
}

std::vector<float> widen_e4m3(const uint8_t* codes, int count) {
  static const auto kValues = [] {
    std::array<float, 256> values{};
    for (size_t code = 0; code < values.size(); ++code) values.at(code) = from_e4m3(code);
    return values;
  }();
  std::vector<float> row(count);
  std::transform(codes, codes + count, row.begin(), [](uint8_t code) { return kValues[code]; });
  return row;
}

}  // namespace onepass
