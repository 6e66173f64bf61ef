// How the mixer's input warps divide a chunk. A warp of a warpgroup takes one block of one panel, and
// a lane 4 channels of one run.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "ops/delta/mixer/pipeline_hopper.cuh"

namespace onepass {

inline constexpr int kLaneChannels = 4;
inline constexpr int kLanesPerRow = kPanelChannels / kLaneChannels;

using Quad = std::array<float, kLaneChannels>;
using PackedRun = std::array<uint2, kRunTokens>;  // 16-bit quads.

template <typename T>
__device__ Quad unpack_quad(uint2 words) {
  const Floats values = unpack(Vector<T>{{words.x, words.y, 0, 0}});
  return {values[0], values[1], values[2], values[3]};
}

template <typename T>
__device__ uint2 pack_quad(const Quad& quad) {
  return {pack_pair<T>(quad[0], quad[1]), pack_pair<T>(quad[2], quad[3])};
}

// A lane's channels of one row, as stored.
template <typename T>
using StoredQuad = std::conditional_t<sizeof(T) == 2, uint2, uint4>;

// From elements that lie `stride` apart.
template <typename T>
__device__ StoredQuad<T> gather_quad(const T* source, int64_t stride) {
  if constexpr (sizeof(T) == 2) {
    return {source[0].bits | uint32_t{source[stride].bits} << 16,
            source[2 * stride].bits | uint32_t{source[3 * stride].bits} << 16};
  } else {
    return {bits_of(source[0]), bits_of(source[stride]), bits_of(source[2 * stride]),
            bits_of(source[3 * stride])};
  }
}

template <typename T>
__device__ Quad unpack_quad(uint4 words) {
  return {float_of(words.x), float_of(words.y), float_of(words.z), float_of(words.w)};
}

struct InputTile {
  int block;
  int panel;

  [[nodiscard]] __device__ int run() const { return 2 * block + lane_index() / kLanesPerRow; }
  [[nodiscard]] __device__ int first_row() const { return run() * kRunTokens; }

  [[nodiscard]] __device__ int channel() const {
    return panel * kPanelChannels + lane_index() % kLanesPerRow * kLaneChannels;
  }

  [[nodiscard]] __device__ bool is_whole(const Chunk& chunk) const {
    return chunk.tokens_from(block * kBlockTokens) >= kBlockTokens;
  }

  // Loads the rows that end with the lane's run. Outside the sequence, they repeat its nearest one.
  template <int kRows, typename T>
  [[nodiscard]] __device__ std::array<StoredQuad<T>, kRows> load(const TokenRows<const T>& source,
                                                                 const DeltaParams& layer,
                                                                 const Chunk& chunk) const {
    std::array<StoredQuad<T>, kRows> rows;
    const int first = first_row() + kRunTokens - kRows;
    const bool inside = is_whole(chunk) && (kRows == kRunTokens || chunk.position + block > 0);
    if (source.plain() && inside) [[likely]] {
      const T* row = source.plain_at(chunk.token(first));
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        rows[i] = stream_words(reinterpret_cast<const StoredQuad<T>*>(i == 0 ? row : source.after(row, i)));
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        rows[i] = gather_quad(source.at(chunk.nearest_token(first + i)), 1);
    }
    // The lanes of a run spread over its rows, and over both halves of each.
    if (source.plain())
      prefetch_to_l2(source.plain_at(chunk.later_token(layer, first_row() + lane_index() % kRunTokens)));
    return rows;
  }

  // A token past the sequence's end must change nothing. `rows` start at `first` of the lane's run.
  template <size_t kRows>
  __device__ void clear_past_end(std::array<uint2, kRows>& rows, const Chunk& chunk, int first = 0) const {
    if (is_whole(chunk)) [[likely]]
      return;
    __syncwarp();  // Keeps this a branch.
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i >= chunk.tokens_from(first_row() + first)) rows[i] = {};
    }
  }

  template <size_t kRows>
  __device__ void store(SharedAddress panel, const std::array<uint2, kRows>& rows, int first = 0) const {
    const int column = channel() % kPanelChannels;
    const SharedAddress start =
        panel + swizzled_offset<kChunkTokens>(first_row() + first, column) + column % kVectorSize * 2;
#pragma unroll
    for (int i = 0; i < kRows; ++i) store_shared((start ^ i * 16) + i * 128, rows[i]);
  }
};

}  // namespace onepass
