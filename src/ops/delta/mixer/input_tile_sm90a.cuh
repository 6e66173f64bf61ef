// How the mixer's input warps divide a chunk. A warp of a warpgroup takes one block of one panel,
// with a row to each half of the warp and 4 channels to a lane.
#pragma once

#include <array>
#include <cstdint>

#include "ops/delta/mixer/pipeline_sm90a.cuh"

namespace onepass {

inline constexpr int kLaneChannels = 4;  // A Quad.
inline constexpr int kLanesPerRow = kPanelChannels / kLaneChannels;

struct InputTile {
  int block;
  int panel;

  [[nodiscard]] __device__ static int half() { return lane_index() / kLanesPerRow; }

  [[nodiscard]] __device__ int channel() const {
    return panel * kPanelChannels + lane_index() % kLanesPerRow * kLaneChannels;
  }

  // A token past the sequence's end must change nothing.
  template <size_t kRows>
  __device__ static void clear_past_end(std::array<uint2, kRows>& rows, const Chunk& chunk,
                                        int first_row) {
    const int count = chunk.last_token() + 1 - chunk.token(first_row);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i >= count) rows[i] = {};
    }
  }

  // `first_row` is a multiple of kRows.
  template <size_t kRows>
  __device__ void store(SharedAddress panel, const std::array<uint2, kRows>& rows,
                        int first_row) const {
    const int column = channel() % kPanelChannels;
    const SharedAddress start =
        panel + swizzled_offset<kChunkTokens>(first_row, column) + column % kVectorSize * 2;
#pragma unroll
    for (int i = 0; i < kRows; ++i) store_shared((start ^ i * 16) + i * 128, rows[i]);
  }
};

}  // namespace onepass
