// wgmma with both operands in shared memory. See wgmma_hopper.cuh.
#pragma once

#include <array>
#include <cstddef>
#include <span>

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
#define ONEPASS_ISSUE(types, tiles, shape, inputs, flag, transpose)                              \
  asm volatile(                                                                                  \
      "{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned." shape          \
      ".f32." types " " ONEPASS_PLACES_##tiles ", " inputs ", p, 1, 1, 0, " transpose "; }"      \
      : ONEPASS_RESULTS_##tiles(d)                                                               \
      : "l"(a.descriptor(a_step)), "l"(b.descriptor(b_step)), "r"(static_cast<int>(accumulate)), \
        "n"(static_cast<int>(kSumOver == SumOver::kRows)))
  // NOLINTBEGIN(bugprone-branch-clone): it does not look into the instructions.
  if constexpr (kTiles == 4) {
    ONEPASS_WGMMA(4, "m64n32k16", "%16, %17", "%18", "%19")
  } else if constexpr (kTiles == 6) {
    ONEPASS_WGMMA(6, "m64n48k16", "%24, %25", "%26", "%27")
  } else if constexpr (kTiles == 8) {
    ONEPASS_WGMMA(8, "m64n64k16", "%32, %33", "%34", "%35")
  } else {
    static_assert(kTiles == 16);
    ONEPASS_WGMMA(16, "m64n128k16", "%64, %65", "%66", "%67")
  }
  // NOLINTEND(bugprone-branch-clone)
#undef ONEPASS_ISSUE
}

}  // namespace onepass
