// Warp-level matrix instructions on 16-bit operands.
//
// A fragment is made of 8 x 8 blocks. Of each, lane l holds row l / 4, columns 2 (l % 4) and the
// next: in one register for 16-bit values, in two for floats.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "device/shared_memory.cuh"

namespace onepass {

using FragmentA =
    std::array<uint32_t, 4>;  // 16 x 16: top left, bottom left, top right, bottom right
using FragmentB = std::array<uint32_t, 2>;  // 8 x 16, the transpose of the operand: left, right
using FragmentC = std::array<float, 4>;     // 16 x 8: top, bottom

// c += a * transpose(b)
template <typename T>
__device__ void mma(FragmentC& c, const FragmentA& a, const FragmentB& b) {
  if constexpr (std::is_same_v<T, Float16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// The same over the left half of the operands.
template <typename T>
__device__ void mma_half(FragmentC& c, const std::array<uint32_t, 2>& a, uint32_t b) {
  if constexpr (std::is_same_v<T, Float16>) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
  } else {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
  }
}

// The same over 8 columns of tf32, of which lane l holds l % 4 and l % 4 + 4.
__device__ inline void mma_tf32(FragmentC& c, const FragmentA& a, const FragmentB& b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same for an `a` of any floats, which it takes as sums of two tf32 numbers.
__device__ inline void mma_float32(FragmentC& c, const FragmentA& a, const FragmentB& b) {
  FragmentA high;
  FragmentA low;
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    high[e] = a[e] & 0xFFFFE000;
    // An infinity has no low part, where the difference would be NaN.
    low[e] = a[e] == high[e] ? 0 : bits_of(float_of(a[e]) - float_of(high[e]));
  }
  mma_tf32(c, low, b);
  mma_tf32(c, high, b);
}

// Rounds two results that lie side by side into the left operand of another product.
template <typename T>
__device__ FragmentA to_fragment_a(const FragmentC& left, const FragmentC& right) {
  return pack<T>({left[0], left[1], left[2], left[3], right[0], right[1], right[2], right[3]})
      .words;
}

__device__ inline void add_to(FragmentC& sum, const FragmentC& addend) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] += addend[i];
}

// In each load, lane l gives the address of row l % 8 of block l / 8.

__device__ inline FragmentA load_fragment_a(SharedAddress row) {
  FragmentA a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(row)
               : "memory");
  return a;
}

// Transposes each block on its own.
__device__ inline FragmentA load_fragment_a_transposed(SharedAddress row) {
  FragmentA a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(row)
               : "memory");
  return a;
}

__device__ inline FragmentB load_fragment_b(SharedAddress row) {
  FragmentB b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(b[0]), "=r"(b[1])
               : "r"(row)
               : "memory");
  return b;
}

__device__ inline uint32_t transpose_block(uint32_t block) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(block));
  return transposed;
}

}  // namespace onepass
