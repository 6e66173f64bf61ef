// Writes a warp's 16 tokens of a finished tile.
#pragma once

#include <array>
#include <cstddef>

#include "device/fp8_quantize.cuh"
#include "device/swizzle.cuh"
#include "ops/common/swiglu_steps.cuh"
#include "ops/matmul/operands_sm90a.cuh"

namespace onepass {

// Tokens by the columns of each half of the weights.
using TileSums = std::array<Accumulator<kWeightBlock>, 2>;

// 16 swizzled rows of 128 bytes, through which fragments become whole rows.
struct alignas(1024) Panel {
  using Fragments = std::array<FragmentA, 4>;

  std::array<std::byte, 16 * 128> bytes;

  __device__ static void store(SharedAddress panel, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 4; ++i) store_fragment_a(panel + blocks_down<16>(0, 16 * i), fragments[i]);
  }
};

// TMA writes the rounded sums while the next tile is under way.
template <typename T>
class PlainOutput {
 public:
  static constexpr bool kIsGated = false;
  using Staging = std::array<Panel, 2 * kWeightBlock / kPanelChannels>;

  explicit PlainOutput(const MatmulParams& params)
      : map_(make_tensor_map(
            {params.out.values.data, {0, 0, params.out.values.stride * int64_t{sizeof(T)}}},
            {1, 1, params.shape.tokens, params.shape.width}, 16)) {}

  __device__ __forceinline__ void store(const TileSums& sums, SharedAddress staging,
                                        int first_token, int column_tile) const {
    wait_for_tma_stores();
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < 4; ++panel) {
      Panel::Fragments fragments;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const FragmentC* tiles = &sums[panel / 2][panel % 2 * 8 + 2 * i];
        fragments[i] = to_fragment_a<T>(tiles[0], tiles[1]);
      }
      Panel::store(staging + panel * sizeof(Panel), fragments);
    }
    fence_async_proxy();
    __syncwarp();
    if (!elect_one()) return;
#pragma unroll
    for (int panel = 0; panel < 4; ++panel) {
      tma_store(map_, {0, 0, first_token, (4 * column_tile + panel) * kPanelChannels},
                staging + panel * sizeof(Panel));
    }
  }

 private:
  CUtensorMap map_;
};

// SwiGLU and quantisation. Four lanes have a token's whole group.
template <typename T, bool kInPairs>
class GatedOutput {
 public:
  static constexpr bool kIsGated = true;
  using Staging = Panel;

  explicit GatedOutput(const MatmulParams& params)
      : steps_(params.swiglu), out_(params.out), tokens_(params.shape.tokens) {}

  __device__ __forceinline__ void store(const TileSums& sums, SharedAddress staging,
                                        int first_token, int group) const {
    Panel::Fragments codes;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      std::array<Floats, 4> values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vector<T> gate = rounded(sums[0], row, i);
        const Vector<T> up = rounded(sums[1], row, i);
        values[i] = kInPairs ? unpack(swiglu_in_pairs(gate, up, steps_.formula))
                             : swiglu_in_float(gate, up, steps_);
      }
      const float scale =
          out_.scales.scale_for(reduce_lanes<4>(largest_magnitude(values), max_or_nan));
      const int token = first_token + row * 8 + lane_index() / 4;
      if (lane_index() % 4 == 0 && token < tokens_) out_.scales.store(token, group, scale);
      const std::array<uint2, 4> words = quantize_e4m3(values, scale, out_.scales.ue8m0);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[i][row] = words[i].x, codes[i][2 + row] = words[i].y;
    }
    __syncwarp();
    Panel::store(staging, codes);
    __syncwarp();
    store_rows(staging, first_token, group);
  }

 private:
  // The lane's 8 values of one of its two rows, in a quarter of the columns.
  __device__ static Vector<T> rounded(const Accumulator<kWeightBlock>& sums, int row, int quarter) {
    Vector<T> vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const FragmentC& tile = sums[4 * quarter + i];
      vector.words[i] = pack_pair<T>(tile[2 * row], tile[2 * row + 1]);
    }
    return vector;
  }

  // A word has two codes of one fragment and two of the next, which are sorted apart here.
  __device__ void store_rows(SharedAddress panel, int first_token, int group) const {
    const int vector = lane_index() % 8;
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      const int row = first + lane_index() / 8;
      const auto [a, b, c, d] = load_shared<T>(panel + swizzled_offset<16>(row, 8 * vector)).words;
      if (first_token + row >= tokens_) continue;
      store_words(
          out_.values.row<uint8_t, true>(first_token + row) + group * kFp8GroupSize + 16 * vector,
          uint4{__byte_perm(a, b, 0x5410), __byte_perm(c, d, 0x5410), __byte_perm(a, b, 0x7632),
                __byte_perm(c, d, 0x7632)});
    }
  }

  SwigluSteps steps_;
  RowOutput out_;
  int tokens_;
};

}  // namespace onepass
