// wgmma with both operands in shared memory, in either 16-bit type. See wgmma_hopper.cuh.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <type_traits>

#include "device/wgmma_hopper.cuh"

namespace onepass {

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
__device__ void wgmma(std::span<FragmentC, kTiles> d, Left a, int a_step, SharedOperand<kSumOver> b,
                      int b_step, bool accumulate = true) {
#define ONEPASS_TILE(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define ONEPASS_TILES_4(i) \
  ONEPASS_TILE(i), ONEPASS_TILE((i) + 1), ONEPASS_TILE((i) + 2), ONEPASS_TILE((i) + 3)
#define ONEPASS_TEN(n)                                                                             \
  "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n \
  "9, "
#define ONEPASS_ISSUE(types, shape, results, inputs, flag, transpose, ...)                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned." shape \
               ".f32." types " {" results "}, " inputs ", p, 1, 1, 0, " transpose "; }"          \
               : __VA_ARGS__                                                                     \
               : "l"(a.descriptor(a_step)), "l"(b.descriptor(b_step)),                           \
                 "r"(static_cast<int>(accumulate)),                                              \
                 "n"(static_cast<int>(kSumOver == SumOver::kRows)))
#define ONEPASS_WGMMA(...)                    \
  if constexpr (std::is_same_v<T, Float16>) { \
    ONEPASS_ISSUE("f16.f16", __VA_ARGS__);    \
  } else {                                    \
    ONEPASS_ISSUE("bf16.bf16", __VA_ARGS__);  \
  }
  // NOLINTBEGIN(bugprone-branch-clone): it does not look into the instructions.
  if constexpr (kTiles == 4) {
    ONEPASS_WGMMA("m64n32k16", ONEPASS_TEN() "%10, %11, %12, %13, %14, %15", "%16, %17", "%18",
                  "%19", ONEPASS_TILES_4(0))
  } else if constexpr (kTiles == 6) {
    ONEPASS_WGMMA("m64n48k16", ONEPASS_TEN() ONEPASS_TEN(1) "%20, %21, %22, %23", "%24, %25", "%26",
                  "%27", ONEPASS_TILES_4(0), ONEPASS_TILE(4), ONEPASS_TILE(5))
  } else {
    static_assert(kTiles == 16);
    ONEPASS_WGMMA("m64n128k16",
                  ONEPASS_TEN() ONEPASS_TEN(1) ONEPASS_TEN(2) ONEPASS_TEN(3) ONEPASS_TEN(4)
                      ONEPASS_TEN(5) "%60, %61, %62, %63",
                  "%64, %65", "%66", "%67", ONEPASS_TILES_4(0), ONEPASS_TILES_4(4),
                  ONEPASS_TILES_4(8), ONEPASS_TILES_4(12))
  }
  // NOLINTEND(bugprone-branch-clone)
#undef ONEPASS_WGMMA
#undef ONEPASS_ISSUE
#undef ONEPASS_TEN
#undef ONEPASS_TILES_4
#undef ONEPASS_TILE
}

}  // namespace onepass
