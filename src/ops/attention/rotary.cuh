// Rotary position embedding of rows in shared memory.
#pragma once

#include <array>

#include "device/async_copy.cuh"
#include "device/vector.cuh"
#include "math/rope.h"
#include "ops/attention/gqa.h"

namespace onepass {

__device__ inline void prefetch_angles(const RotaryTables& tables, int table_row, int chunk) {
  prefetch_to_l1(tables.cos.from(table_row * tables.cos_stride + chunk * kVectorSize).data);
  prefetch_to_l1(tables.sin.from(table_row * tables.sin_stride + chunk * kVectorSize).data);
}

// Rotates the 8 channel pairs of `chunk` in place.
template <typename T>
__device__ void rotate_chunk(T* head, const RotaryTables& tables, int table_row, int chunk) {
  const int first_pair = chunk * kVectorSize;
  const Reals cos_row = tables.cos.from(table_row * tables.cos_stride + first_pair);
  const Reals sin_row = tables.sin.from(table_row * tables.sin_stride + first_pair);
  const auto [cos, sin] = load_reals<T>(std::array{cos_row, sin_row});

  T* low_address = head + (tables.interleaved ? 2 * first_pair : first_pair);
  T* high_address = low_address + (tables.interleaved ? kVectorSize : tables.pairs);
  Floats low = unpack(load_vector(low_address));
  Floats high = unpack(load_vector(high_address));
  if (tables.interleaved) {
    constexpr int kPairs = kVectorSize / 2;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      rotate_pair(low[2 * i], low[2 * i + 1], cos[i], sin[i]);
      rotate_pair(high[2 * i], high[2 * i + 1], cos[kPairs + i], sin[kPairs + i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) rotate_pair(low[i], high[i], cos[i], sin[i]);
  }
  store_vector(low_address, pack<T>(low));
  store_vector(high_address, pack<T>(high));
}

}  // namespace onepass
