// Hopper's asynchronous matrix instructions, issued by a warpgroup of four warps.
//
// Warp w holds rows 16 w to 16 w + 15 of the left operand and of the result, as the fragments of
// mma.cuh. The right operand is in shared memory; see swizzle.cuh.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "device/mma_results.cuh"
#include "device/shared_memory.cuh"
#include "device/warp.cuh"

// The accumulators of a wgmma in inline assembly, where they are the first operands.
//
// ONEPASS_PLACES_n is the text for n tiles, and ONEPASS_RESULTS_n(d) the constraints to match.

#define ONEPASS_TEN_PLACES(tens)                                                          \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens \
  "6, %" #tens "7, %" #tens "8, %" #tens "9, "

#define ONEPASS_PLACES_1 "{%0, %1, %2, %3}"
#define ONEPASS_PLACES_2 "{%0, %1, %2, %3, %4, %5, %6, %7}"
#define ONEPASS_PLACES_4 "{" ONEPASS_TEN_PLACES() "%10, %11, %12, %13, %14, %15}"
#define ONEPASS_PLACES_6 "{" ONEPASS_TEN_PLACES() ONEPASS_TEN_PLACES(1) "%20, %21, %22, %23}"
#define ONEPASS_PLACES_8 \
  "{" ONEPASS_TEN_PLACES() ONEPASS_TEN_PLACES(1) ONEPASS_TEN_PLACES(2) "%30, %31}"
#define ONEPASS_PLACES_16                                                                    \
  "{" ONEPASS_TEN_PLACES() ONEPASS_TEN_PLACES(1) ONEPASS_TEN_PLACES(2) ONEPASS_TEN_PLACES(3) \
      ONEPASS_TEN_PLACES(4) ONEPASS_TEN_PLACES(5) "%60, %61, %62, %63}"
#define ONEPASS_PLACES_18                                                                    \
  "{" ONEPASS_TEN_PLACES() ONEPASS_TEN_PLACES(1) ONEPASS_TEN_PLACES(2) ONEPASS_TEN_PLACES(3) \
      ONEPASS_TEN_PLACES(4) ONEPASS_TEN_PLACES(5) ONEPASS_TEN_PLACES(6) "%70, %71}"

#define ONEPASS_TILE(tile) "+f"((tile)[0]), "+f"((tile)[1]), "+f"((tile)[2]), "+f"((tile)[3])
#define ONEPASS_TWO_TILES(d, i) ONEPASS_TILE((d)[i]), ONEPASS_TILE((d)[(i) + 1])

#define ONEPASS_RESULTS_1(d) ONEPASS_TILE((d)[0])
#define ONEPASS_RESULTS_2(d) ONEPASS_TWO_TILES(d, 0)
#define ONEPASS_RESULTS_4(d) ONEPASS_TWO_TILES(d, 0), ONEPASS_TWO_TILES(d, 2)
#define ONEPASS_RESULTS_6(d) ONEPASS_RESULTS_4(d), ONEPASS_TWO_TILES(d, 4)
#define ONEPASS_RESULTS_8(d) ONEPASS_RESULTS_6(d), ONEPASS_TWO_TILES(d, 6)
#define ONEPASS_RESULTS_16(d)                                              \
  ONEPASS_RESULTS_8(d), ONEPASS_TWO_TILES(d, 8), ONEPASS_TWO_TILES(d, 10), \
      ONEPASS_TWO_TILES(d, 12), ONEPASS_TWO_TILES(d, 14)
#define ONEPASS_RESULTS_18(d) ONEPASS_RESULTS_16(d), ONEPASS_TWO_TILES(d, 16)

// Has the user's ONEPASS_ISSUE spell the instruction for operands of type T. A step is 32 bytes of
// them, and only 16-bit ones can be transposed.
#define ONEPASS_WGMMA(tiles, shape, inputs, flag, transposes)                       \
  if constexpr (std::is_same_v<T, Float8>) {                                        \
    ONEPASS_ISSUE(tiles, shape "k32.f32.e4m3.e4m3", inputs, flag, "");              \
  } else if constexpr (std::is_same_v<T, Float16>) {                                \
    ONEPASS_ISSUE(tiles, shape "k16.f32.f16.f16", inputs, flag, ", " transposes);   \
  } else {                                                                          \
    ONEPASS_ISSUE(tiles, shape "k16.f32.bf16.bf16", inputs, flag, ", " transposes); \
  }

namespace onepass {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

template <int kColumns>
using Accumulator = std::array<FragmentC, kColumns / 8>;  // 64 rows

// Which axis of the stored matrix a product sums over.
enum class SumOver : uint8_t { kColumns, kRows };

// A right operand.
template <SumOver kSumOver>
struct SharedOperand {
  uint32_t place;

  // Describes the 16 summed columns or rows of `step`.
  [[nodiscard]] __device__ uint64_t descriptor(int step) const {
    // The 128-byte swizzle, with 1024 bytes from one group of 8 rows to the next.
    constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
    constexpr int kStepBytes = kSumOver == SumOver::kRows ? 16 * 128 : 16 * 2;
    return kLayout | (place + step * (kStepBytes / 16));
  }
};

// Panels at constant offsets from one address, each of which then costs one addition.
class SharedTiles {
 public:
  __device__ explicit SharedTiles(SharedAddress start) : start_((start & 0x3FFFF) / 16) {}

  // Only a sum over rows reaches into a second panel, `panel_stride` bytes on.
  template <SumOver kSumOver>
  [[nodiscard]] __device__ SharedOperand<kSumOver> at(uint32_t offset,
                                                      uint32_t panel_stride = 0) const {
    return {start_ + offset / 16 + (panel_stride / 16 << 16)};
  }

 private:
  uint32_t start_;
};

// Follows any change to the registers that the next products use.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The compiler takes the results to have changed here. This also keeps it from carrying them round
// a loop as integers, which costs a move for each.
template <size_t kTiles>
__device__ void pin(std::span<FragmentC, kTiles> results) {
#pragma unroll
  for (FragmentC& c : results) asm volatile("" : ONEPASS_TILE(c)::"memory");
}

// Waits until only the newest kPending groups may be incomplete, after which `results` can be used.
template <int kPending, typename... Spans>
__device__ void wgmma_wait(Spans... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

// Starts d = a * b, or d += a * b, over one step of b.
template <typename T = BFloat16, size_t kTiles, SumOver kSumOver>
__device__ void wgmma(std::span<FragmentC, kTiles> d, const FragmentA& a, SharedOperand<kSumOver> b,
                      int step, bool accumulate = true) {
#define ONEPASS_ISSUE(tiles, form, inputs, flag, transposes)                                    \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned." form \
               " " ONEPASS_PLACES_##tiles ", " inputs ", p, 1, 1" transposes "; }"              \
               : ONEPASS_RESULTS_##tiles(d)                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor(step)),           \
                 "r"(static_cast<int>(accumulate)),                                             \
                 "n"(static_cast<int>(kSumOver == SumOver::kRows)))
  // NOLINTBEGIN(bugprone-branch-clone): it does not look into the instructions.
  if constexpr (kTiles == 1) {
    ONEPASS_WGMMA(1, "m64n8", "{%4, %5, %6, %7}, %8", "%9", "%10")
  } else if constexpr (kTiles == 2) {
    ONEPASS_WGMMA(2, "m64n16", "{%8, %9, %10, %11}, %12", "%13", "%14")
  } else if constexpr (kTiles == 4) {
    ONEPASS_WGMMA(4, "m64n32", "{%16, %17, %18, %19}, %20", "%21", "%22")
  } else if constexpr (kTiles == 8) {
    ONEPASS_WGMMA(8, "m64n64", "{%32, %33, %34, %35}, %36", "%37", "%38")
  } else {
    static_assert(kTiles == 16);
    ONEPASS_WGMMA(16, "m64n128", "{%64, %65, %66, %67}, %68", "%69", "%70")
  }
  // NOLINTEND(bugprone-branch-clone)
#undef ONEPASS_ISSUE
}

// A left operand of any number of steps, with no room wasted. Its 8 x 8 blocks are contiguous, and
// come across and then down.
class UnswizzledOperand {
 public:
  struct alignas(16) Step {
    std::array<std::byte, 64 * 16 * 2> bytes;
  };

  __device__ explicit UnswizzledOperand(SharedAddress steps) : place_((steps & 0x3FFFF) / 16) {}

  __device__ static void store(Step& step, int warp, const FragmentA& rows) {
    const int block = 4 * warp + lane_index() / 8 % 2 * 2 + lane_index() / 16;
    store_fragment_a(shared_address(&step) + block * 128 + lane_index() % 8 * 16, rows);
  }

  [[nodiscard]] __device__ uint64_t descriptor(int step) const {
    constexpr uint32_t kAcross = 128 / 16 << 16;
    constexpr uint64_t kDown = uint64_t{256 / 16} << 32;
    return kDown | (place_ + kAcross + step * static_cast<uint32_t>(sizeof(Step) / 16));
  }

 private:
  uint32_t place_;
};

// Starts d = a * b, or d += a * b, over one step of each. `a` is 64 rows, summed over columns.
template <typename T, size_t kTiles, typename Left, SumOver kSumOver>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a table of instructions.
__device__ void wgmma(std::span<FragmentC, kTiles> d, Left a, int a_step, SharedOperand<kSumOver> b,
                      int b_step, bool accumulate = true) {
#define ONEPASS_ISSUE(tiles, form, inputs, flag, transposes)                                    \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned." form \
               " " ONEPASS_PLACES_##tiles ", " inputs ", p, 1, 1" transposes "; }"              \
               : ONEPASS_RESULTS_##tiles(d)                                                     \
               : "l"(a.descriptor(a_step)), "l"(b.descriptor(b_step)),                          \
                 "r"(static_cast<int>(accumulate)),                                             \
                 "n"(static_cast<int>(kSumOver == SumOver::kRows)))
  // NOLINTBEGIN(bugprone-branch-clone): it does not look into the instructions.
  if constexpr (kTiles == 1) {
    ONEPASS_WGMMA(1, "m64n8", "%4, %5", "%6", "0, %7")
  } else if constexpr (kTiles == 2) {
    ONEPASS_WGMMA(2, "m64n16", "%8, %9", "%10", "0, %11")
  } else if constexpr (kTiles == 4) {
    ONEPASS_WGMMA(4, "m64n32", "%16, %17", "%18", "0, %19")
  } else if constexpr (kTiles == 6) {
    ONEPASS_WGMMA(6, "m64n48", "%24, %25", "%26", "0, %27")
  } else if constexpr (kTiles == 8) {
    ONEPASS_WGMMA(8, "m64n64", "%32, %33", "%34", "0, %35")
  } else if constexpr (kTiles == 16) {
    ONEPASS_WGMMA(16, "m64n128", "%64, %65", "%66", "0, %67")
  } else {
    static_assert(kTiles == 18);
    ONEPASS_WGMMA(18, "m64n144", "%72, %73", "%74", "0, %75")
  }
  // NOLINTEND(bugprone-branch-clone)
#undef ONEPASS_ISSUE
}

// Rounds a result into the left operands of the next product's steps.
template <typename T, size_t kTiles>
__device__ std::array<FragmentA, kTiles / 2> to_operands(std::span<FragmentC, kTiles> tiles) {
  std::array<FragmentA, kTiles / 2> operands;
#pragma unroll
  for (size_t step = 0; step < operands.size(); ++step)
    operands[step] = to_fragment_a<T>(tiles[2 * step], tiles[2 * step + 1]);
  return operands;
}

// A part of a finished result, to accumulate on. Without this copy, which costs no instruction, the
// compiler serialises all products.
template <size_t kTiles>
__device__ std::array<FragmentC, kTiles> detach(std::span<FragmentC, kTiles> part) {
  std::array<FragmentC, kTiles> copy;
#pragma unroll
  for (size_t e = 0; e < 4 * kTiles; ++e)
    asm volatile("mov.b32 %0, %1;" : "=f"(copy[e / 4][e % 4]) : "f"(part[e / 4][e % 4]));
  return copy;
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
