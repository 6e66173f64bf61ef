// A stage of the mma.sync GEMMs, and a warp's product with it in each format of weights.
//
// A stage is one K block of a weight block and of a tile's tokens. The weights are mma's A operand,
// so 8 tokens fill an instruction, and 8-bit or 4-bit weights are widened once for all of a warp's
// tokens. Warp w takes the 32 rows from 32 (w % 4) on, and half w / 4 of the tokens.
//
// The rows are dealt to the fragments so that a lane's sums are four adjacent columns of the
// output. Each output is summed in the same order at every size of tile.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "device/mma_e4m3.cuh"
#include "device/mxfp4.cuh"
#include "device/mxfp4_scales.cuh"
#include "device/warp.cuh"
#include "ops/matmul/matmul_plan.h"

namespace onepass::tiled {

inline constexpr int kRowWarps = 4;
inline constexpr int kLaneColumns = 4;

static_assert(kThreads == 2 * kRowWarps * kWarpSize);

// ---- Shared memory ------------------------------------------------------------------------------

// The weights come first, then the tokens, then the scales. A *swizzle* is XORed into the offsets
// of a row's 16-byte vectors, so that the rows which are read together lie in different banks.
template <typename Element, int kTokens>
struct Stage {
  static constexpr bool kFp8 = std::is_same_v<Element, Float8>;
  static constexpr bool kMxfp4 = std::is_same_v<Element, Float4Pair>;

  // A K block of MXFP4 has 128 columns, and so two panels of 16-bit tokens.
  static constexpr int kWeightRowBytes = kMxfp4 ? kKBlockBytes / 2 : kKBlockBytes;
  static constexpr int kPanels = kMxfp4 ? 2 : 1;
  static constexpr int kPanelBytes = kTokens * kKBlockBytes;

  // Scales are words. FP8 has one for each token and one for the weights, and MXFP4 two a row.
  static constexpr int kTokenScales = kFp8 ? kTokens : 0;
  static constexpr int kWeightScales = kMxfp4 ? 2 * kWeightBlock : int{kFp8};

  static constexpr int kTokensOffset = kWeightBlock * kWeightRowBytes;
  static constexpr int kScalesOffset = kTokensOffset + kPanels * kPanelBytes;
  static constexpr int kBytes = round_up(kScalesOffset + 4 * (kTokenScales + kWeightScales), 128);

  __device__ static int weight_swizzle(int row) { return row / kLaneColumns % 8 * 16; }
  __device__ static int token_swizzle(int token) {
    return kMxfp4 ? token % 2 * 64 : token % 8 * 16;
  }
};

// ---- Sums ---------------------------------------------------------------------------------------

// A lane's part of the product of a weight block and kTokens tokens.
template <int kTokens>
struct Sums {
  static constexpr int kOctets = kTokens / 2 / 8;  // A warp's runs of 8 tokens.
  static constexpr int kLaneTokens = 2 * kOctets;

  std::array<std::array<FragmentC, 2>, kOctets> fragments;

  __device__ static int warp_token() { return warp_index() / kRowWarps * (kTokens / 2); }

  // The lane's i-th token, and the first of its columns.
  __device__ static int token(int i) {
    return warp_token() + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
  }
  __device__ static int column() { return thread_index() % kWeightBlock / 4 * kLaneColumns; }

  __device__ float& at(int i, int column) {
    return fragments[i / 2][column / 2][column % 2 * 2 + i % 2];
  }

  __device__ Quad quad(int i) { return {at(i, 0), at(i, 1), at(i, 2), at(i, 3)}; }
};

// ---- Products -----------------------------------------------------------------------------------

// In MXFP4, the skews of a weight block's first rows of scales, which then repeat.
using ScaleSkews = std::array<int, kLaneColumns>;

// `T` is the activations' 16-bit type, and `Element` the weights' type.
template <typename T, typename Element, int kTokens>
class WarpProduct {
 public:
  static constexpr int kOctets = Sums<kTokens>::kOctets;

  __device__ explicit WarpProduct(const ScaleSkews& skews) : skews_(skews) {}

  // Calls between(octet) before each octet's products, for work that should overlap them.
  template <typename Between>
  __device__ __forceinline__ void add(SharedAddress stage, Between between) {
    const auto weights = load_weights(stage);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const auto tokens = load_tokens(stage, octet);
      between(octet);
      if constexpr (Layout::kFp8) {
        add_scaled(stage, octet, weights, tokens);
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i)
          mma<T>(sums_.fragments[octet][i % 2], weights[i % 2][i / 2], tokens[i / 2]);
      }
    }
  }

  __device__ __forceinline__ Sums<kTokens> finish() {
#pragma unroll
    for (int i = 0; Layout::kFp8 && i < 2 * kOctets; ++i) {
      finish_e4m3_sums(sums_.fragments[i / 2][i % 2], weight_rows_[i % 2 * 2],
                       weight_rows_[i % 2 * 2 + 1], token_rows_[i / 2]);
    }
    return sums_;
  }

 private:
  using Layout = Stage<Element, kTokens>;

  // A *step* is the columns of one mma: 32 bytes of the tokens.
  static constexpr int kSteps = Layout::kPanels * kKBlockBytes / 32;

  using Word = std::conditional_t<Layout::kFp8, E4m3Word, uint32_t>;
  using Weights = std::array<std::array<std::array<Word, 4>, kSteps>, 2>;
  using Tokens = std::array<std::array<Word, 2>, kSteps>;

  __device__ static Word take(E4m3Row& row, uint32_t stored) {
    if constexpr (Layout::kFp8) {
      return row.take(stored);
    } else {
      return stored;
    }
  }

  // Loads 32 bytes of the rows of a lane's columns 2 * `pair` and the next.
  __device__ static FragmentA load_rows(SharedAddress stage, int pair, int first_byte) {
    const int lane = lane_index();
    const int row = warp_index() % kRowWarps * 32 + lane % 8 * kLaneColumns + lane / 8 % 2;
    const int own = (row * Layout::kWeightRowBytes + lane / 16 * 16) ^ Layout::weight_swizzle(row);
    return load_fragment_a(stage + (own ^ first_byte) + 2 * pair * Layout::kWeightRowBytes);
  }

  __device__ __forceinline__ Weights load_weights(SharedAddress stage)
    requires(!Layout::kMxfp4)
  {
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int pair = i % 2;
      const FragmentA words = load_rows(stage, pair, i / 2 * 32);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        weights[pair][i / 2][j] = take(weight_rows_[2 * pair + j % 2], words[j]);
    }
    return weights;
  }

  __device__ __forceinline__ Tokens load_tokens(SharedAddress stage, int octet)
    requires(!Layout::kMxfp4)
  {
    const int token = Sums<kTokens>::warp_token() + lane_index() % 8;
    const int first = (token * kKBlockBytes + lane_index() / 8 * 16) ^ Layout::token_swizzle(token);
    Tokens tokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const FragmentA words = load_fragment_a(stage + (first ^ half * 64) + Layout::kTokensOffset +
                                              octet * 8 * kKBlockBytes);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        tokens[2 * half + j / 2][j % 2] = take(token_rows_[octet], words[j]);
    }
    return tokens;
  }

  // A vector of MXFP4 is one scale's 32 codes, of which a lane gets 8 in a row. They make its part
  // of two steps, so it takes the same 8 columns of the tokens.
  __device__ __forceinline__ Weights load_weights(SharedAddress stage)
    requires(Layout::kMxfp4)
  {
    const SharedAddress scales = stage + Layout::kScalesOffset + 8 * Sums<kTokens>::column();
    const auto words = std::bit_cast<std::array<uint2, kLaneColumns>>(
        std::array{load_shared_words<uint4>(scales), load_shared_words<uint4>(scales + 16)});
    std::array<uint32_t, kLaneColumns> exponents;
#pragma unroll
    for (int row = 0; row < kLaneColumns; ++row)
      exponents[row] = four_scales(words[row], skews_[row]);
    Weights weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = i % 2;
      const FragmentA codes = load_rows(stage, pair, i / 2 * 32);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int group = i / 2 * 2 + j / 2;
        const Mxfp4Scale<T> scale(__dp4a(exponents[2 * pair + j % 2], 1U << 8 * group, 0U));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint2 widened = scale.dequantize(table_.biased(codes[j] >> 16 * half));
          FragmentA& fragment = weights[pair][2 * group + half];
          fragment[j % 2] = widened.x;
          fragment[2 + j % 2] = widened.y;
        }
      }
    }
    return weights;
  }

  __device__ __forceinline__ Tokens load_tokens(SharedAddress stage, int octet)
    requires(Layout::kMxfp4)
  {
    const int token = Sums<kTokens>::warp_token() + lane_index() / 4;
    const int first = (token * kKBlockBytes + lane_index() % 4 * 16) ^ Layout::token_swizzle(token);
    Tokens tokens;
#pragma unroll
    for (int group = 0; group < kSteps / 2; ++group) {
      const auto words =
          load_shared_words<uint4>(stage + (first ^ group % 2 * 64) + Layout::kTokensOffset +
                                   group / 2 * Layout::kPanelBytes + octet * 8 * kKBlockBytes);
      tokens[2 * group] = {words.x, words.y};
      tokens[2 * group + 1] = {words.z, words.w};
    }
    return tokens;
  }

  // In FP8 each K block has scales of its own, so it is summed apart, then scaled and added.
  __device__ __forceinline__ void add_scaled(SharedAddress stage, int octet, const Weights& weights,
                                             const Tokens& tokens) {
    const auto* scales =
        static_cast<const float*>(__cvta_shared_to_generic(stage + Layout::kScalesOffset));
    const auto own = *reinterpret_cast<const float2*>(&scales[Sums<kTokens>::token(2 * octet)]);
    const std::array factors{own.x * scales[kTokens], own.y * scales[kTokens]};
    std::array<FragmentC, 2> unscaled{};
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      mma_e4m3(unscaled[i % 2], weights[i % 2][i / 2], tokens[i / 2]);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      float& sum = sums_.fragments[octet][e / 4][e % 4];
      sum = fmaf(factors[e % 2], unscaled[e / 4][e % 4], sum);
    }
  }

  Sums<kTokens> sums_{};
  ScaleSkews skews_;
  std::array<E4m3Row, kLaneColumns> weight_rows_;
  std::array<E4m3Row, kOctets> token_rows_;
  std::conditional_t<Layout::kMxfp4, Mxfp4Table, std::monostate> table_;
};

}  // namespace onepass::tiled
