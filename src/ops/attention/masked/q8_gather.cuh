// Gathers q8_0 rows into a tile of float16. They are too loosely aligned for asynchronous copies.
#pragma once

#include <array>
#include <cstdint>

#include "ops/attention/few_rows/rows_16bit.cuh"
#include "ops/attention/masked/q8_rows.h"

namespace onepass {

// Eight channels of a row, as stored. Until they are loaded, they are zeros.
class Q8Vector {
 public:
  __device__ void load(const uint8_t* row, int channel) {
    const Q8Block& block = reinterpret_cast<const Q8Block*>(row)[channel / Q8Block::kChannels];
    const auto* pairs = reinterpret_cast<const char2*>(&block.codes[channel % Q8Block::kChannels]);
    scale_ = block.scale;
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) pairs_[i] = pairs[i];
  }

  [[nodiscard]] __device__ Vector<Float16> decode() const {
    const float scale = to_float(scale_);
    Vector<Float16> values;
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) {
      values.words[i] = pack_pair<Float16>(scale * static_cast<float>(pairs_[i].x),
                                           scale * static_cast<float>(pairs_[i].y));
    }
    return values;
  }

 private:
  Float16 scale_{};
  std::array<char2, kVectorSize / 2> pairs_{};
};

// Like KeyTile::gather, but done when it returns. Four lanes take a block.
template <typename Tile, typename RowOf>
__device__ void gather_q8(const Tile& tile, RowOf row_of) {
  constexpr int kLanes = Q8Block::kChannels / kVectorSize;
  constexpr int kBlocks = Tile::kSlice / Q8Block::kChannels;
  const int own = lane_index() % kLanes * kVectorSize;
  const int extra = Tile::key_channel(Tile::kValueSteps) + own;
  const auto channel = [&](int block) {
    return Tile::key_channel(0) + block * Q8Block::kChannels + own;
  };
  const bool has_values = tile.values != tile.keys;
#pragma unroll 1
  for (int key = lane_index() / kLanes; key < kTileKeys; key += kWarpSize / kLanes) {
    const KeyRow<uint8_t> row = row_of(key);
    std::array<Q8Vector, kBlocks> keys;
    std::array<Q8Vector, kBlocks> values;
    Q8Vector beyond_values;
    if (row.exists) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        keys[block].load(row.key, channel(block));
        if (has_values) values[block].load(row.value, channel(block));
      }
      if (own < Tile::kExtraSlice) beyond_values.load(row.key, extra);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint32_t place = swizzled(key, channel(block));
      store_shared(tile.keys + place, keys[block].decode());
      if (has_values) store_shared(tile.values + place, values[block].decode());
    }
    if (own < Tile::kExtraSlice)
      store_shared(tile.keys + swizzled(key, extra), beyond_values.decode());
  }
}

}  // namespace onepass
