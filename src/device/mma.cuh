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
#include "device/async_copy.cuh"
#include "device/warp.cuh"

namespace onepass {

using FragmentA = std::array<uint32_t, 4>;  // 16 x 16: top left, bottom left, top right, bottom right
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

// The loads take the top left corner of a matrix in shared memory, and its row pitch in bytes.

__device__ inline FragmentA load_fragment_a(const void* corner, int pitch) {
  const int lane = lane_index();
  FragmentA a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(shared_address(corner) + lane % 16 * pitch + lane / 16 * 16)
               : "memory");
  return a;
}

__device__ inline FragmentA load_fragment_a_transposed(const void* corner, int pitch) {
  const int lane = lane_index();
  FragmentA a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(shared_address(corner) + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 16)
               : "memory");
  return a;
}

__device__ inline FragmentB load_fragment_b(const void* corner, int pitch) {
  const int lane = lane_index();
  FragmentB b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(b[0]), "=r"(b[1])
               : "r"(shared_address(corner) + lane % 8 * pitch + lane / 8 % 2 * 16)
               : "memory");
  return b;
}

__device__ inline uint32_t transpose_block(uint32_t block) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(block));
  return transposed;
}

}  // namespace onepass
