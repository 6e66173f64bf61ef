// The mixer's intra-chunk stage: a pair of warps turns a chunk's inputs into its WY factors, which
// do not depend on the state.
//
// Each warp sums K K^T and Q K^T over one panel's channels; see decay_products.cuh. The two then
// exchange partial sums. The first warp makes `solve` from K K^T, and the second makes `mix` from
// Q K^T.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "device/mma_results.cuh"
#include "device/warp.cuh"
#include "ops/delta/mixer/decay_products.cuh"
#include "ops/delta/mixer/operands.cuh"

namespace onepass {

// ---- The triangular solve -----------------------------------------------------------------------
//
// inverse(I + diag(beta) * L) * diag(beta), for the strictly lower triangle L of a chunk, by one
// warp.
//
// The two 16 x 16 blocks on the diagonal come from substitution in float32, and the third from tf32
// products. A power series would be quicker, but with repeated keys its terms grow to thousands and
// must cancel.

// Calls body(two adjacent elements, their row, the first's column) for the lane's part of a block.
template <typename Fragments, typename Body>
__device__ void for_each_pair(Fragments& block, Body body) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      body(block[half][e], block[half][e + 1], lane_index() / 4 + e * 4,
           half * 8 + lane_index() % 4 * 2);
    }
  }
}

struct alignas(16) SharedBlock {
  static constexpr int kSize = 16;

  // The paddings avoid bank conflicts in a right operand's loads, and in loads from two blocks at
  // once.
  std::array<std::array<float, kSize + 4>, kSize> rows;
  std::array<float, 16> padding;

  __device__ void store(const Block& block, const std::array<float, 2>& row_factors) {
    int pair = 0;
    for_each_pair(block, [&](float left, float right, int row, int column) {
      const float factor = row_factors[pair++ % 2];
      *reinterpret_cast<float2*>(&rows[row][column]) = {left * factor, right * factor};
    });
  }

  [[nodiscard]] __device__ Block load() const {
    Block block;
    for_each_pair(block, [&](float& left, float& right, int row, int column) {
      const float2 pair = *reinterpret_cast<const float2*>(&rows[row][column]);
      left = pair.x, right = pair.y;
    });
    return block;
  }
};

using SolveScratch = std::array<SharedBlock, 2>;

// Taking the summed axis in the order in which a result's fragment holds its columns lets one
// product feed the next without a shuffle.
__device__ inline Block multiply_blocks(const Block& left, const SharedBlock& right) {
  Block product{};
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    const FragmentC& c = left[step];
    const FragmentA a{to_tf32(c[0]), to_tf32(c[2]), to_tf32(c[1]), to_tf32(c[3])};
    const int row = step * 8 + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = half * 8 + lane_index() / 4;
      mma_tf32(product[half], a,
               {to_tf32(right.rows[row][column]), to_tf32(right.rows[row + 1][column])});
    }
  }
  return product;
}

// Replaces the block by the inverse of I plus its strictly lower triangle. A lane takes one column,
// and multiplies it by `factor`.
__device__ inline void substitute(SharedBlock& block, int column, float factor) {
  std::array<float, SharedBlock::kSize> solution;
#pragma unroll
  for (int row = 0; row < SharedBlock::kSize; ++row) {
    solution[row] = row == column ? factor : 0.0F;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const Quad entries = load_quad(&block.rows[row][first]);
#pragma unroll
      for (int m = first; m < first + 4; ++m) {
        if (m < row) solution[row] = fmaf(-entries[m - first], solution[m], solution[row]);
      }
    }
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < SharedBlock::kSize; ++row) block.rows[row][column] = solution[row];
}

// Lane t has token t's beta. Nothing on or above the diagonal of `lower` is used.
__device__ inline LowerTriangle solve_chunk(const LowerTriangle& lower, float beta,
                                            SolveScratch& scratch) {
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const int row = block * SharedBlock::kSize + lane_index() / 4;
    scratch[block].store(lower.diagonal[block], {from_lane(beta, row), from_lane(beta, row + 8)});
  }
  __syncwarp();
  substitute(scratch[lane_index() / SharedBlock::kSize], lane_index() % SharedBlock::kSize, beta);
  __syncwarp();
  const Block second = scratch[1].load();
  __syncwarp();
  scratch[1].store(lower.below, {-1, -1});
  __syncwarp();
  return {.diagonal = {scratch[0].load(), second},
          .below = multiply_blocks(multiply_blocks(second, scratch[1]), scratch[0])};
}

// ---- Exchanging and storing the triangles -------------------------------------------------------

// A warp's scratch memory holds its scales, and then the partial sums for the other warp. The two
// warps swap their scratch memories at each exchange, so that no second barrier is needed.
// `Memory` is the layout of the block's shared memory.
template <typename Memory>
class PairScratch {
 public:
  __device__ PairScratch(int warp_pair, int panel) : warp_pair_(warp_pair), own_(panel) {}

  template <typename Content>
  [[nodiscard]] __device__ Content& as() const {
    static_assert(sizeof(Content) <= sizeof(WarpScratch));
    return *reinterpret_cast<Content*>(&dynamic_shared<Memory>()->scratch[warp_pair_][own_]);
  }

  __device__ void offer(LowerTriangle& given) const {
    __syncwarp();
    for_each_fragment(given, [](const FragmentC& own, float* shared) { store_quad(shared, own); });
  }

  // Adds what the other warp offered before the pair's last barrier.
  __device__ void add_offer(LowerTriangle& kept) {
    own_ ^= 1;
    for_each_fragment(kept,
                      [](FragmentC& own, const float* shared) { add_to(own, load_quad(shared)); });
    __syncwarp();
  }

 private:
  template <typename Body>
  __device__ void for_each_fragment(LowerTriangle& matrix, Body body) const {
    auto& fragments = as<std::array<std::array<FragmentC, kWarpSize>, 6>>();
#pragma unroll
    for (int i = 0; i < 6; ++i)
      body((i < 4 ? matrix.diagonal[i / 2] : matrix.below)[i % 2],
           fragments[i][lane_index()].data());
  }

  int warp_pair_;
  int own_;
};

// Above the diagonal the products may have overflowed, so they are replaced, not multiplied by 0.
__device__ inline void clear_above_diagonal(LowerTriangle& matrix) {
#pragma unroll
  for (Block& block : matrix.diagonal) {
    for_each_pair(block, [](float& left, float& right, int row, int column) {
      left = column <= row ? left : 0;
      right = column < row ? right : 0;
    });
  }
}

template <typename T>
__device__ void store_triangle(Panel& panel, int first_column, const LowerTriangle& matrix,
                               float factor = 1) {
  const auto store = [&](int row, int column, Block block) {
    for_each_pair(block, [&](float& left, float& right, int, int) {
      left *= factor;
      right *= factor;
    });
    store_fragment_a(
        shared_address(&panel) + blocks_down<kChunkTokens>(row * kSubchunkTokens,
                                                           first_column + column * kSubchunkTokens),
        to_fragment_a<T>(block[0], block[1]));
  };
  store(0, 0, matrix.diagonal[0]);
  store(0, 1, {});
  store(1, 0, matrix.below);
  store(1, 1, matrix.diagonal[1]);
}

// ---- One chunk ----------------------------------------------------------------------------------

// The factors come as an offset, so that the compiler still knows them to be in shared memory.
template <typename T>
__device__ __noinline__ TokenProducts call_panel_levels(int factors_offset, int panel,
                                                        TokenScales<T> scales) {
  return PanelLevels<T>(*dynamic_shared<WyFactors>(factors_offset), panel, scales).apply();
}

// In bfloat16 few chunks need this, and a call keeps it from parting the main loop in the
// instruction cache. In float16 every chunk does.
template <typename T>
__device__ TokenProducts products_for_any_decay(const WyFactors& factors, int panel,
                                                const TokenScales<T>& scales) {
  if constexpr (kIsScaled<T>) {
    return PanelLevels<T>(factors, panel, scales).apply();
  } else {
    const SharedAddress offset = shared_address(&factors) - shared_address(dynamic_shared<char>());
    return call_panel_levels<T>(static_cast<int>(offset), panel, scales);
  }
}

// One warp of a pair, whose index is that of its named barrier.
template <typename T, MixerRange kRange, typename Memory>
class IntraChunkWarp {
 public:
  __device__ IntraChunkWarp(const DeltaParams& layer, int warp_pair, int panel)
      : layer_(layer), warp_pair_(warp_pair), panel_(panel), scratch_(warp_pair, panel) {}

  [[nodiscard]] __device__ bool solves() const { return panel_ == 0; }

  // Issues the load of beta for the lane's token, if this warp needs it.
  __device__ void load_beta(const Chunk& chunk, int head) {
    raw_beta_ = {};
    if (may_be_sequential() || solves())
      raw_beta_.load(layer_.beta.at(min(chunk.token(lane_index()), chunk.last_token()), head));
  }

  __device__ void make_factors(WyFactors& factors, const Chunk& chunk) {
    store_squares<T>(factors, solves() ? kKey : kQuery);
    const RunDecays runs = sum_runs(factors.panels[panel_].written_keys);
    store_decay(factors, panel_, runs);
    const bool moderate = kRange == MixerRange::kBounded ||
                          (kRange == MixerRange::kAny && !kIsScaled<T> && is_moderate(runs));
    if (moderate) make_scales(scratch_.template as<ScaleTable>(), runs);
    named_barrier_sync<kPanels>(warp_pair_);
    const TokenScales<T> scales(layer_, factors);
    const bool is_sequential = may_be_sequential() && writes_overshoot(scales, beta(chunk));
    if (kRange == MixerRange::kAny && solves())
      store_chunk_mode(factors, scales, chunk, is_sequential);
    if (is_sequential) return;

    TokenProducts products = decayed_products(factors, scales, moderate);
    solves() ? scratch_.offer(products.queries) : scratch_.offer(products.keys);
    named_barrier_sync<kPanels>(warp_pair_);
    if (solves()) {
      scratch_.add_offer(products.keys);
      const LowerTriangle solve = solve_chunk(products.keys, scales.strength(beta(chunk)),
                                              scratch_.template as<SolveScratch>());
      // The scaled keys' strength is 1 / c^2 of the true one.
      store_triangle<T>(factors.triangles, 0, solve, kIsScaled<T> ? kGain * kGain * kGain : 1);
    } else {
      scratch_.add_offer(products.queries);
      clear_above_diagonal(products.queries);
      store_triangle<T>(factors.triangles, kChunkTokens, products.queries);
    }
  }

 private:
  // Up to this value of beta * |k|^2, repeated keys cost the factors under 4% in bfloat16. The
  // margin above 1 is for keys that the caller normalised and then rounded.
  static constexpr float kLargestCorrection = 1.25F;

  // In float16, beta * m^2 beyond this could overflow `solve` and the updates; see
  // operands.cuh.
  static constexpr float kLargestStrength = 4 / (kGain * kGain);

  [[nodiscard]] __device__ TokenProducts decayed_products(const WyFactors& factors,
                                                          const TokenScales<T>& scales,
                                                          bool moderate) const {
    if constexpr (kRange == MixerRange::kScalarGate) {
      return ScalarDecay(factors, panel_, scales).apply();
    } else {
      return moderate ? PanelDecay(factors, panel_, scales.by_run(),
                                   scratch_.template as<ScaleTable>(), triangle_)
                            .apply()
                      : products_for_any_decay(factors, panel_, scales);
    }
  }

  [[nodiscard]] __device__ float beta(const Chunk& chunk) const {
    const float beta = layer_.write_strength(raw_beta_.value(layer_.beta.first.dtype));
    return chunk.tokens_from(lane_index()) > 0 ? beta : 0;
  }

  [[nodiscard]] __device__ bool may_be_sequential() const {
    return kRange == MixerRange::kAny && !(layer_.normalize && layer_.activate_beta);
  }

  // Both warps come to the same answer.
  __device__ static bool writes_overshoot(const TokenScales<T>& scales, float beta) {
    return any_lane(scales.correction(beta) > kLargestCorrection ||
                    (kIsScaled<T> && fabsf(scales.strength(beta)) > kLargestStrength));
  }

  __device__ void store_chunk_mode(WyFactors& factors, const TokenScales<T>& scales,
                                   const Chunk& chunk, bool is_sequential) const {
    if (lane_index() == 0) {
      if constexpr (kIsScaled<T>) factors.range = scales.range();
      factors.is_sequential = is_sequential;
    }
    if (!is_sequential) return;
    factors.tokens.scales[kQuery][lane_index()] = scales.of(kQuery);
    factors.tokens.scales[kKey][lane_index()] = scales.of(kKey);
    factors.tokens.strengths[lane_index()] = scales.strength(beta(chunk));
  }

  const DeltaParams& layer_;
  int warp_pair_;
  int panel_;
  PairScratch<Memory> scratch_;
  FragmentA triangle_ = summing_triangle();
  StoredFloat<T> raw_beta_;
};

}  // namespace onepass
