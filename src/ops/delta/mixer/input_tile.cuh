// How the mixer's input warps divide a chunk. A warp of a warpgroup takes one block of one panel,
// with a row to each half of the warp and 4 channels to a lane.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "ops/delta/mixer/pipeline_hopper.cuh"

namespace onepass {

inline constexpr int kLaneChannels = 4;
inline constexpr int kLanesPerRow = kPanelChannels / kLaneChannels;

using Quad = std::array<float, kLaneChannels>;

// A lane's channels of one row, as stored.
template <typename T>
using StoredQuad = std::conditional_t<sizeof(T) == 2, uint2, uint4>;

template <typename T>
__device__ Quad unpack_quad(StoredQuad<T> words) {
  if constexpr (std::is_same_v<T, float>) {
    return {float_of(words.x), float_of(words.y), float_of(words.z), float_of(words.w)};
  } else {
    const Floats values = unpack(Vector<T>{{words.x, words.y, 0, 0}});
    return {values[0], values[1], values[2], values[3]};
  }
}

template <typename T>
__device__ uint2 pack_quad(const Quad& quad) {
  return {pack_pair<T>(quad[0], quad[1]), pack_pair<T>(quad[2], quad[3])};
}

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
