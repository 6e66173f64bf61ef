// The second half of one of KDA's low-rank gates, for the 32 channels of a warp of delta_step.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "ops/delta/delta_step.h"
#include "ops/matmul/warp_tile.cuh"

namespace onepass {

template <typename T>
class LowRankGate {
 public:
  // `which` is 0 or 1: each of a block's gates has its own shared memory.
  __device__ LowRankGate(int which, int first_channel)
      : memory_(shared_address(dynamic_shared<char>(which * kLowRankGateBytes)) +
                first_channel * kDeltaHeadSize * sizeof(T)),
        first_channel_(first_channel) {}

  __device__ void copy_weights(const Rows& weight, int head) const {
    TileSource source(weight.row<const T, true>(head * kDeltaHeadSize + first_channel_),
                      weight.stride * int64_t{sizeof(T)});
#pragma unroll 1
    for (int block = 0; block < kKBlocks; ++block, source.own += kWarpTileRowBytes)
      source.copy_to<kRowTiles>(tile_at(block, 0), kWarpSize);
  }

  // Starts to load the first half's results, for up to 8 tokens.
  __device__ void load(const T* first, int64_t token_stride, int tokens) {
    const T* row = first + min(lane_index() / 4, tokens - 1) * token_stride;
    const uint32_t* own = reinterpret_cast<const uint32_t*>(row) + lane_index() % 4;
#pragma unroll
    for (int step = 0; step < kKBlocks * kWarpTileSteps; ++step)
      inputs_[step / kWarpTileSteps][step % kWarpTileSteps] = {own[8 * step], own[8 * step + 4]};
  }

  // Gives each lane its channel of each token. The results pass through the weights' memory.
  template <size_t kTokens>
  __device__ void multiply(std::array<StoredFloat<T>, kTokens>& results) const {
    wait_for_all_copies();
    __syncwarp();
    std::array<FragmentC, kRowTiles> sums{};
#pragma unroll
    for (int i = 0; i < kRowTiles * kKBlocks; ++i) {
      add_to(sums[i % kRowTiles], multiply_tile<T>(load_tile(tile_at(i / kRowTiles, i % kRowTiles)),
                                                   inputs_[i / kRowTiles]));
    }
    __syncwarp();
    const SharedAddress own = memory_ + (lane_index() / 4 * 8 + lane_index() % 4 * 2) * 4;
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      store_shared(own + i * 8 * 8 * 4,
                   uint2{bits_of(sums[i / 2][i % 2 * 2]), bits_of(sums[i / 2][i % 2 * 2 + 1])});
    }
    __syncwarp();
#pragma unroll
    for (size_t t = 0; t < kTokens; ++t)
      results[t].set(
          from_float<T>(float_of(load_shared_word(memory_ + (lane_index() * 8 + t) * 4))));
  }

 private:
  static constexpr int kRowTiles = kWarpSize / kWarpTileRows;
  static constexpr int kKBlocks = kDeltaHeadSize * sizeof(T) / kWarpTileRowBytes;

  [[nodiscard]] __device__ SharedAddress tile_at(int block, int row_tile) const {
    return memory_ + (block * kRowTiles + row_tile) * kWarpTileBytes;
  }

  SharedAddress memory_;
  int first_channel_;
  std::array<TileTokens, kKBlocks> inputs_;
};

}  // namespace onepass
