// Warp-level products of e4m3 codes, 32 columns at a time. The fragments are those of mma.cuh, with
// four codes in a register.
//
// Before sm_89 the codes are multiplied as float16, whose fields they fill without rounding. That
// takes half the instructions of a true conversion, but leaves two things for finish_e4m3_sums():
// each operand is 256 times too small, and a NaN code has become a number.
#pragma once

#include <array>
#include <cstdint>

#include "device/arch.cuh"
#include "device/mma.cuh"
#include "device/pairs.cuh"

namespace onepass {

// Four codes, in the form that this target multiplies.
using E4m3Word = std::array<uint32_t, kHasFp8 ? 1 : 2>;

// A lane's part of one row of an operand. All of the row's codes must pass through take().
class E4m3Row {
 public:
  __device__ E4m3Word take(uint32_t codes) {
    E4m3Word word{codes};
    if constexpr (!kHasFp8) {
      // Adding 1 flips a code's sign only if it is NaN, or follows one in the word.
      flips_ |= (codes + 0x01010101) ^ codes;
      word.front() = place_e4m3_pair<0>(codes);
      word.back() = place_e4m3_pair<1>(codes);
    }
    return word;
  }

  // As a pair of float16.
  [[nodiscard]] __device__ uint32_t nan_or_zero() const {
    return (flips_ & 0x80808080) != 0 ? 0x7FFF : 0;
  }

 private:
  uint32_t flips_ = 0;
};

// c += a * transpose(b), but for what finish_e4m3_sums() does.
__device__ inline void mma_e4m3(FragmentC& c, const std::array<E4m3Word, 4>& a,
                                const std::array<E4m3Word, 2>& b) {
  if constexpr (kHasFp8) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0][0]), "r"(a[1][0]), "r"(a[2][0]), "r"(a[3][0]), "r"(b[0][0]), "r"(b[1][0]));
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const E4m3Word& top = a[2 * half];
      const E4m3Word& bottom = a[2 * half + 1];
      mma<Float16>(c, {top.front(), bottom.front(), top.back(), bottom.back()},
                   {b[half].front(), b[half].back()});
    }
  }
}

// Completes any weighted sum of such products, whose operands came from these rows. The whole warp
// calls this, since a product of zeros is what carries each NaN to the lanes with its sums.
__device__ inline void finish_e4m3_sums(FragmentC& sums, const E4m3Row& a_top,
                                        const E4m3Row& a_bottom, const E4m3Row& b) {
  if constexpr (!kHasFp8) {
    FragmentC nans{};
    mma_half<Float16>(nans, {a_top.nan_or_zero(), a_bottom.nan_or_zero()}, b.nan_or_zero());
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(sums[i], 256.0F * 256.0F, nans[i]);
  }
}

}  // namespace onepass
