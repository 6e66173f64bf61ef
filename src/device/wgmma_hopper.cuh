// Hopper's asynchronous matrix instructions, issued by a warpgroup of four warps.
//
// Warp w holds rows 16 w to 16 w + 15 of the left operand and of the result, as the fragments of
// mma.cuh. The right operand is a bfloat16 panel in shared memory; see swizzle.cuh.
#pragma once

#include <array>
#include <cstdint>

#include "device/mma.cuh"
#include "device/shared_memory.cuh"

namespace onepass {

inline constexpr int kWarpgroupSize = 128;

using Accumulator64 = std::array<FragmentC, 8>;  // 64 x 64

// Which axis of the panel the product sums over.
enum class SumOver : uint8_t { kColumns, kRows };

// Follows any change to the registers that the next products use.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until only the newest kPending groups may be incomplete, after which `results` can be used.
template <int kPending, typename... Results>
__device__ void wgmma_wait(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  const auto pin = [](Accumulator64& result) {
#pragma unroll
    for (FragmentC& c : result)
      asm volatile("" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])::"memory");
  };
  (pin(results), ...);
}

// Starts d = a * panel, or d += a * panel, over the 16 columns or rows of the panel's `step`.
template <SumOver kSumOver>
__device__ void wgmma(Accumulator64& d, const FragmentA& a, SharedAddress panel, int step,
                      bool accumulate) {
  // The 128-byte swizzle, with 1024 bytes from one group of 8 rows to the next.
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | (1024 / 16) << 16;
  constexpr int kStepBytes = kSumOver == SumOver::kRows ? 16 * 128 : 16 * 2;
  const uint64_t descriptor = kLayout | ((panel & 0x3FFFF) / 16 + step * (kStepBytes / 16));
#define ONEPASS_FOUR(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %37, 0;"
      " wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19,"
      " %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      " {%32, %33, %34, %35}, %36, p, 1, 1, %38; }"
      : ONEPASS_FOUR(0), ONEPASS_FOUR(1), ONEPASS_FOUR(2), ONEPASS_FOUR(3), ONEPASS_FOUR(4),
        ONEPASS_FOUR(5), ONEPASS_FOUR(6), ONEPASS_FOUR(7)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor),
        "r"(static_cast<int>(accumulate)), "n"(static_cast<int>(kSumOver == SumOver::kRows)));
#undef ONEPASS_FOUR
}

// A warpgroup gives up registers, or takes those that another gave up.
template <int kCount>
__device__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace onepass
