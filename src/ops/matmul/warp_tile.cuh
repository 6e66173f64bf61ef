// A warp's product of 8 tokens with a tile of weights, which is 16 rows of 128 bytes.
//
// The warp that multiplies a tile has also copied it, so a tile needs no barrier of the block. The
// weights are mma's A operand and the tokens its B, in the same type. A *step* is 32 bytes of each.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/mma.cuh"
#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/matmul/warp_tile.h"

namespace onepass {

inline constexpr int kWarpTileSteps = kWarpTileRowBytes / 32;

using TileWeights = std::array<FragmentA, kWarpTileSteps>;
using TileTokens = std::array<FragmentB, kWarpTileSteps>;

// One lane's part of the copy of a tile: 16 bytes of every fourth row.
struct TileSource {
  const std::byte* own;
  int64_t four_rows;

  __device__ TileSource(const void* first, int64_t pitch)
      : own(static_cast<const std::byte*>(first) + first_row() * pitch + first_byte()),
        four_rows(4 * pitch) {}

  __device__ static int first_row() { return lane_index() / 8; }
  __device__ static int first_byte() { return lane_index() % 8 * 16; }

  // Starts to copy kTiles tiles, one below the other. The rows from `rows` on become zero.
  template <int kTiles>
  __device__ void copy_to(SharedAddress tiles, int rows) const {
    const std::byte* source = own;
    // The swizzle comes last, as stream_async needs.
    const SharedAddress first =
        (tiles + first_row() * kWarpTileRowBytes + first_byte()) ^ first_row() * 16;
    const std::array places{first, (first + 4 * kWarpTileRowBytes) ^ 4 * 16};
#pragma unroll
    for (int row = 0; row < kTiles * kWarpTileRows; row += 4, source += four_rows) {
      stream_async(places[row / 4 % 2] + row / 8 * 8 * kWarpTileRowBytes, source,
                   row < rows - first_row());
    }
  }
};

// A tile starts at a multiple of 128 bytes.
__device__ inline TileWeights load_tile(SharedAddress tile) {
  TileWeights weights;
#pragma unroll
  for (int step = 0; step < kWarpTileSteps; ++step)
    weights[step] = load_fragment_a(tile + blocks_down<kWarpTileRows>(0, 16 * step));
  return weights;
}

// `row` is that of token lane % 8, and is not swizzled.
__device__ inline TileTokens load_tile_tokens(SharedAddress row) {
  const FragmentA low = load_fragment_a(row + lane_index() / 8 * 16);
  const FragmentA high = load_fragment_a(row + lane_index() / 8 * 16 + 64);
  return {{{low[0], low[1]}, {low[2], low[3]}, {high[0], high[1]}, {high[2], high[3]}}};
}

// Returns weights * transpose(tokens). FP8 codes are exact in float16, and float32 tokens must be
// so in tf32. The steps form several chains, since each product waits for the one before.
template <typename Element>
__device__ FragmentC multiply_tile(const TileWeights& weights, const TileTokens& tokens) {
  constexpr int kChains = (std::is_same_v<Element, float> ? 4 : 1) * (sizeof(Element) == 1 ? 2 : 1);
  std::array<FragmentC, kChains> chains{};
#pragma unroll
  for (int step = 0; step < kWarpTileSteps; ++step) {
    FragmentC& sums = chains[step % kChains];
    if constexpr (std::is_same_v<Element, float>) {
      mma_float32(sums, weights[step], tokens[step]);
    } else if constexpr (std::is_same_v<Element, Float8>) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 upper = dequantize_e4m3(weights[step][2 * half]);
        const uint2 lower = dequantize_e4m3(weights[step][2 * half + 1]);
        const uint2 token = dequantize_e4m3(tokens[step][half]);
        mma<Float16>(sums, {upper.x, lower.x, upper.y, lower.y}, {token.x, token.y});
      }
    } else {
      mma<Element>(sums, weights[step], tokens[step]);
    }
  }
#pragma unroll
  for (int chain = 1; chain < kChains; ++chain) add_to(chains[0], chains[chain]);
  return chains[0];
}

}  // namespace onepass
