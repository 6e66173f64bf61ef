// The two steps of FP8 quantisation that a thread does on its own vectors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/vector.cuh"
#include "math/fp8.h"

namespace onepass {

// NaN if there is one.
template <size_t kVectors>
__device__ float largest_magnitude(const std::array<Floats, kVectors>& values) {
  std::array<float, 2> chains{};
#pragma unroll
  for (size_t i = 0; i < kVectors * kVectorSize; ++i)
    chains[i % 2] = max_or_nan(chains[i % 2], fabsf(values[i / kVectorSize][i % kVectorSize]));
  return max_or_nan(chains[0], chains[1]);
}

// GroupScale::encode of each value, four to a word.
template <size_t kVectors>
__device__ std::array<uint2, kVectors> quantize_e4m3(std::array<Floats, kVectors> values,
                                                     const GroupScale& group) {
  const auto scale_by = [&](auto step) {
#pragma unroll
    for (size_t i = 0; i < kVectors * kVectorSize; ++i)
      values[i / kVectorSize][i % kVectorSize] = step(values[i / kVectorSize][i % kVectorSize]);
  };
  if (!group.divides) [[likely]] {
    scale_by([&](float value) { return value * group.multiplier; });
  } else {
    scale_by([&, reciprocal = 1.0F / group.scale](float value) {
      return divide_with_reciprocal(value, group.scale, reciprocal);
    });
  }
  const auto word = [](const float* four) {
    return to_e4m3_pair(four[0], four[1]) | uint32_t{to_e4m3_pair(four[2], four[3])} << 16;
  };
  std::array<uint2, kVectors> codes;
#pragma unroll
  for (size_t i = 0; i < kVectors; ++i) codes[i] = {word(values[i].data()), word(&values[i][4])};
  return codes;
}

}  // namespace onepass
