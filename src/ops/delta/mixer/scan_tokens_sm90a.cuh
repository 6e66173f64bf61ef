// The scan of a chunk one token at a time, in float32, for the chunks that the factors cannot
// serve.
//
// A write with beta * |k|^2 near 2 reflects the state, and so damps no error. The factors' rounding
// would then make repeated keys grow it without bound.
#pragma once

#include <array>
#include <cstddef>

#include "ops/delta/mixer/row_scales_sm90a.cuh"

namespace onepass {

// The slot holds the chunk's q, k and log decays as the input warps left them. Replaces the warp's
// values by their output.
template <typename T>
__device__ void scan_tokens(StateRegisters& state, const RowScales<T>& rows,
                            ScannerMemory::Slot& slot, int first_value) {
  using Channels = ChunkFactors::Channels;
  constexpr int kTiles = kDeltaHeadSize / 8;
  const int lane = late_lane_index();
  const ChunkFactors& factors = slot.factors;
#pragma unroll 1
  for (int token = 0; token < kChunkTokens; ++token) {
    // The token's two channels that the lane has in a tile of the state.
    const auto load_pair = [&]<typename Stored>(size_t matrix, int tile) {
      const SharedAddress panel = shared_address(&factors.panels[tile * 8 / kPanelChannels]);
      const uint32_t word =
          load_shared_word(panel + static_cast<uint32_t>(matrix) + lane % 4 * 4 +
                           swizzled_offset<kChunkTokens>(token, tile * 8 % kPanelChannels));
      return unpack_quad<Stored>({word, 0});
    };
    const auto value_of = [&](int row) -> T& {
      const int value = first_value + row * 8 + lane / 4;
      return reinterpret_cast<T*>(
          &slot.values)[swizzled_offset<kChunkTokens>(token, value) / 2 + value % kVectorSize];
    };

    std::array<float, 2> recalled{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Quad logs =
          load_pair.template operator()<Float16>(offsetof(Channels, written_keys), tile);
      const Quad key = load_pair.template operator()<T>(offsetof(Channels, keys), tile);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        state.tiles[tile][e] *= exp2_approx(logs[e % 2] * (1 / kDecayScale));
        recalled[e / 2] = fmaf(state.tiles[tile][e], key[e % 2], recalled[e / 2]);
      }
    }
    const float key_scale = factors.tokens.scales[kKey][token];
    std::array<float, 2> updates;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float value = rows.value(to_float(value_of(row)), row);
      updates[row] = factors.tokens.strengths[token] * key_scale *
                     fmaf(-key_scale, sum_lanes<4>(recalled[row]), value);
    }

    std::array<float, 2> outputs{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Quad key = load_pair.template operator()<T>(offsetof(Channels, keys), tile);
      const Quad query = load_pair.template operator()<T>(offsetof(Channels, queries), tile);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        state.tiles[tile][e] = fmaf(key[e % 2], updates[e / 2], state.tiles[tile][e]);
        outputs[e / 2] = fmaf(state.tiles[tile][e], query[e % 2], outputs[e / 2]);
      }
    }
    const float query_scale =
        factors.tokens.scales[kQuery][token] * RowScales<T>::output_scale(Scan::kTokens);
    __syncwarp();  // The outputs replace the values that all lanes read.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float output = sum_lanes<4>(outputs[row]) * query_scale;
      if (lane % 4 == 0) value_of(row) = from_float<T>(output);
    }
  }
}

}  // namespace onepass
